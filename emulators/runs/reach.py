"""All that a Python simulator can reach in the user's own code: functions, classes, constants and data.

The walk follows the names that the bytecode reads. So it passes over the rest of a script, such as its budget, and it
needs no source. Each named value is one part, described as nested lists of text.
"""

import argparse
import ast
import ctypes
import datetime
import hashlib
import inspect
import numbers
import os
import re
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial, partialmethod
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.space import Space
from emulators.runs.bytecode import APPENDS, WHOLE, instructions, reads
from emulators.runs.records import described
from emulators.runs.source_files import definitions, file_digest, from_import, imported_by, is_local, local_modules

LARGEST_UNREAD = 2**28
"""An array of more bytes than this, which may still be on disk, is known only by its shape."""
_MOST_KEYS = 200
"""Each item of a dict with no more is a part of its own."""
_PLAIN: tuple[type, ...] = (numbers.Number, np.generic, np.dtype, bytes, bytearray, range, slice, re.Pattern, Enum)
_PLAIN += (datetime.date, datetime.time, datetime.timedelta, type(None), type(...))
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "methodcaller"}
_ANY_GLOBAL = {"globals", "eval", "exec"}
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_NO_PART_OF_A_RESULT = ("__eq__", "__hash__", "__repr__")
_ABSENT = "absent"
"""Stands for a builtin, or for a name or key that has no value yet."""

Explain = Callable[[], object]
"""Adds the code that made a value, for an object that cannot be looked into."""

_states: dict[object, tuple[Callable[[], object], Any]] = {}
"""Values that a simulator has changed in this process, such as caches: their owner, and what they began as."""
_imported: dict[str, tuple[object, str]] = {}
"""For each file, its module's spec and its digest when that was first met."""


@dataclass(frozen=True)
class Location:
    """An absolute path, which may move with the study."""

    path: str


class _Binding(NamedTuple):
    owner: object
    name: object
    value: Any


class _Members(NamedTuple):
    """A module, class or instance, of which only the attributes that some code reads matter."""

    label: str
    owner: Any
    attributes: Any
    explain: Explain
    every: bool = False


class Reach:
    """The parts that can be reached from the `roots`, each by a label for messages.

    The module that defines `main` counts as the user's own, even if it is installed.
    """

    def __init__(self, roots: Mapping[str, Any], main: Any = None):
        self._roots, self._main = roots, main
        self._home = _namespace_of(main)
        self.parts: dict[str, Any] = {}
        self._bindings: dict[str, _Binding] = {}
        self._labels: dict[tuple[int, object], str] = {}
        self._namesakes: Counter[str] = Counter()
        self._met: dict[int, tuple[object, str]] = {}
        self._due: deque[tuple[str, Explain]] = deque()
        self._members: list[_Members] = []
        self._attributes: dict[str, set[Any]] = {}
        self._classes: set[type] = set()
        self._constructed: set[type] = set()
        for label, value in roots.items():
            self._bind(label, roots, label, value, lambda: None)
        while self._due:
            while self._due:
                label, explain = self._due.popleft()
                self.parts[label] = self._described(self._bindings[label].value, label, explain, named=True)
            for members in self._members:
                self._follow_members(members)
        for members in self._members:
            label, names = self._unique(f"the attributes of {members.label}"), list(self._relevant(members))
            self.parts[label], self._bindings[label] = names, _Binding(members.owner, "__dict__", names)

    @property
    def folder(self) -> Path:
        """Where the simulator's file is, or a notebook's working folder."""
        file = self._home.get("__file__")
        return Path(file).absolute().parent if file else Path.cwd()

    def at_first(self) -> dict[str, Any]:
        """The parts, with the simulator's own state as it was before its first run in this process."""
        parts = dict(self.parts)
        for label, (owner, name, value) in self._bindings.items():
            for key, holder in ((id(value), value), ((id(owner), name), owner)):
                if key in _states and _states[key][0]() is holder:
                    parts[label] = _states[key][1]
        return parts

    def note_state(self) -> None:
        """Call this after the runs. Whatever they have changed is state, and no edit."""
        after, first = Reach(self._roots, self._main), self.at_first()
        for label, (owner, name, value) in self._bindings.items():
            if label in after.parts and after.parts[label] != self.parts[label]:
                in_place = after._bindings[label].value is value
                key, holder = (id(value), value) if in_place else ((id(owner), name), owner)
                _states[key] = (_reference(holder), first[label])

    def _bind(self, label: str, owner: object, name: object, value: Any, explain: Explain) -> str:
        """Make a named value a part, once. Returns its label."""
        if (id(owner), name) not in self._labels:
            label = self._unique(label)
            self._labels[id(owner), name], self._bindings[label] = label, _Binding(owner, name, value)
            self._due.append((label, explain))
        return self._labels[id(owner), name]

    def _unique(self, label: str) -> str:
        self._namesakes[label] += 1
        return f"{label} ({self._namesakes[label]})" if self._namesakes[label] > 1 else label

    def _follow(self, label: str, binding: _Binding, uses: set[Any], explain: Explain) -> list[str]:
        """Bind as much of a value as is read: nothing of a log, and only the keys that are asked of a dict."""
        value = binding.value
        if type(value) in (list, deque) and uses == {APPENDS}:
            return []
        if type(value) is dict and not uses & {WHOLE, APPENDS}:
            return [self._bind(f"{k!r} in {label}", value, k, value.get(k, _ABSENT), explain) for k in sorted(uses)]
        return [self._bind(label, *binding, explain)]

    def _follow_global(self, namespace: dict[str, Any], name: str, uses: set[Any]) -> list[str]:
        label = name if namespace is self._home else f"{namespace.get('__name__')}.{name}"
        binding = _Binding(namespace, name, namespace.get(name, _ABSENT))
        return self._follow(label, binding, uses, partial(self._add_definition, label, namespace, name))

    def _follow_members(self, members: _Members) -> None:
        for name, uses in self._relevant(members).items():
            if members.owner is members.attributes:
                self._follow_global(members.owner, name, uses)
            else:
                binding = _Binding(members.owner, name, members.attributes[name])
                self._follow(f"{name} in {members.label}", binding, uses, members.explain)

    def _relevant(self, members: _Members) -> dict[str, set[Any]]:
        every = members.every or bool(_ANY_ATTRIBUTE & self._attributes.keys())
        relevant = {}
        for name in sorted(members.attributes, key=str):
            if not str(name).startswith("__"):
                uses = {WHOLE} if every else self._attributes.get(name)
            elif isinstance(members.owner, type) and inspect.isroutine(members.attributes[name]):
                called = members.owner in self._constructed if name in _CONSTRUCTORS else True
                uses = {WHOLE} if called and name not in _NO_PART_OF_A_RESULT else None
            else:
                uses = None
            if uses:
                relevant[name] = uses
        return relevant

    def _described(self, value: Any, label: str, explain: Explain, named: bool = False) -> Any:
        if isinstance(value, os.PathLike) and not self._is_own(type(value)):
            value = os.fspath(value)
        if type(value) is str:
            return Location(value) if os.path.isabs(value) else repr(value)  # noqa: PTH117  It never raises.
        if isinstance(value, _PLAIN) and not self._is_own(type(value)):
            return repr(value)
        if isinstance(value, CodeType):
            self.parts.setdefault("the version of Python", "{}.{}".format(*sys.version_info))
            return self._described(instructions(value), label, explain)
        if isinstance(value, type):
            self._constructed.update(value.__mro__)
        if type(value) not in (tuple, frozenset):  # Whether equal ones are one object is up to the compiler.
            if id(value) in self._met:
                return ["as", self._met[id(value)][1]]
            self._met[id(value)] = value, label
        if isinstance(value, ModuleType):
            return self._module(value, label)
        if isinstance(value, type):
            return self._class(value, explain) if self._is_own(value) else _name(value)
        if isinstance(value, FunctionType):
            return self._function(value, label, explain)
        if self._is_own(type(value)) or isinstance(value, SimpleNamespace | argparse.Namespace):
            return [self._instance(value, label, explain), self._content(value, label, explain, named)]
        if (content := self._content(value, label, explain, named)) is None:
            explain()
        return [_name(value), content]

    def _content(self, value: Any, label: str, explain: Explain, named: bool) -> Any:
        """What a container, an array or a wrapper holds. None if it cannot be looked into."""

        def each(items: Iterable[Any]) -> list[Any]:
            return [self._described(item, label, explain) for item in items]

        def by_name(owner: object, items: Iterable[tuple[Any, Any]]) -> list[str]:
            return [self._bind(f"{key!r} in {label}", owner, key, item, explain) for key, item in items]

        if isinstance(value, dict | MappingProxyType):
            few_words = named and len(value) <= _MOST_KEYS and all(isinstance(key, str) for key in value)
            return by_name(value, value.items()) if few_words else each(value.items())
        if isinstance(value, list | tuple | deque):
            return each(value)
        if isinstance(value, str | int | float):  # Of a class that extends these.
            return repr(value)
        if isinstance(value, set | frozenset):
            return sorted(each(value), key=repr)
        if isinstance(value, partial | partialmethod):
            return [*each([value.func]), *by_name(value, [*enumerate(value.args), *value.keywords.items()])]
        if isinstance(value, property | cached_property):
            return each([value.fget, value.fset] if isinstance(value, property) else [value.func])
        if inspect.ismethod(value):
            return each([value.__func__, value.__self__])
        if inspect.isbuiltin(value):
            return each([value.__self__])
        if (wrapped := _wrapped(value)) is not None:
            return each([wrapped])
        if _is_instance(value, "torch.nn", "Module"):
            # A checkpoint gives its tensors back in another order, and a scalar as a vector.
            held = {key: tensor.flatten() for key, tensor in value.state_dict().items() if "." not in key}
            held |= {key: item for key, item in vars(value).items() if callable(item) and self._is_own_code(item)}
            return each(item for _, item in sorted([*held.items(), *value.named_children()]))
        if _is_instance(value, "emulators.emulator", "Emulator"):
            return each([value.predictor, value.outputs, value.space])
        if isinstance(value, Space):
            return repr(described(value))
        if isinstance(value, ctypes.CDLL) and Path(value._name or "").is_file():
            return file_digest(Path(value._name))
        if (array := _array(value)) is not None or self._is_own(type(value)):
            return array
        if callable(value) or type(value).__module__.startswith(("scipy.", "sklearn.")):
            explain()  # Such as an interpolator, whose public attributes may not be all that it was made from.
            return each(item for item in sorted(getattr(value, "__dict__", {}).items()) if item[0][0] != "_")
        return None

    def _function(self, function: FunctionType, label: str, explain: Explain) -> Any:
        """A library's function is known by its name, and by whatever it was made from."""
        code, namespace = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

        def enclosed(name: str, uses: set[Any]) -> list[str]:
            with suppress(ValueError):  # A cell may be empty.
                binding = _Binding(cells[name], "", cells[name].cell_contents)
                return self._follow(f"{name} in {label}", binding, uses, explain)
            return []

        if not self._is_own_namespace(namespace):
            if (wrapped := _wrapped(function)) is not None:
                return self._described(wrapped, label, explain)
            return [_name(function), [enclosed(name, {WHOLE}) for name in cells]]
        self._note_edit_since_import(namespace)
        found, labels = reads(code), []
        for (kind, name), uses in found.uses.items():
            if kind == "attribute" or name in _ANY_ATTRIBUTE:
                self._attributes.setdefault(name, set()).update(uses)
            if kind == "global":
                labels += self._follow_global(namespace, name, uses)
                if name in _ANY_GLOBAL:
                    self._members.append(_Members(label, namespace, namespace, explain, every=True))
            elif kind == "closure" and name in cells:
                labels += enclosed(name, uses)
        for statement in found.imports:
            self._add_modules(from_import(*statement, namespace.get("__package__") or ""))
        positional = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        for name, value in (*positional, *(function.__kwdefaults__ or {}).items()):
            labels.append(self._bind(f"the default of {name} in {label}", function, (name,), value, explain))
        if vars(function):
            self._members.append(_Members(label, function, vars(function), explain))
        return [self._described(code, label, explain), labels]

    def _module(self, module: ModuleType, label: str) -> str:
        namespace = vars(module)
        if self._is_own_namespace(namespace) and (namespace.get("__file__") or namespace.get("__path__")):
            if str(namespace.get("__file__") or ".py").endswith(".py"):
                self._note_edit_since_import(namespace)
                self._members.append(_Members(label, namespace, namespace, lambda: None))
            else:
                self._add_modules([module.__name__])
        return module.__name__

    def _class(self, kind: type, explain: Explain) -> list[str]:
        for base in kind.__mro__:
            if base not in self._classes and self._is_own(base):
                self._classes.add(base)
                self._members.append(_Members(base.__qualname__, base, vars(base), explain, self._is_adapter(kind)))
        return [base.__qualname__ for base in kind.__mro__]

    def _instance(self, value: Any, label: str, explain: Explain) -> list[str]:
        kind = type(value)
        attributes = dict(getattr(value, "__dict__", {}))
        for name, slot in (item for base in kind.__mro__[:-1] for item in vars(base).items()):
            if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
                attributes[name] = getattr(value, name)

        def constructed() -> None:
            self._constructed.update(kind.__mro__)
            explain()

        self._members.append(_Members(label, value, attributes, constructed, self._is_adapter(kind)))
        return self._class(kind, explain)

    def _add_definition(self, label: str, namespace: dict[str, Any], name: str) -> None:
        """Add the statements that made a global, and the names that they read."""
        label, path = f"the definition of {label}", Path(namespace.get("__file__") or "")
        if label in self.parts or not path.is_file():
            return
        statements = definitions(path, name)
        self.parts[label] = [ast.unparse(node) for node in statements if not imported_by(node, "_")]
        for statement in statements:
            self._add_modules(imported_by(statement, namespace.get("__package__") or ""))
            for node in ast.walk(statement):
                if isinstance(node, ast.Attribute):
                    self._attributes.setdefault(node.attr, set()).add(WHOLE)
                elif isinstance(node, ast.Name) and not node.id.startswith("__"):
                    self._follow_global(namespace, node.id, {WHOLE})

    def _add_modules(self, names: list[str]) -> None:
        """Those that may not have been imported yet, or are compiled, are known by their files."""
        self.parts |= {f"the module {name}": file_digest(path) for name, path in local_modules(names).items()}

    def _note_edit_since_import(self, namespace: dict[str, Any]) -> None:
        """This process still runs the old code, but its workers would import the new."""
        file, spec = namespace.get("__file__"), namespace.get("__spec__")
        label = f"the file of {namespace.get('__name__')} (reload it)"
        if spec and file and namespace["__name__"] != "__main__" and label not in self.parts and Path(file).is_file():
            digest = file_digest(Path(file))
            if _imported.setdefault(file, (spec, digest))[0] is not spec:
                _imported[file] = spec, digest
            self.parts[label] = "" if _imported[file][1] == digest else digest

    def _is_own_namespace(self, namespace: Mapping[str, Any]) -> bool:
        return namespace is self._home or _is_local_namespace(namespace)

    def _is_own_code(self, function: Any) -> bool:
        return self._is_own_namespace(_namespace_of(function))

    def _is_own(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        if module is None:  # Its code was run from a file or a string, without an import.
            return any(map(inspect.isfunction, vars(kind).values())) or kind.__module__ == self._home.get("__name__")
        return self._is_own_namespace(vars(module))

    def _is_adapter(self, kind: type) -> bool:
        """Whether it extends a library's class, whose code may then read any of its attributes."""
        plain = ("builtins", "abc", "typing", "types", "argparse")
        return any(not self._is_own(base) and base.__module__ not in plain for base in kind.__mro__)


def _namespace_of(function: Any) -> dict[str, Any]:
    """The globals of the function that is called in the end, or of the user's class of a callable object."""
    if (inner := function.func if isinstance(function, partial) else _wrapped(function)) is not None:
        return _namespace_of(inner)
    if inspect.ismethod(function) or inspect.isfunction(function):
        return getattr(function, "__globals__", {})
    namespace = getattr(sys.modules.get(type(function).__module__), "__dict__", {})
    return namespace if callable(function) and _is_local_namespace(namespace) else {}


def _is_local_namespace(namespace: Mapping[str, Any]) -> bool:
    """A notebook's has no file, and was never imported."""
    file = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    return is_local(file) if file else not namespace.get("__spec__")


def _wrapped(value: Any) -> Any:
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return getattr(value, "__dict__", {}).get("__wrapped__") if callable(value) else None


def _name(value: Any) -> str:
    named = inspect.isroutine(value) or isinstance(value, type | np.ufunc)
    return str(getattr(value, "__name__", "") if named else type(value).__name__)


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _reference(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _array(value: Any) -> Any:
    """The values and labels of an array or a table. None for anything else, and for what may be too large to read."""
    if isinstance(value, xr.Dataset | xr.DataArray):
        variables = {**value.coords.variables, **(value.variables if isinstance(value, xr.Dataset) else {"": value})}
        if value.nbytes > LARGEST_UNREAD or any(variable.chunks for variable in variables.values()):
            return None
        with suppress(OSError, ValueError, RuntimeError):  # Its file may have been closed.
            return [[repr((name, own.dims)), _array(own.to_numpy())] for name, own in variables.items()]
    if isinstance(value, pd.DataFrame):
        return [_array(value.index), *([repr(name), _array(column.to_numpy())] for name, column in value.items())]
    if isinstance(value, pd.Series):
        return _array(value.to_frame())
    if isinstance(value, pd.Index):
        return _array(value.to_numpy())
    if _is_instance(value, "torch", "Tensor"):
        with suppress(TypeError, RuntimeError):  # NumPy lacks some of its types and layouts.
            return _array(value.numpy(force=True))
    if not isinstance(value, np.ndarray) or (isinstance(value, np.memmap) and value.nbytes > LARGEST_UNREAD):
        return None
    if value.dtype.hasobject:
        content: Any = re.sub(r" at 0x\w+", "", repr(value.tolist())).encode()
    else:
        content = np.ascontiguousarray(np.ma.filled(value)).reshape(-1).view(np.uint8)
    return f"{value.dtype} {value.shape} {hashlib.sha256(content).hexdigest()}"

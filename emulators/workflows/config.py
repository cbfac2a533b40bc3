"""Configuration: checking a command's keys, and handing them to a function.

A command's keys are the dataclass that its `run` takes, and their defaults are in `conf/COMMAND.yaml`.
"""

import atexit
import gc
import glob
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from importlib import import_module
from inspect import signature
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from hydra.core.hydra_config import HydraConfig
from omegaconf import BooleanNode, DictConfig, FloatNode, IntegerNode, OmegaConf
from omegaconf.errors import OmegaConfBaseException, ValidationError

from emulators.data.names import as_list
from emulators.errors import EmulatorError, unknown
from emulators.workflows.keys import ModelChoice, Paths, Settings, Sources

T = TypeVar("T")

_CASTS: dict[type, Callable[[Any], Any]] = {
    int: IntegerNode().validate_and_convert,
    float: FloatNode().validate_and_convert,
    str: str,
    bool: BooleanNode().validate_and_convert,
    Path: lambda value: Path(str(value)).expanduser(),
}
"""In the order in which they are tried."""
_WORDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    Path: "a path",
    list: "a list such as [A,B]",
    dict: "a mapping such as {NAME:VALUE}",
    NoneType: "null",
}


def schema_of(command: str) -> type:
    """The class of a command's keys."""
    return get_type_hints(import_module(f"emulators.workflows.{command}").run)["keys"]


def keys_of(schema: Any, prefix: str = "") -> list[str]:
    """The name of every key, as the command line spells it."""
    return [
        key
        for name, kind in get_type_hints(schema).items()
        for key in (keys_of(kind, f"{prefix}{name}.") if is_dataclass(kind) else [prefix + name])
    ]


def typed(config: DictConfig, schema: type[T]) -> T:
    """Check a composed config against its schema. This also refuses keys added with `+` or in a user's file."""
    if missing := sorted(OmegaConf.missing_keys(config)):
        raise EmulatorError(f"Give a value for {' and '.join(missing)}, as in {missing[0]}=PATH.")
    if groups := [name for name in ("study", "sweep") if name in config]:
        raise EmulatorError(f"A {groups[0]} file must start with the line: # @package _global_")
    try:
        return as_keys(OmegaConf.to_container(config, resolve=True), schema)
    except OmegaConfBaseException as error:
        raise EmulatorError(f"Bad value for {error.full_key}: {str(error).splitlines()[0]}.") from error


def as_keys(values: Any, schema: type[T], prefix: str = "") -> T:
    """A dataclass of keys, from a dict that has a value for each."""
    kinds = get_type_hints(schema)
    if extra := [key for key in values if key not in kinds]:
        raise EmulatorError(unknown("key", f"{prefix}{extra[0]}", keys_of(schema, prefix)))
    if missing := [key for key in kinds if key not in values]:
        raise EmulatorError(f"Give a value for {prefix}{missing[0]}.")
    return schema(**{key: _converted(values[key], kind, prefix + key) for key, kind in kinds.items()})


def _converted(value: Any, kind: Any, key: str) -> Any:
    """`value` in one of the forms that its annotation allows. OmegaConf's own schemas take no union with a container.

    A value that has such a form keeps it. Otherwise 1e6 may become a count, and 2050 a name.
    """
    if kind is Any:
        return value
    members = get_args(kind) if isinstance(kind, UnionType) else [kind]
    forms = {dict if is_dataclass(form) else get_origin(form) or form: get_args(form) for form in members}
    if isinstance(value, dict) and dict in forms:
        if is_dataclass(kind):
            return as_keys(value, members[0], f"{key}.")
        return {str(name): _converted(item, forms[dict][1], f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list) and list in forms:
        return [_converted(item, forms[list][0], f"{key}[{i}]") for i, item in enumerate(value)]
    if type(value) in forms:
        return value
    if value == "" and Path in forms and NoneType in forms:  # As from an unset variable of the shell.
        return None
    if isinstance(value, float) and int in forms:
        if value.is_integer():
            return int(value)
    elif isinstance(value, str | int | float):
        for form in filter(forms.__contains__, _CASTS):
            with suppress(ValidationError):
                return _CASTS[form](value)
    wanted = ", or ".join(_WORDS[form] for form in forms)
    raise EmulatorError(f"Bad value for {key}: it must be {wanted}; not {value!r}.")


def given(names: Collection[str], *groups: object) -> dict[str, Any]:
    """Those of the named keys that are not null. A later group's key takes the place of an earlier one's."""
    return {key: value for group in groups for key, value in vars(group).items() if key in names and value is not None}


def with_keys(function: Callable[..., T], *groups: object) -> Callable[..., T]:
    """`function`, with each argument that a call leaves out taken from the key of its name, unless that is null."""
    names = list(signature(function).parameters)
    return lambda *first, **named: function(*first, **given(names[len(first) :], *groups) | named)


def overridden(*keys: str) -> str | None:
    """The first key on the command line that is one of these, or lies under one."""
    stated = (override.lstrip("+").partition("=")[0] for override in HydraConfig.get().overrides.task)
    return next((key for key in stated if key in keys or key.partition(".")[0] in keys), None)


def paths(source: Sources | Paths | None) -> Iterator[str]:
    """Every path of a source, which may hold lists and scenarios."""
    if isinstance(source, str):
        yield source
    elif source:
        for item in source.values() if isinstance(source, dict) else source:
            yield from paths(item)


def matching_paths(source: Paths | None) -> list[str]:
    """From paths or patterns. One that matches nothing stays, for its reader to refuse."""
    found = []
    for pattern in as_list(source):
        path = Path(pattern).expanduser()
        matches = [] if path.exists() else sorted(glob.glob(str(path)))  # noqa: PTH207
        found += matches or [str(path)]
    return found


def require_published(source: Sources | None) -> None:
    """The packaged studies read data that do not ship with the package, from this folder."""
    from emulators.data.grids.templates import as_pattern  # It imports pandas, which `--help` can do without.

    folder = os.environ.get("EMULATORS_DATA", "../shared/data")
    for path in paths(source):
        if path.startswith(f"{folder}/") and not Path(matching_paths(as_pattern(path))[0]).exists():
            raise EmulatorError(
                f"There is no {path}. Point EMULATORS_DATA at the folder of published data; see docs/configuration.md."
            )


def named_model(model: ModelChoice | None) -> tuple[str | None, Settings]:
    """A model's name, and the settings that differ from null, which stands for the model's own default."""
    stated = model if isinstance(model, dict) else {"name": model}
    settings = {key: value for key, value in stated.items() if value is not None}
    return settings.pop("name", None), settings


def imported(name: str) -> Callable[..., Any]:
    """`module:function`, with the module installed or in this folder; or `path/file.py:function`."""
    where, _, attribute = name.rpartition(":")
    if not where or not attribute:
        raise EmulatorError(f"{name} is not module:function, file.py:function, or a checkpoint (.safetensors).")
    path = Path(where).expanduser() if where.endswith(".py") else None
    if path and not path.is_file():
        raise EmulatorError(f"There is no file {path}.")
    # `launch` skips Python's last collection, which alone would flush a file that this module leaves open.
    atexit.unregister(gc.freeze)
    sys.path.insert(0, str(path.parent.resolve() if path else Path.cwd()))
    try:
        module = import_module(path.stem if path else where)
    except (Exception, SystemExit) as error:
        raise EmulatorError(f"Cannot import {where}: {type(error).__name__}: {error}") from error
    if path and Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
        raise EmulatorError(f"{path} has the name of a module that is already loaded. Rename it.")
    if not callable(function := getattr(module, attribute, None)):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise EmulatorError(unknown(f"function in {where} called", attribute, known))
    return function

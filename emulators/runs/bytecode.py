"""Reading a function's bytecode: what it does, and which names it reads."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

WHOLE, APPENDS = object(), object()
"""Uses of a value. Any other use is the constant key that it is subscripted with."""
_LOADS = dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), "global")
_LOADS |= dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), "closure")
_LOADS |= dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"), "attribute")


class Reads(NamedTuple):
    """All that a function and those inside it draw on."""

    uses: dict[tuple[str, str], set[Any]]
    """By the kind of name (global, closure or attribute), and the name."""
    imports: list[tuple[str, tuple[str, ...], int]]
    """Each one's module, names and level."""


def instructions(code: CodeType) -> list[Any]:
    """What it does, whatever its comments, its docstring, its local names and its place in a file."""
    steps = [
        (step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.arg)
        for step in _steps(code)
    ]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [arguments, code.co_names, code.co_freevars, code.co_exceptiontable, steps]


def reads(code: CodeType) -> Reads:
    """A name that is only counted up or assigned to is not read."""
    found = Reads({}, [])
    for own in _nested(code):
        steps = _steps(own)
        for i, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                found.imports.append((step.argval, steps[i - 1].argval or (), steps[i - 2].argval))
            elif (kind := _LOADS.get(step.opname)) and (use := _use(*steps[i + 1 : i + 3])) is not None:
                found.uses.setdefault((kind, step.argval), set()).add(use)
    return found


def _use(then: dis.Instruction, after: dis.Instruction | None = None) -> Any:
    """What the next two instructions do with a value, or None if they only write to it."""
    if then.opname == "LOAD_CONST" and after:
        if after.opname == "STORE_SUBSCR" or (after.opname, after.argrepr) == ("BINARY_OP", "+="):
            return None
        if after.opname == "BINARY_SUBSCR" and isinstance(then.argval, str):
            return then.argval
    if _LOADS.get(then.opname) == "attribute" and then.argval == "append":
        return APPENDS
    return WHOLE


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _nested(inner)

"""Errors and warnings for faults in what the package was given, and the checks and phrases that make them."""

import difflib
import os
import sys
import traceback
import warnings
from collections.abc import Iterable
from importlib import import_module
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")


class EmulatorError(Exception):
    """The base of every error that the user can mend. The commands print its message alone.

    Example:
        >>> try:
        ...     em.make_design({"a": (0, 1)}, 10, method="sobl")
        ... except em.EmulatorError as error:
        ...     print(error)
        There is no design method 'sobl'. Did you mean 'sobol'?
    """


class DataError(EmulatorError):
    """A table, file or name cannot be used as given.

    Example:
        >>> runs = pd.DataFrame({"depth": [1.0, 2.0, 3.0], "npp": [4.0, 5.0, 7.0]})
        >>> try:
        ...     em.read(runs, inputs=["detph"], outputs=["npp"])
        ... except em.DataError as error:
        ...     print(error)
        There is no ... 'detph'... Did you mean 'depth'?
    """


class CheckpointError(EmulatorError):
    """A file is not a whole checkpoint that this version can open.

    Example:
        >>> try:
        ...     em.load("absent.safetensors")
        ... except em.CheckpointError as error:
        ...     print("absent.safetensors" in str(error))
        True
    """


class EmulatorWarning(UserWarning):
    """The work went on, but left something out or stretched the emulator.

    Example:
        >>> import warnings
        >>> line = em.from_function(lambda x: x, {"a": (0, 1)})
        >>> with warnings.catch_warnings(record=True, action="always", category=em.EmulatorWarning) as caught:
        ...     match = em.history_match(line, {"name": ["y"], "value": [9], "sd": [0.1]}, 100)
        >>> print(caught[0].message)
        No candidate is plausible. ...
    """


def warn(message: str) -> None:
    """Warn, pointing at the caller's own line rather than at ours."""
    package = f"{Path(__file__).parent}{os.sep}"
    ours = [frame.f_code.co_filename.startswith(package) for frame, _ in traceback.walk_stack(sys._getframe())]
    warnings.warn(message, EmulatorWarning, stacklevel=len(ours) + 1 - ours[::-1].index(True))


def listing(items: Iterable[object], most: int = 8, total: int = 0) -> str:
    """Join items for a message, counting those past `most`. They may be only the first of a `total`."""
    words = [str(item) for item in items]
    unlisted = max(total, len(words)) - len(words[:most])
    rest = f" and {unlisted:,} more" if unlisted else ""
    return ", ".join(words[:most]) + rest


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the nearest one."""
    folded = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=0.5)
    if str(name) in ("True", "False"):
        hint = "YAML reads NO, ON, OFF and YES as true or false, so put such a name in quotes."
    elif nearest:
        hint = f"Did you mean {folded[nearest[0]]!r}?"
    else:
        hint = f"Choose from: {listing(folded.values(), 12)}."
    return f"There is no {kind} {name!r}. {hint}"


def optional(module: str, extra: str) -> ModuleType:
    """Import a library that comes with an extra, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise EmulatorError(f"This needs {module}. Install it with: pip install 'land-emulators[{extra}]'") from error


def check_choice(kind: str, value: object, options: Iterable[str]) -> None:
    options = list(options)
    if value not in options:
        raise EmulatorError(unknown(kind, value, options))


def check_type(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise EmulatorError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")
    return value


def check_count(name: str, value: object, least: int, most: int | None = None) -> int:
    """Return `value` as an integer in range. Whole floats pass, as people write 1e6."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, Integral) and int(value) >= least and (most is None or int(value) <= most):
        return int(value)
    span = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
    raise EmulatorError(f"{name} must be a whole number {span}, not {value!r}.")


def check_number(name: str, value: object, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise EmulatorError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}.")

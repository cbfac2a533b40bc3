"""Settings as plain JSON, so that a folder can tell whether they are the ones that it began with."""

import dis
import functools
import hashlib
import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.space import Space
from emulators.running.program import Launcher

CODE = "code of the simulator"


def described(value: Any) -> Any:
    """Arrays go by a digest of their values and coordinates, and functions by their names."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float | np.generic):
        number = np.asarray(value).item()
        return number if number == number else None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Space):
        return {
            one.name: {key: asdict(one)[key] for key in ("lower", "upper", "default", "scale", "kind")} for one in value
        }
    if isinstance(value, pd.Series | pd.DataFrame):
        value = value.to_xarray()
    if isinstance(value, xr.DataArray):
        return _digest(value.to_numpy(), *(index.to_numpy() for index in value.indexes.values()))
    if isinstance(value, Mapping):
        return {str(key): described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if isinstance(value, functools.partial):
        return [described(value.func), described(value.args), described(value.keywords)]
    if hasattr(value, "__array__"):
        return _digest(np.asarray(value.detach().cpu() if hasattr(value, "detach") else value))
    return getattr(value, "__qualname__", type(value).__qualname__)


def of_function(function: Any) -> dict[str, Any]:
    settings = {"simulator": described(function)}
    while isinstance(function, functools.partial):
        function = function.func
    own = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)
    if hasattr(own, "__code__"):
        text = repr(_instructions(own.__code__)) + "".join(map(repr, _bound(own)))
        settings[CODE] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return settings


def _bound(function: Any) -> list[Any]:
    """The numbers and words in its defaults and its closure, which tell apart functions made in a loop or a factory."""
    counters = {one.argval for one in dis.get_instructions(function.__code__) if one.opname == "STORE_DEREF"}
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # A cell may be empty.
            values += [] if name in counters else [cell.cell_contents]
    return [described(value) for value in values if isinstance(value, int | float | str | np.number)]


def _instructions(code: Any) -> Any:
    """What a function does, whatever its comments, its layout and its place in a file."""
    if inspect.iscode(code):
        return code.co_code, code.co_names, list(map(_instructions, code.co_consts))
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code


def of_program(launcher: Launcher) -> dict[str, Any]:
    """Paths count only by their last part, so that a study may be moved."""
    program, digest = launcher.program, hashlib.sha256()
    words = [word for word, _ in launcher.arguments]
    files = dict(launcher.files.sources) if launcher.files else {}
    for i, path in launcher.resolved.items():
        if Path(path).is_absolute() and (i or os.sep in words[i]):  # What is on the PATH belongs to the system.
            files[Path(str(i))] = Path(path).resolve()
        words[i] = Path(words[i]).name
    for name, source in sorted(files.items()):
        if source.is_file() and not source.is_symlink() and "__pycache__" not in name.parts:
            with source.open("rb") as file:
                digest.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    keys = ("output", "variables", "stdin", "env", "multipliers")
    settings = {key: described(getattr(program, key)) for key in keys}
    return {"simulator": words, **settings, CODE: digest.hexdigest()[:16]}


def of_module(module: Any) -> str:
    return _digest(*(tensor.cpu().numpy() for tensor in module.state_dict().values()))


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(array.shape).encode())
        if array.dtype.kind in "biuf":
            digest.update(np.where(np.isnan(array), np.nan, array).astype("<f8").tobytes())
        else:
            digest.update(
                repr((array.astype("M8[s]") if array.dtype.kind == "M" else array).astype(str).tolist()).encode()
            )
    return f"digest {digest.hexdigest()[:16]}"

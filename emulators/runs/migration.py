"""How a folder that has no fingerprint, as those of release 0.3.0, describes its simulator in `settings.json`.

Such a folder is checked in these terms once, and is then given a fingerprint.
"""

import dis
import hashlib
import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from emulators.runs.program import Launcher
from emulators.runs.records import BY_FILES, described, differences, digest_of

_CODE = "code of the simulator"
_WEIGHTS = "weights of the emulator"
_OF_A_PROGRAM = ("output", "variables", "stdin", "env", "multipliers")
KEYS = (_CODE, _WEIGHTS, *_OF_A_PROGRAM)
"""Besides `simulator`."""


def changes_in_settings(stored: Mapping[str, Any], simulator: Any, name: str) -> list[str]:
    """How the simulator differs from the one that the settings describe."""
    if not stored.keys() & {*KEYS} and stored.get("simulator") == name:
        return []
    now = _description(simulator)
    shared = [key for key in now if key in stored]
    changes = differences({key: stored[key] for key in shared}, {key: now[key] for key in shared})
    return [_CODE if change.startswith(_CODE) else change for change in changes]


def _description(simulator: Any) -> dict[str, Any]:
    if simulator is None:
        return {"simulator": BY_FILES}
    if isinstance(simulator, Launcher):
        return _of_program(simulator)
    if callable(simulator):
        return _of_function(simulator)
    weights = (tensor.cpu().numpy() for tensor in simulator.predictor.state_dict().values())
    return {"simulator": "an emulator", _WEIGHTS: digest_of(*weights)}


def _of_program(launcher: Launcher) -> dict[str, Any]:
    program, digest = launcher.program, hashlib.sha256()
    words = [word for word, _ in launcher.arguments]
    files = dict(launcher.files.places.sources.paths) if launcher.files else {}
    for i, path in launcher.resolved.items():
        if Path(path).is_absolute() and (i or os.sep in words[i]):  # What is on the PATH belongs to the system.
            files[Path(str(i))] = Path(path).resolve()
        words[i] = Path(words[i]).name
    for name, source in sorted(files.items()):
        if source.is_file() and not source.is_symlink() and "__pycache__" not in name.parts:
            with source.open("rb") as file:
                digest.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    settings = {key: described(getattr(program, key)) for key in _OF_A_PROGRAM}
    return {"simulator": words, **settings, _CODE: digest.hexdigest()[:16]}


def _of_function(function: Any) -> dict[str, Any]:
    """Its name, and a digest of its bytecode."""
    settings = {"simulator": described(function)}
    while isinstance(function, partial):
        function = function.func
    own = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)
    if hasattr(own, "__code__"):
        text = repr(_instructions(own.__code__)) + "".join(map(repr, _bound(own)))
        settings[_CODE] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return settings


def _bound(function: Any) -> list[Any]:
    """The numbers and words in its defaults and its closure, which tell apart functions made in a loop or a factory."""
    counters = {step.argval for step in dis.get_instructions(function.__code__) if step.opname == "STORE_DEREF"}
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

"""Loading a function of the user's own."""

import atexit
import gc
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from emulators.errors import EmulatorError, unknown


def imported(name: str) -> Callable[..., Any]:
    """`module:function`, with the module installed or in this folder; or `path/file.py:function`."""
    where, _, attribute = name.rpartition(":")
    if not where or not attribute:
        raise EmulatorError(f"{name} is not module:function, file.py:function, or a checkpoint (.safetensors).")
    path = Path(where).expanduser() if where.endswith(".py") else None
    if path and not path.is_file():
        raise EmulatorError(f"There is no file {path}.")
    # `jobs` skips Python's last collection, which alone would flush a file that this module leaves open.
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

"""The native export: a weights file, and the C and Fortran sources of the runtime that reads it."""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

from emulators.emulator import Emulator
from emulators.errors import EmulatorError
from emulators.export.checking import Run
from emulators.export.manifest import CheckNotRun
from emulators.export.weights import write_weights

WEIGHTS = "emulator.weights"
RUNTIME = Path(__file__).parent / "runtime"
FLAGS = ("-std=c99", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")
"""Those of `runtime/CMakeLists.txt`."""


def write(emulator: Emulator, folder: Path) -> None:
    for source in RUNTIME.iterdir():
        shutil.copyfile(source, folder / source.name)
    write_weights(emulator, folder / WEIGHTS)


def load(folder: Path) -> Run:
    return partial(run, folder)


def run(folder: Path, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and sd in the precision of `x`, from the folder's weights and the runtime built from its sources."""
    sources = tuple((name, (folder / name).read_bytes()) for name in sorted(one.name for one in RUNTIME.iterdir()))
    runtime = _built(os.environ.get("CC") or "cc", sources)
    model = ctypes.c_void_p()

    def checked(status: int) -> None:
        if status < 0:
            raise EmulatorError(f"The native runtime refused: {runtime.emulator_message(status).decode()}")

    checked(runtime.emulator_load(os.fsencode(folder / WEIGHTS), ctypes.byref(model)))
    try:
        x = np.ascontiguousarray(x)
        columns = runtime.emulator_column_count(model)
        mean, sd = np.empty((2, len(x), columns), x.dtype)
        predict = {"float64": runtime.emulator_predict, "float32": runtime.emulator_predict_float}[x.dtype.name]
        checked(predict(model, ctypes.c_size_t(len(x)), x.shape[1], x.ctypes, columns, mean.ctypes, sd.ctypes, None))
    finally:
        runtime.emulator_free(model)
    return mean, sd


@cache
def _built(compiler: str, sources: tuple[tuple[str, bytes], ...]) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="emulators-runtime-", ignore_cleanup_errors=True) as name:
        for file, contents in sources:
            Path(name, file).write_bytes(contents)
        units = [file for file, _ in sources if file.endswith(".c")]

        def build(*arguments: str) -> None:
            command = [*shlex.split(compiler), *FLAGS, "-fPIC", *arguments]
            subprocess.run(command, cwd=name, check=True, capture_output=True, text=True, errors="replace")

        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(partial(build, "-c"), units))
            build("-shared", *(f"{Path(unit).stem}.o" for unit in units), "-o", "runtime.so", "-lm")
            runtime = ctypes.CDLL(str(Path(name, "runtime.so")))
        except FileNotFoundError as error:
            raise CheckNotRun(f"there is no C compiler called {compiler}. Set CC to name one.") from error
        except subprocess.CalledProcessError as error:
            raise CheckNotRun(f"{compiler} could not build the runtime. {error.stderr.strip()[:600]}") from error
        except OSError as error:
            raise CheckNotRun(f"the runtime could not be built and loaded here: {error}") from error
    runtime.emulator_message.restype = ctypes.c_char_p
    return runtime

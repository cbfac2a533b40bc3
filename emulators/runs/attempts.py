"""One attempt at a run, of a function or a program, in a process group of its own."""

import fcntl
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import netCDF4  # noqa: F401  Loaded once here, and not in every run.
import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.types import Floats
from emulators.data.space import Space
from emulators.errors import DataError, EmulatorError, listing, unknown
from emulators.runs.outputs import Run, RunFailed, as_output, each_row
from emulators.runs.program import Launcher, ending
from emulators.runs.records import Records

if TYPE_CHECKING:
    from emulators.emulator import Emulator


@dataclass(frozen=True)
class Function:
    call: Callable[[Floats], Any]
    vectorised: bool

    def __call__(self, x: Floats, folder: Path | None = None) -> xr.Dataset:
        return as_output(each_row(self.call(x[None].copy()), 1)[0] if self.vectorised else self.call(x.copy()))

    def each(self, runs: Mapping[str, Floats]) -> Iterator[tuple[Run, str]]:
        """Each run, made in this process, and its traceback if it raised."""
        if self.vectorised and len(runs) > 1:
            start = time.perf_counter()
            try:
                rows = each_row(self.call(np.array(list(runs.values()))), len(runs))
            except Exception:
                pass  # Calling it row by row will find the runs that are to blame.
            else:
                seconds = (time.perf_counter() - start) / len(runs)
                for (member, x), row in zip(runs.items(), rows, strict=True):
                    run, trace = outcome(member, x, partial(as_output, row))
                    yield run._replace(seconds=seconds), trace
                return
        for member, x in runs.items():
            yield outcome(member, x, partial(self, x))


def outcome(member: str, x: Floats, simulate: Callable[[], xr.Dataset]) -> tuple[Run, str]:
    """Whatever the user's code raises is that run's failure, and does not end the study."""
    start, output, failure, trace = time.perf_counter(), None, "", ""
    try:
        output = simulate()
    except RunFailed as error:
        failure = str(error)
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = " ".join(str(error).split())[:300]
        failure = f"It raised {type(error).__name__} at line {place.lineno} of {Path(place.filename).name}"
        failure, trace = f"{failure}: {message}" if message else f"{failure}.", traceback.format_exc()
        if isinstance(error, TypeError) and place.filename == __file__:
            failure = f"It must take one array, with every parameter in the order of the space: {message}"
    return Run(member, x, output, failure, time.perf_counter() - start), trace


def predicting(emulator: "Emulator", space: Space) -> Function:
    """The emulator's mean. Inputs that the space leaves out stay at their defaults."""
    if strangers := [name for name in space.free if name not in emulator.space]:
        raise DataError(unknown("input of the emulator called", strangers[0], emulator.inputs))
    rest = {one.name: one.default for one in emulator.space if one.name not in space}
    if lacking := [name for name, default in rest.items() if default is None]:
        raise DataError(f"The space leaves out {listing(lacking)}, for which the emulator has no default.")
    return Function(lambda x: emulator.predict(pd.DataFrame(x, columns=space.names).assign(**rest)).mean, True)


GRACE_SECONDS = 3.0
"""Between SIGTERM and SIGKILL, so that mpirun can stop its ranks."""
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Attempts:
    simulate: Callable[[Floats, Path], xr.Dataset]
    records: Records
    time_limit: float | None

    def packed(self) -> bytes:
        try:
            return pickle.dumps((sys.path, cloudpickle.dumps(self)))
        except Exception as error:
            raise EmulatorError(
                f"The simulator cannot be sent to another process ({error}). Define it at the top of a module."
            ) from error

    @staticmethod
    def unpacked(packed: bytes) -> "Attempts":
        """On one thread, as OpenMP hangs after a fork once it has started others."""
        sys.path[:], content = pickle.loads(packed)
        before = {name: os.environ[name] for name in _THREADS if name in os.environ}
        os.environ.update(dict.fromkeys(_THREADS, "1"))
        attempts = pickle.loads(content)
        for name in _THREADS:
            del os.environ[name]
        os.environ.update(before)
        return attempts

    def make(self, member: str, x: Floats) -> None:
        """Leave a record of the run, unless it is cancelled. If a killed study left it in flight, wait for that."""
        with self._alone(member):
            if self.records.path(member).exists():
                return
            self.records.withdraw(member)
            self.records.note(member, "")
            start = time.perf_counter()
            status = self._watch(member, x)
            if not self.records.path(member).exists() and status != -signal.SIGTERM:
                late = f"It was stopped at the time limit of {self.time_limit or 0:g} s."
                failure = late if status is None else ending(status)
                self.records.save(Run(member, x, None, failure, time.perf_counter() - start))

    @contextmanager
    def _alone(self, member: str) -> Iterator[None]:
        """The forked run shares this lock, so it lasts for as long as either process does."""
        path = self.records.path(member)
        path.parent.mkdir(exist_ok=True)
        with path.with_name(f".{member}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _watch(self, member: str, x: Floats) -> int | None:
        """The exit status, or None at the time limit. Nothing that the run started is left behind."""
        child = multiprocessing.get_context("fork").Process(target=self._run, args=(member, x))
        child.start()
        assert child.pid is not None
        try:
            with suppress(OSError):  # The child does this too, and either may be first.
                os.setpgid(child.pid, child.pid)
            child.join(self.time_limit)
            return child.exitcode
        finally:
            with suppress(ProcessLookupError, PermissionError):
                if child.is_alive():
                    os.killpg(child.pid, signal.SIGTERM)
                    deadline = time.monotonic() + GRACE_SECONDS
                    while time.monotonic() < deadline:
                        child.is_alive()  # This reaps it.
                        os.killpg(child.pid, 0)
                        time.sleep(0.02)
                os.killpg(child.pid, signal.SIGKILL)
            child.join()

    def _run(self, member: str, x: Floats) -> None:
        os.setpgid(0, 0)
        for number in (signal.SIGTERM, signal.SIGUSR2, signal.SIGCONT):
            signal.signal(number, signal.SIG_DFL)
        with self.records.log(member).open("ab") as log, Path(os.devnull).open() as nothing:
            for file, stream in ((nothing, 0), (log, 1), (log, 2)):
                os.dup2(file.fileno(), stream)
        run, trace = outcome(member, x, partial(self.simulate, x, self.records.workplace(member)))
        if run.failure and isinstance(self.simulate, Launcher) and (last := _last_line(self.records.log(member))):
            run = run._replace(failure=f"{run.failure} Its log ends: {last}")
        self.records.save(run, trace)


def _last_line(path: Path) -> str:
    with path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - 2000))
        lines = log.read().decode(errors="replace").strip().splitlines()
    return "".join(filter(str.isprintable, lines[-1].strip()))[-200:] if lines else ""

"""Runs in other processes: local workers, or Slurm jobs through submitit, with a time limit on each attempt."""

import fcntl
import json
import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import cloudpickle
import xarray as xr

from emulators.core.files import atomic
from emulators.core.types import Floats
from emulators.errors import EmulatorError, check_choice, check_type, optional
from emulators.runs.function import outcome
from emulators.runs.outputs import Run
from emulators.runs.program import Launcher, ending
from emulators.runs.records import Records

GRACE_SECONDS = 3.0
"""Between SIGTERM and SIGKILL, so that mpirun can stop its ranks."""
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
POLL_SECONDS = 0.5
SPARE_MINUTES = 5
"""Added to the time limit, for the job to start and to record its run."""
_SUBMITIT_OPTIONS = ("name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node")
_OWN_FAULTS = {"TIMEOUT": "Its job ran out of time.", "OUT_OF_MEMORY": "Its job ran out of memory."}
# multiprocessing would run the user's script again in each worker, and would tie the workers' lives to it.
_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import emulators.runs.executors as it; it.serve()"


@dataclass(frozen=True)
class Attempts:
    """Makes each run in a forked process group of its own, which it stops at the time limit."""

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
        """Unpickle with one thread, as OpenMP hangs after a fork once it has started others."""
        import netCDF4  # noqa: F401  Loaded once here, and not in every run.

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


class Workers:
    """Local worker processes. If the study is killed, each finishes and records its run, and then ends."""

    def __init__(self, attempts: Attempts, count: int):
        self._packed, self._count = attempts.packed(), count
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}

    def make(self, runs: Mapping[str, Floats]) -> Iterator[str]:
        """Yield each member when its attempt is over."""
        queue = list(runs.items())[::-1]
        busy: dict[Connection, str] = {}
        new = [self._start() for _ in range(min(self._count, len(queue)) - len(self._processes))]
        try:
            for worker in new:
                worker.send(self._packed)
            while queue or busy:
                for worker in [worker for worker in self._processes if worker not in busy][: len(queue)]:
                    worker.send(queue[-1])
                    busy[worker] = queue.pop()[0]
                ready = wait(list(busy))
                for worker in [worker for worker in busy if worker in ready]:
                    if fault := worker.recv():
                        raise EmulatorError(f"A worker could not make {busy[worker]}. {fault}")
                    yield busy.pop(worker)
        except (EOFError, OSError) as error:
            raise EmulatorError("A worker process was killed. Finished runs are recorded.") from error

    def close(self) -> None:
        """Stops any run in flight, without a record."""
        for worker, process in self._processes.items():
            process.terminate()
            worker.close()
        for process in self._processes.values():
            process.wait()

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        self._processes[ours] = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _START, json.dumps(list(map(str, sys.path))), str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()
        return ours


def serve() -> None:
    """A local worker's main loop."""
    study = Connection(int(sys.argv[2]))
    del sys.argv[1:]
    os.register_at_fork(after_in_child=study.close)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with suppress(EOFError, ConnectionError):
        packed, attempts = study.recv(), None
        while True:
            run, fault = study.recv(), ""
            try:
                attempts = attempts or Attempts.unpacked(packed)
                attempts.make(*run)
            except Exception as error:
                fault = "".join(traceback.format_exception_only(error)).strip()
            study.send(fault)


class SlurmJobs:
    """A Slurm job for each run. Jobs go on when the study stops, and a resumed study waits for them."""

    def __init__(self, attempts: Attempts, count: int | None, options: Mapping[str, Any]):
        self._submitit = optional("submitit", "slurm")
        self._records = attempts.records
        self._packed = attempts.packed()
        self._count = count
        self._folder = self._records.folder / "jobs"
        options = {key.removeprefix("slurm_"): value for key, value in check_type("slurm", options, dict).items()}
        check_choice("cluster", cluster := options.pop("cluster", "slurm"), ("slurm", "local"))
        if "timeout_min" not in options and "time" not in options:
            if attempts.time_limit is None:
                raise EmulatorError("A Slurm job needs a length. Give time_limit in seconds, or slurm's timeout_min.")
            options["timeout_min"] = math.ceil(attempts.time_limit / 60) + SPARE_MINUTES
        named = {key if key in _SUBMITIT_OPTIONS else f"slurm_{key}": value for key, value in options.items()}
        try:
            self._executor = self._submitit.AutoExecutor(self._folder, cluster=cluster)
            self._executor.update_parameters(**{"name": "emulators"} | named)
        except RuntimeError as error:
            raise EmulatorError(f"Slurm is not to be found on this machine. {error}") from error
        except (NameError, ValueError, AssertionError) as error:
            raise EmulatorError(f"submitit refuses these options for Slurm. {error}") from error
        self._kind = self._submitit.SlurmJob if cluster == "slurm" else self._submitit.LocalJob

    def make(self, runs: Mapping[str, Floats]) -> Iterator[str]:
        """Yield each member when its job is over. One that an earlier study's job did not finish is sent again."""
        inherited = {member for member in runs if self._ticket(member).exists()}
        jobs = {member: self._kind(self._folder, self._ticket(member).read_text().strip()) for member in inherited}
        queue = [member for member in runs if member not in inherited]
        while queue or jobs:
            while queue and len(jobs) < (self._count or len(runs)):
                member = queue.pop(0)
                jobs[member] = self._submit(member, runs[member])
            time.sleep(POLL_SECONDS)
            for member in [member for member, job in jobs.items() if job.done()]:
                self._settle(jobs.pop(member), member, runs[member])
                if member in inherited and not self._records.path(member).exists():
                    inherited.remove(member)
                    queue.append(member)
                else:
                    yield member

    def close(self) -> None:
        """A place in the queue is worth keeping, so no job is cancelled."""

    def _ticket(self, member: str) -> Path:
        return self._folder / f"{member}.id"

    def _submit(self, member: str, x: Floats) -> Any:
        try:
            job = self._executor.submit(_make, self._packed, member, x)
        except self._submitit.core.utils.FailedJobError as error:
            raise EmulatorError(f"Slurm did not take the job for {member}. {error}") from error
        with atomic(self._ticket(member)) as scratch:
            scratch.write_text(f"{job.job_id}\n")
        return job

    def _settle(self, job: Any, member: str, x: Floats) -> None:
        """A run fails if it used up its job. A cancelled job or a lost node says nothing about its parameters."""
        if not self._records.path(member).exists():
            # submitit ends a job itself, just before Slurm would.
            warned = job.paths.result_pickle.exists() and "timed-out" in str(job.exception())
            if failure := _OWN_FAULTS.get("TIMEOUT" if warned else job.state):
                self._records.save(Run(member, x, None, failure, math.nan))
            self._records.note(member, f"\nJob {job.job_id} ended as {job.state}. See {job.paths.stderr}\n")
        self._ticket(member).unlink(missing_ok=True)


def _make(packed: bytes, member: str, x: Floats) -> None:
    Attempts.unpacked(packed).make(member, x)

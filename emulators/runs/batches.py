"""Batches of simulator runs: in this process, beside it, on Slurm, or by the user's own hand."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from emulators.core.files import PathLike
from emulators.core.locks import locked
from emulators.core.progress import progress
from emulators.core.types import Floats
from emulators.data.space import Space
from emulators.design.run_folders import member_names
from emulators.errors import EmulatorError, check_count, check_number, check_type, counted, listing
from emulators.runs import migration
from emulators.runs.executors import Attempts, SlurmJobs, Workers
from emulators.runs.fingerprint import Fingerprint, refuse_changes
from emulators.runs.function import Function, predicting
from emulators.runs.outputs import Run
from emulators.runs.program import Launcher, Program
from emulators.runs.records import FINGERPRINT, Records, described, differences

HOPELESS = 5
"""After this many runs, if all have failed, the fault is not in the parameters."""
MOST_WORKERS = 1024
MOST_SECONDS = 2e6


class Waiting(EmulatorError):
    """Raised when a study with no simulator needs runs. Make them, give them to `record_runs`, and call it again.

    Attributes:
        table: The runs that are due: `member`, and a column for each parameter.
        folder: Where to record them.
        batch: The number of their batch, from 1.

    Example:
        >>> try:
        ...     em.optimise(None, {"a": (0, 1), "b": (0, 1)}, budget=14, folder="search")
        ... except em.Waiting as waiting:
        ...     print(list(waiting.table), waiting.folder.name, waiting.batch)
        ['member', 'a', 'b'] search 1
    """

    def __init__(self, table: pd.DataFrame, folder: Path, batch: int):
        super().__init__(f"{folder} is waiting for {counted(len(table), 'run')}: {listing(table['member'], 5)}.")
        self.table, self.folder, self.batch = table, folder, batch


class Runner:
    """Runs a simulator in batches, within a `with` block.

    With a folder, calling `run` again from the start replays what is already there.

    Args:
        simulator: A function of an array, a `Program`, an `Emulator`; or None, to propose and record by files.
        settings: Whatever else must stay the same when a folder is resumed.
        folder: Where each run is recorded as it ends.
        workers: How many runs go on at once. By default one, or on Slurm the whole batch.
        time_limit: Seconds after which a run is stopped, and counts as failed.
        slurm: Options for submitit, such as `partition`. Each run is then a job.
        vectorised: The function takes (runs, parameters), and gives a result for each row.
        retry: Make the folder's failed runs again.
        accept_changes: Keep the folder's runs although the simulator has changed since it made them.
        prefix: The runs are PREFIX0001, PREFIX0002 and so on.
    """

    def __init__(
        self,
        simulator: Any,
        space: Space,
        settings: Mapping[str, Any] | None = None,
        *,
        folder: PathLike | None = None,
        workers: int | None = None,
        time_limit: float | None = None,
        slurm: Mapping[str, Any] | None = None,
        vectorised: bool = False,
        retry: bool = False,
        accept_changes: bool = False,
        prefix: str = "run",
    ):
        self._most = None if workers is None else check_count("workers", workers, 1, MOST_WORKERS)
        if time_limit is not None:
            check_number("time_limit, in seconds,", time_limit, 0.001, MOST_SECONDS)
        if folder is None and (simulator is None or slurm is not None):
            raise EmulatorError(f"{'Running by files' if simulator is None else 'Slurm'} needs a folder for the runs.")
        self.workers = self._most or 1
        self._apart = isinstance(simulator, Program) or self.workers > 1 or time_limit is not None or slurm is not None
        self._simulator, self._space, self._settings = simulator, space, settings or {}
        self._time_limit, self._slurm, self._vectorised, self._retry = time_limit, slurm, vectorised, retry
        self._folder = None if folder is None else Path(folder).expanduser().absolute()
        self._prefix, self._accept_changes = prefix, check_type("accept_changes", accept_changes, bool)
        self._fingerprint: Fingerprint | None = None
        self._records: Records | None = None
        self._executor: Workers | SlurmJobs | None = None
        self._switches = np.array([parameter.scale == "switch" for parameter in space])
        self._batches = 0
        self._past: list[Run] = []

    def __enter__(self) -> "Runner":
        with ExitStack() as stack:
            folder = self._folder
            if folder is None and self._apart:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            self._records = None if folder is None else Records(folder)
            self._simulate = self._prepared()
            if self._records is not None and self._apart and self._simulate is not None:
                self._executor = self._executor_of(Attempts(self._simulate, self._records, self._time_limit))
            if self._folder is not None:
                stack.enter_context(locked(self._folder, wait=False))
                self._fingerprint = self._begin(Records(self._folder))
                if self._fingerprint.reach and self._executor is None:
                    stack.callback(self._fingerprint.reach.note_state)
            if self._executor is not None:
                stack.callback(self._executor.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *raised: object) -> None:
        self._stack.close()

    def run(self, propose: Callable[[], Floats]) -> list[Run]:
        """The next batch, in order. `propose` gives its rows, and is not called if the folder has them."""
        batch = self._records.batch(self._batches + 1) if self._records else None
        if batch is None:
            x = np.asarray(propose(), dtype=np.float64).reshape(-1, len(self._space))
            members = member_names(len(x), self._prefix, len(self._past) + 1)
            if not (batch := dict(zip(members, np.where(self._switches, x.round(), x), strict=True))):
                return []
            if self._records:
                self._records.save_batch(self._batches + 1, batch)
        self._batches += 1
        done = self._recorded(batch)
        if due := {member: x for member, x in batch.items() if member not in done}:
            with progress("Running the simulator", len(batch)) as update:
                for run in self._make(due):
                    done[run.member] = run
                    update(len(done))
            if self._records and self._fingerprint and self._fingerprint.touched():
                self._check_again(self._records.folder)
        runs = [done[member] for member in batch]
        self._past += [run._replace(output=None) for run in runs]
        if len(self._past) >= HOPELESS and all(run.failure for run in self._past):
            first = self._past[0]
            log = self._records.log(first.member) if self._records and self._folder else None
            raise EmulatorError(
                f"All {len(self._past):,} runs have failed. {first.member}: {first.failure}"
                + (f" See {log}" if log and log.exists() else "")
                + "\nIf only some parameter values fail, give defaults that work, or narrower ranges."
            )
        return runs

    def _prepared(self) -> Launcher | Function | None:
        if "member" in self._space and (self._simulator is None or isinstance(self._simulator, Program)):
            raise EmulatorError("A parameter cannot be called 'member', which names the runs.")
        if self._simulator is None:
            return None
        if isinstance(self._simulator, Program):
            assert self._records is not None
            return self._simulator.prepared(self._space, self._records.workplace(""))
        if callable(self._simulator):
            return Function(self._simulator, self._vectorised)
        from emulators.emulator import Emulator

        if not isinstance(self._simulator, Emulator):
            raise EmulatorError(
                f"The simulator must be a function, a Program or an Emulator, not {type(self._simulator).__name__}."
            )
        self._apart = False
        return predicting(self._simulator, self._space)

    def _begin(self, records: Records) -> Fingerprint:
        """Start a study, or check that the folder holds this one, and that this simulator made its runs."""
        simulator = self._simulate if isinstance(self._simulate, Launcher) else self._simulator
        fingerprint, folder = Fingerprint.of(simulator), records.folder
        settings = described({"space": self._space, **self._settings})
        stored = records.resumed(settings, apart_from=("simulator", *migration.KEYS))
        known = stored is not None and (folder / FINGERPRINT).exists()
        if stored is None:
            changes = []
        elif not known:
            changes = migration.changes_in_settings(stored, simulator, fingerprint.name)
        elif changes := fingerprint.changes(folder):
            changes[:0] = differences({"simulator": stored.get("simulator")}, {"simulator": fingerprint.name})
        refuse_changes(changes, folder, self._accept_changes)
        if changes or not known:
            fingerprint.save(folder)
        if stored != (settings := {"simulator": fingerprint.name, **settings}):
            records.save_settings(settings)
        return fingerprint

    def _check_again(self, folder: Path) -> None:
        """A program may be rebuilt, or its files edited, while its study runs."""
        self._fingerprint = Fingerprint.of(self._simulate)
        if changes := self._fingerprint.changes(folder):
            refuse_changes(changes, folder, self._accept_changes)
            self._fingerprint.save(folder)

    def _executor_of(self, attempts: Attempts) -> Workers | SlurmJobs:
        return Workers(attempts, self.workers) if self._slurm is None else SlurmJobs(attempts, self._most, self._slurm)

    def _recorded(self, batch: Mapping[str, Floats]) -> dict[str, Run]:
        done = {}
        for member, x in batch.items():
            if self._records and (run := self._records.run(member, x)):
                if run.failure and self._retry:
                    self._records.withdraw(member)
                else:
                    done[member] = run
        return done

    def _make(self, due: Mapping[str, Floats]) -> Iterator[Run]:
        records = self._records
        if isinstance(self._simulate, Function) and self._executor is None:
            for run, trace in self._simulate.each(due):
                yield records.save(run, trace) if records else run
            return
        assert records is not None
        if self._executor is None:
            table = self._space.table(np.array(list(due.values())))
            table.insert(0, "member", list(due))
            raise Waiting(table, records.folder, self._batches)
        cancelled = []
        for member in self._executor.make(due):
            if made := records.run(member, due[member]):
                yield made
            else:
                cancelled.append(member)
        if cancelled:
            raise EmulatorError(
                f"Cancelled, or lost with its job: {listing(cancelled)}. See {records.log(cancelled[0])}. "
                "Resuming the study makes such runs again."
            )

"""Runs as Slurm jobs, through submitit. Jobs go on when the study stops, and a resumed study waits for them."""

import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from emulators.core.files import atomic
from emulators.core.types import Floats
from emulators.errors import EmulatorError, check_choice, check_type, optional
from emulators.runs.attempts import Attempts
from emulators.runs.outputs import Run

POLL_SECONDS = 0.5
SPARE_MINUTES = 5
"""Added to the time limit, for the job to start and to record its run."""
_COMMON = ("name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node")
_OWN_FAULTS = {"TIMEOUT": "Its job ran out of time.", "OUT_OF_MEMORY": "Its job ran out of memory."}


class Jobs:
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
        named = {key if key in _COMMON else f"slurm_{key}": value for key, value in options.items()}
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

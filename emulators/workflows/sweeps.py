"""Sweeps: the record of each job, in `job-N.json`, and keeping the results of different jobs and commands apart."""

import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from emulators.core import distributed
from emulators.core.files import publishing, read_json, write_json
from emulators.core.locks import locked
from emulators.errors import EmulatorError, counted

FORMAT = 1
SWEEP_FILE = "sweep.json"
UNFINISHED = "It has not finished: it is still running, or was stopped."
_MEND = "Run the sweep again, or name its checkpoints instead."
_FILE_ENDINGS = (".csv", ".htm", ".html", ".nc", ".parquet")
_running: ContextVar[tuple["Job", set[str]] | None] = ContextVar("job", default=None)
"""The sweep's job in this process, and the keys whose paths have its number already."""
MARKS = {
    "evaluate": "scores.csv",
    "importance": "importance.nc",
    "screen": "screening.csv",
    "optimise": "optimisation.nc",
    "calibrate": "posterior.nc",
    "project": "prior_sets.csv",
    "constrain": "constraint.nc",
}
"""A file that each command always writes, and no other does. The command's module lists them all as `FILES`."""


@dataclass
class Job:
    command: str
    number: int
    settings: dict[str, str]
    """Its values of the keys that are swept."""
    score: float | None = None
    fault: str | None = None
    checkpoints: dict[str, str] = field(default_factory=dict)
    """Each one's absolute path, and the checksum by which it is found again if a later run moves it."""

    @classmethod
    def of_hydra(cls, command: str, folder: Path) -> "Job":
        """The job that Hydra has set up."""
        hydra = HydraConfig.get()
        given = {word.lstrip("+").partition("=")[0]: word.partition("=")[2] for word in hydra.overrides.task}
        swept = read_json(folder / SWEEP_FILE, _MEND, FORMAT)["swept"]
        return cls(command, int(hydra.job.num), {key: given[key] for key in swept if key in given}, fault=UNFINISHED)

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set((self, set()))
        try:
            yield
        finally:
            _running.reset(token)

    def record(self, folder: Path) -> None:
        if distributed.launched().rank == 0:
            write_json({"format": FORMAT, **asdict(self)}, folder / f"job-{self.number}.json", ensure_ascii=True)

    @property
    def described(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items())

    def __str__(self) -> str:
        return f"Job {self.number}{f' ({self.described})' if self.settings else ''}: {self.fault or 'finished'}"


def own_path(config: DictConfig, key: str, default: str = "") -> None:
    """Fill in a path to write to. In a sweep, add the job's number, unless that path alone tells the jobs apart."""
    raw = OmegaConf.select(config, key) or default
    job, numbered = _running.get() or (None, set())
    if job and key not in numbered and list(job.settings) != [key]:
        numbered.add(key)
        path = Path(str(raw))
        is_file = key == "checkpoint" or path.suffix in _FILE_ENDINGS
        raw = str(path.with_stem(f"{path.stem}-{job.number}") if is_file else path / str(job.number))
    if key == "out":
        _refuse_others_results(str(HydraConfig.get().job.config_name), Path(str(raw)).expanduser())
    OmegaConf.update(config, key, raw)


def _refuse_others_results(command: str, out: Path) -> None:
    """One command's report would be left beside the other's tables."""
    own = "evaluate" if command == "train" else command
    if own not in MARKS:
        return
    for other, mark in MARKS.items():
        if other != own and (out / mark).is_file():
            raise EmulatorError(
                f"{out} holds the results of {other} ({mark}), and those of {command} would mix with them. "
                f"Give out= another folder, such as out={out / command}."
            )


def publishing_results(out: Path, files: Collection[str]) -> AbstractContextManager[Path]:
    """As `publishing`. If another command has filled `out` since this one began, its results are set aside too."""

    def of_others() -> Iterator[str]:
        for other, mark in MARKS.items():
            if mark not in files and (out / mark).is_file():
                yield from import_module(f"emulators.workflows.{other}").FILES

    return publishing(out, files, of_others)


def note_checkpoint(path: Path, draft: Path) -> None:
    """Record that the job, if this is one, publishes `draft` at `path`, where another may soon take its place."""
    from emulators.checkpoint.file import checksum

    if running := _running.get():
        running[0].checkpoints[str(path.absolute())] = checksum(draft)


class Sweep(Callback):
    """Hydra calls this in the process that starts a sweep. It only warns of a callback's errors, so those exit."""

    folder: ClassVar[Path | None] = None
    turn: ClassVar[ExitStack] = ExitStack()
    """Held until the sweep ends, as two in one folder would write the same records."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if distributed.launched().size > 1:
            raise SystemExit("Start a sweep once, not under torchrun or srun. Its launcher starts the processes.")
        hydra = config.hydra
        words = [
            *(f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()),
            *hydra.overrides.task,
        ]
        last = {override.key_or_group: override for override in OverridesParser.create().parse_overrides(words)}
        swept = [key for key, override in last.items() if override.is_sweep_override()]
        folder = Path(hydra.sweep.dir).absolute()
        try:
            # Not the folder's own lock, which a job takes to publish there.
            self.turn.enter_context(locked(folder, name=".sweep.lock", required=False))
            earlier = [path.name for path in _job_files(folder)]
            with publishing(folder, [SWEEP_FILE, "multirun.yaml", "optimization_results.yaml", *earlier]) as scratch:
                write_json({"format": FORMAT, "swept": swept}, scratch / SWEEP_FILE)
        except EmulatorError as error:
            raise SystemExit(str(error)) from error
        Sweep.folder = folder


def conclude(folder: Path, interruption: str | None) -> None:
    """Say how a sweep went. A failed job is a fault, and so is an `interruption`: the launcher gave up."""
    jobs = read_jobs(folder)
    failed = [job for job in jobs if job.fault]
    if len(failed) < len(jobs):
        hint = f" Rank them with: emulators compare {shlex.quote(shown(folder))}"
        done = f"\n{len(jobs) - len(failed)} of {counted(len(jobs), 'job')} finished."
        print(done + (hint if any(job.checkpoints for job in jobs) else ""))
    lines = [f"{len(failed)} of {counted(len(jobs), 'job')} failed.", *map(str, failed)] if failed else []
    if interruption:
        lines.append(interruption)
    if lines:
        raise EmulatorError("\n".join(lines))


def read_jobs(folder: Path) -> list[Job]:
    jobs = []
    for path in _job_files(folder):
        try:
            jobs.append(Job(**read_json(path, _MEND, FORMAT)))
        except TypeError as error:
            raise EmulatorError(f"{path} is not the record of a sweep's job.") from error
    return sorted(jobs, key=lambda job: job.number)


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _job_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("job-*.json") if re.fullmatch(r"job-\d+", path.stem)]

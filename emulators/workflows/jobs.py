"""Running one job of a command: alone, as one of several ranks, or in a sweep."""

import atexit
import gc
import io
import math
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from emulators.core import distributed
from emulators.errors import EmulatorError, EmulatorWarning
from emulators.workflows import sweeps

SHARED = ("train", "evaluate")
"""The commands whose work ranks share. Any other is left to rank 0."""
IDLE_SECONDS = 30


def run_job(command: str, config: DictConfig) -> float | None:
    """Returns the score that a sweep minimises. There, a failure is recorded rather than raised."""
    if (hydra := HydraConfig.get()).mode != RunMode.MULTIRUN:
        # Hydra would ignore it, and a job meant for Slurm would run on the login node.
        if idle := [word for word in hydra.overrides.hydra if re.match(r"\+*hydra[./](launcher|sweeper)", word)]:
            raise EmulatorError(f"{idle[0]} does nothing outside a sweep. Add -m, even for one job.")
        return _run(command, config)
    from joblib.externals.loky import BrokenProcessPool

    folder = Path(hydra.runtime.cwd, hydra.sweep.dir)
    job = sweeps.Job.of_hydra(command, folder)
    job.record(folder)  # As unfinished, in case it never ends.
    try:
        job = _worker().submit(_run_apart, job, config, _Setting.here()).result()
    except BrokenProcessPool:
        stop_worker()
        job.fault = "Its process was killed or crashed. It may have run out of memory."
    job.record(folder)
    if job.fault:
        print(job, flush=True)
    # Optuna ends a sweep at a NaN or an exception, but only steers clear of an infinite score.
    return math.inf if job.fault else job.score


@cache
def _worker() -> Any:
    """A process for the jobs, so that the sweep outlives one that is killed. It imports torch once for them all."""
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(max_workers=1, timeout=IDLE_SECONDS)


def stop_worker() -> None:
    if _worker.cache_info().currsize:
        _worker().shutdown(kill_workers=True)
        _worker.cache_clear()


@dataclass
class _Setting:
    """What Hydra has set up for a job in this process."""

    hydra: dict[str, Any]
    folder: Path
    environment: dict[str, str]

    @classmethod
    def here(cls) -> "_Setting":
        return cls(Singleton.get_state(), Path.cwd(), dict(os.environ))

    def adopt(self) -> None:
        setup_globals()
        Singleton.set_state(self.hydra)
        os.chdir(self.folder)
        os.environ.update(self.environment)


def _run_apart(job: sweeps.Job, config: DictConfig, setting: _Setting) -> sweeps.Job:
    setting.adopt()
    try:
        with job.running():
            job.score, job.fault = _run(job.command, config), None
        if job.score is not None and not math.isfinite(job.score):
            job.score, job.fault = None, f"Its validation score is {job.score}."
    except EmulatorError as error:
        job.fault = str(error)
    except SystemExit as error:
        job.fault = f"Its process was stopped, with status {error.code}."
    except Exception as error:
        traceback.print_exc()
        job.fault = f"It crashed with {type(error).__name__}: {error}"
    sys.stdout.flush()
    return job


@cache
def _collect_seldom() -> None:
    """Torch and Lightning make millions of objects. Collecting among them takes a second, and again at exit."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def _run(command: str, config: DictConfig) -> float | None:
    _collect_seldom()
    first = distributed.launched().rank == 0
    if not first and command not in SHARED:
        return None
    with _speaking(first), ExitStack() as stack:
        if command in SHARED:
            stack.enter_context(distributed.together())
            distributed.agree("keys", lambda: config)
        try:
            for key in ("out", "trainer.log_dir"):
                if OmegaConf.select(config, key):
                    sweeps.own_path(config, key, "")
            return import_module(f"emulators.workflows.{command}").run(config)
        except OmegaConfBaseException as error:
            raise EmulatorError(str(error).splitlines()[0]) from error


@contextmanager
def _speaking(aloud: bool) -> Iterator[None]:
    """Show our warnings as plain lines. Ranks past the first would only repeat what it says."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal that cannot show "R²" must not end a job.
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any) -> None:
        if category is EmulatorWarning:
            print(f"Warning: {message}", file=sys.stderr)
        else:
            usual(message, category, *rest)

    with (
        warnings.catch_warnings(action="always" if aloud else "ignore", category=EmulatorWarning),
        redirect_stdout(sys.stdout if aloud else io.StringIO()),
    ):
        warnings.showwarning = show  # type: ignore[assignment]
        yield

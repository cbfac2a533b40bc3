"""Running a command under Hydra: alone, as one of several ranks, or as the jobs of a sweep.

The command NAME is the module `workflows.NAME`, whose `run` takes its keys as `keys`. If the paths that it writes
depend on other keys, it also has `fill_paths(config)`. A fault of the user's ends it with a plain message.
"""

import atexit
import gc
import io
import math
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache
from importlib import import_module, resources
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from emulators.core import distributed
from emulators.errors import EmulatorError, EmulatorWarning, unknown
from emulators.workflows.config import keys_of, schema_of, typed
from emulators.workflows.sweeps import Job, Sweep, conclude, own_path

STUDY_COMMANDS = {
    "sea_breeze": "importance",
    "emergent": "constrain",
    "flux_sites": "calibrate",
    "clm5": "calibrate",
    "asmo_et": "optimise",
}
"""The packaged studies that `train` hands to another command."""
PLUGINS = {
    "hydra/launcher/joblib": "joblib",
    "hydra/launcher/submitit_local": "slurm",
    "hydra/launcher/submitit_slurm": "slurm",
    "hydra/sweeper/optuna": "optuna",
}
"""The extra that brings each."""
SHARED = ("train", "evaluate")
"""The commands whose work ranks share. Any other is left to rank 0."""
IDLE_SECONDS = 30


def launch(command: str, arguments: Sequence[str], conf: Path | None = None) -> None:
    """Run `command` with configs from `conf`, or else the installed ones. Exits non-zero on a user's fault."""
    with Sweep.turn:
        _launch(command, arguments, conf.resolve() if conf else Path(str(resources.files("emulators.conf"))))


def _launch(command: str, arguments: Sequence[str], conf: Path) -> None:
    if command == "train":
        command = next((own for name, own in STUDY_COMMANDS.items() if f"study={name}" in arguments), command)

    def task(config: DictConfig) -> float | None:
        try:
            return _run_job(command, config)
        except EmulatorError as error:  # Hydra would put a preamble before any exception but this.
            raise SystemExit(str(error)) from error

    argv = sys.argv
    fault = Sweep.folder = None
    os.environ["HYDRA_FULL_ERROR"] = "1"
    # Large tensors then get their memory in huge pages, as NumPy's arrays do, which saves a fifth of a large job.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        _refuse_shadowed(arguments, conf)
        _refuse_others_study(command, arguments, conf)
        arguments = _with_runs(arguments) if command == "compare" else _for_swept_models(arguments)
        # argparse wants the overrides side by side, wherever the user put the flags.
        words = sorted(map(_as_override, arguments), key=lambda word: "=" in word and word[0] != "-")
        sys.argv = [f"emulators {command}", *words]
        hydra.main(config_path=str(conf), config_name=command, version_base="1.3")(task)()
    except EmulatorError as error:
        fault = str(error)
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        fault = _explain(error, command)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if Sweep.folder is None:
            raise
        fault = f"The sweep's launcher or sweeper stopped with {type(error).__name__}: {error}"
    finally:
        sys.argv = argv
        _stop_worker()
    try:
        if Sweep.folder:
            conclude(Sweep.folder, fault)
    except EmulatorError as error:
        fault = str(error)
    if fault:
        sys.exit(fault)


def _for_swept_models(arguments: Sequence[str]) -> Sequence[str]:
    """Hydra would try the settings on the default model, before any job has chosen its own. Each job checks them."""
    if not any(re.match(r"model=[^{]*[,(]", word) for word in arguments):
        return arguments
    return [f"++{word}" if word.startswith("model.") else word for word in arguments]


def _with_runs(arguments: Sequence[str]) -> Sequence[str]:
    """`compare` takes paths as they are, before any flags, so that the shell can expand a pattern."""
    leading = list(takewhile(lambda word: word[:1] != "-", arguments))
    bare = [word for word in leading if "=" not in word or Path(word).exists()]
    rest = [word for word in arguments if word not in bare]
    return [f"runs=[{','.join(map(_quoted, bare))}]", *rest] if bare else arguments


def _as_override(argument: str) -> str:
    """Quote values that Hydra's grammar would reject, such as `wave==0` or a path with accents."""
    key, equals, value = argument.partition("=")
    if not equals and argument.endswith(".safetensors"):
        return f"checkpoint={_quoted(argument)}"
    if not equals or key.startswith("-") or (value.startswith(("'", '"', "{")) and key != "data.where"):
        return argument
    try:
        OverridesParser.create().parse_overrides([argument])
    except HydraException:
        if re.fullmatch(r"\[[^'\"]*\]", value):
            return f"{key}=[{','.join(_quoted(item.strip()) for item in value[1:-1].split(','))}]"
        return f"{key}={_quoted(value)}"
    return argument


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _refuse_shadowed(arguments: Sequence[str], conf: Path) -> None:
    """Hydra would take the packaged file, and say nothing."""
    words = [
        word for argument in arguments for word in (argument.split("=", 1) if argument.startswith("-") else [argument])
    ]
    for flag, folder in pairwise(words):
        if flag in ("--config-dir", "-cd") and Path(folder).resolve() != conf:
            for packaged in conf.rglob("*.yaml"):
                if (own := Path(folder, packaged.relative_to(conf))).exists():
                    raise EmulatorError(f"{own} has the name of a packaged config, so it would be ignored. Rename it.")


def _refuse_others_study(command: str, arguments: Sequence[str], conf: Path) -> None:
    """Its keys would be refused one by one, with no word of where they belong."""
    named = {name for word in arguments if word.startswith("study=") for name in word[len("study=") :].split(",")}
    for name in sorted(named & {path.stem for path in conf.glob("study/*.yaml")}):
        own = STUDY_COMMANDS.get(name, "train")
        if own != command and (own, command) not in (("train", "evaluate"), ("calibrate", "project")):
            raise EmulatorError(f"The study {name} is not for {command}. Run it with: emulators {own} study={name}")


def _explain(error: Exception, command: str) -> str:
    text = str(error)
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read {error.override!r}. Write KEY=VALUE, in quotes if it has spaces. Inside a list or dict, "
            """unusual text needs its own quotes: 'data.outputs=["a,b", c]'. A dict's keys cannot be quoted, so """
            "give one that has accents in a config file."
        )
    if isinstance(error, MissingConfigException) and (extra := PLUGINS.get(error.missing_cfg_file or "")):
        return f"{error.missing_cfg_file} is not installed. Install it with: pip install 'land-emulators[{extra}]'"
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return unknown(group, name, error.options)
    if found := re.match(r"Ambiguous value for argument '([^=]*)=(.*)'", text):
        return f"For a list, write '{found[1]}=[{found[2]}]'. To sweep over these values, add -m."
    if text.startswith("BasicSweeper does not support"):
        return "To search an interval, add hydra/sweeper=optuna. A grid takes values, as in model.depth=2,3."
    if found := re.match(r"Could not override '([^']*)'", text):
        keys = [*keys_of(schema_of(command)), *(["study", "sweep"] if command in ("train", "evaluate") else [])]
        if found[1].startswith("model."):
            return f"This model has no setting {found[1]!r}. Add --help to this command to list its settings."
        if found[1].startswith("emulators.") and found[1].count(".") > 1:
            return f"The study does not set {found[1]}. If that is spelt as you mean, add it with +{found[1]}=VALUE."
        if found[1].rpartition(".")[0] in keys:
            parent, _, name = found[1].rpartition(".")
            return f"Set {parent} as a whole, as in '{parent}={{{name}:VALUE}}'."
        return unknown("key", found[1], keys)
    return f"{text}: {error.__cause__}" if error.__cause__ else text


def _run_job(command: str, config: DictConfig) -> float | None:
    """Returns the score that a sweep minimises. There, a failure is recorded rather than raised."""
    if (hydra := HydraConfig.get()).mode != RunMode.MULTIRUN:
        # Hydra would ignore it, and a job meant for Slurm would run on the login node.
        if idle := [word for word in hydra.overrides.hydra if re.match(r"\+*hydra[./](launcher|sweeper)", word)]:
            raise EmulatorError(f"{idle[0]} does nothing outside a sweep. Add -m, even for one job.")
        return _run(command, config)
    from joblib.externals.loky import BrokenProcessPool

    folder = Path(hydra.runtime.cwd, hydra.sweep.dir)
    job = Job.of_hydra(command, folder)
    job.record(folder)  # As unfinished, in case it never ends.
    try:
        job = _worker().submit(_run_apart, job, config, Singleton.get_state(), Path.cwd(), dict(os.environ)).result()
    except BrokenProcessPool:
        _stop_worker()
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


def _stop_worker() -> None:
    if _worker.cache_info().currsize:
        _worker().shutdown(kill_workers=True)
        _worker.cache_clear()


def _run_apart(job: Job, config: DictConfig, state: dict[str, Any], folder: Path, environment: dict[str, str]) -> Job:
    """In the worker, which first takes on what Hydra has set up for the job."""
    setup_globals()
    Singleton.set_state(state)
    os.chdir(folder)
    os.environ.update(environment)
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
                    own_path(config, key)
            module = import_module(f"emulators.workflows.{command}")
            if hasattr(module, "fill_paths"):
                module.fill_paths(config)
            return module.run(typed(config, schema_of(command)))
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

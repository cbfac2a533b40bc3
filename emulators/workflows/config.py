"""The keys that commands share: their types, and their values in the forms that users write."""

import atexit
import gc
import glob
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from emulators.errors import EmulatorError, unknown


@dataclass
class SensitivityKeys:
    methods: Any
    outputs: Any
    space: Any
    samples: int | None
    second_order: bool
    groups: Any
    fast_samples: int | None
    filter_samples: int
    nroy_samples: int
    top: int


Config = TypeVar("Config")


@dataclass
class RunsKeys:
    """The arguments of `read`."""

    path: Any
    inputs: Any
    outputs: Any
    space: Any
    key: str | None
    where: str | None
    units: dict[str, str] | None
    keep_extremes: bool
    periods: Any


@dataclass
class WeightedRunsKeys(RunsKeys):
    weights: Any


@dataclass
class DataKeys(WeightedRunsKeys):
    grid: bool | None
    stream: bool
    scratch: str | None
    rename: dict[str, str] | None
    disturbed: Any
    initial_year: int | None
    biome: str | None
    split: str | None
    synthetic_runs: int
    synthetic_cells: int


@dataclass
class SplitKeys:
    validation: float
    test: float
    held_out_scenarios: Any
    seed: int


@dataclass
class TrainerKeys:
    log: bool
    log_dir: str | None
    tensorboard: bool
    resume: bool


@dataclass
class ValidationKeys:
    folds: int | None
    shuffle: bool


@dataclass
class AnalysisKeys:
    candidates: Any
    confidence: float | None
    cutoff: float | None
    nth: int | None
    conflicts: bool
    space: Any
    keep: int | None
    next_wave: int
    periods: Any


@dataclass
class ObservedKeys:
    sd: Any
    discrepancy: Any


@dataclass
class ShapleyKeys:
    rows: Any
    background: Any
    groups: Any
    method: str
    outputs: Any
    correlation: float
    exact_up_to: int
    permutations: int


@dataclass
class FailuresKeys:
    explain: bool
    collapsed: str | None
    where: str | None


@dataclass
class LearnKeys:
    stages: dict[str, str] | None
    projected: int
    inputs: Any
    bands: Any
    projection: str | None
    candidates: Any


@dataclass
class StudyKeys:
    """`train` and `evaluate` share their keys, so that one study file serves both."""

    data: DataKeys
    model: Any
    trainer: TrainerKeys
    split: SplitKeys
    validation: ValidationKeys
    analysis: AnalysisKeys
    shapley: ShapleyKeys
    learn: LearnKeys
    failures: FailuresKeys
    sensitivity: SensitivityKeys
    transforms: dict[str, str | None] | None
    bounds: dict[str, Any] | None
    components: Any
    tune: Any
    derived: Any
    emulators: dict[str, Any] | None
    checkpoint: str | None
    observations: Any
    observed: ObservedKeys
    observation_covariance: Any
    limits: str | None
    out: str | None
    title: str | None
    device: str
    seed: int

    @property
    def rule(self) -> dict[str, Any]:
        """The options of every call that judges candidates."""
        keys = {key: getattr(self.analysis, key) for key in ("confidence", "cutoff", "nth", "space")}
        return keys | {"observation_covariance": self.observation_covariance}


@dataclass
class RowsKeys:
    path: Any
    grid: bool | None
    where: str | None
    units: dict[str, str] | None
    rename: dict[str, str] | None
    disturbed: Any
    initial_year: int | None


@dataclass
class PredictKeys:
    checkpoint: str
    data: RowsKeys
    derived: Any
    out: str
    layout: str
    device: str


@dataclass
class InspectKeys:
    checkpoint: str
    json: bool


SCHEMAS = {"train": StudyKeys, "evaluate": StudyKeys, "predict": PredictKeys, "inspect": InspectKeys}


def schema_of(command: str) -> type:
    """Any other command has its keys in its own module, as `design.DesignKeys`."""
    return SCHEMAS.get(command) or getattr(import_module(f"emulators.workflows.{command}"), f"{command.title()}Keys")


def typed(config: DictConfig, schema: type[Config]) -> Config:
    """Check a composed config against its schema. This also refuses keys added with `+` or in a user's file."""
    if missing := sorted(OmegaConf.missing_keys(config)):
        raise EmulatorError(f"Give a value for {' and '.join(missing)}, as in {missing[0]}=PATH.")
    try:
        return OmegaConf.to_object(OmegaConf.merge(schema, OmegaConf.to_container(config, resolve=True)))  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        if error.full_key in ("study", "sweep"):
            raise EmulatorError(f"A {error.full_key} file must start with the line: # @package _global_") from error
        if isinstance(error, KeyError):
            raise EmulatorError(unknown("key", error.full_key, keys_of(schema))) from error
        raise EmulatorError(f"Bad value for {error.full_key}: {str(error).splitlines()[0]}.") from error


def overridden(*keys: str) -> str | None:
    """The first key on the command line that is one of these, or lies under one."""
    given = (override.lstrip("+").partition("=")[0] for override in HydraConfig.get().overrides.task)
    return next((key for key in given if key in keys or key.partition(".")[0] in keys), None)


def require_published(config: DictConfig, path: object) -> None:
    """A packaged study reads data that do not ship with the package."""
    published = "EMULATORS_DATA" in str(OmegaConf.to_container(config))
    if published and isinstance(path, str | Path) and not Path(path).expanduser().exists():
        raise EmulatorError(
            f"There is no {path}. Point EMULATORS_DATA at the folder of published data; see docs/configuration.md."
        )


def keys_of(schema: type) -> list[str]:
    return [
        key
        for name, kind in get_type_hints(schema).items()
        for key in ([f"{name}.{inner}" for inner in keys_of(kind)] if hasattr(kind, "__dataclass_fields__") else [name])
    ]


def as_text(value: Any) -> Any:
    """YAML reads a file or a scenario called 2050 as a number."""
    if isinstance(value, dict):
        return {str(key): as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_text(item) for item in value]
    return None if value is None else str(value)


def as_texts(value: Any) -> list[str]:
    """From null, one item or a list."""
    if value is None:
        return []
    return [str(item) for item in (value if isinstance(value, list) else [value])]


def as_source(value: Any) -> Any:
    """A file's name as text. Contents that are written out in its place keep their numbers."""
    return value if isinstance(value, dict) else as_text(value)


def paths(source: Any) -> Iterator[str]:
    """Every path of a source, which may hold lists and scenarios."""
    if isinstance(source, dict | list):
        for item in source.values() if isinstance(source, dict) else source:
            yield from paths(item)
    else:
        yield str(source)


def matching_paths(source: Any) -> list[str]:
    """From paths or patterns. One that matches nothing stays, for its reader to refuse."""
    found = []
    for given in paths(source):
        path = Path(given).expanduser()
        matches = [] if path.exists() else sorted(glob.glob(str(path)))  # noqa: PTH207
        found += matches or [str(path)]
    return found


def named_model(model: Any) -> tuple[str | None, dict[str, Any]]:
    """A model's name, and the settings that differ from null, which stands for the model's own default."""
    given = model if isinstance(model, dict) else {"name": model}
    settings = {key: value for key, value in given.items() if value is not None}
    return settings.pop("name", None), settings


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

"""The keys that each command takes, and their types. Defaults and their meanings are in conf/."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from emulators.errors import EmulatorError, unknown
from emulators.workflows.sensitivity_keys import Sensitivity

Config = TypeVar("Config")


@dataclass
class Runs:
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
class WeightedRuns(Runs):
    weights: Any


@dataclass
class Data(WeightedRuns):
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
class Split:
    validation: float
    test: float
    held_out_scenarios: Any
    seed: int


@dataclass
class Trainer:
    log: bool
    log_dir: str | None
    tensorboard: bool
    resume: bool


@dataclass
class Validation:
    folds: int | None
    shuffle: bool


@dataclass
class Analysis:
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
class Observed:
    sd: Any
    discrepancy: Any


@dataclass
class Shapley:
    rows: Any
    background: Any
    groups: Any
    method: str
    outputs: Any
    correlation: float
    exact_up_to: int
    permutations: int


@dataclass
class Failures:
    explain: bool
    collapsed: str | None
    where: str | None


@dataclass
class Learn:
    stages: dict[str, str] | None
    projected: int
    inputs: Any
    projection: str | None
    candidates: Any


@dataclass
class Study:
    """`train` and `evaluate` share their keys, so that one study file serves both."""

    data: Data
    model: Any
    trainer: Trainer
    split: Split
    validation: Validation
    analysis: Analysis
    shapley: Shapley
    learn: Learn
    failures: Failures
    sensitivity: Sensitivity
    transforms: dict[str, str | None] | None
    bounds: dict[str, Any] | None
    components: Any
    tune: Any
    derived: Any
    emulators: dict[str, Any] | None
    checkpoint: str | None
    observations: Any
    observed: Observed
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
class Rows:
    path: Any
    grid: bool | None
    where: str | None
    units: dict[str, str] | None
    rename: dict[str, str] | None
    disturbed: Any
    initial_year: int | None


@dataclass
class Predict:
    checkpoint: str
    data: Rows
    derived: Any
    out: str
    layout: str
    device: str


@dataclass
class Inspect:
    checkpoint: str
    json: bool


SCHEMAS = {"train": Study, "evaluate": Study, "predict": Predict, "inspect": Inspect}


def schema_of(command: str) -> type:
    """Any other command has its keys in a light module of its own, as `design_keys.Design`."""
    return SCHEMAS.get(command) or getattr(import_module(f"emulators.workflows.{command}_keys"), command.title())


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

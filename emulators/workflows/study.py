"""What `train` and `evaluate` share: their keys, a study's several emulators, and its synthetic files."""

import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from emulators.core.files import publishing
from emulators.core.folders import write_netcdf
from emulators.errors import EmulatorError, check_choice
from emulators.workflows.config import as_keys, overridden
from emulators.workflows.keys import (
    CountOrRows,
    Matrix,
    ModelChoice,
    Names,
    ObservedKeys,
    Ranges,
    RolloutKeys,
    RunFolderKeys,
    Settings,
    Sources,
    WeightedRunsKeys,
)
from emulators.workflows.saving import write_csv

SYNTHETIC_FILES = ("ensemble.csv", "parameters.csv", "observations.csv")
STATE_KEYS = ("state", "lags", "running_means", "horizon")
OWN_KEYS = ("outputs", "model", "transforms", "bounds", "budgets", "components", "tune", "derived", *STATE_KEYS)
"""What each of a study's emulators may set for itself."""


@dataclass
class DataKeys(WeightedRunsKeys):
    grid: bool | None
    stream: bool
    scratch: str | None
    rename: dict[str, str] | None
    disturbed: int | str | None
    initial_year: int | None
    biome: str | None
    split: str | None
    synthetic_runs: int
    synthetic_cells: int


@dataclass
class TrainerKeys:
    log: bool
    log_dir: str | None
    tensorboard: bool
    resume: bool


@dataclass
class SplitKeys:
    validation: float | None
    test: float | None
    held_out_scenarios: Names | None
    seed: int


@dataclass
class ValidationKeys:
    folds: int | None
    shuffle: bool


@dataclass
class AnalysisKeys:
    candidates: CountOrRows
    confidence: float | None
    cutoff: float | None
    nth: int | None
    conflicts: bool
    space: Ranges | None
    keep: int | None
    next_wave: int
    periods: int | list[list[int]] | dict[str, list[int]]
    weights: str | None
    resolution: float | list[float] | None


@dataclass
class ShapleyKeys:
    rows: bool | CountOrRows | None
    background: CountOrRows
    groups: str | dict[str, Names] | None
    method: str
    outputs: Names | None
    correlation: float
    exact_up_to: int
    permutations: int


@dataclass
class LearnKeys:
    stages: dict[str, str] | None
    projected: int
    inputs: Names | None
    bands: bool | Names | None
    projection: str | None
    candidates: Names | dict[str, float | None] | None


@dataclass
class FailuresKeys:
    explain: bool
    collapsed: str | None
    where: str | None


@dataclass
class SensitivityKeys:
    methods: Names | None
    outputs: Names | None
    space: Ranges | None
    samples: int | None
    second_order: bool
    groups: str | dict[str, Names] | None
    fast_samples: int | None
    filter_samples: int
    nroy_samples: int
    top: int


@dataclass
class FreeKeys:
    """The arguments of `free`."""

    inputs: Names | None
    by: str | dict[str, Settings] | None
    labels: list[int | float | str] | None


@dataclass
class NextWaveKeys(RunFolderKeys):
    folder: str | None


@dataclass
class StudyKeys:
    """`train` and `evaluate` share their keys, so that one study file serves both."""

    data: DataKeys
    model: ModelChoice | None
    trainer: TrainerKeys
    split: SplitKeys
    validation: ValidationKeys
    analysis: AnalysisKeys
    shapley: ShapleyKeys
    learn: LearnKeys
    failures: FailuresKeys
    sensitivity: SensitivityKeys
    rollout: RolloutKeys
    free: FreeKeys
    runs: NextWaveKeys
    transforms: dict[str, str | None] | None
    bounds: dict[str, list[int | float | None] | None] | None
    budgets: str | list[str] | None
    state: Names | None
    lags: dict[str, int | list[int]] | None
    running_means: dict[str, int | list[int]] | None
    horizon: int | None
    components: int | dict[str, int | None] | None
    tune: bool | int | Settings | None
    derived: Settings | None
    emulators: dict[str, Settings | None] | None
    checkpoint: str | None
    observations: Sources | None
    observed: ObservedKeys
    observation_covariance: Matrix | None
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


def each_emulator(study: StudyKeys) -> dict[str, StudyKeys]:
    """A study of one emulator for each of `study.emulators`, with a checkpoint and a folder of its own."""
    if study.emulators is None:
        return {"": study}
    entries = {name: entry for name, entry in study.emulators.items() if entry is not None}
    if not entries:
        raise EmulatorError("The study is left with no emulators.")
    checkpoint = Path(str(study.checkpoint))
    studies = {}
    for name, entry in entries.items():
        if not re.fullmatch(r"\w[\w-]*", name) or name in ("synthetic", "earlier"):
            raise EmulatorError(f"Each of emulators needs a name that can be a new folder's, and {name!r} cannot.")
        for key in entry:
            check_choice(f"setting of emulators.{name} called", key, OWN_KEYS)
        own = replace(
            study,
            **{key: value for key, value in entry.items() if key != "outputs"},
            data=replace(study.data, outputs=entry.get("outputs", study.data.outputs)),
            emulators=None,
            checkpoint=str(checkpoint.with_stem(f"{checkpoint.stem}-{name}")),
            out=study.out and str(Path(study.out, name)),
            title=study.title and f"{study.title}: {name}",
        )
        studies[name] = as_keys(asdict(own), StudyKeys, f"emulators.{name}.")
    for key in OWN_KEYS:
        stated = overridden("data.outputs" if key == "outputs" else key)
        if stated and all(key in entry for entry in entries.values()):
            raise EmulatorError(
                f"Each emulator of this study has its own {key}, so {stated} would be ignored. "
                f"Set emulators.NAME.{key}, where NAME is one of {', '.join(entries)}."
            )
    return studies


def make_synthetic_files(study: StudyKeys) -> None:
    """Run the built-in land model, and write its files to `out/synthetic`, where a study reads them as any others."""
    folder = Path(study.out or "results", "synthetic").expanduser()
    if study.data.synthetic_runs:
        from emulators.design.space_filling import latin_hypercube
        from emulators.simulators.demo import synthetic_study
        from emulators.simulators.land import SPACE

        ensemble, observations = synthetic_study(latin_hypercube(SPACE, study.data.synthetic_runs, study.seed))
        with publishing(folder, SYNTHETIC_FILES) as scratch:
            for name, frame in zip(SYNTHETIC_FILES, (ensemble, SPACE.to_frame(), observations), strict=True):
                write_csv(frame, scratch / name)
    if study.data.synthetic_cells:
        from emulators.simulators.scenarios import forest_runs

        runs = {f"{name}.nc": run for name, run in forest_runs(study.data.synthetic_cells).items()}
        with publishing(folder, runs) as scratch:
            for name, run in runs.items():
                write_netcdf(run, scratch / name)

"""`emulators evaluate`: test on other runs, history-match, and write the results and the report."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from emulators.data.ensemble import Ensemble
from emulators.data.observations import Observations
from emulators.data.sources import read_table
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, EmulatorWarning, listing
from emulators.fitting import describe_failures
from emulators.matching.history import history_match, within_limits
from emulators.storage import load
from emulators.validation.methods import holdout, is_unseen
from emulators.validation.scores import SCORES
from emulators.workflows.config import Study, typed
from emulators.workflows.saving import publishing, write_csv, write_netcdf
from emulators.workflows.study import make_synthetic_files, own_path, read_runs

CSV_POINTS = 10_000
FILES = (
    *("report.html", "scores.csv", "checks.csv", "ruled_out.csv", "nroy_sample.csv", "verdicts.csv"),
    *(f"{name}.nc" for name in ("leave_one_out", "held_back", "k_fold", "holdout", "history_match", "within_limits")),
)
_TRAINING_KEYS = ("model", "trainer", "validation", "transforms", "bounds", "data.inputs", "data.space")


def run(config: DictConfig) -> None:
    for override in HydraConfig.get().overrides.task:
        key = override.lstrip("+").partition("=")[0]
        if key in _TRAINING_KEYS or key.partition(".")[0] in _TRAINING_KEYS:
            hint = " To draw candidates from other ranges, use analysis.space." if key == "data.space" else ""
            raise EmulatorError(f"{key} applies to training. evaluate takes the emulator from the checkpoint.{hint}")
    own_path(config, "out", "results")
    study = typed(config, Study)
    if not study.checkpoint:
        raise EmulatorError("Give the trained emulator as checkpoint=PATH.")
    emulator = load(study.checkpoint, study.device)
    if study.data.synthetic_runs:
        make_synthetic_files(study)
    with noting() as notes:
        observations, limits = read_targets(study)
        test = _read_test_runs(study, emulator) if study.data.path else None
    evaluate(study, emulator, observations, limits, test, notes)


def _read_test_runs(study: Study, emulator: Emulator) -> Ensemble | None:
    outputs = study.data.outputs
    if outputs is None:
        paths = study.data.path if isinstance(study.data.path, list) else [study.data.path]
        columns = {name for path in paths for name in read_table(str(path), along=emulator.inputs).names}
        outputs = [name for name in emulator.outputs if name in columns] or emulator.outputs
    test = read_runs(study.data, inputs=emulator.inputs, outputs=outputs, space=None)
    if is_unseen(emulator, test).any():
        return test
    print("The emulator was trained on all the runs in data.path, so it is scored by cross-validation alone.")
    return None


def read_targets(study: Study) -> tuple[Observations | None, Observations | None]:
    """The observations to match, and the limits to test the mean against."""
    observations = Observations.read(study.observations) if study.observations else None
    if study.limits:
        return observations, Observations.read(study.limits)
    return observations, observations if observations and observations.has_limits else None


@contextmanager
def noting() -> Iterator[list[str]]:
    """Show warnings as usual, once each, and collect ours for the report."""
    notes: list[str] = []
    show = warnings.showwarning

    def note(message: Warning | str, category: type[Warning], *rest: object) -> None:
        if str(message) not in notes:
            show(message, category, *rest)  # type: ignore[arg-type]
            notes.extend([str(message)] if category is EmulatorWarning else [])

    with warnings.catch_warnings():
        warnings.showwarning = note  # type: ignore[assignment]
        yield notes


def evaluate(
    study: Study,
    emulator: Emulator,
    observations: Observations | None,
    limits: Observations | None,
    test: Ensemble | None,
    notes: list[str],
) -> None:
    from emulators.report.page import write_report

    out, analysis = Path(str(study.out)).expanduser(), study.analysis
    with publishing(out, FILES) as scratch:
        results = dict(emulator.validation)
        with noting() as more:
            if test is not None:
                results["holdout"] = holdout(emulator, test)
            drawing: dict[str, Any] = {"space": analysis.space, "keep": analysis.keep, "seed": study.seed}
            if observations:
                results["history_match"] = history_match(
                    emulator, observations, analysis.candidates, cutoff=analysis.cutoff, nth=analysis.nth, **drawing
                )
            if limits:
                results["within_limits"] = within_limits(emulator, limits, analysis.candidates, **drawing)
        checks = emulator.training_data().checks()
        for name, result in results.items():
            write_netcdf(result, scratch / f"{name}.nc")
        for name, frame in _tables(results, checks).items():
            write_csv(frame, scratch / name)
        failures = [describe_failures(emulator.failures)] if emulator.failures else []
        title = study.title or f"Emulator of {listing(emulator.outputs, 4)}"
        summary = write_report(
            scratch / "report.html", checks, *results.values(), title=title, notes=[*failures, *notes, *more]
        )
    print("", *summary, f"\nReport: {out / 'report.html'}", sep="\n")


def _tables(results: dict[str, xr.Dataset], checks: xr.Dataset) -> dict[str, pd.DataFrame]:
    scores = {name: result[list(SCORES)].to_dataframe() for name, result in results.items() if "pmae" in result}
    tables = {
        "scores.csv": pd.concat(scores, names=["method"]).reset_index(),
        "checks.csv": checks.to_dataframe(),
    }
    if (match := results.get("history_match")) is not None:
        along = [name for name, variable in match.data_vars.items() if variable.dims == ("observation",)]
        tables["ruled_out.csv"] = match[along].to_dataframe().reset_index()
        tables["nroy_sample.csv"] = match["points"][:CSV_POINTS].to_pandas()
        if "row" in match.coords:
            tables["verdicts.csv"] = match["nroy"].to_dataframe().reset_index()
    return tables

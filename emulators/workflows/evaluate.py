"""`emulators evaluate`: test on other runs, history-match, explain, and write the results and the report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr
from omegaconf import DictConfig

from emulators.checkpoint.storage import load
from emulators.core import distributed
from emulators.core.files import publishing
from emulators.data.ensemble import Ensemble
from emulators.data.observations import Observations
from emulators.data.sums import WeightedSum, with_sums
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, listing
from emulators.history_matching.conflicts import conflicts
from emulators.history_matching.match import history_match, within_limits
from emulators.history_matching.rule import RuleOptions
from emulators.training.derived_outputs import derive
from emulators.training.pipeline import describe_failures
from emulators.validation.cross_validation import holdout
from emulators.validation.grids import grid_scores
from emulators.validation.scores import CHANGE_SCORES, SCORES
from emulators.workflows import follow_up, learn, sensitivity, sensitivity as explain
from emulators.workflows.config import StudyKeys, as_text, overridden, typed
from emulators.workflows.printing import noting, show_summary, table
from emulators.workflows.saving import write_csv, write_results
from emulators.workflows.sources import read_test
from emulators.workflows.study import each_emulator, make_synthetic_files
from emulators.workflows.sweeps import own_path

CSV_POINTS = 10_000
TABLES = (
    *("scores.csv", "checks.csv", "grid_scores.csv"),
    *("ruled_out.csv", "conflicts.csv", "nroy_sample.csv", "verdicts.csv", "shapley.csv"),
)

Tables = dict[str, pd.DataFrame]


def result_tables(results: Mapping[str, Any], checks: xr.Dataset) -> Tables:
    from emulators.report.results import STRICTEST_FIRST
    from emulators.report.shapley import importance

    scores = {
        name: results[name][[key for key in SCORES | CHANGE_SCORES if key in results[name]]].to_dataframe()
        for name in STRICTEST_FIRST
        if name in results
    }
    tables = {"scores.csv": pd.concat(scores, names=["method"]).reset_index(), "checks.csv": checks.to_dataframe()}
    if (grid := results.get("grid_scores")) is not None:
        frame = grid[[name for name in SCORES if name in grid]].to_dataframe(["output", "scenario", "biome", "period"])
        tables["grid_scores.csv"] = frame[frame["runs"] > 0].reset_index()
    if (match := results.get("history_match")) is not None:
        along = [name for name, variable in match.data_vars.items() if variable.dims == ("observation",)]
        tables["ruled_out.csv"] = match[along].to_dataframe().reset_index()
        tables["nroy_sample.csv"] = match["points"][:CSV_POINTS].to_pandas()
        if "row" in match.coords:
            tables["verdicts.csv"] = (
                match[[name for name in ("nroy", "likely_to_fail") if name in match]].to_dataframe().reset_index()
            )
    if (found := results.get("conflicts", match)) is not None and "conflicting" in found:
        table = found[["compatible", "needed_discrepancy", "tension", "in_tension"]]
        tables["conflicts.csv"] = (
            table.assign(conflicts=found["conflicting"].sum("conflict")).to_dataframe().reset_index()
        )
    if (values := results.get("shapley")) is not None:
        sizes = importance(values).assign_coords({name: values[name].variable for name in ("units", "inputs")})
        tables["shapley.csv"] = sizes.to_dataframe("mean_absolute_value", ["output", "group"]).reset_index()
    return tables


_PARTS = (follow_up, learn, sensitivity)
RESULTS = (
    "leave_one_out",
    "held_back",
    "k_fold",
    "holdout",
    "grid_scores",
    "history_match",
    "conflicts",
    "within_limits",
    "shapley",
    *(name for part in _PARTS for name in part.RESULTS),
)
FILES = (
    "report.html",
    *TABLES,
    *(name for part in _PARTS for name in part.TABLES),
    *(f"{name}.nc" for name in RESULTS),
)
_TRAINING_KEYS = (
    *("model", "trainer", "validation", "split", "transforms", "bounds", "components", "tune"),
    *("data.inputs", "data.space", "data.weights"),
)


class Constraints(NamedTuple):
    observations: Observations | None
    """To match."""
    limits: Observations | None
    """To test the mean against."""


def run(config: DictConfig) -> None:
    if key := overridden(*_TRAINING_KEYS):
        hint = " To draw candidates from other ranges, use analysis.space." if key == "data.space" else ""
        raise EmulatorError(f"{key} applies to training. evaluate takes the emulator from the checkpoint.{hint}")
    own_path(config, "out", "results")
    whole = typed(config, StudyKeys)
    if not whole.checkpoint:
        raise EmulatorError("Give the trained emulator as checkpoint=PATH.")
    studies = each_emulator(whole)
    emulators = {name: load(str(study.checkpoint), study.device) for name, study in studies.items()}
    distributed.from_first(lambda: make_synthetic_files(whole))
    tables = {}
    for name, study in studies.items():
        emulator = emulators.pop(name)
        with noting() as notes:
            targets = read_targets(study)
            emulator = derive(emulator, study.derived)
            runs = emulator.underived.training_data()
            of_runs = check_analyses(study, runs, emulator.derived, targets)
            emulator.data = with_sums(follow_up.with_other_runs(study, runs), emulator.derived, emulator.layout)
            if (test := read_test(study, emulator) if study.data.path else None) is not None:
                emulator.validation["holdout"] = holdout(emulator, test)
            tables[name] = evaluate(study, emulator, targets, test, notes, of_runs)
    if whole.emulators and distributed.rank() == 0:
        compare(whole, tables)


def check_analyses(
    study: StudyKeys, runs: Ensemble, sums: dict[str, WeightedSum], targets: Constraints
) -> dict[str, Any]:
    """Also returns the analyses that need no emulator, since their conditions can only be checked by trying them."""
    data = with_sums(runs, sums, runs.layout)
    explain.check_shapley(study.shapley, data)
    learn.check(study.learn, data)
    sensitivity.check(study.sensitivity, data)
    sensitivity.check_targets(study.sensitivity, *targets)
    follow_up.check(study)
    return learn.stages(study, targets.limits) | follow_up.failures(study, runs)


def wants_analysis(study: StudyKeys) -> bool:
    asked = (study.observations, study.limits, study.learn.stages, study.learn.projection, study.sensitivity.methods)
    return any(asked) or follow_up.wanted(study.failures) or explain.wants_shapley(study.shapley)


def read_targets(study: StudyKeys) -> Constraints:
    errors = vars(study.observed)
    observations = None
    if study.observations:
        observations = Observations.read(as_text(study.observations), **errors)
    elif any(error is not None for error in errors.values()):
        raise EmulatorError("observed.sd and observed.discrepancy need a field to go with, as observations=FILE.")
    if study.observation_covariance is not None and not observations:
        raise EmulatorError("observation_covariance needs observations=FILE.")
    if study.limits:
        return Constraints(observations, Observations.read(study.limits))
    return Constraints(observations, observations if observations and observations.has_limits else None)


def evaluate(
    study: StudyKeys,
    emulator: Emulator,
    targets: Constraints,
    test: Ensemble | None,
    notes: list[str],
    of_runs: dict[str, Any],
) -> Tables:
    """Write the results and the report. Any `test` rows have already been scored, in `emulator.validation`.

    All the ranks judge candidates. The rest is rank 0's.
    """
    if distributed.rank():
        _matches(study, emulator, targets)
        return {}
    out = Path(str(study.out)).expanduser()
    title = study.title or emulator.config.get("title") or f"Emulator of {listing(emulator.outputs, 4)}"
    with publishing(out, FILES) as scratch:
        with noting() as more:
            results = {**emulator.validation, **of_runs, **_matches(study, emulator, targets)}
            with distributed.alone():
                results = _analyses(study, emulator, targets, test, results)
        checks = emulator.training_data().checks()
        tables = result_tables(results, checks)
        for part in _PARTS:
            tables |= part.tables(results)
        failures = [describe_failures(emulator.failures)] if emulator.failures else []
        notes = list(dict.fromkeys([*failures, *notes, *more]))
        drawn = [checks, *results.values()]
        summary = write_results(scratch, title, stored=results, tables=tables, drawn=drawn, notes=notes)
    show_summary(summary, out)
    return tables


def _matches(study: StudyKeys, emulator: Emulator, targets: Constraints) -> dict[str, Any]:
    analysis = study.analysis
    results: dict[str, Any] = {}
    drawing: dict[str, Any] = {"space": analysis.space, "keep": analysis.keep, "seed": study.seed}
    if targets.observations:
        results["history_match"] = history_match(
            emulator, targets.observations, analysis.candidates, **drawing | study.rule
        )
    if targets.limits:
        results["within_limits"] = within_limits(emulator, targets.limits, analysis.candidates, **drawing)
    return results


def _analyses(
    study: StudyKeys, emulator: Emulator, targets: Constraints, test: Ensemble | None, results: dict[str, Any]
) -> dict[str, Any]:
    """`results`, with all that follow from them."""
    if test is not None and "cell" in test.labels:
        results["grid_scores"] = grid_scores(emulator, test, periods=study.analysis.periods)
    match = results.get("history_match")
    if targets.observations and study.analysis.conflicts and match is not None and "conflicting" not in match:
        results["conflicts"] = conflicts(emulator, targets.observations, **study.rule)
    nroy = learn.enough_points(study, emulator, targets.observations, match)
    results |= learn.analyse(study, emulator, *targets, nroy)
    results |= sensitivity.analyse(
        study.sensitivity, emulator, *targets, nroy, study.seed, RuleOptions.among(study.rule)
    )
    results |= follow_up.propose(study, emulator, targets.observations, results)
    if explain.wants_shapley(study.shapley):
        results["shapley"] = explain.explain(study, emulator, test)
    return results


def compare(study: StudyKeys, tables: dict[str, Tables]) -> None:
    """Put the scores of a study's emulators side by side, in the folder above their own."""
    out = Path(str(study.out)).expanduser()
    together = {}
    for file in ("scores.csv", "grid_scores.csv"):
        if frames := {name: own[file] for name, own in tables.items() if file in own}:
            together[file] = pd.concat(frames, names=["emulator"]).reset_index("emulator")
    with publishing(out, FILES) as scratch:
        for file, frame in together.items():
            write_csv(frame, scratch / file)
    scores = together["scores.csv"]
    strictest = scores[scores["method"] == scores.groupby("emulator")["method"].transform("first")]
    headings = {"nrmse": "NRMSE", "relative_bias": "bias %", "r2": "R²", "coverage": "95 % coverage"}
    columns = strictest[["emulator", "method", "output", *headings]].rename(columns=headings)
    print(table(study.title or "All emulators", columns.to_dict("list")), f"\nScores: {out / 'scores.csv'}", sep="\n")

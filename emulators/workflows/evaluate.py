"""`emulators evaluate`: test on other runs, history-match, explain, and write the results and the report."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from omegaconf import DictConfig

from emulators import ranks
from emulators.data.ensemble import Ensemble
from emulators.data.observations import Observations
from emulators.data.sums import WeightedSum, with_sums
from emulators.derived import derive
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, listing
from emulators.files import publishing
from emulators.fitting import describe_failures
from emulators.matching.conflicts import conflicts
from emulators.matching.history import history_match, within_limits
from emulators.matching.rule import RuleOptions
from emulators.storage import load
from emulators.validation.grids import grid_scores
from emulators.validation.methods import holdout
from emulators.workflows import explain, follow_up, learn, sensitivity
from emulators.workflows.config import Study, overridden, typed
from emulators.workflows.notes import noting
from emulators.workflows.printing import show_summary, table
from emulators.workflows.runs import read_test
from emulators.workflows.saving import write_csv, write_results
from emulators.workflows.study import each_emulator, make_synthetic_files
from emulators.workflows.sweeps import own_path
from emulators.workflows.tables import TABLES, Tables, result_tables
from emulators.workflows.values import as_text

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


class Targets(NamedTuple):
    observations: Observations | None
    """To match."""
    limits: Observations | None
    """To test the mean against."""


def run(config: DictConfig) -> None:
    if key := overridden(*_TRAINING_KEYS):
        hint = " To draw candidates from other ranges, use analysis.space." if key == "data.space" else ""
        raise EmulatorError(f"{key} applies to training. evaluate takes the emulator from the checkpoint.{hint}")
    own_path(config, "out", "results")
    whole = typed(config, Study)
    if not whole.checkpoint:
        raise EmulatorError("Give the trained emulator as checkpoint=PATH.")
    studies = each_emulator(whole)
    emulators = {name: load(str(study.checkpoint), study.device) for name, study in studies.items()}
    ranks.from_first(lambda: make_synthetic_files(whole))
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
    if whole.emulators and ranks.rank() == 0:
        compare(whole, tables)


def check_analyses(study: Study, runs: Ensemble, sums: dict[str, WeightedSum], targets: Targets) -> dict[str, Any]:
    """Also returns the analyses that need no emulator, since their conditions can only be checked by trying them."""
    data = with_sums(runs, sums, runs.layout)
    explain.check(study.shapley, data)
    learn.check(study.learn, data)
    sensitivity.check(study.sensitivity, data)
    sensitivity.check_targets(study.sensitivity, *targets)
    follow_up.check(study)
    return learn.stages(study, targets.limits) | follow_up.failures(study, runs)


def wants_analysis(study: Study) -> bool:
    asked = (study.observations, study.limits, study.learn.stages, study.learn.projection, study.sensitivity.methods)
    return any(asked) or follow_up.wanted(study.failures) or explain.wanted(study.shapley)


def read_targets(study: Study) -> Targets:
    errors = vars(study.observed)
    observations = None
    if study.observations:
        observations = Observations.read(as_text(study.observations), **errors)
    elif any(error is not None for error in errors.values()):
        raise EmulatorError("observed.sd and observed.discrepancy need a field to go with, as observations=FILE.")
    if study.observation_covariance is not None and not observations:
        raise EmulatorError("observation_covariance needs observations=FILE.")
    if study.limits:
        return Targets(observations, Observations.read(study.limits))
    return Targets(observations, observations if observations and observations.has_limits else None)


def evaluate(
    study: Study, emulator: Emulator, targets: Targets, test: Ensemble | None, notes: list[str], of_runs: dict[str, Any]
) -> Tables:
    """Write the results and the report. Any `test` rows have already been scored, in `emulator.validation`.

    All the ranks judge candidates. The rest is rank 0's.
    """
    if ranks.rank():
        _matches(study, emulator, targets)
        return {}
    out = Path(str(study.out)).expanduser()
    title = study.title or emulator.config.get("title") or f"Emulator of {listing(emulator.outputs, 4)}"
    with publishing(out, FILES) as scratch:
        with noting() as more:
            results = {**emulator.validation, **of_runs, **_matches(study, emulator, targets)}
            with ranks.alone():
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


def _matches(study: Study, emulator: Emulator, targets: Targets) -> dict[str, Any]:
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
    study: Study, emulator: Emulator, targets: Targets, test: Ensemble | None, results: dict[str, Any]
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
    if explain.wanted(study.shapley):
        results["shapley"] = explain.explain(study, emulator, test)
    return results


def compare(study: Study, tables: dict[str, Tables]) -> None:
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

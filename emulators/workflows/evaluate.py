"""`emulators evaluate`: test on other runs, history-match, explain, and write the results and the report."""

from pathlib import Path
from typing import Any

import pandas as pd
from omegaconf import DictConfig

from emulators.checkpoint.storage import load
from emulators.core import distributed
from emulators.data.ensemble import Ensemble
from emulators.data.sums import with_sums
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, listing
from emulators.training.derived_outputs import derive
from emulators.training.pipeline import describe_failures
from emulators.validation.cross_validation import holdout
from emulators.workflows import analyses
from emulators.workflows.analyses import Constraints, Tables
from emulators.workflows.config import overridden
from emulators.workflows.printing import noting, show_summary, table
from emulators.workflows.saving import write_csv, write_results
from emulators.workflows.sources import read_test
from emulators.workflows.study import StudyKeys, each_emulator, make_synthetic_files
from emulators.workflows.sweeps import own_path, publishing_results

FILES = ("report.html", *analyses.TABLES, *(f"{name}.nc" for name in analyses.RESULTS))
_TRAINING_KEYS = (
    *("model", "trainer", "validation", "split", "transforms", "bounds", "budgets", "components", "tune"),
    *("data.inputs", "data.space", "data.weights"),
)


def run(keys: StudyKeys) -> None:
    if key := overridden(*_TRAINING_KEYS):
        hint = " To draw candidates from other ranges, use analysis.space." if key == "data.space" else ""
        raise EmulatorError(f"{key} applies to training. evaluate takes the emulator from the checkpoint.{hint}")
    if not keys.checkpoint:
        raise EmulatorError("Give the trained emulator as checkpoint=PATH.")
    studies = each_emulator(keys)
    emulators = {name: load(str(study.checkpoint), study.device) for name, study in studies.items()}
    distributed.from_first(lambda: make_synthetic_files(keys))
    tables = {}
    for name, study in studies.items():
        emulator = emulators.pop(name)
        with noting() as notes:
            targets = analyses.read_targets(study)
            emulator = derive(emulator, study.derived)
            runs = emulator.underived.training_data()
            of_runs = analyses.check_analyses(study, runs, emulator.derived, targets)
            emulator.data = with_sums(analyses.with_other_runs(study, runs), emulator.derived, emulator.layout)
            if (test := read_test(study, emulator) if study.data.path else None) is not None:
                emulator.validation["holdout"] = holdout(emulator, test)
            tables[name] = evaluate(study, emulator, targets, test, notes, of_runs)
    if keys.emulators and distributed.rank() == 0:
        compare(keys, tables)


def fill_paths(config: DictConfig) -> None:
    own_path(config, "out", "results")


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
        analyses.matches(study, emulator, targets)
        return {}
    out = Path(str(study.out)).expanduser()
    title = study.title or emulator.config.get("title") or f"Emulator of {listing(emulator.outputs, 4)}"
    with publishing_results(out, FILES) as scratch:
        with noting() as more:
            results = {**emulator.validation, **of_runs, **analyses.matches(study, emulator, targets)}
            with distributed.alone():
                results = analyses.analyse(study, emulator, targets, test, results)
        checks = emulator.training_data().checks()
        tables = analyses.result_tables(results, checks)
        failures = [describe_failures(emulator.failures)] if emulator.failures else []
        notes = list(dict.fromkeys([*failures, *notes, *more]))
        drawn = [checks, *results.values()]
        summary = write_results(scratch, title, stored=results, tables=tables, drawn=drawn, notes=notes)
    show_summary(summary, out)
    return tables


def compare(study: StudyKeys, tables: dict[str, Tables]) -> None:
    """Put the scores of a study's emulators side by side, in the folder above their own."""
    out = Path(str(study.out)).expanduser()
    together = {}
    for file in ("scores.csv", "grid_scores.csv"):
        if frames := {name: own[file] for name, own in tables.items() if file in own}:
            together[file] = pd.concat(frames, names=["emulator"]).reset_index("emulator")
    with publishing_results(out, FILES) as scratch:
        for file, frame in together.items():
            write_csv(frame, scratch / file)
    scores = together["scores.csv"]
    strictest = scores[scores["method"] == scores.groupby("emulator")["method"].transform("first")]
    headings = {"nrmse": "NRMSE", "relative_bias": "bias %", "r2": "R²", "coverage": "95 % coverage"}
    columns = strictest[["emulator", "method", "output", *headings]].rename(columns=headings)
    print(table(study.title or "All emulators", columns.to_dict("list")), f"\nScores: {out / 'scores.csv'}", sep="\n")

"""`emulators evaluate`: test on other runs, history-match, explain, and write the results and the report."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
from omegaconf import DictConfig

from emulators.checkpoint.storage import load
from emulators.core import distributed
from emulators.data.ensemble import Ensemble
from emulators.data.space import Space
from emulators.data.sums import with_sums
from emulators.design.run_folders import RunFolders
from emulators.design.run_sources import RunSettings
from emulators.design.space_filling import make_design
from emulators.emulator import FREED, Emulator
from emulators.errors import EmulatorError, counted, listing
from emulators.training.combining import free
from emulators.training.derived_outputs import derive
from emulators.training.pipeline import describe_failures
from emulators.validation.cross_validation import holdout
from emulators.workflows import analyses
from emulators.workflows.analyses import Constraints, Results, Tables
from emulators.workflows.config import given, overridden, with_keys
from emulators.workflows.printing import noting, show_summary, table
from emulators.workflows.rollouts import record_test_rollouts, show_rollouts
from emulators.workflows.saving import write_csv, write_results
from emulators.workflows.sources import read_test
from emulators.workflows.study import STATE_KEYS, FreeKeys, StudyKeys, each_emulator, make_synthetic_files
from emulators.workflows.sweeps import own_path, publishing_results

FREED_CHECKPOINT = "freed.safetensors"
FILES = ("report.html", FREED_CHECKPOINT, *analyses.TABLES, *(f"{name}.nc" for name in analyses.RESULTS))
_TRAINING_KEYS = (
    *("model", "trainer", "validation", "split", "transforms", "bounds", "budgets", "components", "tune"),
    *("data.inputs", "data.space", "data.weights", *STATE_KEYS),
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
            of_runs = analyses.check_analyses(study, runs, emulator.derived, targets, has_state=bool(emulator.state))
            files = read_run_settings(study, emulator.space, has_state=bool(emulator.state))
            emulator.data = with_sums(analyses.with_other_runs(study, runs), emulator.derived, emulator.layout)
            if (test := read_test(study, emulator) if study.data.path else None) is not None:
                emulator.validation["holdout"] = holdout(emulator, test)
                record_test_rollouts(emulator, test)
            if emulator.state:
                show_rollouts(emulator)
            tables[name] = evaluate(study, emulator, targets, test, notes, of_runs, files)
    if keys.emulators and distributed.rank() == 0:
        compare(keys, tables)


def fill_paths(config: DictConfig) -> None:
    own_path(config, "out", "results")


def read_run_settings(study: StudyKeys, space: Space, *, has_state: bool) -> RunSettings | None:
    """What the next wave's folders will hold, if any are asked for. A parameter with no place is refused now."""
    if not (stated := given(vars(study.runs), study.runs)):
        return None
    if not study.analysis.next_wave:
        raise EmulatorError(f"runs.{next(iter(stated))} is for the next wave's folders. Add analysis.next_wave=100.")
    if has_state:
        raise EmulatorError("With state, write the next wave's folders from next_wave.csv, by `emulators design`.")
    if study.emulators:
        raise EmulatorError("Each of a study's emulators has its own next wave. Write one with `emulators design`.")
    files = with_keys(RunSettings, study.runs)()
    files = replace(files, ranges=files.read_ranges())
    RunFolders.plan(make_design(space, 2, "sobol"), _runs_folder(study), files, space, compare=False)
    return files


def evaluate(
    study: StudyKeys,
    emulator: Emulator,
    targets: Constraints,
    test: Ensemble | None,
    notes: list[str],
    of_runs: Results,
    files: RunSettings | None,
) -> Tables:
    """Write the results and the report; then those with any freed inputs, and the next wave's folders.

    Any `test` rows have already been scored, in `emulator.validation`.
    """
    study = replace(study, title=study.title or emulator.config.get("title"))
    study.title = study.title or f"Emulator of {listing(emulator.outputs, 4)}"
    with noting() as more:
        freed = with_keys(free, study.free)(emulator) if study.free.inputs else None
    tables = last = _publish(study, emulator, targets, test, notes, of_runs)
    if freed:
        last = _publish(_matching_alone(study, freed), freed, Constraints(targets.observations, None), None, more, {})
    if files and "next_wave.csv" in last:
        folder = _runs_folder(study)
        try:
            written = RunFolders.plan(last["next_wave.csv"], folder, files, (freed or emulator).space).write()
        except EmulatorError as error:
            raise EmulatorError(f"The results are saved, but no run folder is, in runs.folder. {error}") from error
        print(f"The next wave has {counted(len(written), 'run folder')} in {folder}")
    return tables


def _runs_folder(study: StudyKeys) -> Path:
    return Path(study.runs.folder or Path(str(study.out), "runs")).expanduser()


def _matching_alone(study: StudyKeys, freed: Emulator) -> StudyKeys:
    """The keys for the freed emulator. How its outputs depend on its inputs is already known from the tied one.

    It has no bands: with so many inputs, too few NROY points lie near the best fit to stand for the posterior.
    """
    return replace(
        study,
        out=str(Path(str(study.out), "freed")),
        title=f"{study.title}, with inputs freed for each of {counted(len(freed.blocks), 'block')}",
        free=FreeKeys(None, None, None),
        learn=replace(study.learn, projected=0, bands=False, projection=None, candidates=None),
        sensitivity=replace(study.sensitivity, methods=None),
        shapley=replace(study.shapley, rows=0),
    )


def _publish(
    study: StudyKeys,
    emulator: Emulator,
    targets: Constraints,
    test: Ensemble | None,
    notes: list[str],
    of_runs: Results,
) -> Tables:
    """All the ranks judge candidates. The rest is rank 0's."""
    with noting() as earlier:
        explored, said = analyses.explored(study, emulator, targets)
    if distributed.rank():
        analyses.matches(study, explored, targets)
        return {}
    out = Path(str(study.out)).expanduser()
    with publishing_results(out, FILES) as scratch:
        with noting() as more:
            results = {**emulator.validation, **of_runs, **analyses.matches(study, explored, targets)}
            with distributed.alone():
                results = analyses.analyse(study, explored, targets, results | analyses.of_rows(study, emulator, test))
        checks = emulator.training_data().checks()
        tables = analyses.result_tables(results, checks)
        failures = [describe_failures(emulator.failures)] if emulator.failures else []
        notes = list(dict.fromkeys([*failures, *said, *notes, *earlier, *more]))
        drawn = [checks, *results.values()]
        summary = write_results(scratch, str(study.title), stored=results, tables=tables, drawn=drawn, notes=notes)
        if emulator.model == FREED:
            emulator.save(scratch / FREED_CHECKPOINT)
    show_summary(summary, out)
    return tables


def compare(study: StudyKeys, tables: dict[str, Tables]) -> None:
    """Put the scores of a study's emulators side by side, in the folder above their own."""
    out = Path(str(study.out)).expanduser()
    together = {}
    for file in ("scores.csv", "grid_scores.csv", "rollout_scores.csv"):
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

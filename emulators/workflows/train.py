"""`emulators train`: read, fit, validate and save; then evaluate, if an analysis or `out` is given."""

import re
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from emulators.core import distributed
from emulators.core.files import publishing
from emulators.data.alignment import aligned
from emulators.data.ensemble import Ensemble, describe_aggregates
from emulators.data.folds import check_folds
from emulators.data.names import select
from emulators.data.sums import read_sums
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, counted, warn
from emulators.history_matching.rule import RuleOptions, labelled
from emulators.models import MODELS, STATE_MODEL, default_model, make_model
from emulators.models.logs import tensorboard
from emulators.training.derived_outputs import derive
from emulators.training.fit import fit
from emulators.validation.cross_validation import k_fold, score_unseen
from emulators.workflows.analyses import Constraints, check_analyses, read_targets, wants_analysis, with_other_runs
from emulators.workflows.compare import mean_score
from emulators.workflows.config import named_model, paths, require_published, typed, with_keys
from emulators.workflows.evaluate import compare, evaluate, read_run_settings
from emulators.workflows.printing import noting, score_table, table
from emulators.workflows.rollouts import record_test_rollouts, show_rollouts
from emulators.workflows.sources import Sides, check_weights, read_sides
from emulators.workflows.study import StudyKeys, each_emulator, make_synthetic_files
from emulators.workflows.sweeps import note_checkpoint, own_path

FOLDS = 5
SHOWN = ["pmae", "r2", "rmse", "crps", "coverage"]


def run(keys: StudyKeys) -> float:
    """Returns the mean held-out PMAE, for sweeps to minimise. Test rows have no part in it."""
    studies = each_emulator(keys)
    # Whatever can be checked is checked before the long part.
    for study in studies.values():
        make_model(*_chosen_model(study))
    if keys.trainer.tensorboard and not keys.trainer.log:
        raise EmulatorError("trainer.tensorboard writes a log, so it cannot go with trainer.log=false.")
    distributed.from_first(lambda: make_synthetic_files(keys))
    errors, tables = [], {}
    last_read = None
    for name, study in studies.items():
        if name:
            print(f"\n{study.title or name}")
        if (study.data, bool(study.state)) != last_read:
            last_read = study.data, bool(study.state)
            with noting() as notes:
                sides, targets = read_sides(study), read_targets(study)
            print(_describe(sides), *(made := describe_aggregates(sides.train.aggregates)), sep="\n")
            notes += made
        with noting() as more:
            of_runs = _check(study, sides.train, targets)
            files = read_run_settings(study, sides.train.space, has_state=bool(study.state))
            check_weights(study, sides.test)
            emulator, error = _train(study, sides._replace(train=with_other_runs(study, sides.train)))
            errors.append(error)
            if study.out:
                tables[name] = evaluate(study, emulator, targets, sides.test, [*notes, *more], of_runs, files)
    if keys.emulators and keys.out and distributed.rank() == 0:
        compare(keys, tables)
    return float(np.mean(errors))


def fill_paths(config: DictConfig) -> None:
    """The checkpoint is named for the data and the model, and there are results only if something asks for them."""
    study = typed(config, StudyKeys)
    if not study.data.path:
        raise EmulatorError("Give the runs as data.path=FILE, or try `emulators demo`.")
    _refuse_other_model(study)
    source = Path(next(paths(study.data.path), ""))
    require_published(study.data.path)
    stem = re.sub(r"[*?{}]", "", source.stem) or "data"
    stem += "" if study.emulators else f"-{_chosen_model(study)[0]}"
    own_path(config, "checkpoint", f"checkpoints/{stem}.safetensors")
    if wants_analysis(study) or study.out:
        own_path(config, "out", "results")


def _describe(sides: Sides) -> str:
    uses = {"validation": sides.validation, "the test": sides.test}
    aside = [f"{counted(rows.sampled_from or len(rows), 'row')} for {use}" for use, rows in uses.items() if rows]
    return f"Read {sides.train.summary().splitlines()[0]}" + (f" Set aside {' and '.join(aside)}." if aside else "")


def _check(study: StudyKeys, data: Ensemble, targets: Constraints) -> dict[str, Any]:
    sums = read_sums(study.derived, data.layout, data.units, {})
    outputs = [*data.outputs, *sums]
    # The names of rolled-out outputs are known only after the fit, and `evaluate` checks them.
    for target in () if study.state else filter(None, targets):
        select(target.predicted(outputs, {}).names, outputs, "emulated output")
        for name in target.fields.keys() & data.fields.keys():
            aligned(target.fields[name].value, data.fields[name].grid, f"The observed {name!r}", "the runs")
    if targets.observations:
        options = RuleOptions.among(study.rule).checked(targets.observations)
        labelled(options, targets.observations)
    if study.tune and study.validation.folds not in (None, 0, FOLDS):
        raise EmulatorError(f"tune scores its choice by {FOLDS} nested folds of its own. Leave validation.folds out.")
    if study.validation.folds and data.stream:
        raise EmulatorError("A stream cannot be refitted in folds. It is scored on its validation and test rows.")
    if study.validation.folds and study.state:
        raise EmulatorError(
            "An emulator with state is scored by rollouts that its fit holds out. Leave validation.folds out."
        )
    if study.validation.folds:
        check_folds(study.validation.folds, data.groups)
    return check_analyses(study, data, sums, targets, has_state=bool(study.state))


def _train(study: StudyKeys, sides: Sides) -> tuple[Emulator, float]:
    model, settings = _chosen_model(study)
    checkpoint = Path(str(study.checkpoint)).expanduser()
    log_dir = study.trainer.log_dir or checkpoint.parent / "logs" / checkpoint.stem
    resume_dir = checkpoint.with_name(f"{checkpoint.stem}.resume")
    saving = nullcontext(None) if distributed.rank() else publishing(checkpoint.parent, [checkpoint.name])
    with tensorboard(study.trainer.tensorboard), saving as scratch:
        emulator = with_keys(fit, study)(
            sides.train,
            model,
            validation=sides.validation,
            log_dir=log_dir if study.trainer.log else None,
            resume_dir=resume_dir if study.trainer.resume else None,
            **settings,
        )
        emulator.config = asdict(study) | {"model": {"name": model, **emulator.settings}}
        held_out = emulator.validation["held_back"] if sides.validation else emulator.strictest_validation()
        assert held_out is not None
        # Refits with the chosen settings would flatter them, so the nested folds that tuning recorded stand.
        if tuned := [result for result in emulator.validation.values() if "tuned" in result.attrs]:
            held_out = tuned[0]
        elif folds := _folds(study, model, sides):
            try:
                held_out = k_fold(emulator, folds, shuffle=study.validation.shuffle, seed=study.seed)
            except EmulatorError as error:
                warn(f"Only the scores that came with the fit are available. {error}")
        try:
            emulator = derive(emulator, study.derived)
        except EmulatorError as error:  # A part could not be fitted. The other outputs are worth keeping.
            warn(f"The emulator has no derived outputs. {error}")
        if sides.test:
            emulator.validation["holdout"] = score_unseen(emulator, sides.test)
            record_test_rollouts(emulator, sides.test)
        if scratch is None:
            return emulator, mean_score(held_out)
        emulator.save(scratch / checkpoint.name)
        note_checkpoint(checkpoint, scratch / checkpoint.name)
    with suppress(OSError):
        resume_dir.rmdir()
    if emulator.state:
        show_rollouts(emulator)
    else:
        _show_scores(emulator, emulator.validation.get("holdout", held_out))
    if tuned:
        print(held_out.attrs["tuned"])
    if emulator.choice and not study.out:  # A report's summary says it.
        print(emulator.choice.reason)
    if emulator.blend.shape[1] > 1:
        print(table("Each model's share", emulator.blend.reset_index(names="output").to_dict("list")))
    print(f"Saved {checkpoint}")
    return emulator, mean_score(held_out)


def _show_scores(emulator: Emulator, shown: xr.Dataset) -> None:
    print(score_table(shown[[key for key in (*SHOWN, "change_r2") if key in shown]].to_dict()))
    unshown = [name for name in emulator.derived if name not in shown["output"]]
    if unshown and (scores := emulator.strictest_validation(unshown)) is not None:
        print(score_table(scores[SHOWN].sel(output=unshown).to_dict()))


def _folds(study: StudyKeys, model: str, sides: Sides) -> int:
    """Unasked, refits only check a closed-form leave-one-out, where no rows were set aside."""
    if study.validation.folds is not None:
        return study.validation.folds
    needed = MODELS[model].closed_form and not (sides.validation or sides.test or study.state)
    return FOLDS if needed else 0


def _chosen_model(study: StudyKeys) -> tuple[str, dict[str, Any]]:
    """The model's name and settings."""
    name, settings = named_model(study.model)
    if study.state and name in (None, "auto"):
        return STATE_MODEL, settings
    return default_model(settings, bool(study.tune)) if name is None else str(name), settings


def _refuse_other_model(study: StudyKeys) -> None:
    name = named_model(study.model)[0] or _chosen_model(study)[0]
    for other in MODELS.keys() - {name}:
        if f"model={other}" in HydraConfig.get().overrides.task:
            raise EmulatorError(
                f"model={other} conflicts with the name {name!r} in the config. Use model.name={other}."
            )

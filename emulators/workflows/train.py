"""`emulators train`: read, fit, validate and save; then evaluate, if observations or `out` are given."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from emulators.data.names import select
from emulators.data.splits import assign_folds
from emulators.errors import EmulatorError, warn
from emulators.matching.criterion import check_rule
from emulators.models import MODELS
from emulators.training import fit
from emulators.validation.methods import k_fold, leave_one_out
from emulators.workflows.config import Study, typed
from emulators.workflows.evaluate import evaluate, noting, read_targets
from emulators.workflows.inspect import score_table
from emulators.workflows.saving import publishing
from emulators.workflows.study import make_synthetic_files, own_path, read_runs


def run(config: DictConfig) -> float:
    """Returns the mean held-out PMAE, for sweeps to minimise."""
    study = typed(config, Study)
    if not study.data.path:
        raise EmulatorError("Give the runs as data.path=FILE, or try `emulators demo`.")
    model, settings = _chosen_model(study)
    source = study.data.path[0] if isinstance(study.data.path, list) else study.data.path
    own_path(config, "checkpoint", f"checkpoints/{Path(str(source)).stem}-{model}.safetensors")
    if study.out or study.observations or study.limits:
        own_path(config, "out", "results")
    study = typed(config, Study)
    if "EMULATORS_DATA" in str(OmegaConf.to_container(config.data)) and not Path(str(source)).exists():
        raise EmulatorError(f"There is no {source}. Point EMULATORS_DATA at the published data; see examples/.")
    checkpoint = Path(str(study.checkpoint)).expanduser()
    if study.data.synthetic_runs:
        make_synthetic_files(study)

    # Whatever can be checked is checked before the long part.
    with noting() as notes:
        data = read_runs(study.data)
        observations, limits = read_targets(study)
    print(f"Read {data.summary().splitlines()[0]}")
    for target in filter(None, (observations, limits)):
        select(target.names, data.outputs, "emulated output")
    if observations:
        check_rule(observations, study.analysis.cutoff, study.analysis.nth)
    if study.validation.folds:
        assign_folds(data.groups, study.validation.folds, shuffle=False, seed=0)

    with publishing(checkpoint.parent, [checkpoint.name]) as scratch:
        log_dir = study.trainer.log_dir or checkpoint.parent / "logs" / checkpoint.stem
        emulator = fit(
            data,
            model,
            study.seed,
            transforms=study.transforms,
            bounds=study.bounds,
            device=study.device,
            log_dir=log_dir if study.trainer.log else None,
            **settings,
        )
        emulator.config = asdict(study) | {"model": {"name": model, **emulator.settings}}
        held_out = leave_one_out(emulator)
        if study.validation.folds:
            try:
                held_out = k_fold(emulator, study.validation.folds, shuffle=study.validation.shuffle, seed=study.seed)
            except EmulatorError as error:
                warn(f"Only leave-one-out scores are available. {error}")
        emulator.save(scratch / checkpoint.name)
    print(score_table(held_out[["pmae", "r2", "rmse", "crps", "coverage"]].to_dict()))
    print(f"Saved {checkpoint}")
    if study.out:
        evaluate(study, emulator, observations, limits, None, notes)
    return float(held_out["pmae"].where(~held_out["constant"]).mean())


def _chosen_model(study: Study) -> tuple[str, dict[str, Any]]:
    """The model's name, and the settings that differ from null, which stands for the model's own default."""
    given = study.model if isinstance(study.model, dict) else {"name": study.model}
    settings = {key: value for key, value in given.items() if value is not None}
    name = settings.pop("name", "gp")
    for other in MODELS.keys() - {name}:
        if f"model={other}" in HydraConfig.get().overrides.task:
            raise EmulatorError(
                f"model={other} conflicts with the name {name!r} in the config. Use model.name={other}."
            )
    return name, settings

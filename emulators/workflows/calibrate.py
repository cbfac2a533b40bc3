"""`emulators calibrate`: a posterior for the parameters of an emulator, a simulator, or the built-in land model."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from omegaconf import DictConfig

from emulators.calibration.calibrate import MOST_NUMBERS, MOST_STARTS, calibrate, mcmc
from emulators.calibration.projection import WITH_RESULT, project
from emulators.checkpoint.storage import load
from emulators.core.files import publishing
from emulators.core.folders import write_netcdf
from emulators.data.categories import HELD_CATEGORIES, named_values
from emulators.data.names import as_list, for_netcdf
from emulators.data.observations import Observations
from emulators.data.reading import read
from emulators.emulator import ROLLED_OUT, Emulator
from emulators.errors import EmulatorError, check_count
from emulators.report.calibration import band_table, fit_table, parameter_table, site_table
from emulators.simulators.sites import Sites
from emulators.training.derived_outputs import derive
from emulators.training.fit import fit
from emulators.validation.cross_validation import holdout
from emulators.workflows.config import given, imported, named_model, require_published, with_keys
from emulators.workflows.keys import (
    Matrix,
    ModelChoice,
    Names,
    ObservedKeys,
    PerCell,
    Ranges,
    RolloutKeys,
    Settings,
    Sources,
)
from emulators.workflows.printing import noting, show_summary, table
from emulators.workflows.rollouts import analysed, describe_rollout, refuse_rollout_keys
from emulators.workflows.saving import write_results
from emulators.workflows.sweeps import own_path, publishing_results

FILES = (
    *("report.html", "posterior.nc", "chains.nc", "bands.nc"),
    *("posterior.csv", "best.csv", "fit.csv", "sites.csv", "site_fit.csv", "bands.csv"),
)
OPTIONS = signature(calibrate).parameters.keys() - {"model", "observations"}
"""A key that has the name of one of these is handed on."""


@dataclass
class TrainingRunsKeys:
    path: Sources | None
    inputs: Names | None
    outputs: Names | None
    space: Ranges | None
    weights: PerCell | None
    test: Sources | None


@dataclass
class SamplingKeys:
    steps: int | None
    walkers: int | None


@dataclass
class CalibrateKeys:
    checkpoint: str | list[str] | dict[str, str] | None
    observations: Sources | None
    observed: ObservedKeys
    default_run: str | None
    data: TrainingRunsKeys
    model: ModelChoice | None
    derived: Settings | None
    rollout: RolloutKeys
    simulator: str | None
    flux_table: str | None
    sites: Names | None
    streams: Names | None
    space: Ranges | None
    inputs: Names | None
    fixed: Settings | None
    prior: dict[str, float] | None
    prior_sd: dict[str, float] | None
    prior_covariance: Matrix | None
    observation_covariance: Matrix | dict[str, Matrix] | None
    errors: str
    method: str | None
    each_site: bool
    starts: int
    mcmc: SamplingKeys
    out: Path
    title: str | None
    device: str
    seed: int


def run(keys: CalibrateKeys) -> None:
    check(keys)
    with noting() as notes:
        model, observations = model_and_observations(keys)
        result = calibrated(keys, model, observations)
        stored, tables = {"posterior": result}, _tables(result)
        if result.attrs["predicted_by"] == "simulator":
            stored["bands"] = projected(keys, model, observations, result)
            tables["bands.csv"] = band_table(stored["bands"])

    if isinstance(model, Emulator) and model.model == ROLLED_OUT:
        notes.insert(0, describe_rollout(keys.rollout, model))
    validations = model.validation.values() if isinstance(model, Emulator) else ()
    with publishing_results(keys.out, FILES) as scratch:
        write_netcdf(_for_arviz(result["samples"]), scratch / "chains.nc")
        title, drawn = keys.title or "Calibration", [*validations, *stored.values()]
        summary = write_results(scratch, title, stored=stored, tables=tables, drawn=drawn, notes=notes)
    shown = tables["posterior.csv"].filter(["input", "units", "prior_mean", "best", "q05", "q50", "q95", "narrowing"])
    print(table("Posterior", shown.to_dict("list")))
    show_summary(summary, keys.out)


def fill_paths(config: DictConfig) -> None:
    """With runs to fit, the checkpoint is written and not read."""
    if config.data.path and isinstance(config.checkpoint, str):
        own_path(config, "checkpoint")


def calibrated(keys: CalibrateKeys, model: Any, observations: Any) -> xr.Dataset:
    if keys.mcmc.steps:
        return mcmc(model, observations, **vars(keys.mcmc), **_options(keys, OPTIONS))
    return calibrate(model, observations, **_options(keys, OPTIONS))


def projected(
    keys: CalibrateKeys, model: Any, observations: Any, result: xr.Dataset, outputs: Names | None = None
) -> xr.Dataset:
    return project(model, observations, outputs, result=result, **_options(keys, WITH_RESULT))


def _options(keys: CalibrateKeys, names: Collection[str]) -> dict[str, Any]:
    """An emulator's observations have taken `observed.sd` as they were read."""
    return given(names, keys, keys.observed) if keys.flux_table or keys.simulator else given(names, keys)


def check(keys: CalibrateKeys) -> None:
    """Refuse keys that do not go together."""
    runs = {f"data.{key}": value for key, value in vars(keys.data).items()}
    emulated = runs | {"checkpoint": keys.checkpoint, "observed.discrepancy": keys.observed.discrepancy}
    emulated |= {"derived": keys.derived}
    if keys.flux_table:
        unused = emulated | {"observations": keys.observations, "simulator": keys.simulator}
        reason = "does not go with flux_table"
    elif keys.sites is not None:
        raise EmulatorError("sites chooses among those of flux_table. Otherwise, the observations name their sites.")
    elif keys.simulator:
        unused, reason = emulated, "does not go with simulator"
        if keys.simulator.endswith(".safetensors"):
            raise EmulatorError(f"Give an emulator as checkpoint={keys.simulator}.")
    elif not ((keys.checkpoint or keys.data.path) and keys.observations):
        raise EmulatorError(
            "Give checkpoint=y.safetensors or simulator=model.py:run, and observations=obs.csv; or flux_table=FILE "
            "for the built-in model."
        )
    else:
        unused, reason = {} if keys.data.path else runs, "is for fitting an emulator, and needs data.path"
    if idle := [key for key, value in unused.items() if value is not None]:
        raise EmulatorError(f"{idle[0]} {reason}.")
    if keys.flux_table or keys.simulator or keys.data.path:
        refuse_rollout_keys(keys.rollout, "is for the checkpoint of an emulator with state")
    if keys.data.path and isinstance(keys.checkpoint, dict | list):
        raise EmulatorError("With data.path, checkpoint is the one file in which to save the new emulator.")
    if isinstance(keys.checkpoint, list):
        raise EmulatorError("Give one checkpoint, or one for each site by name, as in {north:north.safetensors}.")
    if keys.mcmc.walkers and not keys.mcmc.steps:
        raise EmulatorError("mcmc.walkers needs a number of steps, as in mcmc.steps=2000.")
    check_count("starts", keys.starts, 1, MOST_STARTS)
    check_count("mcmc.steps", keys.mcmc.steps or 0, 0, MOST_NUMBERS // 32)
    require_published(keys.flux_table or keys.data.path)


def model_and_observations(keys: CalibrateKeys, projected: Names | None = None) -> tuple[Any, Any]:
    """An emulator with state is rolled out to the outputs that are observed or `projected`."""
    if keys.flux_table:
        return Sites(keys.flux_table, None if keys.sites is None else as_list(keys.sites)), None
    if keys.simulator:
        return imported(keys.simulator), keys.observations
    observations = _each_site(keys.observations, with_keys(Observations.read, keys.observed))
    if keys.data.path:
        return _trained(keys), observations
    sites = observations.values() if isinstance(observations, dict) else [observations]
    observed = [name for site in sites for name in site.names] + as_list(projected or [])

    def opened(path: str) -> Emulator:
        return analysed(derive(load(path, keys.device), keys.derived), keys.rollout, observed)

    return _each_site(keys.checkpoint, opened), observations


def _each_site(source: Any, opened: Callable[[Any], Any]) -> Any:
    return {site: opened(own) for site, own in source.items()} if isinstance(source, dict) else opened(source)


def _trained(keys: CalibrateKeys) -> Emulator:
    path = Path(str(keys.checkpoint or keys.out / "emulator.safetensors")).expanduser()
    runs = with_keys(read, keys.data)(keys.data.path)
    test = keys.data.test and read(keys.data.test, runs.inputs, runs.outputs)
    with publishing(path.parent, [path.name]) as scratch:
        name, settings = named_model(keys.model)
        emulator = derive(fit(runs, name, keys.seed, device=keys.device, **settings), keys.derived)
        if test:
            emulator.validation["holdout"] = holdout(emulator, test)
        emulator.save(scratch / path.name)
    print(f"Saved {path}")
    return emulator


def _for_arviz(samples: xr.DataArray) -> xr.DataTree:
    """It wants a variable for each parameter, in a group called posterior."""
    chains = samples.reset_coords(drop=True).to_dataset("input")
    return xr.DataTree.from_dict({"posterior": chains.rename(for_netcdf(list(map(str, chains))))})


def _tables(result: xr.Dataset) -> dict[str, pd.DataFrame]:
    """`best.csv` is a design of one run, with every parameter, as `predict` and `design` take."""
    best = pd.concat([result["best"].to_series(), named_values(result["held_value"], HELD_CATEGORIES)])
    tables = {
        "posterior.csv": parameter_table(result),
        "best.csv": pd.DataFrame({"member": ["calibrated"], **best}),
        "fit.csv": fit_table(result),
    }
    if "site_best" in result:
        tables |= {"sites.csv": site_table(result), "site_fit.csv": fit_table(result, "site_rmse")}
    return tables

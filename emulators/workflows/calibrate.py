"""`emulators calibrate`: a posterior for the parameters of an emulator, a simulator, or the built-in land model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import xarray as xr
from omegaconf import DictConfig

from emulators.calibration.calibrate import MOST_NUMBERS, MOST_STARTS, calibrate, mcmc
from emulators.calibration.projection import WITH_RESULT, project
from emulators.checkpoint.storage import load
from emulators.core.files import publishing
from emulators.data.names import for_netcdf
from emulators.data.observations import Observations
from emulators.data.reading import read
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_count
from emulators.report.posterior import fit_table, parameter_table, site_table
from emulators.report.projection import band_table
from emulators.simulators.sites import Sites
from emulators.training.derived_outputs import derive
from emulators.training.fit import fit
from emulators.validation.cross_validation import holdout
from emulators.workflows.config import (
    ObservedKeys,
    as_text,
    as_texts,
    imported,
    named_model,
    paths,
    require_published,
    typed,
)
from emulators.workflows.printing import noting, show_summary, table
from emulators.workflows.saving import write_netcdf, write_results
from emulators.workflows.sources import read_ensemble
from emulators.workflows.sweeps import own_path


@dataclass
class TrainingRunsKeys:
    path: Any
    inputs: Any
    outputs: Any
    space: Any
    weights: Any
    test: Any


@dataclass
class SamplingKeys:
    steps: Any
    walkers: int | None


@dataclass
class CalibrateKeys:
    checkpoint: Any
    observations: Any
    observed: ObservedKeys
    default_run: str | None
    data: TrainingRunsKeys
    model: Any
    derived: Any
    simulator: str | None
    flux_table: str | None
    sites: Any
    streams: Any
    space: Any
    inputs: Any
    fixed: Any
    prior: Any
    prior_sd: Any
    prior_covariance: Any
    observation_covariance: Any
    errors: str
    method: str | None
    each_site: bool
    starts: int
    mcmc: SamplingKeys
    out: str
    title: str | None
    device: str
    seed: int


Job = TypeVar("Job", bound=CalibrateKeys)
FILES = (
    "report.html",
    "posterior.nc",
    "chains.nc",
    "posterior.csv",
    "best.csv",
    "fit.csv",
    "sites.csv",
    "site_fit.csv",
    "bands.nc",
    "bands.csv",
)
_OPTIONS = (
    *("space", "inputs", "fixed", "prior", "prior_sd", "prior_covariance", "observation_covariance"),
    *("streams", "errors", "method", "each_site", "default_run", "starts", "seed"),
)


def run(config: DictConfig) -> None:
    job, options = checked(config, CalibrateKeys)
    out = Path(job.out).expanduser()
    with noting() as notes:
        model, observations = model_and_observations(job, out)
        result = calibrated(job, model, observations, options)
        stored, tables = {"posterior": result}, _tables(result)
        if result.attrs["predicted_by"] == "simulator":
            passed = {key: value for key, value in options.items() if key in WITH_RESULT}
            stored["bands"] = project(model, observations, result=result, **passed)
            tables["bands.csv"] = band_table(stored["bands"])

    validations = model.validation.values() if isinstance(model, Emulator) else ()
    with publishing(out, FILES) as scratch:
        write_netcdf(_for_arviz(result["samples"]), scratch / "chains.nc")
        title, drawn = job.title or "Calibration", [*validations, *stored.values()]
        summary = write_results(scratch, title, stored=stored, tables=tables, drawn=drawn, notes=notes)
    shown = tables["posterior.csv"].filter(["input", "units", "prior_mean", "best", "q05", "q50", "q95", "narrowing"])
    print(table("Posterior", shown.to_dict("list")))
    show_summary(summary, out)


def checked(config: DictConfig, schema: type[Job]) -> tuple[Job, dict[str, Any]]:
    """The keys, and those of them that are options of `calibrate`."""
    if config.data.path and isinstance(config.checkpoint, str):
        own_path(config, "checkpoint", "")
    job = typed(config, schema)
    _check(job)
    require_published(config, Path(job.flux_table or next(paths(job.data.path or "."))))
    options = {key: getattr(job, key) for key in _OPTIONS}
    if job.flux_table or job.simulator:
        options["sd"] = job.observed.sd
    return job, options


def calibrated(job: CalibrateKeys, model: Any, observations: Any, options: dict[str, Any]) -> xr.Dataset:
    if job.mcmc.steps:
        return mcmc(model, observations, **vars(job.mcmc), **options)
    return calibrate(model, observations, **options)


def _check(job: CalibrateKeys) -> None:
    runs = {f"data.{key}": value for key, value in vars(job.data).items()}
    emulated = runs | {"checkpoint": job.checkpoint, "observed.discrepancy": job.observed.discrepancy}
    emulated |= {"derived": job.derived}
    if job.flux_table:
        unused = emulated | {"observations": job.observations, "simulator": job.simulator}
        reason = "does not go with flux_table"
    elif job.sites is not None:
        raise EmulatorError("sites chooses among those of flux_table. Otherwise, the observations name their sites.")
    elif job.simulator:
        unused, reason = emulated, "does not go with simulator"
        if job.simulator.endswith(".safetensors"):
            raise EmulatorError(f"Give an emulator as checkpoint={job.simulator}.")
    elif not ((job.checkpoint or job.data.path) and job.observations):
        raise EmulatorError(
            "Give checkpoint=y.safetensors or simulator=model.py:run, and observations=obs.csv; or flux_table=FILE "
            "for the built-in model."
        )
    else:
        unused, reason = {} if job.data.path else runs, "is for fitting an emulator, and needs data.path"
    if given := [key for key, value in unused.items() if value is not None]:
        raise EmulatorError(f"{given[0]} {reason}.")
    if job.data.path and isinstance(job.checkpoint, dict | list):
        raise EmulatorError("With data.path, checkpoint is the one file in which to save the new emulator.")
    if isinstance(job.checkpoint, list):
        raise EmulatorError("Give one checkpoint, or one for each site by name, as in {north:north.safetensors}.")
    if job.mcmc.walkers and not job.mcmc.steps:
        raise EmulatorError("mcmc.walkers needs a number of steps, as in mcmc.steps=2000.")
    check_count("starts", job.starts, 1, MOST_STARTS)
    check_count("mcmc.steps", job.mcmc.steps or 0, 0, MOST_NUMBERS // 32)


def model_and_observations(job: CalibrateKeys, out: Path) -> tuple[Any, Any]:
    if job.flux_table:
        return Sites(job.flux_table, None if job.sites is None else as_texts(job.sites)), None
    if job.simulator:
        return imported(job.simulator), as_text(job.observations)
    observations = _each_site(job.observations, lambda source: Observations.read(source, **vars(job.observed)))
    if job.data.path:
        return _trained(job, out), observations
    return _each_site(job.checkpoint, lambda path: derive(load(path, job.device), job.derived)), observations


def _each_site(source: Any, opened: Any) -> Any:
    source = as_text(source)
    return {site: opened(own) for site, own in source.items()} if isinstance(source, dict) else opened(source)


def _trained(job: CalibrateKeys, out: Path) -> Emulator:
    path = Path(str(job.checkpoint or out / "emulator.safetensors")).expanduser()
    runs = read_ensemble(job.data)
    test = job.data.test and read(as_text(job.data.test), runs.inputs, runs.outputs)
    with publishing(path.parent, [path.name]) as scratch:
        name, settings = named_model(job.model)
        emulator = derive(fit(runs, name, job.seed, device=job.device, **settings), job.derived)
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
    best = pd.concat([result["best"].to_series(), result["held_value"].to_series()])
    tables = {
        "posterior.csv": parameter_table(result),
        "best.csv": pd.DataFrame({"member": ["calibrated"], **best}),
        "fit.csv": fit_table(result),
    }
    if "site_best" in result:
        tables |= {"sites.csv": site_table(result), "site_fit.csv": fit_table(result, "site_rmse")}
    return tables

"""`emulators calibrate`: a posterior for the parameters of an emulator, a simulator, or the built-in land model."""

from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from omegaconf import DictConfig

from emulators.calibration.mcmc import mcmc
from emulators.calibration.variational import calibrate
from emulators.data.names import for_netcdf
from emulators.data.observations import Observations
from emulators.data.reading import read
from emulators.emulator import Emulator
from emulators.errors import EmulatorError
from emulators.report.page import write_report
from emulators.report.posterior import fit_table, parameter_table, site_table
from emulators.simulators.sites import Sites
from emulators.storage import load
from emulators.training import fit
from emulators.validation.methods import holdout
from emulators.workflows.calibrate_keys import Calibrate
from emulators.workflows.config import as_text, typed
from emulators.workflows.inspect import table
from emulators.workflows.notes import noting
from emulators.workflows.problem import imported
from emulators.workflows.runs import paths
from emulators.workflows.saving import publishing, write_csv, write_netcdf
from emulators.workflows.study import require_published
from emulators.workflows.sweeps import own_path

FILES = (
    "report.html",
    "posterior.nc",
    "chains.nc",
    "posterior.csv",
    "best.csv",
    "fit.csv",
    "sites.csv",
    "site_fit.csv",
)
_OPTIONS = (
    *("space", "inputs", "fixed", "prior", "prior_sd", "prior_covariance", "observation_covariance"),
    *("streams", "errors", "method", "each_site", "default_run", "starts", "seed"),
)


def run(config: DictConfig) -> None:
    own_path(config, "out", "results/calibration")
    if config.data.path and isinstance(config.checkpoint, str):
        own_path(config, "checkpoint", "")
    job = typed(config, Calibrate)
    out, options = Path(str(job.out)).expanduser(), {key: getattr(job, key) for key in _OPTIONS}
    _check(job)
    require_published(config, Path(job.flux_table or next(paths(job.data.path or "."))))
    model: Any
    with noting() as notes:
        if job.flux_table:
            sites, options["sd"] = as_text(job.sites), job.observed.sd
            model, observations = Sites(job.flux_table, [sites] if isinstance(sites, str) else sites), None
        elif job.simulator:
            model, observations, options["sd"] = imported(job.simulator), as_text(job.observations), job.observed.sd
        else:
            observations = _each_site(job.observations, lambda source: Observations.read(source, **vars(job.observed)))
            model = (
                _trained(job, out) if job.data.path else _each_site(job.checkpoint, lambda path: load(path, job.device))
            )
        if job.mcmc.steps:
            result = mcmc(model, observations, **vars(job.mcmc), **options)
        else:
            result = calibrate(model, observations, **options)

    title, tables = job.title or "Calibration", _tables(result)
    validations = model.validation.values() if isinstance(model, Emulator) else ()
    with publishing(out, FILES) as scratch:
        write_netcdf(result.assign_attrs(title=title), scratch / "posterior.nc")
        if "samples" in result:  # ArviZ wants a variable for each parameter, in a group of this name.
            chains = result["samples"].reset_coords(drop=True).to_dataset("input")
            chains = chains.rename(for_netcdf(list(map(str, chains))))
            write_netcdf(xr.DataTree.from_dict({"posterior": chains}), scratch / "chains.nc")  # type: ignore[arg-type]
        for name, frame in tables.items():
            write_csv(frame, scratch / name)
        summary = write_report(scratch / "report.html", *validations, result, title=title, notes=notes)
    shown = tables["posterior.csv"].filter(
        ["input", "units", "prior_mean", "best", "sd", "q05", "q95", "sampled_q05", "sampled_q95"]
    )
    print(table("Posterior", shown.to_dict("list")), "", *summary, f"\nReport: {out / 'report.html'}", sep="\n")


def _check(job: Calibrate) -> None:
    runs = {f"data.{key}": value for key, value in vars(job.data).items()}
    emulated = runs | {"checkpoint": job.checkpoint, "observed.discrepancy": job.observed.discrepancy}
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


def _each_site(source: Any, opened: Any) -> Any:
    source = as_text(source)
    return {site: opened(own) for site, own in source.items()} if isinstance(source, dict) else opened(source)


def _trained(job: Calibrate, out: Path) -> Emulator:
    data, path = job.data, Path(str(job.checkpoint or out / "emulator.safetensors")).expanduser()
    runs = read(as_text(data.path), as_text(data.inputs), as_text(data.outputs), data.space, weights=data.weights)
    test = data.test and read(as_text(data.test), runs.inputs, runs.outputs)
    with publishing(path.parent, [path.name]) as scratch:
        emulator = fit(runs, job.model, job.seed, device=job.device)
        if test:
            emulator.validation["holdout"] = holdout(emulator, test)
        emulator.save(scratch / path.name)
    print(f"Saved {path}")
    return emulator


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

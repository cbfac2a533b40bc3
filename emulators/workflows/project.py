"""`emulators project`: bands for any output, before and after the observations, and ensembles to run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr
from omegaconf import DictConfig

from emulators.calibration.parameter_sets import STAGES, some_sets
from emulators.calibration.posterior import PRIOR_SAMPLES
from emulators.calibration.projection import WITH_RESULT, project
from emulators.core.files import publishing
from emulators.data.io.netcdf import open_netcdf
from emulators.data.names import select
from emulators.design.run_folders import member_names
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_count
from emulators.report.projection import band_table
from emulators.workflows import calibrate
from emulators.workflows.calibrate import CalibrateKeys
from emulators.workflows.config import as_text, as_texts, overridden
from emulators.workflows.printing import noting, show_summary
from emulators.workflows.saving import write_results


@dataclass
class ProjectKeys(CalibrateKeys):
    outputs: Any
    result: str | None
    sets: int


FILES = ("report.html", "bands.nc", "bands.csv", "calibration.nc", *(f"{stage}_sets.csv" for stage in STAGES))
STORED = ("posterior.nc", "history_match.nc", "calibration.nc")


def run(config: DictConfig) -> None:
    job, options = calibrate.checked(config, ProjectKeys)
    out, outputs = Path(job.out).expanduser(), as_text(job.outputs)
    check_count("sets", job.sets, 1, PRIOR_SAMPLES)
    passed = {key: value for key, value in options.items() if key in WITH_RESULT}
    if job.result and (key := overridden(*(options.keys() - passed.keys() - {"space"}), "mcmc")):
        raise EmulatorError(f"{key} does not go with result, which has its own parameters and prior.")
    earlier = _read(Path(job.result).expanduser()) if job.result else None
    with noting() as notes:
        model, observations = calibrate.model_and_observations(job, out)
        if isinstance(model, Emulator) and outputs is not None:  # Before the calibration, which may be long.
            select(as_texts(outputs), model.outputs, "output")
        options["each_site"] = False
        result = calibrate.calibrated(job, model, observations, options) if earlier is None else earlier
        bands = project(model, observations, outputs, result=result, **passed)
    tables = {"bands.csv": band_table(bands)}
    for stage in STAGES:
        sets = tables[f"{stage}_sets.csv"] = some_sets(result, stage, job.sets, job.seed)
        sets.insert(0, "member", member_names(len(sets), stage), allow_duplicates=True)
    stored = {"bands": bands} | ({} if job.result else {"calibration": result})
    with publishing(out, FILES) as scratch:
        title = job.title or "Constrained projection"
        summary = write_results(scratch, title, stored=stored, tables=tables, drawn=stored.values(), notes=notes)
    show_summary(summary, out)


def _read(path: Path) -> xr.Dataset:
    if path.is_dir():
        found = [path / name for name in STORED if (path / name).exists()]
        if not found:
            raise EmulatorError(f"{path} holds no {' or '.join(STORED)}.")
        path = found[0]
    with open_netcdf(path) as result:
        return result.load()

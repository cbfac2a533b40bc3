"""`emulators project`: bands for any output, before and after the observations, and ensembles to run."""

from dataclasses import dataclass
from pathlib import Path

import xarray as xr

from emulators.calibration.parameter_sets import STAGES, some_sets
from emulators.calibration.posterior import PRIOR_SAMPLES
from emulators.calibration.projection import WITH_RESULT
from emulators.data.io.netcdf import open_netcdf
from emulators.data.names import select
from emulators.design.run_folders import member_names
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_count
from emulators.report.calibration import band_table
from emulators.workflows import calibrate
from emulators.workflows.calibrate import CalibrateKeys
from emulators.workflows.config import overridden
from emulators.workflows.keys import Names
from emulators.workflows.printing import noting, show_summary
from emulators.workflows.saving import write_results
from emulators.workflows.sweeps import publishing_results

FILES = ("report.html", "bands.nc", "bands.csv", "calibration.nc", *(f"{stage}_sets.csv" for stage in STAGES))
STORED = ("posterior.nc", "history_match.nc", "calibration.nc")


@dataclass
class ProjectKeys(CalibrateKeys):
    outputs: Names | None
    result: Path | None
    sets: int


fill_paths = calibrate.fill_paths


def run(keys: ProjectKeys) -> None:
    calibrate.check(keys)
    check_count("sets", keys.sets, 1, PRIOR_SAMPLES)
    if keys.result and (key := overridden(*calibrate.OPTIONS - {*WITH_RESULT, "space"}, "mcmc")):
        raise EmulatorError(f"{key} does not go with result, which has its own parameters and prior.")
    earlier = _read(keys.result) if keys.result else None
    with noting() as notes:
        model, observations = calibrate.model_and_observations(keys, keys.outputs)
        if isinstance(model, Emulator) and keys.outputs is not None:  # Before the calibration, which may be long.
            select(keys.outputs, model.outputs, "output")
        keys.each_site = False
        result = calibrate.calibrated(keys, model, observations) if earlier is None else earlier
        bands = calibrate.projected(keys, model, observations, result, keys.outputs)
    tables = {"bands.csv": band_table(bands)}
    for stage in STAGES:
        sets = tables[f"{stage}_sets.csv"] = some_sets(result, stage, keys.sets, keys.seed)
        sets.insert(0, "member", member_names(len(sets), stage), allow_duplicates=True)
    stored = {"bands": bands} | ({} if keys.result else {"calibration": result})
    with publishing_results(keys.out, FILES) as scratch:
        title = keys.title or "Constrained projection"
        summary = write_results(scratch, title, stored=stored, tables=tables, drawn=stored.values(), notes=notes)
    show_summary(summary, keys.out)


def _read(path: Path) -> xr.Dataset:
    if path.is_dir():
        found = [path / name for name in STORED if (path / name).exists()]
        if not found:
            raise EmulatorError(f"{path} holds no {' or '.join(STORED)}.")
        path = found[0]
    with open_netcdf(path) as result:
        return result.load()

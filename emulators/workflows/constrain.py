"""`emulators constrain`: an emergent constraint from a table of members and what is known of their predictor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from omegaconf import DictConfig

from emulators.calibration.emergent_constraints import emergent_constraint
from emulators.core.files import publishing
from emulators.data.io.netcdf import open_netcdf
from emulators.data.io.sources import read_table
from emulators.data.io.table import ROW_NAMES, statistic, without_summary
from emulators.errors import EmulatorError, check_choice
from emulators.workflows.config import overridden, require_published, typed
from emulators.workflows.printing import noting, show_summary
from emulators.workflows.saving import write_results


@dataclass
class ConstrainKeys:
    table: str | None
    x: str
    y: str
    observed: float | None
    observed_sd: float | None
    samples: str | None
    calibration: str | None
    input: str | None
    names: dict[str, str] | None
    units: dict[str, str] | None
    out: str
    title: str | None


TABLES = {
    "distribution.csv": ["y", "pdf", "cdf"],
    "quantiles.csv": ["level", "quantiles", "prior_quantiles"],
    "influence.csv": [
        "member",
        "member_x",
        "member_y",
        "left_out_mean",
        "left_out_sd",
        "left_out_p_value",
        "influence",
    ],
}


def run(config: DictConfig) -> None:
    job = typed(config, ConstrainKeys)
    if not job.table:
        raise EmulatorError("Give the ensemble as table=FILE x=COLUMN y=COLUMN, or try study=emergent.")
    require_published(config, Path(job.table))
    with noting() as notes:
        result = emergent_constraint(*_members(job, job.table), *_predictor(job), input=job.input)
    out = Path(job.out).expanduser()
    title = job.title or "Emergent constraint"
    tables = {file: pd.DataFrame({key: result[key].to_numpy() for key in columns}) for file, columns in TABLES.items()}
    with publishing(out, ("report.html", "constraint.nc", *TABLES)) as scratch:
        summary = write_results(
            scratch, title, stored={"constraint": result}, tables=tables, drawn=[result], notes=notes
        )
    show_summary(summary, out)


def _members(job: ConstrainKeys, path: str) -> tuple[xr.DataArray, xr.DataArray]:
    table = read_table(path, ["model"], [job.x])
    names, units = job.names or {}, job.units or {}
    for axis in (*names, *units):
        check_choice("axis", axis, "xy")
    key = table.member_key() or next((name for name in table.names if name.casefold() == "model"), None)
    table = without_summary(table, but=key)
    table.refuse_short_lines()
    members = table.labels(key) if key else range(1, len(table.frame) + 1)
    for name in members:
        if statistic(str(name).rpartition(" ")[2]):
            raise EmulatorError(f"The row {name!r} of {table.label} looks like a summary, not a member. Remove it.")

    def column(axis: str, name: str) -> xr.DataArray:
        attrs = {"units": units.get(axis, table.units.get(name, ""))}
        return xr.DataArray(table.numbers(name), {"member": list(members)}, name=names.get(axis, name), attrs=attrs)

    return column("x", job.x), column("y", job.y)


def _predictor(job: ConstrainKeys) -> tuple[Any, float | None]:
    # A file on the command line takes the place of a study's value.
    if overridden("samples", "calibration") and not overridden("observed", "observed_sd"):
        job.observed = job.observed_sd = None
    if sum(given is not None for given in (job.observed, job.samples, job.calibration)) != 1:
        raise EmulatorError(
            "Give the predictor in one way: observed=VALUE observed_sd=SD, samples=FILE or calibration=FILE."
        )
    if job.calibration is not None:
        path = Path(job.calibration).expanduser()
        with open_netcdf(path / "posterior.nc" if path.is_dir() else path) as calibration:
            return calibration.load(), job.observed_sd
    if job.samples is not None:
        table = without_summary(read_table(job.samples))
        columns = [name for name in table.names if name != ROW_NAMES]
        return table.numbers(columns[0] if len(columns) == 1 else job.x), job.observed_sd
    return job.observed, job.observed_sd

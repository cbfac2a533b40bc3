"""`emulators constrain`: an emergent constraint from a table of members and what is known of their predictor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from emulators.calibration.emergent_constraints import emergent_constraint
from emulators.data.io.formats import read_table
from emulators.data.io.netcdf import open_netcdf
from emulators.data.io.table import ROW_NAMES, names_statistic, without_summary
from emulators.errors import EmulatorError, check_choice
from emulators.workflows.config import overridden, require_published
from emulators.workflows.printing import noting, show_summary
from emulators.workflows.saving import write_results
from emulators.workflows.sweeps import publishing_results

TABLES = {
    "distribution.csv": ["y", "pdf", "cdf"],
    "quantiles.csv": ["level", "quantiles", "prior_quantiles"],
    "influence.csv": [
        "member", "member_x", "member_y", "left_out_mean", "left_out_sd", "left_out_p_value", "influence",
    ],
}  # fmt: skip
FILES = ("report.html", "constraint.nc", *TABLES)


@dataclass
class ConstrainKeys:
    table: str | None
    x: str
    y: str
    observed: float | None
    observed_sd: float | None
    samples: str | None
    calibration: Path | None
    input: str | None
    names: dict[str, str] | None
    units: dict[str, str] | None
    out: Path
    title: str | None


def run(keys: ConstrainKeys) -> None:
    if not keys.table:
        raise EmulatorError("Give the ensemble as table=FILE x=COLUMN y=COLUMN, or try study=emergent.")
    require_published(keys.table)
    with noting() as notes:
        result = emergent_constraint(*_members(keys, keys.table), *_predictor(keys), input=keys.input)
    title = keys.title or "Emergent constraint"
    tables = {file: pd.DataFrame({key: result[key].to_numpy() for key in columns}) for file, columns in TABLES.items()}
    with publishing_results(keys.out, FILES) as scratch:
        summary = write_results(
            scratch, title, stored={"constraint": result}, tables=tables, drawn=[result], notes=notes
        )
    show_summary(summary, keys.out)


def _members(keys: ConstrainKeys, path: str) -> tuple[xr.DataArray, xr.DataArray]:
    table = read_table(path, ["model"], [keys.x]).spelt_as([keys.x, keys.y])
    names, units = keys.names or {}, keys.units or {}
    for axis in (*names, *units):
        check_choice("axis", axis, "xy")
    key = table.member_key() or next((name for name in table.names if name.casefold() == "model"), None)
    table = without_summary(table, but=key)
    table.refuse_short_lines()
    members = table.labels(key) if key else range(1, len(table.frame) + 1)
    for name in members:
        if names_statistic(str(name).rpartition(" ")[2]):
            raise EmulatorError(f"The row {name!r} of {table.label} looks like a summary, not a member. Remove it.")

    def column(axis: str, name: str) -> xr.DataArray:
        attrs = {"units": units.get(axis, table.units.get(name, ""))}
        return xr.DataArray(table.numbers(name), {"member": list(members)}, name=names.get(axis, name), attrs=attrs)

    return column("x", keys.x), column("y", keys.y)


def _predictor(keys: ConstrainKeys) -> tuple[Any, float | None]:
    # A file on the command line takes the place of a study's value.
    if overridden("samples", "calibration") and not overridden("observed", "observed_sd"):
        keys.observed = keys.observed_sd = None
    if sum(given is not None for given in (keys.observed, keys.samples, keys.calibration)) != 1:
        raise EmulatorError(
            "Give the predictor in one way: observed=VALUE observed_sd=SD, samples=FILE or calibration=FILE."
        )
    if path := keys.calibration:
        with open_netcdf(path / "posterior.nc" if path.is_dir() else path) as calibration:
            return calibration.load(), keys.observed_sd
    if keys.samples is not None:
        table = without_summary(read_table(keys.samples).spelt_as([keys.x]))
        columns = [name for name in table.names if name != ROW_NAMES]
        return table.numbers(columns[0] if len(columns) == 1 else keys.x), keys.observed_sd
    return keys.observed, keys.observed_sd

"""The CSV files that go with the results."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from emulators.validation.scores import CHANGE_SCORES, SCORES

CSV_POINTS = 10_000
TABLES = (
    *("scores.csv", "checks.csv", "grid_scores.csv"),
    *("ruled_out.csv", "conflicts.csv", "nroy_sample.csv", "verdicts.csv", "shapley.csv"),
)

Tables = dict[str, pd.DataFrame]


def result_tables(results: Mapping[str, Any], checks: xr.Dataset) -> Tables:
    from emulators.report.attribution import importance
    from emulators.report.results import STRICTEST_FIRST

    scores = {
        name: results[name][[key for key in SCORES | CHANGE_SCORES if key in results[name]]].to_dataframe()
        for name in STRICTEST_FIRST
        if name in results
    }
    tables = {"scores.csv": pd.concat(scores, names=["method"]).reset_index(), "checks.csv": checks.to_dataframe()}
    if (grid := results.get("grid_scores")) is not None:
        frame = grid[[name for name in SCORES if name in grid]].to_dataframe(["output", "scenario", "biome", "period"])
        tables["grid_scores.csv"] = frame[frame["runs"] > 0].reset_index()
    if (match := results.get("history_match")) is not None:
        along = [name for name, variable in match.data_vars.items() if variable.dims == ("observation",)]
        tables["ruled_out.csv"] = match[along].to_dataframe().reset_index()
        tables["nroy_sample.csv"] = match["points"][:CSV_POINTS].to_pandas()
        if "row" in match.coords:
            tables["verdicts.csv"] = (
                match[[name for name in ("nroy", "likely_to_fail") if name in match]].to_dataframe().reset_index()
            )
    if (found := results.get("conflicts", match)) is not None and "conflicting" in found:
        table = found[["compatible", "needed_discrepancy", "tension", "in_tension"]]
        tables["conflicts.csv"] = (
            table.assign(conflicts=found["conflicting"].sum("conflict")).to_dataframe().reset_index()
        )
    if (values := results.get("shapley")) is not None:
        sizes = importance(values).assign_coords({name: values[name].variable for name in ("units", "inputs")})
        tables["shapley.csv"] = sizes.to_dataframe("mean_absolute_value", ["output", "group"]).reset_index()
    return tables

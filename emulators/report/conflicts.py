"""The report's section on observations that conflict, or are in tension."""

from typing import Any

import xarray as xr

MOST_CONFLICTS = 50


def sentences(results: list[xr.Dataset]) -> list[str]:
    """An empty match has its conflicts in its own sentence."""
    return [result.attrs["conflicts"] for result in results if "nroy" not in result]


def sets(result: xr.Dataset) -> list[list[str]]:
    return [_names(result)[row].tolist() for row in result["conflicting"].to_numpy()[:MOST_CONFLICTS]]


def troubled(result: xr.Dataset) -> list[dict[Any, Any]]:
    """A row for each observation that is in a conflict, left out of the largest set, or in tension."""
    columns = {key: result[key].to_numpy() for key in ("compatible", "needed_discrepancy", "tension", "in_tension")}
    columns |= {"name": _names(result), "conflicts": result["conflicting"].sum("conflict").to_numpy()}
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [row for row in rows if row["conflicts"] or row["in_tension"] or not row["compatible"]]


def _names(result: xr.Dataset) -> Any:
    return result[result["compatible"].dims[0]].to_numpy()

"""The section on a constrained projection: bands before and after the observations. Draw under `plots.STYLE`."""

from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from emulators.data.names import observed_coordinate
from emulators.data.periods import time_dimension
from emulators.report.fields import draw_map, label_axis, split_dimensions
from emulators.report.plots import BLUE, GREY, MOST_PANELS, WIDTH, label_of, panel_grid
from emulators.report.summary import interval, narrower

MOST_SERIES, MOST_PLACES, MOST_MAPS, MOST_SENTENCES = 12, 4, 4, 3
INTERVAL = [0.05, 0.5, 0.95]
COLOURS = {"prior": GREY, "constrained": BLUE}


def sentences(results: list[xr.Dataset]) -> list[str]:
    lines = []
    for result in results:
        ends = [one.isel({one.dims[-1]: -1}) for one in series(result) if one.attrs["timed"]]
        unobserved = [one for one in scalars(result) if "observed" not in one.attrs]
        for one in [one for one in (*ends, *unobserved) if narrowing(one).notnull()][:MOST_SENTENCES]:
            (_, before), (median, after) = (interval(*stage) for stage in one.sel(level=INTERVAL).to_numpy())
            name = label_of(one.name, one.attrs["units"], 80) + " at the last step" * ("timed" in one.attrs)
            lines.append(
                f"Given the observations, {name} is {median}, with a 90 % interval of {after}. "
                f"Under the prior that was {before}."
            )
        each = [narrowing(result[name]).median() for name in list(result.data_vars)[:MOST_PANELS]]
        if not lines and np.isfinite(each).any():
            lines.append(f"Given the observations, a 90 % band is typically {narrower(np.nanmedian(each))}.")
    return lines


def narrowing(array: xr.DataArray) -> xr.DataArray:
    """The share of the prior's 90 % interval that the observations remove."""
    width = array.sel(level=0.95, drop=True) - array.sel(level=0.05, drop=True)
    return 1 - width.sel(stage="constrained", drop=True) / width.sel(stage="prior", drop=True).where(lambda w: w > 0)


def scalars(result: xr.Dataset) -> list[xr.DataArray]:
    """As many as are drawn. Those that were not observed come first, and the most narrowed first among each."""
    if not (names := _names(result, scalar=True)):
        return []
    shares = narrowing(_side_by_side(result, names)).fillna(0).to_series()
    names.sort(key=lambda name: ("observed" in result.variables[name].attrs, -shares[name]))
    return [result[name] for name in names[:MOST_PANELS]]


def series(result: xr.Dataset) -> list[xr.DataArray]:
    """Each over (stage, level, one more dimension), in its order."""
    found = (line for name in _names(result) for line in islice(_lines(_own(result[name])), MOST_PLACES))
    return list(islice(found, MOST_SERIES))


def maps(result: xr.Dataset) -> list[xr.DataArray]:
    """Each over two dimensions, at the end of any others."""
    found = [result[name] for name in _names(result) if next(_lines(result[name]), None) is None]
    for i, one in enumerate(found[:MOST_MAPS]):
        others, drawn = split_dimensions(one[0, 0])
        found[i] = one.isel(dict.fromkeys(others, -1)).transpose(..., *drawn).assign_attrs(others=others)
    return found[:MOST_MAPS]


def band_table(result: xr.Dataset) -> pd.DataFrame:
    """A row for each stage of each scalar, step or cell, and a column for each level."""
    names, levels = _names(result, scalar=True), {level: f"q{100 * level:g}" for level in result["level"].values}
    arrays = [_side_by_side(result, names)] if names else []
    arrays += [_own(result[name]).expand_dims(output=[name]) for name in _names(result)]
    table = pd.concat(one.to_dataset("level").rename(levels).to_dataframe().reset_index() for one in arrays)
    table = table[table["q50"].notna()]
    words = table.select_dtypes(exclude="number").astype(object)
    return table.assign(**words.where(words.notna(), ""))[
        [*table.columns.drop(list(levels.values())), *levels.values()]
    ]


def intervals(arrays: list[xr.DataArray]) -> Figure:
    figure, panels = panel_grid(len(arrays), 4, 1.25, "", "")
    for axes, array in zip(panels, arrays, strict=True):
        for row, (stage, colour) in enumerate(COLOURS.items()):
            low, middle, high = array.sel(stage=stage, level=INTERVAL).to_numpy()
            axes.plot([low, high], [-row] * 2, color=colour, linewidth=6, solid_capstyle="butt")
            axes.plot(middle, -row, "|", color="black", markersize=9)
        if "observed" in array.attrs:
            axes.errorbar(array.attrs["observed"], -2, xerr=1.645 * array.attrs["observed_sd"], fmt=".", color="black")
        axes.set(yticks=[], ylim=(-2.6, 0.6))
        axes.spines["left"].set_visible(False)
        axes.locator_params("x", nbins=4)
        axes.set_title(label_of(array.name, array.attrs["units"]), y=1)
    return figure


def courses(arrays: list[xr.DataArray]) -> Figure:
    figure, panels = panel_grid(len(arrays), min(2, len(arrays)), 2.9, "", "")
    figure.set_layout_engine("constrained")
    for axes, array in zip(panels, arrays, strict=True):
        x = label_axis(axes, array[array.dims[-1]], "x")
        for stage, colour in COLOURS.items():
            low, middle, high = array.sel(stage=stage, level=INTERVAL).to_numpy()
            axes.fill_between(x, low, high, color=colour, alpha=0.35, linewidth=0)
            axes.plot(x, middle, color=colour, linewidth=1)
        if "observed" in array.coords:
            if (few := array["observed"].count() <= 150).item():
                axes.errorbar(x, array["observed"], 1.645 * array["observed_sd"], fmt="none", color="black", lw=0.4)
            axes.plot(x, array["observed"], ".", color="black", markersize=3 if few else 0.8, zorder=2 if few else 0)
        axes.set_title(label_of(array.name, array.attrs["units"], 60), y=1)
        if x.dtype.kind == "f":
            axes.locator_params("x", integer=True)
    return figure


def band_maps(array: xr.DataArray) -> Figure:
    median = array.sel(level=0.5)
    panels = [
        (f"median, {stage}", median.sel(stage=stage), float(median.min()), float(median.max())) for stage in COLOURS
    ]
    figure = Figure(figsize=(WIDTH, 2.9), layout="constrained")
    for axes, (title, values, low, high) in zip(
        figure.subplots(1, 3), [*panels, ("narrowing of the 90 % interval", narrowing(array), 0, 1)], strict=True
    ):
        figure.colorbar(draw_map(axes, values, vmin=low, vmax=high), location="bottom", aspect=30)
        axes.set_title(title)
    figure.suptitle(label_of(array.name, array.attrs["units"], 80), fontsize=10.5)
    return figure


def _names(result: xr.Dataset, scalar: bool = False) -> list[Hashable]:
    return [name for name in result.data_vars if (result.variables[name].ndim == 2) == scalar]


def _side_by_side(result: xr.Dataset, names: list[Hashable]) -> xr.DataArray:
    """Scalars along `output`, with their observations as coordinates."""
    each = [result.variables[name] for name in names]
    coords: dict[str, Any] = {"output": names, "stage": result["stage"].values, "level": result["level"].values}
    coords |= {key: ("output", [one.attrs.get(key, np.nan) for one in each]) for key in ("observed", "observed_sd")}
    return xr.DataArray(np.stack([one.values for one in each]), coords, ("output", "stage", "level"))


def _own(array: xr.DataArray) -> xr.DataArray:
    """With its own observations as `observed` and `observed_sd`, and with no other output's."""
    every = [str(key) for key in array.coords if str(key).endswith((".observed", ".observed_sd"))]
    mark = observed_coordinate(array.name)
    own = {key: key.rpartition(".")[2] for key in every if key in (mark, f"{mark}_sd")}
    return array.drop_vars([key for key in every if key not in own]).rename(own)


def _lines(array: xr.DataArray) -> Iterator[xr.DataArray]:
    """A simulator's sites; a field of one dimension; or each place of a field over time and one other."""
    if "row" in array.dims and "site" in array.coords:
        for site in pd.unique(array["site"].to_numpy()):
            line = array.isel(row=array["site"].to_numpy() == site).rename(f"{array.name} {site}".strip())
            yield (line.swap_dims(row="time").sortby("time") if "time" in line.coords else line).assign_attrs(
                timed=False
            )
        return
    time = time_dimension(array[0, 0])
    if array.ndim == 3:
        line = array if array[array.dims[-1]].dtype.kind in "OU" else array.sortby(array.dims[-1])
        yield line.assign_attrs(timed=time is not None)
    elif array.ndim == 4 and time is not None:
        (other,) = (dim for dim in array.dims[2:] if dim != time)
        for i in np.flatnonzero(array[0, 0].notnull().any([time])):
            line = array.isel({other: i}).sortby(time)
            yield line.rename(f"{array.name}, {other} {array[other][i].item()}").assign_attrs(timed=True)

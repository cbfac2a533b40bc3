"""Maps and lines over a field's own coordinates, for the sections that draw fields."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from emulators.data.coordinates import is_latitude, is_longitude, is_time
from emulators.report.plots import BLUE, GREY, WIDTH, label_of

MOST_TICKS = 20
MOST_FIELDS = 12


def map_row(title: str, panels: Sequence[tuple[str, xr.DataArray, dict[str, Any]]]) -> Figure:
    """Maps side by side, each with its heading, its values and its colours."""
    figure = Figure(figsize=(WIDTH, 2.9), layout="constrained")
    for axes, (heading, array, colours) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        figure.colorbar(draw_map(axes, array, **colours), location="bottom", aspect=30)
        axes.set_title(heading)
    figure.suptitle(title, fontsize=10.5)
    return figure


def draw_map(axes: Axes, array: xr.DataArray, **colours: Any) -> Any:
    """The second dimension runs across."""
    positions = [label_axis(axes, array[dim], "xy"[i]) for i, dim in enumerate(reversed(array.dims))]
    x, y = (np.argsort(position) for position in positions)
    return axes.pcolormesh(
        positions[0][x], positions[1][y], array.to_numpy()[np.ix_(y, x)], shading="nearest", **colours
    )


def draw_line(axes: Axes, array: xr.DataArray, level: float, style: str) -> None:
    along = label_axis(axes, array[array.dims[0]], "x") if array.ndim else np.zeros(1)
    order = np.argsort(along)
    axes.plot(along[order], array.to_numpy().ravel()[order], style, color=BLUE, markersize=2.5, linewidth=0.9)
    axes.axhline(level, color=GREY, linewidth=0.8)


def split_dimensions(array: xr.DataArray) -> tuple[list[Any], list[Any]]:
    """Those to pool, and the two at most to draw. Longitude, or else the longer one, runs across."""
    dims = sorted(array.dims, key=lambda dim: (_is_place(array[dim]), array.sizes[dim]))
    return dims[:-2], sorted(dims[-2:], key=lambda dim: is_longitude(array[dim]))


def label_axis(axes: Axes, coord: xr.DataArray, which: str) -> np.ndarray:
    """Label one axis, and return where the coordinate's values lie along it."""
    axis, values = getattr(axes, f"{which}axis"), coord.to_numpy()
    axis.set_label_text(label_of(coord.name, "" if _is_place(coord) else coord.attrs.get("units", "")))
    if is_time(coord):
        axis.set_label_text("year")
        return coord.dt.decimal_year.to_numpy()
    if values.dtype.kind in "iuf":
        # A global map is cut in the Pacific, not through Africa and Europe.
        return (values + 180) % 360 - 180 if is_longitude(coord) and np.ptp(values) > 300 else values.astype(float)
    ticks = np.arange(0, len(values), math.ceil(len(values) / MOST_TICKS))
    axis.set_ticks(ticks, [label_of(value, most=12) for value in values[ticks]], rotation=90 if which == "x" else 0)
    return np.arange(len(values))


def _is_place(coord: xr.DataArray) -> bool:
    return is_latitude(coord) or is_longitude(coord)

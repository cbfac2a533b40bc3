"""Where in a field the emulator errs. Draw these under `plots.STYLE`."""

import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from emulators.data.alignment import is_latitude, is_longitude, is_time
from emulators.data.fields import field_results
from emulators.report.plots import BLUE, GREY, WIDTH, label_of

MOST_FIELDS = 12
MOST_NAMED = 20


def views(validation: xr.Dataset) -> list[xr.Dataset]:
    """Each field's maps over at most two dimensions. `attrs` has its `name`, and the dimensions `pooled` away."""
    found = []
    for name, result in list(field_results(validation).items())[:MOST_FIELDS]:
        maps = result[["spread", "rmse", "coverage"]].squeeze(drop=True)
        pooled, drawn = split_dimensions(maps["rmse"])
        view = (maps[["spread", "rmse"]] ** 2).mean(pooled) ** 0.5
        view["coverage"] = maps["coverage"].mean(pooled)
        view = view.transpose(*drawn)
        found.append(
            view.drop_attrs(deep=False).assign_attrs(name=name, units=maps["rmse"].attrs["units"], pooled=pooled)
        )
    return found


def changes(validation: xr.Dataset) -> list[xr.Dataset]:
    """Each time series' true and predicted change by run. `attrs` has its `name`, `units`, `r2` and `rmse`."""
    found = []
    for name, result in field_results(validation, "true_change").items():
        own = validation[["change_r2", "change_rmse"]].sel(output=name)
        if not np.isnan(r2 := own["change_r2"].item()):
            attrs = {"name": name, "units": own["units"].item(), "r2": r2, "rmse": own["change_rmse"].item()}
            found.append(result[["true_change", "predicted_change"]].drop_attrs(deep=False).assign_attrs(attrs))
    return found[:MOST_FIELDS]


def change_plots(found: list[xr.Dataset]) -> Figure:
    """Predicted against true change, with a panel for each series."""
    columns = min(3, len(found))
    rows = math.ceil(len(found) / columns)
    figure = Figure(figsize=(WIDTH * max(columns, 1.5) / 3, 2.9 * rows), layout="constrained")
    for i, change in enumerate(found):
        axes = figure.add_subplot(rows, columns, i + 1, title=label_of(change.attrs["name"], change.attrs["units"], 44))
        true = change["true_change"]
        axes.plot(true, change["predicted_change"], ".", color=BLUE, markersize=4)
        axes.plot(*[[true.min(), true.max()]] * 2, color=GREY, linewidth=0.8)
        axes.text(0.04, 0.97, f"R² {change.attrs['r2']:.2f}", transform=axes.transAxes, va="top")
        axes.set(xlabel="true change", ylabel="predicted change")
    return figure


def misfits(match: xr.Dataset) -> list[xr.DataArray]:
    """As `views`, for the misfit of each field that a match observed."""
    found = []
    for name, result in list(field_results(match, "misfit").items())[:MOST_FIELDS]:
        pooled, drawn = split_dimensions(misfit := result["misfit"].squeeze(drop=True))
        found.append(misfit.mean(pooled).transpose(*drawn).assign_attrs(name=name, pooled=pooled))
    return found


def split_dimensions(array: xr.DataArray) -> tuple[list[Any], list[Any]]:
    """Those to pool, and the two at most to draw. Longitude, or else the longer one, runs across."""
    dims = sorted(array.dims, key=lambda dim: (_is_place(array[dim]), array.sizes[dim]))
    return dims[:-2], sorted(dims[-2:], key=lambda dim: is_longitude(array[dim]))


def misfit_map(misfit: xr.DataArray) -> Figure:
    figure = Figure(figsize=(0.7 * WIDTH, 3.2), layout="constrained")
    axes, label = figure.add_subplot(title=label_of(misfit.attrs["name"], most=60)), "misfit, in standard deviations"
    if misfit.ndim == 2:
        axes.set_facecolor("0.85")
        figure.colorbar(draw_map(axes, misfit, cmap="RdBu_r", vmin=-4, vmax=4), label=label, extend="both")
    else:
        _draw_line(axes, misfit, 0, ".")
        axes.set_ylabel(label)
    return figure


def _draw_line(axes: Axes, array: xr.DataArray, level: float, style: str) -> None:
    along = label_axis(axes, array[array.dims[0]], "x") if array.ndim else np.zeros(1)
    order = np.argsort(along)
    axes.plot(along[order], array.to_numpy().ravel()[order], style, color=BLUE, markersize=2.5, linewidth=0.9)
    axes.axhline(level, color=GREY, linewidth=0.8)


def error_maps(view: xr.Dataset) -> Figure:
    figure = Figure(figsize=(WIDTH, 2.9), layout="constrained")
    units = view.attrs["units"]
    panels: dict[str, tuple[str, dict[str, Any]]] = {
        "spread": (label_of("spread between runs", units, 44), {"cmap": "viridis", "vmin": 0}),
        "rmse": (label_of("held-out RMSE", units, 44), {"cmap": "magma_r", "vmin": 0}),
        "coverage": ("share inside the 95 % interval", {"cmap": "RdYlBu", "vmin": 0.7, "vmax": 1}),
    }
    for axes, (name, (title, colours)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        array = view[name]
        if array.ndim == 2:
            mesh = draw_map(axes, array, **colours)
            figure.colorbar(mesh, location="bottom", extend="min" if name == "coverage" else "neither", aspect=30)
        else:
            _draw_line(axes, array, 0.95 if name == "coverage" else 0, ".-")
        axes.set_title(title)
    figure.suptitle(label_of(view.attrs["name"], most=80), fontsize=10.5)
    return figure


def draw_map(axes: Axes, array: xr.DataArray, **colours: Any) -> Any:
    """The second dimension runs across."""
    positions = [label_axis(axes, array[dim], "xy"[i]) for i, dim in enumerate(reversed(array.dims))]
    x, y = (np.argsort(one) for one in positions)
    return axes.pcolormesh(
        positions[0][x], positions[1][y], array.to_numpy()[np.ix_(y, x)], shading="nearest", **colours
    )


def _is_place(coord: xr.DataArray) -> bool:
    return is_latitude(coord) or is_longitude(coord)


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
    ticks = np.arange(0, len(values), math.ceil(len(values) / MOST_NAMED))
    axis.set_ticks(ticks, [label_of(value, most=12) for value in values[ticks]], rotation=90 if which == "x" else 0)
    return np.arange(len(values))

"""Tables and figures of a result of `grid_scores`. Draw them under `plots.STYLE`.

The page's section is grids.html.jinja. It needs `results.grids`, and this module as `grids`.
"""

import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from emulators.report.plots import GREY, WIDTH, label_of, panel_grid

MOST_OUTPUTS = 12
MOST_BIOMES = 16
COLOURS = ("#2a6f97", "#3a9a5b", "#e08a1e", "#d1342f", "#8e5ea2", "#17a2b8", "#8c564b", "#d66fb0")
GROUPINGS = ("scenario", "biome", "period")
_SCORES = ("runs", "r2", "nrmse", "rmse", "relative_bias", "coverage")


def groupings(scores: xr.Dataset) -> list[str]:
    """Those that divide the rows."""
    return [dim for dim in GROUPINGS if scores.sizes[dim] > 1]


def table(scores: xr.Dataset, dim: str | None = None) -> list[dict[str, Any]]:
    """A row for each output and each group that has rows, pooled over the other groupings. With no `dim`, over all."""
    groups = range(1, scores.sizes[dim]) if dim else [0]
    dim = dim or "scenario"
    pooled = scores[list(_SCORES)].isel({other: 0 for other in GROUPINGS if other != dim}).transpose("output", dim)
    values = {name: pooled[name].to_numpy() for name in _SCORES}
    names = _scenario_names(scores) if dim == "scenario" else scores[dim].to_numpy()
    return [
        {"output": output, "units": units, "group": names[j], **{name: one[i, j] for name, one in values.items()}}
        for i, (output, units) in enumerate(zip(scores["output"].to_numpy(), scores["units"].to_numpy(), strict=True))
        for j in groups
        if values["runs"][i, j]
    ]


def outputs(scores: xr.Dataset) -> list[xr.Dataset]:
    return [scores.isel(output=i) for i in range(min(scores.sizes["output"], MOST_OUTPUTS))]


def trajectories(scores: xr.Dataset) -> Figure:
    """A panel for each output, over all the cells."""
    return _trajectories({_title(one): one.isel(biome=0) for one in outputs(scores)}, 3)


def biome_trajectories(output: xr.Dataset) -> Figure:
    """A panel for each biome, of one output."""
    biomes = (output.isel(biome=i) for i in range(1, min(output.sizes["biome"], MOST_BIOMES + 1)))
    return _trajectories({one["biome"].item(): one for one in biomes}, 4)


def _trajectories(panels: dict[str, xr.Dataset], columns: int) -> Figure:
    figure, grid = panel_grid(len(panels), min(columns, len(panels)), 2.1 if len(panels) > 2 else 3, "", "")
    first = next(iter(panels.values()))
    names = _scenario_names(first)
    drawn = range(1, min(len(names), len(COLOURS) + 2)) if len(names) > 1 else [0]
    # The past is black, as is the only line where there are no scenarios.
    coloured = [i for i in drawn if i and not names[i].casefold().startswith("hist")]
    colours = dict.fromkeys(drawn, "#1d262d") | dict(zip(coloured, COLOURS, strict=False))
    for axes, (title, panel) in zip(grid, panels.items(), strict=True):
        years = panel["year"].to_numpy()
        for i, colour in colours.items():
            true, mean = (panel[f"trajectory_{kind}"].isel(scenario=i).to_numpy() for kind in ("true", "predicted"))
            at = ~np.isnan(true)
            marker = "." if at.sum() < 10 else None
            axes.plot(years[at], true[at], color=colour, linewidth=2.4, alpha=0.3, marker=marker)
            axes.plot(years[at], mean[at], color=colour, linewidth=0.7, marker=marker, markersize=3)
        axes.set_title(label_of(title, most=34))
        axes.xaxis.get_major_locator().set_params(nbins=5, integer=True)  # type: ignore[call-arg]
        axes.ticklabel_format(axis="x", useOffset=False)
    key = [Line2D([], [], color=GREY, linewidth=3, alpha=0.5), Line2D([], [], color="#1d262d", linewidth=0.7)]
    key += [Line2D([], [], color=colours[i], marker="s", linestyle="") for i in drawn if i]
    words = ["simulator", "emulator", *(label_of(names[i], most=30) for i in drawn if i)]
    figure.legend(
        key,
        words,
        loc="lower center",
        ncols=min(len(key), 7),
        frameon=False,
        columnspacing=1.2,
        borderaxespad=0,
        borderpad=0.1,
        labelspacing=0.1,
    )
    return figure


def error_maps(scores: xr.Dataset) -> Figure:
    """Each cell's mean error, with the largest drawn on top."""
    lon, lat = scores["lon"].to_numpy(), scores["lat"].to_numpy()
    # A region across the date line is drawn in one piece.
    lon = lon % 360 if np.ptp(lon % 360) < min(np.ptp(lon), 180) else lon
    step = min(np.diff(np.unique(one)).min(initial=np.inf) for one in (lon, lat))
    step = step if np.isfinite(step) else 1.0
    width, height = (np.ptp(one) + 2 * step for one in (lon, lat))
    shown, columns = outputs(scores), 2 if width > 1.6 * height else 3
    inches = WIDTH / columns - 1.2
    rows, across = math.ceil(len(shown) / columns), min(len(shown), columns)
    tall = min(3.2, max(1.2, inches * height / width)) + 0.6
    figure = Figure(figsize=(WIDTH * across / columns, rows * tall), layout="constrained")
    grid = [figure.add_subplot(rows, across, i + 1) for i in range(len(shown))]
    side = max(72 * min(inches / width, 3.2 / height) * step * 0.85, min(4.0, max(1.0, 150 / math.sqrt(len(lon)))))
    for axes, output in zip(grid, shown, strict=True):
        bias = output["map_bias"].isel(scenario=0).to_numpy()
        order = np.argsort(np.abs(bias))[: np.count_nonzero(~np.isnan(bias))]
        # One wild cell would wash out the others.
        limit = (np.quantile(np.abs(bias[order]), 0.98) if len(order) else 0) or np.abs(bias[order]).max(initial=0) or 1
        dots = axes.scatter(
            lon[order], lat[order], side**2, bias[order], marker="s", cmap="RdBu_r", vmin=-limit, vmax=limit, lw=0
        )
        figure.colorbar(dots, extend="both", aspect=16, pad=0.02).formatter.set_powerlimits((-3, 4))  # type: ignore[attr-defined]
        margin = step + 0.02 * max(width, height)
        axes.set(xlim=(lon.min() - margin, lon.max() + margin), ylim=(lat.min() - margin, lat.max() + margin))
        axes.set(title=_title(output), facecolor="#b9c0c6")
        axes.xaxis.set_major_formatter(lambda value, _: _degrees((value + 180) % 360 - 180, "WE"))
        axes.yaxis.set_major_formatter(lambda value, _: _degrees(value, "SN"))
        axes.locator_params(nbins=5)
    return figure


def _title(output: xr.Dataset) -> str:
    return label_of(output["output"].item(), output["units"].item(), 34)


def _degrees(value: float, sides: str) -> str:
    return f"{abs(round(value, 6)):g}°{sides[int(value > 0)] if round(value, 6) % 180 else ''}"


def _scenario_names(scores: xr.Dataset) -> list[str]:
    pairs = zip(scores["scenario"].to_numpy(), scores["held_out"].to_numpy(), strict=True)
    return [f"{name} (held out)" if held_out else str(name) for name, held_out in pairs]

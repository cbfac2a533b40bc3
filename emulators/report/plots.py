"""The report's figures. Draw them under `STYLE`."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from emulators.report.densities import MOST_PAIRED, Densities

BLUE, RED, GREY = "#2a6f97", "#d1342f", "#8a949c"
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    # Names come from users' files: a dollar sign is not the start of a formula.
    "text.parse_math": False,
    "text.usetex": False,
}
WIDTH = 10.5
MOST_PANELS = 48
MOST_DOTS = 2000
LETTER = 0.072
"""The width of one, in inches."""


def label_of(name: object, units: object = "", most: int = 26) -> str:
    """In at most this many letters: a long name loses its middle, and the units are given if they fit."""
    text = str(name) if len(str(name)) <= most else f"{str(name)[: most // 2]}…{str(name)[1 - most // 2 :]}"
    return f"{text} ({units})" if str(units) not in ("", "1") and len(text) + len(str(units)) < most else text


def panel_grid(count: int, columns: int, height: float, x_label: str, y_label: str) -> tuple[Figure, Iterator[Axes]]:
    """Panels of a fixed size. Margins are set by hand, as automatic layout draws everything twice."""
    width = WIDTH * (min(count, columns) + 0.4) / (columns + 0.4)
    columns, rows = min(count, columns), math.ceil(count / columns)
    total = rows * height + 0.35
    figure = Figure(figsize=(width, total))
    grid = figure.add_gridspec(
        rows,
        columns,
        left=0.8 / width,
        right=1 - 0.2 / width,
        top=1 - 0.3 / total,
        bottom=0.6 / total,
        wspace=0.32,
        hspace=0.62 / (height - 0.62),
    )
    figure.supxlabel(x_label, fontsize=9.5, y=0.04 / total)
    figure.supylabel(y_label, fontsize=9.5, x=0.04 / width)
    return figure, (figure.add_subplot(grid[divmod(i, columns)]) for i in range(count))


def _shown(validation: xr.Dataset) -> list[xr.Dataset]:
    """Each output, or the worst ones if there are too many to draw."""
    worst = np.argsort(-validation["pmae"].fillna(0).to_numpy(), kind="stable")[:MOST_PANELS]
    return [validation.isel(output=i) for i in sorted(worst)]


def predicted_against_true(validation: xr.Dataset) -> Figure:
    outputs = _shown(validation)
    figure, panels = panel_grid(len(outputs), 5 if len(outputs) > 4 else 4, 2.3, "simulator", "emulator")
    for axes, output in zip(panels, outputs, strict=True):
        step = math.ceil(output.sizes["member"] / MOST_DOTS)
        true, mean, sd = (output[name].to_numpy()[::step] for name in ("true", "predicted", "sd"))
        missed = np.abs(output["standardised_error"].to_numpy()[::step]) > 1.96
        bars = np.stack([mean - 1.96 * sd, mean + 1.96 * sd, mean * np.nan], axis=1)
        axes.plot(np.repeat(true, 3), bars.ravel(), color=BLUE, alpha=0.16, linewidth=0.5)
        for chosen, colour in ((~missed, BLUE), (missed, RED)):
            axes.plot(true[chosen], mean[chosen], ".", color=colour, markersize=2.8)
        if np.isfinite(true).any():
            axes.plot(*[[np.nanmin(true), np.nanmax(true)]] * 2, color="black", linewidth=0.7)
        axes.set_title(label_of(output["output"].item(), output["units"].item()), y=1)
        axes.text(0.04, 0.97, f"R² {output['r2'].item():.2f}", transform=axes.transAxes, va="top")
        axes.locator_params(nbins=3)
    return figure


def rank_histograms(validation: xr.Dataset) -> Figure:
    outputs = _shown(validation)
    figure, panels = panel_grid(
        len(outputs), 5 if len(outputs) > 4 else 4, 1.7, "rank of the true value in the prediction", "runs"
    )
    for axes, output in zip(panels, outputs, strict=True):
        counts = output["rank_histogram"].to_numpy()
        expected = counts.mean()
        slack = 2 * math.sqrt(expected * (1 - 1 / len(counts)))
        axes.stairs(counts, np.linspace(0, 1, len(counts) + 1), fill=True, color=BLUE)
        axes.axhspan(max(0, expected - slack), expected + slack, color=GREY, alpha=0.4, linewidth=0)
        axes.set_title(label_of(output["output"].item()), y=1)
        axes.set(xlim=(0, 1), xticks=[0, 0.5, 1])
        axes.yaxis.set_major_locator(MaxNLocator(2, integer=True))
    return figure


def marginals(densities: Densities) -> Figure:
    shown = densities.ranked[:MOST_PANELS]
    figure, panels = panel_grid(len(shown), 7, 1.45, "", _measure(densities))
    top = max(densities.marginal(i).max() for i in shown)
    for position, (axes, i) in enumerate(zip(panels, shown, strict=True)):
        values = densities.marginal(i)
        axes.stairs(values, np.linspace(0, 1, len(values) + 1), fill=True, color=BLUE)
        axes.axvline(_default(densities, i), color=RED, linewidth=1.2)
        axes.set_title(label_of(densities.names[i], most=18), y=1)
        axes.set(xlim=(0, 1), ylim=(0, 1.03 * top))
        axes.set_xticks(*_ticks(densities, i))
        if position % 7:
            axes.set_yticks([])
        elif densities.uniform:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def pairs(densities: Densities, count: int = 6) -> Figure:
    """The most constrained inputs against each other."""
    shown = densities.ranked[:count]
    size = len(shown) - 1
    side = 1.6 * size + 2.4
    figure = Figure(figsize=(side + 1, side))
    grid = figure.add_gridspec(
        size,
        size,
        left=1 / (side + 1),
        right=(side - 0.3) / (side + 1),
        bottom=0.7 / side,
        top=0.98,
        wspace=0.1,
        hspace=0.1,
    )
    cells = {
        (row, column): densities.pair(shown[row + 1], shown[column]) for row in range(size) for column in range(row + 1)
    }
    top = _top(densities, max(values.max() for values in cells.values()))
    for (row, column), values in cells.items():
        i, j = shown[row + 1], shown[column]
        axes = figure.add_subplot(grid[row, column])
        image = axes.imshow(values, origin="lower", extent=(0, 1, 0, 1), vmin=0, vmax=top, aspect="auto")
        axes.plot(
            _default(densities, j),
            _default(densities, i),
            "o",
            color=RED,
            markeredgecolor="white",
            scalex=False,
            scaley=False,
        )
        axes.set(xticks=[], yticks=[])
        if row == size - 1:
            axes.set_xticks(*_ticks(densities, j))
            axes.set_xlabel(label_of(densities.names[j], most=20))
        if column == 0:
            axes.set_yticks(*_ticks(densities, i))
            axes.set_ylabel(label_of(densities.names[i], most=20))
    _colour_bar(figure, image, densities, side / (side + 1))
    return figure


def all_pairs(densities: Densities) -> Figure:
    """Every pair as one picture, since hundreds of separate axes would be slow to draw."""
    shown = densities.ranked[:MOST_PAIRED]
    size, bins = len(shown) - 1, densities.bins
    pitch = bins + 1
    mosaic = np.full((size * pitch, size * pitch), np.nan)
    for row in range(size):
        for column in range(row + 1):
            values = densities.pair(shown[row + 1], shown[column])[::-1]
            stretched = np.ix_(*(np.arange(bins) * length // bins for length in values.shape))
            mosaic[row * pitch : row * pitch + bins, column * pitch : column * pitch + bins] = values[stretched]
    figure = Figure(figsize=(WIDTH, WIDTH))
    axes = figure.add_axes((0.14, 0.14, 0.85, 0.85), frameon=False)
    image = axes.imshow(mosaic, vmin=0, vmax=_top(densities, np.nanmax(mosaic)), interpolation="nearest")
    centres, names = np.arange(size) * pitch + bins / 2, [label_of(densities.names[i], most=20) for i in shown]
    axes.set_xticks(centres, names[:-1], rotation=90)
    axes.set_yticks(centres, names[1:])
    _colour_bar(figure, image, densities, 0.88)
    return figure


def _colour_bar(figure: Figure, image: Any, densities: Densities, left: float) -> None:
    axes = figure.add_axes((left, 0.55, 0.02, 0.4))
    figure.colorbar(image, axes, label=_measure(densities), format=PercentFormatter(1) if densities.uniform else None)


def _top(densities: Densities, largest: float) -> float:
    """Sampling noise can lift an estimated share above 1."""
    return min(largest, 1) if densities.uniform else largest


def _measure(densities: Densities) -> str:
    return "share not ruled out" if densities.uniform else "density of NROY points"


def _default(densities: Densities, i: int) -> float:
    return float(densities.position(i, densities.match["default"].to_numpy()[i : i + 1])[0])


def _ticks(densities: Densities, i: int) -> tuple[np.ndarray, list[str]]:
    """Two round values well inside the range, so that neighbouring panels' labels do not touch."""
    low, high = densities.lower[i], densities.upper[i]
    if densities.scales[i] == "switch" or low == high:
        values = np.array([low, high])
    elif densities.scales[i] == "log":
        digits = max(1, 2 - math.floor(math.log10(math.log(high / low))) - (high > 8 * low))
        values = np.array([float(f"{low * (high / low) ** share:.{digits}g}") for share in (0.2, 0.8)])
    else:
        values = np.round(low + (high - low) * np.array([0.2, 0.8]), -math.floor(math.log10((high - low) / 6)))
    return densities.position(i, values), [f"{value + 0:.7g}" for value in values]

"""The section on Shapley values: each group's mean absolute value, and a beeswarm plot."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from emulators.errors import listing
from emulators.report import Results
from emulators.report.plots import BLUE, GREY, LETTER, MOST_DOTS, RED, label_of, panel_grid

MOST_OUTPUTS = 12
MOST_GROUPS = 12
COLOURS = LinearSegmentedColormap.from_list("", [BLUE, "#b9a9bd", RED]).with_extremes(bad=GREY)


def shapley_sentences(found: Results) -> list[str]:
    (values,) = found["shapley"]
    led: dict[str, list[str]] = {}
    for row in leaders(values, values.sizes["output"]):
        if row["groups"]:
            led.setdefault(row["groups"][0][0], []).append(row["output"])
    leading = listing((f"{group} (for {listing(outputs, 4)})" for group, outputs in led.items()), 5)
    return [f"By Shapley value, what moves the predictions most is {leading}."] if led else []


def importance(values: xr.DataArray) -> xr.DataArray:
    """The mean absolute value over (group, output), from the rows that have one."""
    return abs(values.reset_coords(drop=True)).mean("row")


def leaders(values: xr.DataArray, most: int) -> list[dict[str, Any]]:
    """For each of the first outputs, its base value, its largest standard error and its three leading groups."""
    values = values.isel(output=slice(most))
    groups, sizes = values["group"].to_numpy(), importance(values).transpose("output", "group").to_numpy()
    columns = values["output"], values["units"], values["base_value"], values["standard_error"].max(("row", "group"))
    return [
        {
            "output": output,
            "units": units,
            "base_value": base,
            "error": error,
            "groups": [
                (groups[i], size[i] / size.sum())
                for i in np.argsort(-size, kind="stable")[:3]
                if size[i] > size.sum() / 1000
            ],
        }
        for size, output, units, base, error in zip(sizes, *(column.to_numpy() for column in columns), strict=True)
    ]


def bars(values: xr.DataArray) -> Figure:
    figure, panels = _panels(values, 0.2, "mean absolute Shapley value")
    for axes, shown, _ in panels:
        axes.barh(range(shown.shape[1]), np.abs(shown).sum(axis=0) / max(1, len(shown)), 0.7, color=BLUE)
        axes.set_xlim(left=0)
    return figure


def beeswarm(values: xr.DataArray) -> Figure:
    figure, panels = _panels(values, 0.3, "Shapley value")
    for axes, shown, features in panels:
        step = max(1, math.ceil(len(shown) / MOST_DOTS))
        # Shuffled, so that neither end of a sorted table is drawn on top.
        rows = np.random.default_rng(0).permutation(len(shown))[::step]
        axes.axvline(0, color=GREY, linewidth=0.7, zorder=0)
        if len(rows):
            x, edges = shown[rows].T, np.linspace(shown.min(), shown.max(), 80)
            y = [place + _swarm(np.digitize(line, edges)) for place, line in enumerate(x)]
            shades = np.concatenate([_shade(feature) for feature in features[rows].T])
            axes.scatter(x.ravel(), np.ravel(y), 6 if len(rows) > 100 else 12, COLOURS(shades), linewidths=0)
    width, height = figure.get_size_inches()
    key = figure.add_axes((1 - 1.5 / width, 0.1 / height, 1 / width, 0.07 / height))
    figure.colorbar(ScalarMappable(cmap=COLOURS), key, orientation="horizontal", ticks=[], drawedges=False)
    key.text(-0.05, 0.4, "low input", transform=key.transAxes, ha="right", va="center")
    key.text(1.05, 0.4, "high", transform=key.transAxes, va="center")
    return figure


def _panels(values: xr.DataArray, pitch: float, label: str) -> tuple[Figure, Iterator[tuple[Axes, Any, Any]]]:
    """A labelled panel for each output, with its values and feature values (rows, groups), the largest group first."""
    values = values.isel(output=slice(MOST_OUTPUTS)).transpose("row", "group", "output")
    names = [label_of(name) for name in values["group"].to_numpy()]
    count, lines = values.sizes["output"], min(len(names), MOST_GROUPS)
    columns = 3 if count > 4 or count == 3 else 2
    figure, grid = panel_grid(count, columns, max(1.4, 0.75 + pitch * lines), label, "")
    gutter = 0.25 + LETTER * max(14 if len(names) > lines else 0, *map(len, names))
    pane = figure.get_figwidth() / min(count, columns)

    def panels() -> Iterator[tuple[Axes, Any, Any]]:
        for i, axes in enumerate(grid):
            output = values.isel(output=i)
            output = output.isel(row=output.notnull().all("group").to_numpy())
            order = np.argsort(-np.abs(output.to_numpy()).sum(axis=0), kind="stable")
            shown, features = output.to_numpy()[:, order], output["feature_value"].to_numpy()[:, order]
            labels = [names[j] for j in order[:lines]]
            if len(names) > lines:
                shown[:, lines - 1], features[:, lines - 1] = shown[:, lines - 1 :].sum(axis=1), np.nan
                labels[-1] = f"{len(names) - lines + 1} others"
            box, width = axes.get_position(), figure.get_figwidth()
            axes.set_position(
                ((i % columns * pane + gutter) / width, box.y0, (pane - gutter - 0.2) / width, box.height)
            )
            axes.set_title(label_of(output["output"].item(), output["units"].item()), y=1)
            axes.set_yticks(range(lines), labels)
            axes.set_ylim(lines - 0.4, -0.6)
            axes.tick_params(axis="y", length=0)
            axes.locator_params(axis="x", nbins=4)
            axes.ticklabel_format(axis="x", scilimits=(-3, 4))
            yield axes, shown[:, :lines], features[:, :lines]

    return figure, panels()


def _swarm(bins: np.ndarray) -> np.ndarray:
    """Offsets that pile up the dots of each bin evenly about their line."""
    counts = np.bincount(bins)
    place = bins.argsort(kind="stable").argsort() - (counts.cumsum() - counts)[bins]
    return 0.8 * (place - (counts[bins] - 1) / 2) / max(4, counts.max())


def _shade(feature: np.ndarray) -> np.ndarray:
    """Ranks on (0, 1), so that skew and outliers do not wash out the colours."""
    ordered = np.sort(feature)
    ranks = (ordered.searchsorted(feature) + ordered.searchsorted(feature, "right")) / (2 * len(feature))
    return np.where(np.isnan(feature), np.nan, ranks)

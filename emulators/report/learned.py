"""The section on what a history match has taught: stages, skill, optical depth, induced constraints and rankings."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from emulators.data.categories import recorded_categories
from emulators.errors import counted, listing
from emulators.report import Results
from emulators.report.plots import BLUE, GREY, RED, WIDTH, label_categories, label_of, mark_default, percent

MOST_BARS = 40


def by_kind(results: list[xr.Dataset]) -> dict[str, xr.Dataset]:
    return {result.attrs["kind"]: result for result in results}


def learned_sentences(found: Results) -> Iterator[str]:
    kinds = by_kind(found["learned"])
    if (stages := kinds.get("stages")) is not None:
        counts = [f"{name}: {runs:,}" for name, runs in stages["runs"].to_series().items()]
        if "within_limits" in stages:
            within = stages["within_limits"].to_numpy()
            counts = [f"{count} ({number:,})" for count, number in zip(counts, within, strict=True)]
        note = ", with those within the limits in brackets" if "within_limits" in stages else ""
        yield f"Runs at each stage{note}. {'; '.join(counts)}."
    if (induced := kinds.get("induced")) is not None and not induced["observed"].all():
        share = induced["interval_share"][~induced["observed"]].to_series().sort_values()
        narrowed = listing((f"{name} to {percent(value)}" for name, value in share[share < 0.9].items()), 4)
        yield (
            f"Runs drawn from NROY would spread less, as a share of the 90 % interval over the whole space: {narrowed}."
            if narrowed
            else "In the unobserved scalar outputs, runs drawn from NROY would spread nearly as widely as any."
        )
    if (ranking := kinds.get("ranking")) is not None:
        best, projection = ranking.isel(candidate=0), ranking.attrs["projection"]
        yield (
            f"Of the candidates, observing {best['candidate'].item()} to within {best['observation_sd'].item():.3g} "
            f"would narrow {projection} most, by about {100 * best['narrowing'].item():.0f} %."
            if best["narrowing"].item() > max(0.01, 2 * best["narrowing_error"].item())
            else f"No candidate observation would clearly narrow {projection}."
        )
    if (design := kinds.get("next_wave")) is not None:
        clear = " and clear of likely failures" if design.attrs["avoids_failures"] else ""
        yield f"next_wave.csv proposes {counted(design.sizes['member'], 'run')}, spread through NROY{clear}."


def _bars(names: np.ndarray, label: str) -> Figure:
    height = 0.24 * len(names) + 1.1
    figure = Figure(figsize=(0.75 * WIDTH, height))
    axes = figure.add_axes((0.26, 0.6 / height, 0.7, 1 - 0.95 / height), xlabel=label, ylim=(len(names) - 0.4, -0.6))
    axes.set_yticks(range(len(names)), [label_of(name) for name in names])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def induced(result: xr.Dataset) -> Figure:
    shown = result.sortby("interval_share").isel(output=slice(MOST_BARS))
    figure, rows = _bars(shown["output"].to_numpy(), "share of the spread that is left"), range(shown.sizes["output"])
    axes = figure.axes[0]
    axes.barh(rows, shown["interval_share"], color=np.where(shown["observed"], GREY, BLUE))
    if "range_share" in shown:
        axes.plot(shown["range_share"], rows, "D", color=RED, markersize=4)
    axes.axvline(1, color="black", linewidth=0.7)
    return figure


def ranking(result: xr.Dataset) -> Figure:
    shown = result.isel(candidate=slice(MOST_BARS))
    figure = _bars(shown["candidate"].to_numpy(), f"expected narrowing of {label_of(result.attrs['projection'])}")
    figure.axes[0].barh(
        range(shown.sizes["candidate"]), shown["narrowing"], xerr=2 * shown["narrowing_error"], color=BLUE
    )
    figure.axes[0].set_xlim(left=0)
    return figure


def projections(result: xr.Dataset) -> Figure:
    """Optical depth above the diagonal, the least implausibility below it, and NROY density on it."""
    size, cutoff, default = result.sizes["row"], result.attrs["cutoff"], result["default_position"].to_numpy()
    side = min(WIDTH - 1.3, 1.6 * size + 1.6)
    figure = Figure(figsize=(side + 1.3, side))
    edges = {"left": 0.8 / (side + 1.3), "right": (side - 0.1) / (side + 1.3), "bottom": 0.6 / side, "top": 0.98}
    grid = figure.add_gridspec(size, size, **edges, wspace=0.12, hspace=0.12)
    depth, least = result["optical_depth"].to_numpy(), result["least_implausibility"].to_numpy()
    top = np.fmax.reduce(depth, axis=None, initial=1e-9)
    images, categories = {}, recorded_categories(result)
    for i, j in np.ndindex(size, size):
        axes = figure.add_subplot(grid[i, j], xlim=(0, 1), xticks=[], yticks=[])
        if i == j:
            density = np.nan_to_num(result["nroy_density"].to_numpy()[i])
            axes.stairs(density, np.linspace(0, 1, len(density) + 1), fill=True, color=BLUE)
            axes.axvline(default[i], color=RED, linewidth=1.2)
        else:
            extent: dict[str, Any] = {"origin": "lower", "extent": (0, 1, 0, 1), "aspect": "auto"}
            images[i < j] = (
                axes.imshow(depth[i, j], vmin=0, vmax=top, **extent)
                if i < j
                else axes.imshow(least[i, j].clip(0, 1e9), "PuOr_r", TwoSlopeNorm(cutoff, 0, 2 * cutoff), **extent)
            )
            mark_default(axes, default[j], default[i])
        if i == size - 1:
            axes.set_xlabel(label_of(result["row"][j].item(), most=18))
        if words := categories.get(result["row"][j].item()):
            if i == size - 1:
                label_categories(axes, (np.arange(len(words)) + 0.5) / len(words), words)
        elif i == size - 1:
            labels = axes.set_xticks([0, 1], [f"{result[end][j].item():.3g}" for end in ("lower", "upper")])
            for tick, alignment in zip(labels, ("left", "right"), strict=True):
                tick.label1.set_horizontalalignment(alignment)  # type: ignore[arg-type]
        if j == 0:
            axes.set_ylabel(label_of(result["row"][i].item(), most=18))
    for upper, image in images.items():
        bar = figure.add_axes(((side + 0.1) / (side + 1.3), 0.56 if upper else 0.1, 0.018, 0.4))
        label = "optical depth" if upper else "least implausibility"
        figure.colorbar(image, bar, label=label, format=PercentFormatter(1) if upper else None)
    return figure

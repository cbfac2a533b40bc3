"""The sections on sensitivity analysis, by Sobol, FAST, Morris and the other methods, and on screening."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from emulators.data.categories import recorded_categories
from emulators.errors import counted, listing
from emulators.report import Results
from emulators.report.plots import BLUE, GREY, LETTER, RED, WIDTH, label_categories, label_of, panel_grid

MOST_INPUTS, MOST_OUTPUTS = 48, 26
MOST_CURVES, MOST_DRAWN, MOST_BARS = 8, 12, 10
MOST_SCREENED, MOST_SCREENED_OUTPUTS = 60, 8
TITLES = {
    "one_at_a_time": "One at a time",
    "fast": "FAST",
    "sobol": "Sobol",
    "sobol_groups": "Sobol, by group",
    "shapley_effects": "Shapley effects",
    "morris": "Morris",
    "filtering": "Monte Carlo filtering",
    "nroy": "Within NROY",
}
_MAPPED = {
    "one_at_a_time": {"share": "share of the curves' variance"},
    "morris": {"mu_star": "μ*, as a share of the largest"},
    "shapley_effects": {"effect": "share of the variance"},
    "filtering": {"ks": "KS statistic"},
}
_INDICES = {"first": "first order", "total": "total"}


def sensitivity_sentences(found: Results) -> Iterator[str]:
    results = found["sensitivity"]
    if (table := next(iter(of(results, "ranks")), None)) is not None:
        inactive = table["input"][table["inactive"]].to_numpy()
        if len(active := table["input"][~table["inactive"]].to_numpy()):
            yield (
                f"By {counted(table.sizes['analysis'], 'measure')} of sensitivity, the leading inputs are "
                f"{listing(active[:5])}. Inactive inputs: {listing(inactive) or 'none'}."
            )
        else:
            yield "No input moves any of the outputs analysed."
    for result in analyses(results):
        title = TITLES[result.attrs["method"]]
        if (table is None or result.attrs["method"] == "nroy") and (leading := _leading(result, 3, moving=True)).size:
            yield f"{title}: the outputs vary most with {listing(result['input'].to_numpy()[leading])}."
        if "converged" in result and not result["converged"].all():
            yield f"{title}: {convergence(result)}"


def of(results: list[xr.Dataset], method: str) -> list[xr.Dataset]:
    return [result for result in results if result.attrs["method"] == method]


def analyses(results: list[xr.Dataset]) -> list[xr.Dataset]:
    return [result for method in TITLES for result in of(results, method)]


def convergence(result: xr.Dataset) -> str:
    error, tolerance = float(result["error"].fillna(1).max()), result.attrs["tolerance"]
    if result["converged"].all():
        return f"The indices have converged: every 95 % interval is within ±{error:.2g}."
    loose = listing(result["output"][~result["converged"]].to_numpy())
    advice = (
        f" About {max(2, round((error / tolerance) ** 2)):,} times the samples would settle them." if tolerance else ""
    )
    return (
        f"The indices of {loose} have not converged: an interval reaches ±{error:.2g}, against {tolerance:g}.{advice}"
    )


def pairs(result: xr.Dataset, most: int = 10) -> list[dict[str, Any]]:
    """The largest interactions whose intervals lie above 0."""
    second, low, high = (result[f"second{end}"].to_numpy() for end in ("", "_low", "_high"))
    places = np.argwhere(np.triu((low > 0) & (second >= 0.001), 1))
    outputs, inputs = result["output"].to_numpy(), result["input"].to_numpy()
    return [
        {
            "output": outputs[o],
            "inputs": inputs[[i, j]],
            "index": second[o, i, j],
            "ends": (low[o, i, j], high[o, i, j]),
        }
        for o, i, j in sorted(places, key=lambda place: -second[tuple(place)])[:most]
    ]


def heat_map(result: xr.Dataset) -> Figure:
    shown = result.isel(input=_leading(result, MOST_INPUTS), output=slice(MOST_OUTPUTS))
    inputs, outputs = ([label_of(name) for name in shown[dim].to_numpy()] for dim in ("input", "output"))
    measures = _measures(result)
    left, below = 0.3 + LETTER * max(map(len, inputs)), 0.3 + LETTER * max(map(len, outputs))
    pane = min((WIDTH - left - 1) / len(measures), max(2.2, 0.45 * len(outputs)))
    width, tall = left + pane * len(measures) + 0.8, max(1.0, min(0.3, 6.4 / len(inputs)) * len(inputs))
    height = tall + below + 0.35
    figure = Figure(figsize=(width, height))
    values = {name: _values(result, name).sel(input=shown["input"])[:MOST_OUTPUTS].to_numpy().T for name in measures}
    norm = PowerNorm(0.5, 0, max(0.01, *(np.nan_to_num(measure).max() for measure in values.values())))
    for k, (name, title) in enumerate(measures.items()):
        axes = figure.add_axes(((left + k * pane) / width, below / height, (pane - 0.15) / width, tall / height))
        image = axes.imshow(values[name].clip(0), "Blues", norm, aspect="auto", interpolation="nearest")
        axes.set_facecolor(GREY)
        axes.set_title(title, y=1)
        axes.set_xticks(range(len(outputs)), outputs, rotation=90)
        axes.set_yticks(range(len(inputs)), inputs)
        axes.tick_params(length=0, labelleft=k == 0)
    figure.colorbar(image, figure.add_axes(((width - 0.75) / width, below / height, 0.12 / width, tall / height)))
    return figure


def curves(result: xr.Dataset) -> Figure:
    """A row for each output and a column for each leading input. A row's panels share their scale."""
    result = result.isel(output=slice(MOST_DRAWN))
    result = result.isel(input=_leading(result, MOST_CURVES))
    rows, columns = result.sizes["output"], result.sizes["input"]
    width, height = min(WIDTH, 1.2 + 2 * columns), 0.65 + 1.1 * rows
    figure = Figure(figsize=(width, height))
    margins = {"left": 1 / width, "right": 1 - 0.15 / width, "top": 1 - 0.3 / height, "bottom": 0.35 / height}
    grid = figure.add_gridspec(rows, columns, wspace=0.1, hspace=0.15, **margins)
    mean, reach = result["mean"].to_numpy(), 1.96 * result["sd"].to_numpy()
    low, high = mean - reach, mean + reach
    for row, column in np.ndindex(rows, columns):
        axes, x = figure.add_subplot(grid[row, column]), result["value"].to_numpy()[column]
        scale = result["scale"].to_numpy()[column]
        place = np.log if scale == "log" else np.asarray
        axes.fill_between(place(x), low[row, column], high[row, column], color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(place(x), mean[row, column], "o" if scale == "switch" else "-", color=BLUE, markersize=3)
        axes.axvline(float(place(result["held"].to_numpy()[column])), color=RED, linewidth=0.8, linestyle="--")
        axes.update_datalim([(place(x[0]), low[row].min()), (place(x[0]), high[row].max())])
        axes.autoscale_view()
        if categories := recorded_categories(result).get(result["input"][column].item()):
            axes.set_xlim(-0.5, len(categories) - 0.5)
        axes.set_xticks([])
        if row == 0:
            axes.set_title(label_of(result["input"].to_numpy()[column], most=17), y=1, fontsize=8.5)
        if row == rows - 1 and categories:
            label_categories(axes, range(len(categories)), categories)
        elif row == rows - 1:
            _end_ticks(axes, place(x[[0, -1]]), x[[0, -1]])
        if column == 0:
            axes.set_ylabel(label_of(result["output"].to_numpy()[row], result["units"].to_numpy()[row], 17))
            axes.locator_params(axis="y", nbins=3)
        else:
            axes.set_yticks([])
    return figure


def bars(result: xr.Dataset) -> Figure:
    """Each output's leading indices, with their intervals."""
    count, lines = min(result.sizes["output"], MOST_DRAWN), min(result.sizes["input"], MOST_BARS)
    figure, panels = panel_grid(count, 3, max(1.4, 0.75 + 0.2 * lines), "share of the variance", "")
    measures = _measures(result)
    gutter = LETTER * max(len(label_of(name, most=18)) for name in result["input"].to_numpy()) / figure.get_figwidth()
    for i, axes in enumerate(panels):
        output = result.isel(output=[i])
        output = output.isel(input=_leading(output, lines), output=0)
        for name, colour, shift in zip(measures, (BLUE, GREY), (-0.2, 0.2), strict=False):
            reach = np.abs([output[f"{name}_{end}"] - output[name] for end in ("low", "high")])
            places = np.arange(lines) + shift * (len(measures) > 1)
            axes.barh(places, output[name], 0.4, color=colour, xerr=reach, error_kw={"linewidth": 0.7})
        box, pane = axes.get_position(), 1 / min(count, 3)
        axes.set_position((i % 3 * pane + gutter + 0.05 * pane, box.y0, 0.9 * pane - gutter, box.height))
        axes.set_yticks(range(lines), [label_of(name, most=18) for name in output["input"].to_numpy()])
        axes.set(ylim=(lines - 0.4, -0.6), xlim=(0, None))
        axes.set_title(label_of(output["output"].item()), y=1)
        axes.tick_params(axis="y", length=0)
        axes.locator_params(axis="x", nbins=4)
    return figure


def _end_ticks(axes: Axes, places: np.ndarray, values: np.ndarray) -> None:
    axes.set_xticks(places, [f"{value:.3g}" for value in values], fontsize=8)
    for label, side in zip(axes.get_xticklabels(), ("left", "right"), strict=True):
        label.set(horizontalalignment=side)


def _measures(result: xr.Dataset) -> dict[str, str]:
    return {name: title for name, title in _MAPPED.get(result.attrs["method"], _INDICES).items() if name in result}


def _values(result: xr.Dataset, name: str) -> xr.DataArray:
    """Morris's measure has the output's units, which outputs do not share."""
    values = result[name].transpose("output", "input")
    return values / values.max("input").where(values.any("input"), 1) if name == "mu_star" else values


def _leading(result: xr.Dataset, most: int, moving: bool = False) -> np.ndarray:
    """The positions of the inputs with the largest mean measure. If `moving`, only of those with some effect."""
    name = "first" if result.attrs["method"] == "nroy" else list(_measures(result))[-1]
    sizes = _values(result, name).fillna(0).mean("output").to_numpy()
    order = np.argsort(-sizes, kind="stable")[:most]
    return order[sizes[order] > max(0, sizes.max() / 20)] if moving else order


def screening_sentences(found: Results) -> Iterator[str]:
    for result in found["screening"]:
        ranked, total = result.sortby("rank"), counted(result.sizes["input"], "parameter")
        outputs, inputs, selected = (ranked[name].to_numpy() for name in ("output", "input", "selected"))
        if selected.any():
            yield (
                f"Screening for {listing(outputs, 4)} selects {selected.sum():,} of {total}: "
                f"{listing(inputs[selected], 12)}."
            )
        else:
            yield f"Screening for {listing(outputs, 4)} finds no effect of any of {total}."
        if len(cut := inputs[ranked["sensitive"].any("output").to_numpy() & ~selected]):
            yield f"Also sensitive, but past the number asked for: {listing(cut)}."
        if len(poor := outputs[result["r2"].to_numpy() < result.attrs["least_r2"]]):
            yield f"The splines fit {listing(poor)} poorly, so the screening may have missed parameters."
        if len(flat := outputs[result["r2"].isnull().to_numpy()]):
            yield f"The same in every run, and so left out of the screening: {listing(flat)}."


def screening_rows(result: xr.Dataset, most: int) -> list[dict[str, Any]]:
    ranked, outputs = result.sortby("rank").isel(input=slice(most)), result["output"].to_numpy()
    columns = (ranked[name].to_numpy().T for name in ("input", "selected", "score", "sensitive"))
    return [
        {"input": name, "selected": selected, "score": scores.max(), "outputs": listing(outputs[sensitive], 6)}
        for name, selected, scores, sensitive in zip(*columns, strict=True)
    ]


def screening_bars(result: xr.Dataset) -> Figure:
    """Figure 3 of the CLM4 study, with the parameters in order of rank."""
    shown = result.sortby("rank").isel(input=slice(MOST_SCREENED), output=slice(MOST_SCREENED_OUTPUTS))
    names, panels = [label_of(name) for name in shown["input"].to_numpy()], shown.sizes["output"]
    below = 0.3 + LETTER * max(map(len, names))
    width, height = min(WIDTH, max(5, 1 + 0.35 * len(names))), below + 1.5 * panels
    figure = Figure(figsize=(width, height))
    margins = {"left": 0.7 / width, "right": 1 - 0.1 / width, "top": 1 - 0.3 / height, "bottom": below / height}
    grid = figure.add_gridspec(panels, 1, hspace=0.32, **margins)
    for i in range(panels):
        axes, output = figure.add_subplot(grid[i]), shown.isel(output=i)
        axes.bar(range(len(names)), output["score"], color=np.where(output["sensitive"], BLUE, GREY).tolist())
        axes.axhline(result.attrs["threshold"], color=RED, linewidth=0.7)
        axes.set_yscale("function", functions=(lambda score: np.sqrt(np.maximum(score, 0)), np.square))
        axes.set(ylim=(0, 1), xlim=(-0.7, len(names) - 0.3), ylabel="score")
        axes.set_yticks([0, 0.1, 0.5, 1], ["0", "0.1", "0.5", "1"])
        axes.set_xticks(range(len(names)), names, rotation=90)
        axes.tick_params(axis="x", length=0, labelbottom=i == panels - 1)
        fit = "constant" if output["r2"].isnull() else f"held-out R² {output['r2'].item():.2f}"
        axes.set_title(f"{label_of(output['output'].item())}, {fit}", y=1)
    return figure

"""The section on failure analysis: which runs went wrong, and the thresholds that explain them."""

import itertools
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter

from emulators.errors import counted, listing
from emulators.report import Results
from emulators.report.plots import BLUE, GREY, MOST_DOTS, RED, label_of, panel_grid, percent

MOST_PAIRED = 5
LEAST_SKILL = 0.05
_MARKS = {
    "sound": (".", GREY, 2.5),
    "collapsed": ("o", BLUE, 3),
    "blown up": ("^", "#e08a00", 4),
    "failed": ("x", RED, 4),
}
_VERBS = {"failed": "failed", "blown up": "blew up", "collapsed": "collapsed"}


def failures_sentences(found: Results) -> list[str]:
    return [line for result in found["failures"] for line in _sentences(result)]


def _sentences(result: xr.Dataset) -> list[str]:
    runs, bad = counted(result.sizes["member"], "run"), bad_runs(result)
    if not bad.any():
        return [f"None of the {runs} failed{', blew up or collapsed' if result.attrs['collapsed'] else ' or blew up'}."]
    counts = result["count"].to_series()
    kinds = ", ".join(f"{counts[status]:,} {verb}" for status, verb in _VERBS.items() if counts[status])
    condition = f" ({result.attrs['collapsed']})" if counts["collapsed"] and result.attrs["collapsed"] else ""
    lines = [f"Of {runs}, {bad.sum():,} went wrong: {kinds}{condition}."]
    if bad.all():
        return [*lines, "With no sound run to compare them with, no cause can be found."]
    if result.sizes["rule"]:
        columns = (result[name].to_numpy() for name in ("rule", "explains", "covers"))
        rules = "; ".join(f"{rule} ({k:,} of the {n:,} runs there)" for rule, k, n in zip(*columns, strict=True))
        outside = ~result["in_rule"].to_numpy()
        rest = f" Elsewhere, {percent(bad[outside].mean())} of runs went wrong." if outside.any() else ""
        lines.append(f"Thresholds explain {result['adds'].sum().item():,} of those: {rules}.{rest}")
    else:
        lines.append("No threshold on the parameters explains those better than chance.")
    if result["skill"] > LEAST_SKILL:
        lines.append(
            f"On held-out runs, the failure model has an AUC of {result['auc'].item():.2f}, and a Brier score "
            f"{100 * result['skill'].item():.0f} % better than that of one probability for all runs."
        )
    elif result["skill"].notnull():
        lines.append("On held-out runs, the failure model does little or no better than one probability for all runs.")
    return lines


def bad_runs(result: xr.Dataset) -> np.ndarray:
    return result["status"].to_numpy() != "sound"


def listed_runs(result: xr.Dataset) -> xr.Dataset:
    """The runs that went wrong."""
    return result[["status", "in_rule", "held_out_probability"]].isel(member=bad_runs(result))


def rule_rows(result: xr.Dataset) -> list[dict[str, Any]]:
    rows = result[["covers", "explains", "adds"]].to_pandas().reset_index().to_dict("records")
    for row, (_, counts) in zip(rows, result["outcomes"].to_pandas().iterrows(), strict=True):
        row["kinds"] = listing(f"{counts[status]:,} {verb}" for status, verb in _VERBS.items() if counts[status])
    return rows


def leading(result: xr.Dataset) -> list[int]:
    """Inputs of the rules first, then the model's others, each in order of how far they set the bad runs apart."""
    in_rule = (result["above"].notnull() | result["below"].notnull()).any("rule")
    order = np.lexsort((-result["separation"], ~result["model_weights"].any("edge"), ~in_rule))
    varies = np.ptp(result["points"].to_numpy(), axis=0) > 0
    return [i for i in order.tolist() if varies[i]][:MOST_PAIRED]


def pairs(result: xr.Dataset) -> Figure:
    """Every run against each pair of the leading inputs, with the rules that need no other input shaded."""
    shown, points, status = leading(result), result["points"].to_numpy(), result["status"].to_numpy()
    size = len(shown) - 1
    side = 1.9 * size + 2
    figure = Figure(figsize=(side, side))
    edges: dict[str, Any] = {"left": 0.9 / side, "bottom": 0.6 / side, "right": 0.98, "top": 1 - 0.45 / side}
    grid = figure.add_gridspec(size, size, wspace=0.08, hspace=0.08, **edges)
    above, below = result["above"].to_numpy(), result["below"].to_numpy()
    for column, row in itertools.combinations_with_replacement(range(size), 2):
        axes, pair = figure.add_subplot(grid[row, column]), [shown[column], shown[row + 1]]
        for name, (marker, colour, width) in _MARKS.items():
            if len(own := points[status == name][:, pair]):
                dots = own[:: 1 + len(own) // MOST_DOTS].T
                axes.plot(*dots, marker, color=colour, markersize=width, markeredgewidth=marker == "x", label=name)
        _set_axes(axes, result, pair)
        axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
        first, last = np.array([axes.get_xlim(), axes.get_ylim()]).T
        for low, high in zip(above, below, strict=True):
            if np.isnan(np.delete([low, high], pair, axis=1)).all():
                corner = np.fmax(low[pair], first)
                width, height = np.fmin(high[pair], last) - corner
                axes.add_patch(Rectangle(tuple(corner), width, height, color=RED, alpha=0.1, linewidth=0))
        axes.set_xlabel(label_of(result["input"][pair[0]].item(), most=20))
        axes.set_ylabel(label_of(result["input"][pair[1]].item(), most=20))
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="upper right", ncols=4, frameon=False, columnspacing=0.6)
    return figure


def shares(result: xr.Dataset) -> Figure:
    """Along each leading input, in bins of about equal counts: the share that went wrong, and that foreseen."""
    shown, bad, foreseen = leading(result), bad_runs(result), result["held_out_probability"].to_numpy()
    figure, panels = panel_grid(len(shown), MOST_PAIRED, 2.0, "", "runs that went wrong")
    for axes, i in zip(panels, shown, strict=True):
        values = result["points"].to_numpy()[:, i]
        distinct = np.unique(values)
        cuts = np.concatenate([distinct[:1], (distinct[1:] + distinct[:-1]) / 2, distinct[-1:]])
        bins = int(np.clip(len(values) // 25, 4, 20))
        cuts = cuts[np.unique(np.linspace(0, len(distinct), bins + 1).round().astype(int))]
        counts, wrong, expected = (np.histogram(values, cuts, weights=each)[0] for each in (None, 1.0 * bad, foreseen))
        axes.stairs(wrong / counts, cuts, fill=True, color=BLUE)
        if not np.isnan(foreseen).any():
            axes.plot((cuts[1:] + cuts[:-1]) / 2, expected / counts, color="black", linewidth=1)
        for threshold in result[["above", "below"]].isel(input=i).to_dataarray().to_numpy().ravel():
            axes.axvline(threshold, color=RED, linewidth=1)
        _set_axes(axes, result, [i])
        axes.set(ylim=(0, 1.03), yticks=[0, 0.5, 1])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_title(label_of(result["input"][i].item(), most=20), y=1)
    return figure


def _set_axes(axes: Axes, result: xr.Dataset, inputs: list[int]) -> None:
    for axis, rescale, i in zip((axes.xaxis, axes.yaxis), (axes.set_xscale, axes.set_yscale), inputs, strict=False):
        scale, values = result["scale"][i].item(), result["points"].to_numpy()[:, i]
        if scale == "log":
            rescale("log")
            axis.set_minor_locator(NullLocator())
            axis.set_major_formatter("{x:g}")
        wide = scale == "log" and values.max() > 30 * values.min()
        axis.set_major_locator(LogLocator(numticks=4) if wide else MaxNLocator(3, integer=scale == "switch"))

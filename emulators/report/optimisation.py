"""The section on an optimisation: its course, its result, and where the gain lies."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from emulators.data.categories import named_values, points_table, recorded_categories
from emulators.errors import counted, listing
from emulators.optimisation.validation import ALL, GAIN_COLUMNS
from emulators.report import Results
from emulators.report.plots import BLUE, GREY, MOST_PANELS, RED, WIDTH, label_of

FITTED, HELD_OUT = "fitted", "held out"
NEAR_BOUND = 0.005
"""As a share of the range."""
MOST_PAIRED = 4


def objectives(result: xr.Dataset) -> list[xr.Dataset]:
    """The result for each objective alone, with its name as `attrs["objective"]`."""
    if "objective" not in result.dims:
        return [result.assign_attrs(objective=_spoken(result.attrs["objective"]))]
    names = result["objective"].to_numpy()
    return [result.isel(objective=i).assign_attrs(objective=_spoken(name)) for i, name in enumerate(names)]


def parameters(result: xr.Dataset) -> pd.DataFrame:
    """A row for each parameter, with `optimal` and a `note`."""
    frame = result[["lower", "upper", "default", "best_x"]].reset_coords()
    table = frame[["units", "default", "best_x", "lower", "upper"]].to_dataframe().rename(columns={"best_x": "optimal"})
    place, varied = _position(result, result["best_x"].to_numpy()), result["scale"].to_numpy() != "switch"
    notes = {
        "held": table["lower"] == table["upper"],
        "at its lower bound": varied & (place < NEAR_BOUND),
        "at its upper bound": varied & (place > 1 - NEAR_BOUND),
    }
    if categories := list(recorded_categories(result)):
        table = table.assign(default=named_values(result["default"]), optimal=named_values(result["best_x"]))
        table.loc[categories, ["lower", "upper"]] = np.nan
    return table.assign(note=np.select(list(notes.values()), list(notes), "")).rename_axis("name").reset_index()


def runs(result: xr.Dataset) -> pd.DataFrame:
    """A row for each run: its parameters, its scores, and why it failed."""
    columns = {str(name): column.to_numpy() for name, column in points_table(result["x"]).items()}
    columns = {name + "_" * (name in columns): result[name].to_numpy() for name in ("member", "batch")} | columns
    scores = {objective.attrs["objective"]: objective["value"].to_numpy() for objective in objectives(result)}
    rest = {name: result[name].to_numpy() for name in ("pareto", "failure") if name in result}
    return pd.DataFrame(columns | {name + "_" * (name in columns): values for name, values in (scores | rest).items()})


def pareto_runs(result: xr.Dataset) -> pd.DataFrame:
    """Without the last two columns, `pareto` and `failure`, which are renamed if a parameter has their name."""
    return runs(result)[result["pareto"].to_numpy()].iloc[:, :-2]


def failures(result: xr.Dataset) -> xr.Dataset:
    return result[["member", "failure"]].isel(run=result["failure"].to_numpy() != "")


def gains(result: xr.Dataset) -> pd.DataFrame:
    """Empty for a plain result of `optimise`."""
    if "gain" not in result:
        return pd.DataFrame(columns=GAIN_COLUMNS)
    frame = pd.DataFrame({name: result[name].to_numpy() for name in GAIN_COLUMNS})
    return frame.assign(compared=frame["compared"].map(_spoken))


def gains_by(result: xr.Dataset, kind: str) -> list[dict[str, Any]]:
    """The rows for each region over all seasons, or for each season over all regions, if there are several."""
    table = gains(result)
    table = table[table["season" if kind == "region" else "region"] == ALL]
    return table.to_dict("records") if (table[kind] != ALL).any() else []


def optimisation_sentences(found: Results) -> list[str]:
    return [line for result in found["optimisation"] for line in _sentences(result)]


def _sentences(result: xr.Dataset) -> Iterator[str]:
    table = parameters(result)
    best = int(result["best_run"])
    several = "pareto" in result
    size = f"{counted(int((table['note'] != 'held').sum()), 'parameter')} in {counted(result.sizes['run'], 'run')}"
    yield (
        f"Optimised {size}, by the method {result.attrs['method']}. {result.attrs['stopped']} "
        f"The best{' compromise' * several} is {result['member'].to_numpy()[best]}."
    )
    if result.attrs.get("emulated"):
        yield "The simulator was an emulator, so every score is its prediction. Run the optimum to confirm it."
    if several:
        yield f"The Pareto set has {counted(int(result['pareto'].sum()), 'run')} that no other beats throughout."
    whole = gains(result).query("region == @ALL and season == @ALL")
    for objective in objectives(result):
        name = objective.attrs["objective"]
        own = whole[whole["compared"] == name]
        gain = next(iter(own.loc[own["period"] == FITTED, "gain"]), np.nan)
        yield _change(name, float(objective["default_value"]), float(objective["best_value"]), gain)
        for row in own[own["period"] == HELD_OUT].itertuples():
            change = _change(row.compared, row.default_score, row.optimal_score, row.gain)
            doubt = " The optimum does not carry over to them." * bool(row.gain <= 0 < gain)
            yield f"In the held-out years ({result.attrs['held_out']}): {change}{doubt}"
    yield from _spread(result, "region")
    yield from _spread(result, "season")
    if len(edge := table.loc[table["note"].str.endswith("bound"), "name"]):
        yield f"On a bound: {listing(edge)}. A better value may lie beyond it, or the model may have a fault."
    if (failed := failures(result)).sizes["run"]:
        member, reason = (failed[name].to_numpy()[0] for name in ("member", "failure"))
        yield f"{counted(failed.sizes['run'], 'run')} failed. {member}: {reason}"


def _spoken(name: object) -> str:
    head, space, last = str(name).rpartition(" ")
    return head + space + (last.upper() if last in ("rmse", "nse", "kge", "mae") else last)


def _change(name: str, default: float, optimal: float, gain: float) -> str:
    if np.isnan(default):
        return f"{name} is {optimal:.4g} at the optimum. There is no default run to compare it with."
    share = "" if np.isnan(gain) else f", a {'gain' if gain >= 0 else 'loss'} of {abs(gain):.1f} %"
    return f"{name} is {default:.4g} by default and {optimal:.4g} at the optimum{share}."


def _spread(result: xr.Dataset, kind: str) -> Iterator[str]:
    """For the strictest period."""
    table = pd.DataFrame(gains_by(result, kind), columns=GAIN_COLUMNS).dropna(subset="gain")
    table = table[table[kind] != ALL]
    for name, rows in table.groupby("compared", sort=False):
        rows = rows[rows["period"] == rows["period"].iloc[-1]].sort_values("gain")
        most, least = (f"{row[kind]} ({row['gain']:+.1f} %)" for _, row in rows.iloc[[-1, 0]].iterrows())
        if len(rows) > 1:
            yield (
                f"{name} is better in {(rows['gain'] > 0).sum():,} of {counted(len(rows), kind)}"
                f"{' in the held-out years' * (rows['period'].iloc[0] == HELD_OUT)}, from {most} to {least}."
            )


def _position(result: xr.Dataset, x: np.ndarray) -> np.ndarray:
    """From 0 to 1 along each range, on its own scale."""
    logged = result["scale"].to_numpy() == "log"
    with np.errstate(all="ignore"):
        x, low, high = (np.where(logged, np.log(v), v) for v in (x, result["lower"].values, result["upper"].values))
        return (x - low) / (high - low)


def _legend(figure: Figure, axes: Any, columns: int) -> Figure:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=columns, frameon=False)
    return figure


def _panels(count: int, height: float, columns: int = 2, **shared: Any) -> tuple[Figure, list[Any]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH if columns > 1 else 0.7 * WIDTH, height * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def convergence(result: xr.Dataset) -> Figure:
    figure, panels = _panels(len(each := objectives(result)), 3.2)
    number, failed = np.arange(result.sizes["run"]) + 1, result["failure"].to_numpy() != ""
    for axes, score in zip(panels, each, strict=True):
        values, default = score["value"].to_numpy(), float(score["default_value"])
        axes.axvspan(0.5, int(result["initial"].sum()) + 0.5, color=GREY, alpha=0.15, linewidth=0, label="first design")
        axes.plot(number, values, ".", color=GREY, markersize=4, label="each run")
        axes.plot(number, score["best_so_far"], color=BLUE, drawstyle="steps-post", linewidth=1.8, label="best so far")
        if not np.isnan(default):
            axes.axhline(default, color=RED, linestyle="--", linewidth=1, label="default")
        if failed.any():
            worst = np.full(failed.sum(), 0.03 if score["maximise"] else 0.97)
            axes.plot(number[failed], worst, "x", color="black", transform=axes.get_xaxis_transform(), label="failed")
        if not score["maximise"] and 0 < 30 * np.nanmin(values) < np.nanmax(values):
            axes.set_yscale("log")
        elif score["maximise"] and np.nanmin(values) < -5 and abs(np.nanmax(values)) <= 1:
            axes.set_yscale("symlog", linthresh=1, linscale=2)  # One bad run's NSE would flatten the curve.
        if axes.get_yscale() != "linear":
            axes.yaxis.set_major_formatter("{x:g}")
            axes.tick_params(axis="y", which="minor", labelleft=False)
        axes.set(xlabel="run", ylabel=label_of(score.attrs["objective"]), xlim=(0.5, len(number) + 0.5))
        axes.xaxis.get_major_locator().set_params(integer=True)
    return _legend(figure, panels[0], 5)


def values(result: xr.Dataset) -> Figure:
    free = np.flatnonzero((result["lower"] < result["upper"]).to_numpy())[:MOST_PANELS]
    result, rows = result.isel(input=free), np.arange(len(free))
    figure, (axes,) = _panels(1, 1.1 + 0.28 * len(free))
    if "pareto" in result:
        others, label = result["x"].to_numpy()[result["pareto"].to_numpy()], "Pareto set"
    else:
        order = np.argsort(result["value"].to_numpy() * (-1 if result["maximise"] else 1))
        others, label = result["x"].to_numpy()[order[: max(1, len(order) // 10)]], "best tenth of the runs"
    axes.hlines(rows, 0, 1, color=GREY, linewidth=0.6)
    places = _position(result, others).ravel()
    axes.plot(places, np.tile(rows, len(others)), "|", color=BLUE, markersize=11, alpha=0.4, label=label)
    axes.plot(_position(result, result["default"].to_numpy()), rows, "o", color=RED, fillstyle="none", label="default")
    axes.plot(_position(result, result["best_x"].to_numpy()), rows, "o", color=BLUE, label="optimal")
    axes.set_yticks(rows, [label_of(name) for name in result["input"].to_numpy()])
    axes.set_xticks([0, 1], ["lower bound", "upper bound"])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    return _legend(figure, axes, 3)


def pareto(result: xr.Dataset) -> Figure:
    pairs = list(itertools.combinations(objectives(result)[:MOST_PAIRED], 2))
    figure, panels = _panels(len(pairs), 4.2 if len(pairs) == 1 else 3.3, 3)
    front = result["pareto"].to_numpy()
    for axes, pair in zip(panels, pairs, strict=True):
        x, y = (score["value"].to_numpy() for score in pair)
        axes.plot(x[front], y[front], "o", color=BLUE, markersize=4, label="Pareto set")
        best = [score["best_value"] for score in pair]
        axes.plot(*best, "s", color="black", fillstyle="none", markersize=10, label="best compromise")
        if front.sum() > 1:
            axes.margins(0.3)
            axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
        axes.plot(*(score["default_value"] for score in pair), "o", color=RED, fillstyle="none", label="default")
        axes.plot(x[~front], y[~front], ".", color=GREY, markersize=4, zorder=1, label="other runs")
        axes.set(xlabel=label_of(pair[0].attrs["objective"]), ylabel=label_of(pair[1].attrs["objective"]))
    return _legend(figure, panels[0], 4)


def has_gain_grid(result: xr.Dataset) -> bool:
    table = gains(result).dropna(subset="gain")
    return bool(((table["region"] != ALL) | (table["season"] != ALL)).any())


def gain_grid(result: xr.Dataset) -> Figure:
    table = gains(result)
    regions, seasons = table["region"].unique()[:MOST_PANELS], table["season"].unique()
    groups = [
        group for _, own in table.groupby("compared", sort=False) for group in own.groupby(["compared", "period"])
    ]
    figure, panels = _panels(len(groups), 0.9 + 0.27 * len(regions), sharey=True)
    reach = max(float(table["gain"].abs().quantile(0.95)), 1)
    for axes, ((name, period), rows) in zip(panels, groups, strict=True):
        grid = rows.pivot(index="region", columns="season", values="gain").reindex(index=regions, columns=seasons)
        axes.imshow(grid, cmap="RdBu", vmin=-reach, vmax=reach, aspect="auto")
        for (row, column), gain in np.ndenumerate(grid.to_numpy()):
            if not np.isnan(gain):
                colour = "white" if abs(gain) > 0.6 * reach else "black"
                axes.text(column, row, f"{gain:+.1f}", ha="center", va="center", color=colour, fontsize=8)
        axes.set_xticks(range(len(seasons)), seasons)
        axes.set_yticks(range(len(regions)), [label_of(region) for region in regions])
        axes.set_title(f"{label_of(name)}, {period}")
    return figure


def seasonal_cycle(result: xr.Dataset) -> Figure:
    cycle = result["cycle"].isel(cycle_output=slice(MOST_PAIRED))
    pairs = list(itertools.product(range(cycle.sizes["cycle_output"]), range(cycle.sizes["cycle_period"])))
    figure, panels = _panels(len(pairs), 2.8, sharey="row" if cycle.sizes["cycle_period"] > 1 else False)
    for axes, (output, period) in zip(panels, pairs, strict=True):
        months = cycle.isel(cycle_output=output, cycle_period=period)
        for source, colour in (("observed", "black"), ("default", RED), ("optimal", BLUE)):
            axes.plot(months["month"], months.sel(source=source), "o-", color=colour, markersize=3, label=source)
        axes.set_xticks(range(1, 13), list("JFMAMJJASOND"))
        axes.set_title(
            f"{label_of(months['cycle_output'].item(), months['cycle_units'].item())}, {months['cycle_period'].item()}"
        )
    return _legend(figure, panels[0], 3)


def bias_maps(result: xr.Dataset) -> Figure:
    bias, lon = result["bias"], result["lon"].to_numpy()
    # A region across the meridian or the date line is drawn in one piece.
    lon = next((wrapped for wrapped in (lon, (lon + 180) % 360 - 180, lon % 360) if 0 < np.ptp(wrapped) < 180), lon)
    bias = bias.assign_coords(lon=lon).sortby(["lat", "lon"])
    figure, panels = _panels(2, 3.4, sharey=True)
    reach = float(np.nanpercentile(np.abs(bias), 98)) or 1
    for axes, source in zip(panels, ("default", "optimal"), strict=True):
        mesh = axes.pcolormesh(
            bias["lon"], bias["lat"], bias.sel(source=source), cmap="RdBu_r", vmin=-reach, vmax=reach
        )
        axes.set(title=f"{source} minus observed", xlabel="longitude")
    panels[0].set_ylabel("latitude")
    figure.colorbar(mesh, ax=panels, label=label_of(bias.attrs["output"], bias.attrs["units"]))
    return figure

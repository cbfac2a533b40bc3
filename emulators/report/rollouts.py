"""The sections on rollouts and budgets: drift by lead time, some cells' trajectories, and each budget's residual."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from emulators.errors import counted, listing
from emulators.report import Results
from emulators.report.plots import BLUE, GREY, RED, WIDTH, label_of, panel_grid, percent
from emulators.report.validation import strictest_first

MOST_OUTPUTS = 12
LEADS = (1, 10, 50, 100, 500, 1000)
"""Those that a table shows, with the last."""
USUAL_COVERAGE = (80, 97)
"""Of the 90 % band, in per cent. Outside it, the summary says so."""
ENOUGH_ROLLOUTS = 20
"""Fewer often all stay inside a right band."""
HALF_BAND = 1.6449
"""Of the 90 % band, in standard deviations."""
_BLACK = "#1d262d"
_OUTSIDE = "#fbe3c4"


def strictest(rollouts: list[xr.Dataset]) -> list[xr.Dataset]:
    return sorted(rollouts, key=lambda scores: "test" not in scores.attrs["label"])


def lead_table(scores: xr.Dataset, every: bool = False) -> pd.DataFrame:
    """A row for each output, the state first, at a few lead times or at `every` one."""
    table = _state_first(scores).to_dataframe(["output", "lead"]).reset_index().query("runs > 0")
    shown = table["lead"].isin(LEADS) | (table["lead"] == table.groupby("output")["lead"].transform("max"))
    labels = ["output", "units", "is_state", "lead", "years"]
    return (table if every else table[shown])[[*labels, *map(str, scores.data_vars)]]


def _state_first(scores: xr.Dataset) -> xr.Dataset:
    return scores.isel(output=np.argsort(~scores["is_state"].to_numpy(), kind="stable"))


def rollouts_sentences(found: Results) -> list[str]:
    scores = strictest(found["rollouts"])[0]
    table = lead_table(scores, every=True)
    return [*_drift(table[table["is_state"]], scores.attrs["label"]), *_coverage(table), range_sentence(scores)]


def _drift(state: pd.DataFrame, label: str) -> Iterator[str]:
    if not len(last := state[state["lead"] == state["lead"].max()]):
        return
    each = (
        f"{f'{row.rmse:.3g} {row.units}'.strip()} for {row.output} ({row.persistence_rmse:.3g})"
        for row in last.itertuples()
    )
    after = f"{counted(int(last['years'].iloc[0]), 'year')} in {counted(int(last['runs'].max()), 'rollout')}"
    yield f"After {after} ({label}), the RMSE is {listing(each)}. In brackets is that of persistence."
    # Over all lead times, as one year of a few rollouts can go either way.
    squares = (state[["rmse", "persistence_rmse"]] ** 2).mul(state["runs"], axis=0).groupby(state["output"]).sum()
    if len(worse := squares.index[squares["rmse"] > squares["persistence_rmse"]]):
        yield f"Take care with {listing(worse)}: over all lead times, persistence is nearer than the rollouts."


def _coverage(table: pd.DataFrame) -> Iterator[str]:
    sums = (
        table.assign(inside=table["coverage"] * table["runs"]).groupby("output", sort=False)[["inside", "runs"]].sum()
    )
    if len(shares := (100 * sums["inside"] / sums["runs"]).dropna()):
        span = " to ".join(dict.fromkeys(f"{share:.0f}" for share in (shares.min(), shares.max())))
        wide = (shares > USUAL_COVERAGE[1]) & (table["runs"].max() >= ENOUGH_ROLLOUTS)
        faults = {"too narrow": shares < USUAL_COVERAGE[0], "wider than they need be": wide}
        doubt = "".join(
            f" They are {fault} for {listing(shares.index[own])}." for fault, own in faults.items() if own.any()
        )
        yield f"Over all lead times, the 90 % bands hold the true value {span} % of the time.{doubt}"


def range_sentence(scores: xr.Dataset) -> str:
    outside = lead_table(scores, every=True).query("outside > 0").groupby("output", sort=False)
    if not len(outside):
        return "The state stays within the training range throughout."
    each = (
        f"{name} first after {counted(int(own['years'].min()), 'year')}, in up to {percent(own['outside'].max())} "
        "of the rollouts"
        for name, own in list(outside)[:MOST_OUTPUTS]
    )
    return f"The state leaves the training range: {'; '.join(each)}. There the emulator extrapolates."


def drift(scores: xr.Dataset) -> Figure:
    """A row for each output: its error beside persistence, its bias, and its band's coverage, by lead time."""
    scores = _state_first(scores).isel(output=slice(MOST_OUTPUTS))
    count, years = scores.sizes["output"], scores["years"].to_numpy()
    figure, panels = panel_grid(3 * count, 3, 1.9, "years since the start", "")
    style: dict[str, Any] = {"linewidth": 1.2, "marker": "." if len(years) < 10 else None}
    for i in range(count):
        own, (error, bias, coverage) = scores.isel(output=i), (next(panels) for _ in range(3))
        name, units = own["output"].item(), own["units"].item()
        error.plot(years, own["persistence_rmse"], color=GREY, label="persistence", **style)
        error.plot(years, own["rmse"], color=BLUE, label="emulator", **style)
        error.set_ylim(bottom=0)
        bias.axhline(0, color=GREY, linewidth=0.7)
        bias.plot(years, own["bias"], color=BLUE, **style)
        coverage.axhline(scores.attrs["level"], color=GREY, linewidth=0.7)
        coverage.plot(years, own["coverage"], color=BLUE, **style)
        coverage.set_ylim(-0.03, 1.03)
        coverage.yaxis.set_major_formatter(PercentFormatter(1))
        if (outside := own["outside"].to_numpy() > 0).any():
            coverage.fill_between(years, own["outside"], step="mid", color=_OUTSIDE, linewidth=0)
            coverage.plot(years[outside], own["outside"][outside], ".", color=RED, markersize=2.5)
        titles = {error: f"RMSE of {label_of(name, units)}", bias: f"bias of {label_of(name, units)}"}
        for axes, title in (titles | {coverage: f"{label_of(name, most=22)} inside its band"}).items():
            _finish(axes, title)
            axes.set_xlim(left=0)
        if not i:
            error.legend(frameon=False, fontsize=8, borderaxespad=0.1, labelspacing=0.1)
    return figure


def _finish(axes: Axes, title: str) -> None:
    axes.set_title(title, y=1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.locator_params(axis="y", nbins=4)


def examples(found: Results) -> list[xr.Dataset]:
    """The rollouts with the least, the median and the largest error, from the rows of the strictest validation.

    There are none if a checkpoint kept only a sample of those rows.
    """
    scores, validations = strictest(found["rollouts"])[0], strictest_first(found.get("validation", []))
    rolled = [own for own in validations if "rollouts" in own.attrs["label"] and "sampled_from" not in own.attrs]
    if not rolled:
        return []
    state = [name for name in scores["output"][scores["is_state"]].to_numpy() if name in rolled[0]["output"]]
    rows = rolled[0][["true", "predicted", "sd"]].sel(output=state[:MOST_OUTPUTS]).transpose("member", "output")
    true = pd.DataFrame(rows["true"].to_numpy())
    squares = (((rows["predicted"].to_numpy() - true) / true.std()) ** 2).mean(axis=1)
    runs = squares.groupby([rows[key].to_numpy() for key in ("cell", "scenario") if key in rows.coords])
    # A short shared past would always be the best.
    ranked = runs.mean()[runs.count() >= max(1, runs.count().max() / 2)].dropna().sort_values(kind="stable").index
    chosen = {0: "best", len(ranked) // 2: "median", len(ranked) - 1: "worst"} if len(ranked) else {}
    return [
        rows.isel(member=runs.indices[ranked[at]])
        .sortby("year")
        .assign_attrs(rank=rank if len(ranked) > 2 else "", label=rolled[0].attrs["label"])
        for at, rank in chosen.items()
    ]


def trajectories(runs: list[xr.Dataset]) -> Figure:
    """A row for each state, and a column for each of the rollouts."""
    count = runs[0].sizes["output"]
    figure = Figure(figsize=(WIDTH * (len(runs) + 0.4) / 3.4, 1.7 * count + 0.5), layout="constrained")
    grid = figure.subplots(count, len(runs), squeeze=False, sharex="col")
    for (i, j), axes in np.ndenumerate(grid):
        own = runs[j].isel(output=i)
        years, true, mean, sd = (own[name].to_numpy() for name in ("year", "true", "predicted", "sd"))
        band = mean - HALF_BAND * sd, mean + HALF_BAND * sd
        axes.fill_between(years, *band, color=BLUE, alpha=0.2, linewidth=0, label="90 % band")
        axes.plot(years, true, color=_BLACK, linewidth=0.9, label="simulator")
        axes.plot(years, mean, color=BLUE, linewidth=1.3, label="emulator")
        _finish(axes, "" if i else _run_name(own))
        axes.set_ylabel("" if j else label_of(own["output"].item(), own["units"].item(), 24))
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _run_name(run: xr.Dataset) -> str:
    first = run.isel(member=0)
    place = (
        f"({first['lon'].item():g}, {first['lat'].item():g})" if "lon" in run.coords else f"cell {first['cell'].item()}"
    )
    scenario = label_of(first["scenario"].item(), most=22) if "scenario" in run.coords else ""
    return ": ".join(filter(None, [run.attrs["rank"], f"{scenario} {place}".strip()]))


def budgets_sentences(found: Results) -> list[str]:
    return [
        f"The budget {text} closes to {largest:.1e} in {own.attrs['label']}."
        for own in found["budgets"]
        for text, largest in own["emulator"].to_series().dropna().items()
    ]

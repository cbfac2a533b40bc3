"""The sections on validation: held-out scores, where in a field or a grid an emulator errs, and the runs' checks."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from emulators.data.ensemble import row_noun
from emulators.data.fields import field_results
from emulators.errors import counted, listing
from emulators.report import Results
from emulators.report.maps import MOST_FIELDS, draw_line, draw_map, split_dimensions
from emulators.report.plots import BLUE, GREY, MOST_DOTS, MOST_PANELS, RED, WIDTH, label_of, panel_grid

STRICTEST_FIRST = ("holdout", "k_fold", "held_back", "leave_one_out")
MOST_GRID_OUTPUTS = 12
MOST_BIOMES = 16
SCENARIO_COLOURS = ("#2a6f97", "#3a9a5b", "#e08a1e", "#d1342f", "#8e5ea2", "#17a2b8", "#8c564b", "#d66fb0")
GROUPINGS = ("scenario", "biome", "period")
_GRID_SCORES = ("runs", "r2", "nrmse", "rmse", "relative_bias", "coverage")


def strictest_first(validations: list[xr.Dataset]) -> list[xr.Dataset]:
    return sorted(validations, key=lambda result: STRICTEST_FIRST.index(result.attrs["method"]))


def checks_sentences(found: Results) -> list[str]:
    (checks,) = found["checks"]
    ranked = "validation" not in found and found.keys() & {"importance", "screening"}
    runs = counted(checks.attrs["runs"], checks.attrs.get("noun", "run"))
    subject = "The analysis used" if ranked else "The emulator learned from"
    sentence = f"{subject} {runs} of {counted(checks.attrs['inputs'], 'input')}."
    counts = checks.to_dataframe().query("left_out").groupby("reason")["rows"].sum()
    if len(counts):
        parts = "; ".join(f"{count:,} {reason}" for reason, count in counts.items())
        sentence += f" The checks left out {counts.sum():,} more: {parts}."
    return [sentence]


def validation_sentences(found: Results) -> list[str]:
    results = strictest_first(found["validation"])
    choices = dict.fromkeys(result.attrs["choice"] for result in results if "choice" in result.attrs)
    return [*choices, *_accuracy(results[0])]


def _accuracy(validation: xr.Dataset) -> Iterator[str]:
    table = validation[["pmae", "r2", "coverage", "runs", "constant"]].to_dataframe()
    noun = row_noun(validation.coords)
    constant = table.index[table["constant"]]
    table = table[~table["constant"] & table["pmae"].notna()]
    if len(table):
        worst = table["pmae"].idxmax()
        yield (
            f"On held-out {noun}s ({validation.attrs['label']}), the average error is {table['pmae'].mean():.2f} % "
            "of the output's range"
            + (f"; the largest is {table['pmae'][worst]:.2f} %, for {worst}" if len(table) > 1 else "")
            + f". The 95 % intervals hold the true value {100 * table['coverage'].mean():.1f} % of the time."
        )
    if len(weak := table.index[table["r2"] < 0.5]):
        yield f"Take care with {listing(weak)}: the emulator explains less than half of the variation."
    if "change_r2" in validation and len(r2 := validation["change_r2"].to_series().dropna().sort_values()):
        each = listing(f"{value:.2f} for {name}" for name, value in r2.items())
        doubt = f" Take care with the trend of {listing(weak)}." if len(weak := r2.index[r2 < 0.5]) else ""
        yield f"The change from the start of a series to its end has an R² of {each}.{doubt}"
    # Below 90 %, and by more than two standard errors below the nominal level.
    floor = np.minimum(0.9, 0.95 - 2 * np.sqrt(0.95 * 0.05 / table["runs"]))
    if len(overconfident := table.index[table["coverage"] < floor]):
        yield f"The intervals are too narrow for {listing(overconfident)}, so a match may rule out too much."
    if len(constant):
        yield f"The same in every {noun}, and not counted above: {listing(constant)}."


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


def _shown(validation: xr.Dataset) -> list[xr.Dataset]:
    """Each output, or the worst ones if there are too many to draw."""
    worst = np.argsort(-validation["pmae"].fillna(0).to_numpy(), kind="stable")[:MOST_PANELS]
    return [validation.isel(output=i) for i in sorted(worst)]


def field_views(validation: xr.Dataset) -> list[xr.Dataset]:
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
            draw_line(axes, array, 0.95 if name == "coverage" else 0, ".-")
        axes.set_title(title)
    figure.suptitle(label_of(view.attrs["name"], most=80), fontsize=10.5)
    return figure


def grids_sentences(found: Results) -> list[str]:
    (scores,) = found["grids"]
    if not scores["held_out"].any():
        return []
    nrmse = scores["nrmse"].isel(biome=0, period=0).max("output")[1:].to_series()
    held_out = scores["held_out"].to_numpy()[1:]
    sentence = f"In the scenarios held out ({listing(nrmse.index[held_out])}), the NRMSE is at most "
    others = "" if held_out.all() else f", against {nrmse[~held_out].max():.2g} in those trained on"
    return [f"{sentence}{nrmse[held_out].max():.2g}{others}."]


def groupings(scores: xr.Dataset) -> list[str]:
    """Those that divide the rows."""
    return [dim for dim in GROUPINGS if scores.sizes[dim] > 1]


def grid_table(scores: xr.Dataset, dim: str | None = None) -> list[dict[str, Any]]:
    """A row for each output and each group that has rows, pooled over the other groupings. With no `dim`, over all."""
    groups = range(1, scores.sizes[dim]) if dim else [0]
    dim = dim or "scenario"
    pooled = scores[list(_GRID_SCORES)].isel({other: 0 for other in GROUPINGS if other != dim}).transpose("output", dim)
    values = {name: pooled[name].to_numpy() for name in _GRID_SCORES}
    names = _scenario_names(scores) if dim == "scenario" else scores[dim].to_numpy()
    return [
        {"output": output, "units": units, "group": names[j], **{name: array[i, j] for name, array in values.items()}}
        for i, (output, units) in enumerate(zip(scores["output"].to_numpy(), scores["units"].to_numpy(), strict=True))
        for j in groups
        if values["runs"][i, j]
    ]


def grid_outputs(scores: xr.Dataset) -> list[xr.Dataset]:
    return [scores.isel(output=i) for i in range(min(scores.sizes["output"], MOST_GRID_OUTPUTS))]


def trajectories(scores: xr.Dataset) -> Figure:
    """A panel for each output, over all the cells."""
    return _trajectories({_title(output): output.isel(biome=0) for output in grid_outputs(scores)}, 3)


def biome_trajectories(output: xr.Dataset) -> Figure:
    """A panel for each biome, of one output."""
    biomes = (output.isel(biome=i) for i in range(1, min(output.sizes["biome"], MOST_BIOMES + 1)))
    return _trajectories({biome["biome"].item(): biome for biome in biomes}, 4)


def _trajectories(panels: dict[str, xr.Dataset], columns: int) -> Figure:
    figure, grid = panel_grid(len(panels), min(columns, len(panels)), 2.1 if len(panels) > 2 else 3, "", "")
    first = next(iter(panels.values()))
    names = _scenario_names(first)
    drawn = range(1, min(len(names), len(SCENARIO_COLOURS) + 2)) if len(names) > 1 else [0]
    # The past is black, as is the only line where there are no scenarios.
    coloured = [i for i in drawn if i and not names[i].casefold().startswith("hist")]
    colours = dict.fromkeys(drawn, "#1d262d") | dict(zip(coloured, SCENARIO_COLOURS, strict=False))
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


def bias_maps(scores: xr.Dataset) -> Figure:
    """Each cell's mean error, with the largest drawn on top."""
    lon, lat = scores["lon"].to_numpy(), scores["lat"].to_numpy()
    # A region across the date line is drawn in one piece.
    lon = lon % 360 if np.ptp(lon % 360) < min(np.ptp(lon), 180) else lon
    step = min(np.diff(np.unique(degrees)).min(initial=np.inf) for degrees in (lon, lat))
    step = step if np.isfinite(step) else 1.0
    width, height = (np.ptp(degrees) + 2 * step for degrees in (lon, lat))
    shown, columns = grid_outputs(scores), 2 if width > 1.6 * height else 3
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

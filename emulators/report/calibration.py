"""The sections on calibration: the posterior and its fit, constrained projections, and emergent constraints."""

import math
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from emulators.calibration.marginals import Marginal, density, prior_density
from emulators.data.categories import HELD_CATEGORIES, named_values
from emulators.data.coordinates import is_longitude
from emulators.data.fields import field_results
from emulators.data.names import observed_coordinate
from emulators.data.periods import time_dimension
from emulators.errors import counted, listing
from emulators.report import Results
from emulators.report.maps import label_axis, map_row, split_dimensions
from emulators.report.plots import BLUE, GREY, MOST_DOTS, MOST_PANELS, RED, WIDTH, label_of, panel_grid

MOST_STREAMS, MOST_SITES, MOST_SCALARS = 4, 4, 60
MOST_SERIES, MOST_PLACES, MOST_MAPS, MOST_SENTENCES = 12, 4, 4, 3
INTERVAL = [0.05, 0.5, 0.95]
STAGE_COLOURS = {"prior": GREY, "constrained": BLUE}
ORANGE = "#e8a04a"


def posterior_sentences(found: Results) -> Iterator[str]:
    for result in found["posterior"]:
        yield _parameters(result)
        yield from _gains(result)
        if "r_hat" in result:
            yield (
                f"The chains {'converged' if result['converged'].all() else 'have not converged'}: R-hat is up to "
                f"{result['r_hat'].max():.3f}, with at least {result['ess'].min():,.0f} effective samples."
            )


def _parameters(result: xr.Dataset) -> str:
    sites = f" at {result.sizes['site']:,} sites" if result.sizes["site"] > 1 else ""
    found = [
        "{} = {} ({}; {}{})".format(
            row.input, *_interval(row.q05, row.q50, row.q95), _narrower(row.narrowing), "; on a bound" * row.on_bound
        )
        for row in parameter_table(result).sort_values("narrowing", ascending=False).itertuples()
        if row.identified
    ]
    return (
        f"Calibrated {counted(result.sizes['input'], 'parameter')} on {counted(int(result['fitted'].sum()), 'value')}"
        f"{sites}. The observations identify "
        + (f"these, as a median with its 90 % interval: {listing(found, 6)}." if found else "none of them.")
    )


def _gains(result: xr.Dataset) -> Iterator[str]:
    for stream in series_streams(result):
        rmse = result["rmse"].sel(stream=stream).dropna("split").isel(split=-1)
        before, after = (rmse.sel(fit=fit).item() for fit in ("before", "after"))
        where = "on held-out values" if rmse["split"] == "held_out" else "on the fitted values"
        alone = f", or {rmse.sel(fit='site_after').item():.3g} with each site's own" if "site_best" in result else ""
        added = result["added_sd"].sel(stream=stream).item()
        yield (
            f"The RMSE of {label_of(stream, rmse['stream_units'].item(), 80)} {where} goes from {before:.3g} for the "
            f"{result.attrs['baseline']} to {after:.3g} with the calibrated parameters{alone}."
            + f" The residuals called for a further error of {added:.3g} in each value."
            * (added > 0)
        )
    if result.attrs["predicted_by"] == "emulator":
        yield "The calibrated fit is the emulator's prediction. Run the simulator there to confirm it."


def held_values(result: xr.Dataset) -> pd.Series:
    return named_values(result["held_value"], HELD_CATEGORIES)


def parameter_table(result: xr.Dataset) -> pd.DataFrame:
    keys = ["input", "units", "lower", "upper", "prior_mean", "prior_sd", "best", "sd", "on_bound", "identified"]
    columns = {key: result[key] for key in keys}
    columns |= {f"q{share:02}": result["quantiles"].sel(level=share / 100) for share in (5, 50, 95)}
    columns |= {key: result[key] for key in ("mean", "narrowing", "hessian_sd", "r_hat", "ess") if key in result}
    if "narrowing" not in result:  # It was stored by version 0.3.0.
        prior = Marginal(result, "prior_").quantile([[0.05], [0.95]])
        columns["narrowing"] = 1 - (columns["q95"] - columns["q05"]) / np.ptp(prior, axis=0)
    return pd.DataFrame({key: column.to_numpy() for key, column in columns.items()})


def site_table(result: xr.Dataset) -> pd.DataFrame:
    columns = {key: result[f"site_{key}"] for key in ("best", "sd", "on_bound", "identified")}
    columns |= {f"q{share:02}": result["site_quantiles"].sel(level=share / 100) for share in (5, 50, 95)}
    return pd.DataFrame({key: column.to_series() for key, column in columns.items()}).reset_index()


def fit_table(result: xr.Dataset, name: str = "rmse") -> pd.DataFrame:
    """A column for each fit. `site_rmse` gives a row for each site too."""
    wide = result[name].to_series().unstack("fit")[list(result["fit"].to_numpy())]
    return wide.dropna(how="all").add_prefix("rmse_").reset_index().rename_axis(columns=None)


def series_streams(result: xr.Dataset) -> list[str]:
    """The streams that are more than one number a site."""
    return result["stream"].to_numpy()[result["fitted"] > result.sizes["site"]].tolist()[:MOST_STREAMS]


def scalar_values(result: xr.Dataset) -> np.ndarray:
    scalars = result["stream"].to_numpy()[result["fitted"] <= result.sizes["site"]]
    return np.flatnonzero(np.isin(result["value_stream"], scalars))[:MOST_SCALARS]


def distributions(result: xr.Dataset) -> Figure:
    """Figure 1 of Raoult et al., for each parameter."""
    count = min(result.sizes["input"], MOST_PANELS)
    figure, panels = panel_grid(count, 4, 2.1, "", "probability density")
    for i, axes in enumerate(panels):
        parameter = result.isel(input=i)
        log = parameter["scale"].item() == "log"
        spaced, straight = (np.geomspace, np.log) if log else (np.linspace, np.asarray)
        likely = parameter.get("samples", parameter["quantiles"])
        near = spaced(likely.min().item(), likely.max().item(), 200)
        x = np.union1d(spaced(parameter["lower"].item(), parameter["upper"].item(), 300), near)
        if "site_best" not in parameter and np.ptp(straight(near)) < np.ptp(straight(x)) / 20:
            x = near
        per = x if log else np.ones_like(x)  # So that equal areas on the page are equal probabilities.
        curve = density(parameter, x) * per
        sites = density(parameter, x, "site_") * per[:, None] if "site_best" in parameter else None
        _draw_densities(axes, x, prior_density(parameter, x) * per, sites, curve)
        if "hessian_sd" in parameter:
            axes.plot(x, Marginal(parameter).pdf(x) * per, color=BLUE, linewidth=0.8, linestyle=":")
        axes.axvline(parameter["prior_mean"].item(), color=RED, linestyle="--", linewidth=0.8)
        axes.set(xscale="log" if log else "linear", xlim=x[[0, -1]], ylim=(0, 1.3 * curve.max()), yticks=[])
        axes.set_title(label_of(parameter["input"].item(), parameter["units"].item()), y=1)
        if not log:
            axes.locator_params("x", nbins=4)
    return figure


def _draw_densities(axes: Axes, x: Any, prior: Any, sites: Any, posterior: Any) -> None:
    if sites is not None:
        axes.plot(x, sites, color=GREY, linewidth=0.6, alpha=0.6)[0].set_label("each site alone")
    if prior is not None:
        axes.plot(x, prior, color=RED, linewidth=1.3, label="prior")
    if posterior is not None:
        axes.plot(x, posterior, color=BLUE, linewidth=2, label="all sites" if sites is not None else "observed")


def scatter(result: xr.Dataset) -> Figure:
    streams = series_streams(result)
    figure, panels = panel_grid(len(streams), 3, 3.2, "observed", result.attrs["predicted_by"])
    for axes, stream in zip(panels, streams, strict=True):
        own = result["value_stream"].to_numpy() == stream
        held_out = own & result["held_out"].to_numpy()
        rows = np.flatnonzero(held_out if held_out.any() else own)
        rows = rows[:: math.ceil(len(rows) / MOST_DOTS)]
        observed = result["observed"].to_numpy()[rows]
        for key, colour in (("before", RED), ("after", BLUE)):
            axes.plot(observed, result[key].to_numpy()[rows], ".", color=colour, markersize=2.8, alpha=0.5)
        axes.plot(*[[observed.min(), observed.max()]] * 2, color="black", linewidth=0.7)
        units = result["stream_units"].sel(stream=stream).item()
        axes.set_title(label_of(stream, units, 32) + ", held out" * bool(held_out.any()), y=1)
    return figure


def fitted_series(result: xr.Dataset) -> Figure:
    """The sites with most values, in the order of their rows."""
    sites, streams = result["value_site"].to_series().value_counts().index[:MOST_SITES], series_streams(result)
    figure, panels = panel_grid(len(sites) * len(streams), len(streams), 1.9, "observed steps, in order", "")
    values = result[[key for key in result if result[key].dims == ("value",)]].to_dataframe()
    for axes, (site, stream) in zip(panels, ((site, stream) for site in sites for stream in streams), strict=True):
        own = values[(values["value_site"] == site) & (values["value_stream"] == stream)].reset_index()[:MOST_DOTS]
        axes.fill_between(
            own.index, 0, 1, own["held_out"], color=GREY, alpha=0.15, linewidth=0, transform=axes.get_xaxis_transform()
        )
        for key, colour in (("before", RED), ("site_after", GREY), ("after", BLUE)):
            if key in own:
                axes.plot(own[key], color=colour, linewidth=0.9)
        axes.plot(own["observed"], ".", color="black", markersize=2.5)
        axes.set_title(f"{label_of(stream)} {label_of(site)}", y=1)
    return figure


def misses(result: xr.Dataset) -> Figure:
    own = result.isel(value=scalar_values(result))
    figure = Figure(figsize=(0.7 * WIDTH, 1 + 0.22 * own.sizes["value"]), layout="constrained")
    axes, rows = figure.subplots(), np.arange(own.sizes["value"])
    axes.axvspan(-2, 2, color=GREY, alpha=0.25, linewidth=0)
    for key, colour in (("before", RED), ("after", BLUE)):
        axes.plot((own[key] - own["observed"]) / own["error_sd"], rows, "o", color=colour, markersize=4)
    names = zip(own["value_stream"].to_numpy(), own["value_site"].to_numpy(), strict=True)
    axes.set_yticks(rows, [label_of(f"{stream} {site}".strip(), most=36) for stream, site in names])
    axes.set(xlabel="predicted less observed, in standard deviations", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xscale("symlog", linthresh=2)
    axes.xaxis.set_major_formatter("{x:g}")
    return figure


def observed_maps(result: xr.Dataset) -> list[xr.Dataset]:
    """The fields of two dimensions."""
    fields = (field.assign_attrs(name=name) for name, field in field_results(result, "observed").items())
    return [field.squeeze(drop=True) for field in fields if field["observed"].squeeze().ndim == 2][:MOST_STREAMS]


def error_maps(field: xr.Dataset) -> Figure:
    field = field.transpose(*sorted(field["observed"].dims, key=lambda dim: is_longitude(field[dim])))
    errors = {key: field[key] - field["observed"] for key in ("before", "after")}
    reach = float(abs(errors["before"]).quantile(0.98))
    colours: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
    panels = [(label_of("observed", field["observed"].attrs["units"], 44), field["observed"], {"cmap": "viridis"})]
    panels += [(f"error {key} calibration", error, colours) for key, error in errors.items()]
    return map_row(label_of(field.attrs["name"], most=80), panels)


def projection_sentences(found: Results) -> list[str]:
    lines = []
    for result in found["projection"]:
        ends = [band.isel({band.dims[-1]: -1}) for band in band_series(result) if band.attrs["timed"]]
        unobserved = [band for band in band_scalars(result) if "observed" not in band.attrs]
        for band in [band for band in (*ends, *unobserved) if _narrowing(band).notnull()][:MOST_SENTENCES]:
            (_, before), (median, after) = (_interval(*stage) for stage in band.sel(level=INTERVAL).to_numpy())
            name = label_of(band.name, band.attrs["units"], 80) + " at the last step" * ("timed" in band.attrs)
            lines.append(
                f"Given the observations, {name} is {median}, with a 90 % interval of {after}. "
                f"Under the prior that was {before}."
            )
        each = [_narrowing(result[name]).median() for name in list(result.data_vars)[:MOST_PANELS]]
        if not lines and np.isfinite(each).any():
            lines.append(f"Given the observations, a 90 % band is typically {_narrower(np.nanmedian(each))}.")
    return lines


def _narrowing(array: xr.DataArray) -> xr.DataArray:
    """The share of the prior's 90 % interval that the observations remove."""
    width = array.sel(level=0.95, drop=True) - array.sel(level=0.05, drop=True)
    return 1 - width.sel(stage="constrained", drop=True) / width.sel(stage="prior", drop=True).where(lambda w: w > 0)


def band_scalars(result: xr.Dataset) -> list[xr.DataArray]:
    """As many as are drawn. Those that were not observed come first, and the most narrowed first among each."""
    if not (names := _band_names(result, scalar=True)):
        return []
    shares = _narrowing(_side_by_side(result, names)).fillna(0).to_series()
    names.sort(key=lambda name: ("observed" in result.variables[name].attrs, -shares[name]))
    return [result[name] for name in names[:MOST_PANELS]]


def band_series(result: xr.Dataset) -> list[xr.DataArray]:
    """Each over (stage, level, one more dimension), in its order."""
    bands = (_with_own_observations(result[name]) for name in _band_names(result))
    found = (line for band in bands for line in islice(_lines(band), MOST_PLACES))
    return list(islice(found, MOST_SERIES))


def band_fields(result: xr.Dataset) -> list[xr.DataArray]:
    """Each over two dimensions, at the end of any others."""
    found = [result[name] for name in _band_names(result) if next(_lines(result[name]), None) is None]
    for i, band in enumerate(found[:MOST_MAPS]):
        others, drawn = split_dimensions(band[0, 0])
        found[i] = band.isel(dict.fromkeys(others, -1)).transpose(..., *drawn).assign_attrs(others=others)
    return found[:MOST_MAPS]


def band_table(result: xr.Dataset) -> pd.DataFrame:
    """A row for each stage of each scalar, step or cell, and a column for each level."""
    names, levels = _band_names(result, scalar=True), {level: f"q{100 * level:g}" for level in result["level"].values}
    arrays = [_side_by_side(result, names)] if names else []
    arrays += [_with_own_observations(result[name]).expand_dims(output=[name]) for name in _band_names(result)]
    table = pd.concat(band.to_dataset("level").rename(levels).to_dataframe().reset_index() for band in arrays)
    table = table[table["q50"].notna()]
    words = table.select_dtypes(exclude="number").astype(object)
    quantiles = list(levels.values())
    return table.assign(**words.where(words.notna(), ""))[[*table.columns.drop(quantiles), *quantiles]]


def band_intervals(arrays: list[xr.DataArray]) -> Figure:
    figure, panels = panel_grid(len(arrays), 4, 1.25, "", "")
    for axes, array in zip(panels, arrays, strict=True):
        for row, (stage, colour) in enumerate(STAGE_COLOURS.items()):
            low, middle, high = array.sel(stage=stage, level=INTERVAL).to_numpy()
            axes.plot([low, high], [-row] * 2, color=colour, linewidth=6, solid_capstyle="butt")
            axes.plot(middle, -row, "|", color="black", markersize=9)
        if "observed" in array.attrs:
            axes.errorbar(array.attrs["observed"], -2, xerr=1.645 * array.attrs["observed_sd"], fmt=".", color="black")
        axes.set(yticks=[], ylim=(-2.6, 0.6))
        axes.spines["left"].set_visible(False)
        axes.locator_params("x", nbins=4)
        axes.set_title(label_of(array.name, array.attrs["units"]), y=1)
    return figure


def band_courses(arrays: list[xr.DataArray]) -> Figure:
    figure, panels = panel_grid(len(arrays), min(2, len(arrays)), 2.9, "", "")
    figure.set_layout_engine("constrained")
    for axes, array in zip(panels, arrays, strict=True):
        x = label_axis(axes, array[array.dims[-1]], "x")
        for stage, colour in STAGE_COLOURS.items():
            low, middle, high = array.sel(stage=stage, level=INTERVAL).to_numpy()
            axes.fill_between(x, low, high, color=colour, alpha=0.35, linewidth=0)
            axes.plot(x, middle, color=colour, linewidth=1)
        if "observed" in array.coords:
            if (few := array["observed"].count() <= 150).item():
                axes.errorbar(x, array["observed"], 1.645 * array["observed_sd"], fmt="none", color="black", lw=0.4)
            axes.plot(x, array["observed"], ".", color="black", markersize=3 if few else 0.8, zorder=2 if few else 0)
        axes.set_title(label_of(array.name, array.attrs["units"], 60), y=1)
        if x.dtype.kind == "f":
            axes.locator_params("x", integer=True)
    return figure


def band_maps(array: xr.DataArray) -> Figure:
    median = array.sel(level=0.5)
    colours: dict[str, Any] = {"vmin": float(median.min()), "vmax": float(median.max())}
    panels = [(f"median, {stage}", median.sel(stage=stage), colours) for stage in STAGE_COLOURS]
    panels.append(("narrowing of the 90 % interval", _narrowing(array), {"vmin": 0, "vmax": 1}))
    return map_row(label_of(array.name, array.attrs["units"], 80), panels)


def _band_names(result: xr.Dataset, scalar: bool = False) -> list[Hashable]:
    return [name for name in result.data_vars if (result.variables[name].ndim == 2) == scalar]


def _side_by_side(result: xr.Dataset, names: list[Hashable]) -> xr.DataArray:
    """Scalars along `output`, with their observations as coordinates."""
    each = [result.variables[name] for name in names]
    coords: dict[str, Any] = {"output": names, "stage": result["stage"].values, "level": result["level"].values}
    for key in ("observed", "observed_sd"):
        coords[key] = "output", [variable.attrs.get(key, np.nan) for variable in each]
    return xr.DataArray(np.stack([variable.values for variable in each]), coords, ("output", "stage", "level"))


def _with_own_observations(array: xr.DataArray) -> xr.DataArray:
    """With its own observations as `observed` and `observed_sd`, and with no other output's."""
    every = [str(key) for key in array.coords if str(key).endswith((".observed", ".observed_sd"))]
    mark = observed_coordinate(array.name)
    own = {key: key.rpartition(".")[2] for key in every if key in (mark, f"{mark}_sd")}
    return array.drop_vars([key for key in every if key not in own]).rename(own)


def _lines(array: xr.DataArray) -> Iterator[xr.DataArray]:
    """A simulator's sites; a field of one dimension; or each place of a field over time and one other."""
    if "row" in array.dims and "site" in array.coords:
        for site in pd.unique(array["site"].to_numpy()):
            line = array.isel(row=array["site"].to_numpy() == site).rename(f"{array.name} {site}".strip())
            line = line.swap_dims(row="time").sortby("time") if "time" in line.coords else line
            yield line.assign_attrs(timed=False)
        return
    time = time_dimension(array[0, 0])
    if array.ndim == 3:
        line = array if array[array.dims[-1]].dtype.kind in "OU" else array.sortby(array.dims[-1])
        yield line.assign_attrs(timed=time is not None)
    elif array.ndim == 4 and time is not None:
        (other,) = (dim for dim in array.dims[2:] if dim != time)
        for i in np.flatnonzero(array[0, 0].notnull().any([time])):
            line = array.isel({other: i}).sortby(time)
            yield line.rename(f"{array.name}, {other} {array[other][i].item()}").assign_attrs(timed=True)


def constraint_sentences(found: Results) -> list[str]:
    return [line for result in found["constraint"] for line in _constraint_lines(result)]


def _constraint_lines(result: xr.Dataset) -> Iterator[str]:
    x, y, units = result.attrs["x_name"], result.attrs["y_name"], f" {result.attrs['y_units']}".rstrip()
    low, high = result["quantiles"].sel(level=[0.025, 0.975]).to_numpy()
    members = result.sizes["member"]
    observed, mean = _mean_and_sd(result, "observed", "observed_sd"), _mean_and_sd(result, "mean", "sd")
    yield (
        f"With {x} = {observed}, {y} is {mean}{units} (95 % between {low:.4g} and {high:.4g}), against "
        f"{_mean_and_sd(result, 'prior_mean', 'prior_sd')} with the {members:,} members weighted equally."
    )
    yield f"Across the ensemble, the correlation of {y} with {x} is {result['r']:.2f} (p = {result['p_value']:.3g})."
    if result["influence"].count():
        most = result.isel(member=int(abs(result["influence"]).argmax("member")))
        yield (
            f"No one member moves the mean by more than {abs(most['influence']):.2f} sd: without member "
            f"{most['member'].item()}, it is {_mean_and_sd(most, 'left_out_mean', 'left_out_sd')}."
        )


def _mean_and_sd(result: xr.Dataset, mean_key: str, sd_key: str) -> str:
    """To three figures of the sd, or a tenth if that is finer."""
    mean, sd = result[mean_key], result[sd_key]
    if not sd > 0:
        return f"{mean:.6g}"
    digits = max(1, 2 - int(np.floor(np.log10(sd))))
    return f"{mean:.{digits}f} ± {sd:.{digits}f}" if 1e-4 < sd < 1e6 else f"{mean:.4g} ± {sd:.3g}"


def _axis_label(result: xr.Dataset, axis: str) -> str:
    return label_of(result.attrs[f"{axis}_name"], result.attrs[f"{axis}_units"], 70)


def predictor_density(result: xr.Dataset) -> Figure:
    """Figure 1 of Raoult et al., on their emergent constraint."""
    figure = Figure(figsize=(0.7 * WIDTH, 3), layout="constrained")
    axes = figure.subplots()
    _draw_densities(axes, result["x"], result.get("observed_prior_pdf"), result.get("site_pdf"), result["observed_pdf"])
    if "observed_prior_mean" in result:
        axes.axvline(result["observed_prior_mean"].item(), color=RED, linestyle="--", linewidth=0.8)
    for end in (result["member_x"].min(), result["member_x"].max()):
        axes.axvline(end.item(), color="black", linewidth=0.9)
    top = 1.3 * result["observed_pdf"].max().item()
    axes.set(xlabel=_axis_label(result, "x"), ylabel="probability density", ylim=(0, top))
    figure.legend(frameon=False, loc="outside right upper")
    return figure


def emergent_relationship(result: xr.Dataset) -> Figure:
    """Figure 2 of Raoult et al., on their emergent constraint."""
    figure = Figure(figsize=(0.7 * WIDTH, 4.6), layout="constrained")
    axes = figure.subplots()
    x, y, line, sd = (result[key].to_numpy() for key in ("x", "y", "line", "prediction_sd"))
    if "observed_pdf" in result and (sd > 0).all():
        density = stats.norm.pdf(y[:, None], line, sd) * result["observed_pdf"].to_numpy()
        axes.contourf(x, y, density, density.max() * np.linspace(0.05, 1, 9), cmap="Blues", alpha=0.8)
    for side, width in ((-1, 1.5), (0, 0.8), (1, 1.5)):
        axes.plot(x, line + side * sd, "--", color="black", linewidth=width)
        observed = result["observed"] + side * result["observed_sd"]
        axes.axvline(observed.item(), color=BLUE, linestyle="--", linewidth=width)
    axes.plot(result["member_x"], result["member_y"], "o", color=RED, markersize=4.5)
    axes.set(xlabel=_axis_label(result, "x"), ylabel=_axis_label(result, "y"))
    return figure


def constrained_distribution(result: xr.Dataset) -> Figure:
    """Figure 3 of Raoult et al., on their emergent constraint."""
    figure = Figure(figsize=(WIDTH, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    left.hist(result["member_y"], "sturges", density=True, color=ORANGE, label="members, weighted equally")
    right.ecdf(result["member_y"], color=ORANGE, linewidth=2)
    for axes, key, label in ((left, "pdf", "probability density"), (right, "cdf", "cumulative probability")):
        axes.plot(result["y"], result[key], color="black", label="constrained")
        axes.set(xlabel=_axis_label(result, "y"), ylabel=label)
    for level in (0.025, 0.975):
        right.axhline(level, color=GREY, linestyle="-.", linewidth=0.9)
    left.margins(y=0.25)
    left.legend(frameon=False, loc="upper right")
    return figure


def _interval(low: float, middle: float, high: float) -> tuple[str, str]:
    """A median and its interval, in digits enough to show the interval's width to two."""
    size = max(abs(low), abs(high)) / (high - low) if high > low else 1
    digits = 3 + max(0, int(np.log10(size)))
    low, middle, high = (float(f"{end:.{digits}g}") for end in (low, middle, high))
    return f"{middle:.12g}", f"{low:.12g} to {high:.12g}"


def _narrower(share: float) -> str:
    return f"{'over 99' if share > 0.99 else round(100 * share)} % narrower than under the prior"

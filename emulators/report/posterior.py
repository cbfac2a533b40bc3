"""The section on a calibration: what became of each parameter, and of the fit. Draw under `plots.STYLE`."""

import math
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from emulators.calibration.marginals import Marginal, density
from emulators.data.alignment import is_longitude
from emulators.data.fields import field_results
from emulators.errors import counted, listing
from emulators.report.fields import draw_map
from emulators.report.plots import BLUE, GREY, MOST_DOTS, MOST_PANELS, RED, WIDTH, label_of, panel_grid
from emulators.report.summary import interval, narrower

MOST_STREAMS = 4
MOST_SITES = 4
MOST_SCALARS = 60


def sentences(results: list[xr.Dataset]) -> list[str]:
    return [line for result in results for line in (_parameters(result), *_gains(result), *_chains(result))]


def _parameters(result: xr.Dataset) -> str:
    sites = f" at {result.sizes['site']:,} sites" if result.sizes["site"] > 1 else ""
    found = [
        "{} = {} ({}; {}{})".format(
            row.input, *interval(row.q05, row.q50, row.q95), narrower(row.narrowing), "; on a bound" * row.on_bound
        )
        for row in parameter_table(result).sort_values("narrowing", ascending=False).itertuples()
        if row.identified
    ]
    return (
        f"Calibrated {counted(result.sizes['input'], 'parameter')} on {counted(int(result['fitted'].sum()), 'value')}"
        f"{sites}. The observations identify "
        + (f"these, as a median with its 90 % interval: {listing(found, 6)}." if found else "none of them.")
    )


def _gains(result: xr.Dataset) -> list[str]:
    lines = []
    for stream in series_streams(result):
        rmse = result["rmse"].sel(stream=stream).dropna("split").isel(split=-1)
        before, after = (rmse.sel(fit=fit).item() for fit in ("before", "after"))
        where = "on held-out values" if rmse["split"] == "held_out" else "on the fitted values"
        alone = f", or {rmse.sel(fit='site_after').item():.3g} with each site's own" if "site_best" in result else ""
        added = result["added_sd"].sel(stream=stream).item()
        lines.append(
            f"The RMSE of {label_of(stream, rmse['stream_units'].item(), 80)} {where} goes from {before:.3g} for the "
            f"{result.attrs['baseline']} to {after:.3g} with the calibrated parameters{alone}."
            + f" The residuals called for a further error of {added:.3g} in each value."
            * (added > 0)
        )
    if result.attrs["predicted_by"] == "emulator":
        lines.append("The calibrated fit is the emulator's prediction. Run the simulator there to confirm it.")
    return lines


def _chains(result: xr.Dataset) -> list[str]:
    if "r_hat" not in result:
        return []
    return [
        f"The chains {'converged' if result['converged'].all() else 'have not converged'}: R-hat is up to "
        f"{result['r_hat'].max():.3f}, with at least {result['ess'].min():,.0f} effective samples."
    ]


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
        one = result.isel(input=i)
        log = one["scale"].item() == "log"
        spaced, straight = (np.geomspace, np.log) if log else (np.linspace, np.asarray)
        likely = one.get("samples", one["quantiles"])
        near = spaced(likely.min().item(), likely.max().item(), 200)
        x = np.union1d(spaced(one["lower"].item(), one["upper"].item(), 300), near)
        if "site_best" not in one and np.ptp(straight(near)) < np.ptp(straight(x)) / 20:
            x = near
        per = x if log else np.ones_like(x)  # So that equal areas on the page are equal probabilities.
        curve, sites = density(one, x) * per, density(one, x, "site_") * per[:, None] if "site_best" in one else None
        draw_densities(axes, x, Marginal(one, "prior_").pdf(x) * per, sites, curve)
        if "hessian_sd" in one:
            axes.plot(x, Marginal(one).pdf(x) * per, color=BLUE, linewidth=0.8, linestyle=":")
        axes.axvline(one["prior_mean"].item(), color=RED, linestyle="--", linewidth=0.8)
        axes.set(xscale="log" if log else "linear", xlim=x[[0, -1]], ylim=(0, 1.3 * curve.max()), yticks=[])
        axes.set_title(label_of(one["input"].item(), one["units"].item()), y=1)
        if not log:
            axes.locator_params("x", nbins=4)
    return figure


def draw_densities(axes: Axes, x: Any, prior: Any, sites: Any, posterior: Any) -> None:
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


def courses(result: xr.Dataset) -> Figure:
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


def maps(result: xr.Dataset) -> list[xr.Dataset]:
    """The fields of two dimensions."""
    found = [one.squeeze(drop=True).assign_attrs(name=name) for name, one in field_results(result, "observed").items()]
    return [one for one in found if one["observed"].ndim == 2][:MOST_STREAMS]


def error_maps(field: xr.Dataset) -> Figure:
    field = field.transpose(*sorted(field["observed"].dims, key=lambda dim: is_longitude(field[dim])))
    errors = {key: field[key] - field["observed"] for key in ("before", "after")}
    reach = float(abs(errors["before"]).quantile(0.98))
    colours: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
    panels = [(label_of("observed", field["observed"].attrs["units"], 44), field["observed"], {"cmap": "viridis"})]
    panels += [(f"error {key} calibration", error, colours) for key, error in errors.items()]
    figure = Figure(figsize=(WIDTH, 2.9), layout="constrained")
    for axes, (title, array, style) in zip(figure.subplots(1, 3), panels, strict=True):
        figure.colorbar(draw_map(axes, array, **style), location="bottom", aspect=30)
        axes.set_title(title)
    figure.suptitle(label_of(field.attrs["name"], most=80), fontsize=10.5)
    return figure

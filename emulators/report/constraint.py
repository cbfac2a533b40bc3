"""The section on an emergent constraint, with the three figures of Raoult et al. Draw under `plots.STYLE`."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

from emulators.report.plots import BLUE, GREY, RED, WIDTH, label_of
from emulators.report.posterior import draw_densities

ORANGE = "#e8a04a"


def sentences(results: list[xr.Dataset]) -> list[str]:
    return [line for result in results for line in _sentences(result)]


def _sentences(result: xr.Dataset) -> list[str]:
    x, y, units = result.attrs["x_name"], result.attrs["y_name"], f" {result.attrs['y_units']}".rstrip()
    low, high = result["quantiles"].sel(level=[0.025, 0.975]).to_numpy()
    lines = [
        f"With {x} = {_pair(result['observed'], result['observed_sd'])}, {y} is {_pair(result['mean'], result['sd'])}"
        f"{units} (95 % between {low:.4g} and {high:.4g}), against {_pair(result['prior_mean'], result['prior_sd'])} "
        f"with the {result.sizes['member']:,} members weighted equally.",
        f"Across the ensemble, the correlation of {y} with {x} is {result['r']:.2f} (p = {result['p_value']:.3g}).",
    ]
    if result["influence"].count():
        most = result.isel(member=int(abs(result["influence"]).argmax("member")))
        lines.append(
            f"No one member moves the mean by more than {abs(most['influence']):.2f} sd: without member "
            f"{most['member'].item()}, it is {_pair(most['left_out_mean'], most['left_out_sd'])}."
        )
    return lines


def _pair(mean: xr.DataArray, sd: xr.DataArray) -> str:
    """To three figures of the sd, or a tenth if that is finer."""
    if not sd > 0:
        return f"{mean:.6g}"
    digits = max(1, 2 - int(np.floor(np.log10(sd))))
    return f"{mean:.{digits}f} ± {sd:.{digits}f}" if 1e-4 < sd < 1e6 else f"{mean:.4g} ± {sd:.3g}"


def _name(result: xr.Dataset, axis: str) -> str:
    return label_of(result.attrs[f"{axis}_name"], result.attrs[f"{axis}_units"], 70)


def predictor(result: xr.Dataset) -> Figure:
    """Their figure 1."""
    figure = Figure(figsize=(0.7 * WIDTH, 3), layout="constrained")
    axes = figure.subplots()
    draw_densities(axes, result["x"], result.get("observed_prior_pdf"), result.get("site_pdf"), result["observed_pdf"])
    if "observed_prior_mean" in result:
        axes.axvline(result["observed_prior_mean"].item(), color=RED, linestyle="--", linewidth=0.8)
    for end in (result["member_x"].min(), result["member_x"].max()):
        axes.axvline(end.item(), color="black", linewidth=0.9)
    axes.set(
        xlabel=_name(result, "x"), ylabel="probability density", ylim=(0, 1.3 * result["observed_pdf"].max().item())
    )
    figure.legend(frameon=False, loc="outside right upper")
    return figure


def relationship(result: xr.Dataset) -> Figure:
    """Their figure 2."""
    figure = Figure(figsize=(0.7 * WIDTH, 4.6), layout="constrained")
    axes = figure.subplots()
    x, y, line, sd = (result[key].to_numpy() for key in ("x", "y", "line", "prediction_sd"))
    if "observed_pdf" in result and (sd > 0).all():
        density = stats.norm.pdf(y[:, None], line, sd) * result["observed_pdf"].to_numpy()
        axes.contourf(x, y, density, density.max() * np.linspace(0.05, 1, 9), cmap="Blues", alpha=0.8)
    for side, width in ((-1, 1.5), (0, 0.8), (1, 1.5)):
        axes.plot(x, line + side * sd, "--", color="black", linewidth=width)
        axes.axvline(
            (result["observed"] + side * result["observed_sd"]).item(), color=BLUE, linestyle="--", linewidth=width
        )
    axes.plot(result["member_x"], result["member_y"], "o", color=RED, markersize=4.5)
    axes.set(xlabel=_name(result, "x"), ylabel=_name(result, "y"))
    return figure


def distribution(result: xr.Dataset) -> Figure:
    """Their figure 3."""
    figure = Figure(figsize=(WIDTH, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    left.hist(result["member_y"], "sturges", density=True, color=ORANGE, label="members, weighted equally")
    right.ecdf(result["member_y"], color=ORANGE, linewidth=2)
    for axes, key, label in ((left, "pdf", "probability density"), (right, "cdf", "cumulative probability")):
        axes.plot(result["y"], result[key], color="black", label="constrained")
        axes.set(xlabel=_name(result, "y"), ylabel=label)
    for level in (0.025, 0.975):
        right.axhline(level, color=GREY, linestyle="-.", linewidth=0.9)
    left.margins(y=0.25)
    left.legend(frameon=False, loc="upper right")
    return figure

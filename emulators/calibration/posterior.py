"""A calibration's result as a dataset, and what the user must be told about it."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy import stats

from emulators.calibration import laplace
from emulators.calibration.cost import Cost
from emulators.calibration.marginals import LEVELS, Marginal
from emulators.calibration.residuals import FALSE_ALARMS
from emulators.data.fields import nested
from emulators.data.table import Floats
from emulators.errors import counted, listing, warn

RIVAL_COST = 3
"""Another optimum matters if its cost is within this of the best: a twentieth of the density."""
RIVAL_DISTANCE = 4
"""In posterior standard deviations."""
UNFINISHED = 0.5
"""A fall in the cost that means that the optimum is about one standard deviation away."""
HALF_NORMAL = 1.32
"""How many sds the mean lies from a bound, for a Gaussian that peaks there."""


class Fit(NamedTuple):
    cost: Cost
    optimum: laplace.Optimum
    ends: Floats
    """Where each start ended: (starts, fits, inputs)."""
    costs: Floats


def posterior(joint: Fit, sites: Fit | None, default_run: Floats | None, checked: bool) -> xr.Dataset:
    prior, target = joint.cost.prior, joint.cost.target
    described = prior.space.to_frame()
    result = _parameters(joint).isel(site=0)
    result = result.assign(
        prior_mean=("input", prior.physical(prior.mean)),
        prior_sd=("input", prior.sd * prior.slope(prior.mean)),
        start_best=(("start", "input"), prior.physical(joint.ends[:, 0])),
        start_cost=("start", joint.costs[:, 0]),
        held_value=("held", np.array(list(prior.held.values()), dtype=float)),
    ).assign_coords(
        input=prior.space.names,
        other_input=prior.space.names,
        held=np.array(list(prior.held), dtype=str),
        level=list(LEVELS),
    )
    result.coords.update({key: ("input", described[key].to_list()) for key in ("lower", "upper", "scale", "units")})
    if joint.optimum.particles is None:
        result["quantiles"] = ("level", "input"), Marginal.of(result).quantile(np.array(LEVELS)[:, None])
    else:
        samples = prior.physical(joint.optimum.particles[:, 0])
        result["quantiles"] = ("level", "input"), np.quantile(samples, LEVELS, axis=0)
        result["samples"] = ("chain", "draw", "input"), samples[None]
    if sites is not None:
        own = _parameters(sites)
        result = result.merge(own.rename({key: f"site_{key}" for key in own}))
    result = result.merge(_fit(joint, sites, default_run))
    result.attrs = {
        "section": "posterior",
        "method": "hessian" if joint.optimum.particles is None else "sampled",
        "predicted_by": target.kind,
        "baseline": "prior mean" if default_run is None else "default run",
        "errors": "checked" if checked else "stated",
    }
    for message in _cautions(result, joint, checked):
        warn(message)
    return result


def rivals(fit: Fit) -> np.ndarray:
    """Which starts of a joint fit ended in another optimum that is nearly as good."""
    offset = fit.ends[:, 0] - fit.optimum.point
    distance = (offset * np.linalg.solve(fit.optimum.covariance[0], offset.T).T).sum(axis=1)
    return (fit.costs[:, 0] < fit.optimum.cost + RIVAL_COST) & (distance > RIVAL_DISTANCE**2)


def _parameters(fit: Fit) -> xr.Dataset:
    prior = fit.cost.prior
    point, cost, covariance, floor, _, pull, particles = fit.optimum
    slope = prior.slope(point)
    sd = np.sqrt(covariance.diagonal(axis1=1, axis2=2))
    # The covariance is S (B' + H) S, with B' the prior's precision and H the misfit's. This is the first part.
    share = (covariance @ floor @ covariance).diagonal(axis1=1, axis2=2) / sd**2
    on_bound = (point <= 0) | (point >= 1)
    if particles is not None:
        on_bound = (0.5 - abs(particles.mean(axis=0) - 0.5) < HALF_NORMAL * sd) & (share < 0.5)
    columns = {
        "best": prior.physical(point),
        "sd": slope * sd,
        "on_bound": on_bound,
        "beyond": pull * sd,
        "prior_share": share,
        "identified": share < 0.5,
    }
    return xr.Dataset({key: (("site", "input"), value) for key, value in columns.items()}).assign(
        covariance=(("site", "input", "other_input"), covariance * slope[:, None] * slope[..., None]),
        cost=("site", cost),
    )


def _fit(joint: Fit, sites: Fit | None, default_run: Floats | None) -> xr.Dataset:
    """Each value as observed and predicted; and the errors of each stream, and of each site."""
    cost, target = joint.cost, joint.cost.target
    values = target.values
    own = (values["site"], values["stream"])
    mean, emulated = laplace.moments(cost, joint.optimum.point)
    fits = {"before": laplace.moments(cost, cost.prior.mean[None])[0] if default_run is None else default_run}
    fits["after"] = mean
    if sites is not None:
        fits["site_after"] = laplace.moments(cost, sites.optimum.point)[0]
    columns = pd.DataFrame({"observed": values["observed"], "observed_sd": np.sqrt(cost.stated), **fits})
    columns["after_sd"] = np.sqrt(emulated + laplace.spread_of_fit(cost, joint.optimum))
    columns["error_sd"] = np.sqrt(cost.stated + emulated + cost.errors.variance[own])

    splits = ["train", "held_out"] if values["held_out"].any() else ["train"]
    shape = (len(splits), len(target.sites), len(target.streams))

    def summed(numbers: Any) -> Floats:
        total = np.zeros(shape)
        np.add.at(total, (values["held_out"].astype(int), *own), np.asarray(numbers))
        return total

    weight = xr.DataArray(summed(values["weight"]), dims=("split", "site", "stream"))
    squares = [summed(values["weight"] * (fit - values["observed"]) ** 2) for fit in fits.values()]
    sums = xr.DataArray(np.stack(squares), dims=("fit", *weight.dims))
    result = xr.Dataset({key: ("value", column.to_numpy()) for key, column in columns.items()})
    result = result.assign(
        rmse=(sums.sum("site", skipna=False) / weight.sum("site").where(lambda total: total > 0)) ** 0.5,
        site_rmse=(sums / weight.where(weight > 0)) ** 0.5,
        fitted=("stream", summed(1)[0].sum(axis=0).astype(int)),
        independent=("stream", summed(1 / cost.errors.redundancy[own])[0].sum(axis=0)),
        added_sd=("stream", np.sqrt(cost.errors.variance[0])),
    ).assign_coords(
        fit=list(fits),
        split=splits,
        site=target.sites,
        stream=list(target.streams),
        stream_units=("stream", list(target.streams.values())),
        value_label=("value", values["label"].to_numpy(dtype=str)),
        value_site=("value", np.array(target.sites)[values["site"]]),
        value_stream=("value", np.array(list(target.streams))[values["stream"]]),
        held_out=("value", values["held_out"].to_numpy(dtype=bool)),
    )
    for name, maps in target.fields(columns[["observed", "before", "after"]]).items():
        result = result.merge(nested(maps, name.replace("/", " ")))
    return result


def _cautions(result: xr.Dataset, fit: Fit, checked: bool) -> list[str]:
    names = result["input"].to_numpy()
    found = []
    if len(bound := names[result["on_bound"].to_numpy()]):
        by_hessian = fit.optimum.particles is None
        advice = " The Hessian is a poor guide there; mcmc respects the bounds." if by_hessian else ""
        found.append(
            f"The optimum is on a bound of {listing(bound)}. The range may be too narrow, or the parameter may be "
            f"making up for a fault of the model.{advice}"
        )
    if len(loose := names[~result["identified"].to_numpy()]):
        found.append(
            f"The observations do not identify {listing(loose)}. Where a parameter's effect is too weak, or others can "
            "undo it, the prior sets its spread."
        )
    if count := int(rivals(fit).sum()):
        found.append(
            f"{counted(count, 'start')} ended at another optimum that fits nearly as well. The Hessian describes only "
            "the best; see start_best, or use mcmc."
        )
    if fit.optimum.remaining[0] > UNFINISHED:
        found.append("The search ended where the cost still slopes, as it can at a kink. Check the result with mcmc.")
    values = fit.cost.target.values
    in_series = values.index.isin(np.concatenate([[], *(one.rows for one in fit.cost.target.series)]))
    stated = ~values["held_out"].to_numpy() & ~(in_series & checked)
    if checked:
        squares = float((((result["after"] - result["observed"]) / result["error_sd"])[stated] ** 2).sum())
    else:
        with torch.no_grad():
            squares = float(fit.cost.squares(fit.cost.prior.tensor(fit.optimum.point)[None]).sum())
    if stated.any() and squares > stats.chi2.isf(FALSE_ALARMS, stated.sum()):
        found.append(
            f"The best fit misses by {np.sqrt(squares / stated.sum()):.2g} times the stated errors, so the posterior "
            "is too narrow. Allow for the simulator's own error, as a discrepancy."
        )
    return found

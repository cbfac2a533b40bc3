"""A calibration's result as a dataset, and what the user must be told about it."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy import stats

from emulators.calibration import laplace
from emulators.calibration.autocorrelation import FALSE_ALARMS
from emulators.calibration.chains import converged, diagnosed
from emulators.calibration.fits import Fit
from emulators.calibration.marginals import LEVELS, Marginal
from emulators.calibration.sampler import Walk
from emulators.data.fields import nested
from emulators.data.splits import spread_sample
from emulators.data.table import Floats
from emulators.errors import counted, listing, warn

PRIOR_SAMPLES = 4000
RIVAL_COST = 3
"""Another optimum matters if its cost is within this of the best: a twentieth of the density."""
RIVAL_DISTANCE = 4
"""In the Hessian's standard deviations."""
HALF_NORMAL = 1.32
"""How many sds the mean lies from a bound, for a Gaussian that peaks there."""
BORNE_OUT = 0.15
"""The samples bear the Hessian out if no covariance differs by more, over the product of the two sds."""


class Sampled(NamedTuple):
    fit: Fit
    walk: Walk

    @property
    def points(self) -> Floats:
        """(samples, fits, inputs), in the unit cube."""
        return self.walk.points.flatten(1, 2).transpose(0, 1).cpu().numpy()


def posterior(
    joint: Sampled, sites: Sampled | None, default_run: Floats | None, checked: bool, seed: int
) -> xr.Dataset:
    fit = joint.fit
    prior, target = fit.cost.prior, fit.cost.target
    described, before = prior.space.to_frame(), prior.sample(PRIOR_SAMPLES, seed)
    chains = prior.physical(joint.walk.points[0].transpose(0, 1).cpu().numpy())
    r_hat, ess = diagnosed(chains)
    result = _parameters(joint, before).isel(site=0)
    result = result.assign(
        samples=(("chain", "draw", "input"), chains),
        r_hat=("input", r_hat),
        ess=("input", ess),
        converged=("input", converged(r_hat, ess)),
        acceptance=joint.walk.acceptance.item(),
        prior_mean=("input", prior.physical(prior.mean)),
        prior_sd=("input", prior.sd * prior.slope(prior.mean)),
        prior_samples=(("prior_draw", "input"), prior.physical(before)),
        prior_quantiles=(("level", "input"), np.quantile(prior.physical(before), LEVELS, axis=0)),
        start_best=(("start", "input"), prior.physical(fit.ends[:, 0])),
        start_cost=("start", fit.costs[:, 0]),
        held_value=("held", np.array(list(prior.held.values()), dtype=float)),
    ).assign_coords(
        input=prior.space.names,
        other_input=prior.space.names,
        held=np.array(list(prior.held), dtype=str),
        level=list(LEVELS),
        chain=range(chains.shape[0]),
        draw=range(chains.shape[1]),
    )
    result.coords.update({key: ("input", described[key].to_list()) for key in ("lower", "upper", "scale", "units")})
    if fit.optimum.particles is None:
        first = Marginal.of(result).quantile((np.arange(200)[:, None] + 0.5) / 200)
    else:
        first = prior.physical(fit.optimum.particles[:, 0])
    result["shift"] = (result["mean"] - first.mean(axis=0)) / result["sd"]
    result["sd_ratio"] = result["sd"] / first.std(axis=0)
    if sites is not None:
        own = _parameters(sites, before)
        own["samples"] = ("site", "site_draw", "input"), prior.physical(sites.points).swapaxes(0, 1)
        result = result.merge(own.rename({key: f"site_{key}" for key in own}))
    result = result.merge(_fit(joint, sites and sites.fit, default_run))
    result.attrs = {
        "section": "posterior",
        "method": "hessian" if fit.optimum.particles is None else "sampled",
        "predicted_by": target.kind,
        "baseline": "prior mean" if default_run is None else "default run",
        "errors": "checked" if checked else "stated",
    }
    for message in _cautions(result, fit):
        warn(message)
    return result


def _parameters(sampled: Sampled, before: Floats) -> xr.Dataset:
    """What the samples say of each parameter, beside those of the prior; and what the optimum does."""
    prior, optimum, unit = sampled.fit.cost.prior, sampled.fit.optimum, sampled.points
    x, slope = prior.physical(unit), prior.slope(optimum.point)
    spread, covariance = _covariance(unit), _covariance(x)
    variance = spread.diagonal(axis1=1, axis2=2)
    # For a Gaussian, the covariance is S (B' + H) S, with B' the prior's precision and H the misfit's.
    share = (spread @ np.linalg.solve(_covariance(before[:, None]), spread)).diagonal(axis1=1, axis2=2) / variance
    width, prior_width = (np.ptp(np.quantile(one, [0.05, 0.95], axis=0), axis=0) for one in (unit, before))
    columns = {
        "best": prior.physical(optimum.point),
        "mean": x.mean(axis=0),
        "sd": x.std(axis=0, ddof=1),
        "narrowing": 1 - width / prior_width,
        "prior_share": share.clip(max=1),
        "identified": share < 0.5,
        "on_bound": (0.5 - abs(unit.mean(axis=0) - 0.5) < HALF_NORMAL * np.sqrt(variance)) & (share < 0.5),
    }
    if optimum.particles is None:
        sd, sampled_sd = np.sqrt(optimum.covariance.diagonal(axis1=1, axis2=2)), columns["sd"]
        columns |= {"hessian_sd": slope * sd, "beyond": optimum.pull * sd, "on_bound": abs(optimum.point - 0.5) >= 0.5}
        hessian = optimum.covariance * slope[:, None] * slope[..., None]
        margin = max(BORNE_OUT, 8 / np.sqrt(len(x))) * sampled_sd[:, None] * sampled_sd[..., None]
        covariance = np.where((abs(hessian - covariance) < margin).all(axis=(1, 2), keepdims=True), hessian, covariance)
    return xr.Dataset({key: (("site", "input"), value) for key, value in columns.items()}).assign(
        quantiles=(("site", "level", "input"), np.quantile(x, LEVELS, axis=0).swapaxes(0, 1)),
        covariance=(("site", "input", "other_input"), covariance),
        cost=("site", optimum.cost),
    )


def _covariance(samples: Floats) -> Floats:
    """From (samples, fits, inputs) to (fits, inputs, inputs)."""
    centred = (samples - samples.mean(axis=0)).swapaxes(0, 1)
    return centred.mT @ centred / (len(samples) - 1)


def _fit(joint: Sampled, sites: Fit | None, default_run: Floats | None) -> xr.Dataset:
    """Each value as observed and predicted; and the errors of each stream, and of each site."""
    cost, target = joint.fit.cost, joint.fit.cost.target
    values = target.values
    own = (values["site"], values["stream"])
    mean, emulated = laplace.moments(cost, joint.fit.optimum.point)
    fits = {"before": laplace.moments(cost, cost.prior.mean[None])[0] if default_run is None else default_run}
    fits["after"] = mean
    if sites is not None:
        fits["site_after"] = laplace.moments(cost, sites.optimum.point)[0]
    columns = pd.DataFrame({"observed": values["observed"], "observed_sd": np.sqrt(cost.stated), **fits})
    some = joint.points[spread_sample(len(joint.points), int(np.clip(2**23 // len(values), 100, 2000)))]
    with torch.no_grad():
        spread = np.nanvar(torch.cat([cost.predict(one).mean for one in cost.prior.tensor(some).split(256)]).cpu(), 0)
    columns["after_sd"] = np.sqrt(emulated + spread)
    columns["error_sd"] = np.sqrt(cost.stated + emulated + cost.errors.added)
    columns["added_variance"], columns["redundancy"] = cost.errors.added, cost.errors.redundancy

    splits = ["train", "held_out"] if values["held_out"].any() else ["train"]
    shape = (len(splits), len(target.sites), len(target.streams))

    def summed(numbers: Any) -> Floats:
        total = np.zeros(shape)
        np.add.at(total, (values["held_out"].astype(int), *own), np.asarray(numbers))
        return total

    weight = xr.DataArray(summed(values["weight"]), dims=("split", "site", "stream"))
    squares = [summed(values["weight"] * (fit - values["observed"]) ** 2) for fit in fits.values()]
    sums = xr.DataArray(np.stack(squares), dims=("fit", *weight.dims))
    fitted = summed(1)[0].sum(axis=0)
    result = xr.Dataset({key: ("value", column.to_numpy()) for key, column in columns.items()})
    result = result.assign(
        rmse=(sums.sum("site", skipna=False) / weight.sum("site").where(lambda total: total > 0)) ** 0.5,
        site_rmse=(sums / weight.where(weight > 0)) ** 0.5,
        fitted=("stream", fitted.astype(int)),
        independent=("stream", summed(1 / cost.errors.redundancy)[0].sum(axis=0)),
        added_sd=("stream", np.sqrt(summed(cost.errors.added)[0].sum(axis=0) / fitted)),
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


def _cautions(result: xr.Dataset, fit: Fit) -> list[str]:
    names = result["input"].to_numpy()
    found = []
    if len(bound := names[result["on_bound"].to_numpy()]):
        found.append(
            f"The optimum is on a bound of {listing(bound)}. The range may be too narrow, or the parameter may be "
            "making up for a fault of the model."
        )
    if len(loose := names[~result["identified"].to_numpy()]):
        found.append(
            f"The observations do not identify {listing(loose)}. Where a parameter's effect is too weak, or others can "
            "undo it, or several values fit, the prior sets its spread."
        )
    if count := int(_rivals(fit).sum()):
        found.append(
            f"{counted(count, 'start')} ended at another optimum that fits nearly as well. The samples and quantiles "
            "cover them all, and best is only one."
        )
    if len(unsettled := names[~result["converged"].to_numpy()]):
        found.append(
            f"The chains have not converged for {listing(unsettled)}: R-hat is up to {result['r_hat'].max():.3g}, and "
            f"the effective sample size as low as {result['ess'].min():.0f}. Take more steps, with mcmc."
        )
    return found + _misses(result, fit)


def _rivals(fit: Fit) -> np.ndarray:
    """Which starts ended in another optimum that is nearly as good."""
    offset = fit.ends[:, 0] - fit.optimum.point
    distance = (offset * np.linalg.lstsq(fit.optimum.covariance[0], offset.T)[0].T).sum(axis=1)
    return (fit.costs[:, 0] < fit.optimum.cost + RIVAL_COST) & (distance > RIVAL_DISTANCE**2)


def _misses(result: xr.Dataset, fit: Fit) -> list[str]:
    """Scalars whose errors had to be widened, and a misfit that is still too large for the errors."""
    cost, found = fit.cost, []
    scalars = np.concatenate([[], *(one.rows for one in cost.target.series if one.stem is not None)]).astype(int)
    if len(widened := scalars[cost.errors.added[scalars] > 0]):
        ratio = np.median((1 - cost.errors.added / result["error_sd"].to_numpy() ** 2)[widened] ** -0.5)
        found.append(
            f"The best fit misses {listing(result['value_label'].to_numpy()[widened], 4)} by {ratio:.2g} times the "
            "stated errors, so those were widened to match. conflicts tells whether a few observations are the cause."
        )
    with torch.no_grad():
        squares = float(cost.squares(cost.prior.tensor(fit.optimum.point)[None]).sum())
    if squares > stats.chi2.isf(FALSE_ALARMS, count := int(result["fitted"].sum())):
        found.append(
            f"The best fit misses by {np.sqrt(squares / count):.2g} times the stated errors, so the posterior "
            "is too narrow. Allow for the simulator's own error, as a discrepancy."
        )
    return found

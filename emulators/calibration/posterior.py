"""A calibration's result as a dataset."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr

from emulators.calibration import laplace
from emulators.calibration.chains import converged, diagnosed
from emulators.calibration.fits import Fit
from emulators.calibration.marginals import LEVELS, Marginal
from emulators.calibration.sampler import Walk
from emulators.data.fields import nested
from emulators.data.splits import spread_sample
from emulators.data.table import Floats

PRIOR_SAMPLES = 4000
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
    return result


def _parameters(sampled: Sampled, before: Floats) -> xr.Dataset:
    """What the samples say of each parameter, beside those of the prior; and what the optimum does."""
    prior, optimum, unit = sampled.fit.cost.prior, sampled.fit.optimum, sampled.points
    x, slope = prior.physical(unit), prior.slope(optimum.point)
    spread, matrices = _covariance(unit), {"covariance": _covariance(x)}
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
        hessian = matrices["hessian_covariance"] = optimum.covariance * slope[:, None] * slope[..., None]
        margin = max(BORNE_OUT, 8 / np.sqrt(len(x))) * sampled_sd[:, None] * sampled_sd[..., None]
        borne_out = (abs(hessian - matrices["covariance"]) < margin).all(axis=(1, 2), keepdims=True)
        matrices["covariance"] = np.where(borne_out, hessian, matrices["covariance"])
    return xr.Dataset(
        {key: (("site", "input"), value) for key, value in columns.items()}
        | {key: (("site", "input", "other_input"), matrix) for key, matrix in matrices.items()}
    ).assign(
        quantiles=(("site", "level", "input"), np.quantile(x, LEVELS, axis=0).swapaxes(0, 1)),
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
    some = joint.points[spread_sample(len(joint.points), int(np.clip(2**23 // len(values), 100, 4000)))]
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

"""The posterior: one fit of the parameters, from its optimum to its samples, and the result as a dataset."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr

from emulators.calibration import laplace
from emulators.calibration.cost import Cost, Errors
from emulators.calibration.gibbs import sampler_of
from emulators.calibration.laplace import Optimum, descend
from emulators.calibration.marginals import LEVELS, Marginal
from emulators.calibration.mcmc import Sampler, Walk, diagnostics, systematic_resampling, tempered_weights
from emulators.calibration.residuals import checked_correlations, checked_variances, first_errors
from emulators.core.types import Floats
from emulators.data.categories import HELD_CATEGORIES, category_coords
from emulators.data.fields import nested
from emulators.data.folds import spread_sample
from emulators.errors import EmulatorError

MOST_SEARCHES = 1024
"""At one time. Each has a thread."""
MOST_ROUNDS = 8
SETTLED = 0.05
"""The relative change of the errors at which the rounds stop."""
EFFECTIVE_POINTS = 200
MISSED = 1.0
"""If a particle's cost is this far below the optimum's, the search missed a better one."""

PRIOR_SAMPLES = 4000
ON_BOUND = 1e-6
"""As a share of the range. A search within constraints stops just short of a bound."""
HALF_NORMAL = 1.32
"""How many sds the mean lies from a bound, for a Gaussian that peaks there."""
BORNE_OUT = 0.15
"""The samples bear the Hessian out if no covariance differs by more, over the product of the two sds."""


class ParameterFit(NamedTuple):
    """A maximum a posteriori fit: the cost with the errors that it ended with, and its optimum."""

    cost: Cost
    optimum: Optimum
    ends: Floats
    """Where each start ended: (starts, fits, inputs)."""
    costs: Floats


class Sampled(NamedTuple):
    """A fit, with the chains that sample its posterior."""

    fit: ParameterFit
    walk: Walk

    @property
    def points(self) -> Floats:
        """(samples, fits, inputs), in the unit cube."""
        return self.walk.points.flatten(1, 2).transpose(0, 1).cpu().numpy()


Search = Callable[[Cost, Floats, bool], ParameterFit]
"""From a cost, starts (starts, fits, inputs), and whether a rough optimum will do."""


def annealed_fit(
    cost: Cost, starts: Floats | None, checked: bool, seed: int, chains: int
) -> tuple[ParameterFit, Sampler]:
    """A fit, and particles of its posterior. With no `starts`, the particles alone find the optimum."""
    samplers = []

    def anneal(cost: Cost) -> ParameterFit:
        samplers.append(sampler_of(cost, seed, chains, starts is not None))
        sampler = samplers[-1].anneal()
        return _best_particle(cost, sampler.points.cpu().numpy(), sampler.costs.cpu().numpy())

    if starts is None:
        middle = np.tile(cost.prior.mean, (1, len(cost.fits.rows), 1))
        return fit_with_errors(cost, lambda cost, *_: anneal(cost), middle, checked), samplers[-1]
    for _ in range(3):
        fit = fit_with_errors(cost, _descend, starts, checked)
        found = anneal(fit.cost).optimum
        if not (missed := found.cost < fit.optimum.cost - MISSED).any():
            break
        starts = np.concatenate([starts, np.where(missed[:, None], found.point, fit.optimum.point)[None]])
    samplers[-1].suggest(fit.optimum.point, fit.optimum.covariance)
    return fit, samplers[-1]


def fit_with_errors(cost: Cost, search: Search, starts: Floats, checked: bool) -> ParameterFit:
    """Rough fits and the errors' variances are found in turn; then their correlations, and the last fit."""
    errors = first_errors(cost, *laplace.moments(cost, starts[0]), checked)
    first = fit = search(cost.with_errors(errors), starts, True)
    for _ in range(MOST_ROUNDS):
        plane = laplace.linearised(fit.cost, fit.optimum)
        errors = checked_variances(fit.cost, plane, checked)
        if _settled(errors, fit.cost.errors):
            break
        fit = search(cost.with_errors(errors), fit.optimum.point[None], True)
    if checked:
        errors = checked_correlations(cost.with_errors(errors), plane)
    first.ends[first.costs.argmin(axis=0), range(starts.shape[1])] = fit.optimum.point
    return search(cost.with_errors(errors), first.ends, False)


def _best_particle(cost: Cost, points: Floats, costs: Floats) -> ParameterFit:
    """A fit from particles (fits, particles, inputs). They set out from everywhere, and so count as one start."""
    best, particles = (range(len(points)), costs.argmin(axis=1)), points.swapaxes(0, 1)
    covariance = _covariance(particles, ddof=0) + 1e-30 * np.eye(points.shape[2])
    optimum = Optimum(points[best], costs[best], covariance, 0 * points[best], particles)
    return ParameterFit(cost, optimum, optimum.point[None].copy(), optimum.cost[None])


def importance_resampling(points: Floats, draws: int, cost: Cost, starts: Floats, rough: bool) -> ParameterFit:
    """Importance resampling as a `Search`: it draws from given points (points, inputs) by their posterior density.

    Where that would leave too few of them, the density is flattened, which errs on the wide side.
    """
    with torch.no_grad():
        costs = cost(cost.prior.tensor(points)[:, None])[:, 0].nan_to_num(torch.inf, torch.inf, torch.inf)
    weights = tempered_weights(costs[None], min(0.5, EFFECTIVE_POINTS / len(points)))
    chosen = systematic_resampling(weights, draws, 0.5).cpu().numpy()
    return _best_particle(cost, points[chosen], costs.cpu().numpy()[chosen])


def _descend(cost: Cost, starts: Floats, rough: bool) -> ParameterFit:
    size = max(1, MOST_SEARCHES // starts.shape[1])
    parts = [
        descend(partial(laplace.gradients, cost), starts[i : i + size], cost.prior) for i in range(0, len(starts), size)
    ]
    ends, costs = (np.concatenate(part) for part in zip(*parts, strict=True))
    if not np.isfinite(costs).any(axis=0).all():
        raise EmulatorError("The model gave no finite prediction and gradient at any start. Narrow the ranges.")
    best = ends[costs.argmin(axis=0), range(ends.shape[1])]
    return ParameterFit(cost, laplace.refine(cost, best, 0 if rough else laplace.NEWTON_STEPS), ends, costs)


def _settled(new: Errors, old: Errors) -> bool:
    """The emulator's variance has a wider margin, as the cost follows it by itself."""
    now, before = new.emulated, old.emulated
    change = np.divide(abs(now - before), now + before, out=0 * now, where=now + before > 0)
    return np.allclose(new.added, old.added, rtol=SETTLED, atol=0) and change.mean() < 2 * SETTLED


def posterior(
    joint: Sampled, sites: Sampled | None, default_run: Floats | None, checked: bool, seed: int
) -> xr.Dataset:
    """The result of `calibrate`, from the fit to all sites and, if there is one, the fit to each."""
    fit = joint.fit
    prior, target = fit.cost.prior, fit.cost.target
    before = prior.sample(PRIOR_SAMPLES, seed)
    chains = prior.physical(joint.walk.points[0].transpose(0, 1).cpu().numpy())
    r_hat, ess, converged = diagnostics(chains)
    result = _parameters(joint, before).isel(site=0)
    result = result.assign(
        samples=(("chain", "draw", "input"), chains),
        r_hat=("input", r_hat),
        ess=("input", ess),
        converged=("input", converged),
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
    result.coords.update({key: values for key, values in prior.space.to_coords().items() if key != "default"})
    result.coords.update(category_coords(prior.whole.categories, list(prior.held), "held", HELD_CATEGORIES))
    if fit.optimum.particles is None:
        first = Marginal(result).quantile((np.arange(200)[:, None] + 0.5) / 200)
    else:
        first = prior.physical(fit.optimum.particles[:, 0])
    result["shift"] = (result["mean"] - first.mean(axis=0)) / result["sd"]
    result["sd_ratio"] = result["sd"] / first.std(axis=0)
    if sites is not None:
        own = _parameters(sites, before)
        own["samples"] = ("site", "site_draw", "input"), prior.physical(sites.points).swapaxes(0, 1)
        result = result.merge(own.rename({key: f"site_{key}" for key in own}))
    result = result.merge(_goodness_of_fit(joint, sites and sites.fit, default_run))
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
    x, jacobian = prior.physical(unit), prior.jacobian(optimum.point)
    unit, before = prior.resolved(unit), prior.resolved(before)
    spread, matrices = _covariance(unit), {"covariance": _covariance(x)}
    variance = spread.diagonal(axis1=1, axis2=2)
    # For a Gaussian, the covariance is S (B' + H) S, with B' the prior's precision and H the misfit's.
    # An equation leaves one direction with no spread at all.
    share = (spread @ np.linalg.pinv(_covariance(before[:, None]), 1e-12) @ spread).diagonal(
        axis1=1, axis2=2
    ) / variance
    width, prior_width = (np.ptp(np.quantile(draws, [0.05, 0.95], axis=0), axis=0) for draws in (unit, before))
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
        hessian = matrices["hessian_covariance"] = jacobian @ optimum.covariance @ jacobian.mT
        on_bound = abs(prior.resolved(optimum.point) - 0.5) >= 0.5 - ON_BOUND * bool(prior.space.constraints)
        columns |= {
            "hessian_sd": np.sqrt(hessian.diagonal(axis1=1, axis2=2)),
            "beyond": optimum.pull * sd,
            "on_bound": on_bound,
        }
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


def _covariance(samples: Floats, ddof: int = 1) -> Floats:
    """From (samples, fits, inputs) to (fits, inputs, inputs)."""
    centred = (samples - samples.mean(axis=0)).swapaxes(0, 1)
    return centred.mT @ centred / (len(samples) - ddof)


def _goodness_of_fit(joint: Sampled, sites: ParameterFit | None, default_run: Floats | None) -> xr.Dataset:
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
        spread = np.nanvar(torch.cat([cost.predict(x).mean for x in cost.prior.tensor(some).split(256)]).cpu(), 0)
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

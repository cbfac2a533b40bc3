"""Variational calibration, after Raoult et al.: the least of a Bayesian cost, and a posterior from its Hessian."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np
import torch
import xarray as xr
from scipy.stats import qmc

from emulators.calibration import laplace
from emulators.calibration.cost import Cost
from emulators.calibration.descent import descend
from emulators.calibration.emulated import EmulatedTarget
from emulators.calibration.posterior import Fit, posterior
from emulators.calibration.priors import Prior
from emulators.calibration.residuals import checked_errors, first_errors
from emulators.calibration.simulated import SimulatedTarget, Simulator
from emulators.calibration.targets import Target
from emulators.calibration.tempering import temper
from emulators.data.covariances import Covariance
from emulators.data.names import Names
from emulators.data.observed_fields import as_variables
from emulators.data.space import SpaceLike
from emulators.data.table import Floats, Source
from emulators.devices import numpy_on_one_thread
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, check_choice, check_count, listing
from emulators.simulators.sites import Sites

Calibrated: TypeAlias = Emulator | Mapping[str, Emulator] | Simulator | Sites

MOST_STARTS = 256
MOST_SEARCHES = 1024
"""At one time. Each has a thread."""
MOST_ROUNDS = 8
SETTLED = 0.05
"""The relative change of the errors at which the rounds stop."""


class Options(TypedDict, total=False):
    """The keywords of `calibrate` and `mcmc`."""

    space: SpaceLike | None
    inputs: Names | None
    fixed: Mapping[str, float] | None
    prior: Mapping[str, float] | None
    prior_sd: Mapping[str, float] | None
    prior_covariance: Covariance | None
    observation_covariance: Covariance | Mapping[str, Covariance] | None
    streams: Names | None
    sd: float | Mapping[str, float] | None
    errors: str
    method: str | None
    each_site: bool
    default_run: Source | None
    starts: int
    seed: int


def calibrate(model: Calibrated, observations: Any = None, **options: Unpack[Options]) -> xr.Dataset:
    """The parameters that best fit the observations and the prior, and their posterior.

    Args:
        model: An emulator, or one for each site by name; a differentiable simulator; or `simulators.sites.Sites`.
        observations: For an emulator, what `Observations.read` takes, or that for each site by name. For a simulator,
            a table with a column for each stream, and any of `STREAM_sd`, `site` and `split`.
        space: A simulator's parameters; or other bounds for an emulator's.
        inputs: The parameters to calibrate, as names or patterns. The others stay at their defaults.
        fixed: Values at which to hold parameters.
        prior: Prior means by name. Otherwise each is the default, or the middle of the range.
        prior_sd: By name, in the parameter's units; `inf` is flat. Otherwise 40 % of the range.
        prior_covariance: The matrix B, in place of `prior_sd`.
        observation_covariance: The matrix R, in place of the observations' sd; or one for each site by name.
        streams: Which of a simulator's streams to fit. By default, all that the table has.
        sd: The error of each of a simulator's streams, or of all, if one number serves.
        errors: `checked` widens the errors of series and fields, and counts correlated values for less, where the
            residuals reject what was stated. `stated` takes them as given.
        method: `hessian`; or `sampled`, which needs no gradient, and is the default for emulators that hold trees.
        each_site: Also calibrate each site alone, if there are several. True by default.
        default_run: A NetCDF file or Dataset of the simulator's own outputs at its defaults, to measure the gain from.
        starts: How many points to start from, the prior mean among them. 8 by default.
        seed: For the starts.

    Returns:
        `best`, `sd`, `covariance`, `quantiles`, `on_bound` and `identified` over `input`; the same for each site as
        `site_best` and so on; and the fit. docs/calibration.md lists them all.
    """
    _, result = solve(cost_of(model, observations, options), options)
    return result


@torch.inference_mode(False)
def cost_of(model: Calibrated, observations: Any, options: Options) -> Cost:
    """With the errors as they are stated."""
    for key in options:
        check_choice("option", key, Options.__annotations__)
    target = _target(model, observations, options)
    prior = Prior(
        target.space,
        target.device,
        inputs=options.get("inputs"),
        fixed=options.get("fixed"),
        mean=options.get("prior"),
        sd=options.get("prior_sd"),
        covariance=options.get("prior_covariance"),
    )
    return Cost(target, prior, options.get("observation_covariance"))


@torch.inference_mode(False)
@numpy_on_one_thread()
def solve(cost: Cost, options: Options) -> tuple[Fit, xr.Dataset]:
    """The fit to all sites together, and the whole result."""
    target, prior = cost.target, cost.prior
    check_choice("kind of errors", errors := options.get("errors", "checked"), ("checked", "stated"))
    count = check_count("starts", options.get("starts", 8), 1, MOST_STARTS)
    seed = check_count("seed", options.get("seed", 0), 0)
    checked = errors == "checked" and cost.matrix is None and bool(target.series)
    method = options.get("method") or ("hessian" if target.smooth else "sampled")
    check_choice("method", method, ("hessian", "sampled"))
    if method == "hessian":
        if not target.smooth:
            raise EmulatorError("This emulator holds trees, which have no gradient. Use method=sampled.")
        laplace.check_gradient(cost)
    default_run = _default_run(target, options.get("default_run"))
    starts = np.vstack([prior.mean, qmc.LatinHypercube(len(prior.mean), rng=seed).random(count - 1)])
    search = _descend if method == "hessian" else partial(_sample, seed)

    joint = _fit(cost, search, starts[:, None], checked)
    sites = None
    if len(target.sites) > 1 and options.get("each_site", True):
        starts[-1] = joint.optimum.point[0]  # Often the best guess for any one site.
        sites = _fit(cost, search, starts[:, None].repeat(len(target.sites), axis=1), checked)
    target.check_range(prior.complete(prior.tensor(joint.optimum.point)))
    return joint, posterior(joint, sites, default_run, checked)


def _fit(cost: Cost, search: Callable[[Cost, Floats, bool], Fit], starts: Floats, checked: bool) -> Fit:
    """From starts (starts, fits, inputs). With `checked`, the errors and rough fits are first found in turn."""
    observed = cost.target.values["observed"].to_numpy()
    mean, emulated = laplace.moments(cost, starts[0])
    cost = cost.with_errors(first_errors(cost, mean - observed) if checked else cost.errors)
    _check_variances(cost, emulated)
    first = fit = search(cost, starts, checked)
    if not checked:
        return fit
    for _ in range(MOST_ROUNDS):
        mean, emulated = laplace.moments(fit.cost, fit.optimum.point)
        spread = laplace.spread_of_fit(fit.cost, fit.optimum)
        errors = checked_errors(fit.cost, mean - observed, emulated, spread, starts.shape[1] > 1)
        if np.allclose(errors.variance, fit.cost.errors.variance, rtol=SETTLED, atol=0):
            break
        # Values count in full until the end. A stream that counted for less would fit worse, and count for less still.
        in_full = cost.with_errors(errors._replace(redundancy=cost.errors.redundancy))
        fit = search(in_full, fit.optimum.point[None], True)
    first.ends[first.costs.argmin(axis=0), range(starts.shape[1])] = fit.optimum.point
    return search(cost.with_errors(errors), first.ends, False)


def _descend(cost: Cost, starts: Floats, rough: bool) -> Fit:
    size = max(1, MOST_SEARCHES // starts.shape[1])
    parts = [descend(partial(laplace.gradients, cost), starts[i : i + size]) for i in range(0, len(starts), size)]
    ends, costs = (np.concatenate(part) for part in zip(*parts, strict=True))
    if not np.isfinite(costs).any(axis=0).all():
        raise EmulatorError("The model gave no finite prediction and gradient at any start. Narrow the ranges.")
    best = ends[costs.argmin(axis=0), range(ends.shape[1])]
    return Fit(cost, laplace.refine(cost, best, 0 if rough else laplace.NEWTON_STEPS), ends, costs)


def _sample(seed: int, cost: Cost, starts: Floats, rough: bool) -> Fit:
    """The particles set out from everywhere, and so count as one start."""
    optimum = temper(cost, starts.shape[1], seed, rough)
    return Fit(cost, optimum, optimum.point[None].copy(), optimum.cost[None])


def _target(model: Calibrated, observations: Any, options: Options) -> Target:
    if isinstance(model, Emulator | Mapping):
        if options.get("streams") is not None or options.get("sd") is not None:
            raise EmulatorError("streams and sd are for a simulator. Give an emulator's errors with its observations.")
        return EmulatedTarget(model, observations, options.get("space"))
    if not (isinstance(model, Sites) or callable(model)):
        raise EmulatorError(f"Give an emulator or a simulator to calibrate, not {type(model).__name__}.")
    return SimulatedTarget(model, observations, options.get("space"), options.get("streams"), options.get("sd"))


def _default_run(target: Target, source: Source | None) -> Floats | None:
    if source is None:
        return None
    if not isinstance(target, EmulatedTarget):
        raise EmulatorError("default_run is for an emulator. A simulator makes its own.")
    if (opened := as_variables(source)) is None:
        raise DataError("default_run must be a NetCDF file or a Dataset, with a variable for each observed output.")
    return target.at_values(opened[0], "The default run")


def _check_variances(cost: Cost, emulated: Floats) -> None:
    values = cost.target.values
    total = cost.stated + emulated + cost.errors.variance[values["site"], values["stream"]]
    if (exact := (total == 0) & ~values["held_out"]).any():
        raise DataError(
            f"Neither the observation nor the model has any error for {listing(values['label'][exact], 4)}, so only "
            "an exact match would do. Give an sd above 0."
        )

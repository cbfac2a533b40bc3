"""Bayesian calibration: the variational cost of Raoult et al., its optimum, and samples of its posterior."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np
import torch
import xarray as xr
from scipy.stats import qmc

from emulators.calibration import laplace
from emulators.calibration.cautions import ambiguities, faults
from emulators.calibration.cost import Cost
from emulators.calibration.emulated import EmulatedTarget
from emulators.calibration.fits import annealed_fit
from emulators.calibration.posterior import Sampled, posterior
from emulators.calibration.priors import Prior
from emulators.calibration.sampler import CHAINS
from emulators.calibration.simulated import SimulatedTarget, Simulator
from emulators.calibration.targets import Target
from emulators.data.covariances import Covariance
from emulators.data.names import Names
from emulators.data.observed_fields import as_variables
from emulators.data.series import Sd
from emulators.data.space import SpaceLike
from emulators.data.table import Floats, Source
from emulators.devices import numpy_on_one_thread
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, check_choice, check_count, warn
from emulators.simulators.sites import Sites

Calibrated: TypeAlias = Emulator | Mapping[str, Emulator] | Simulator | Sites

MOST_STARTS = 256
MOST_NUMBERS = 10**8
"""That chains of a given length may hold."""
FEW_CHAINS = 64
"""For each site's own fit. A simulator's joint fit has twice as many."""


class Options(TypedDict, total=False):
    """The keywords of `calibrate`, `mcmc` and `project`."""

    space: SpaceLike | None
    inputs: Names | None
    fixed: Mapping[str, float] | None
    prior: Mapping[str, float] | None
    prior_sd: Mapping[str, float] | None
    prior_covariance: Covariance | None
    observation_covariance: Covariance | Mapping[str, Covariance] | None
    streams: Names | None
    sd: Sd
    errors: str
    method: str | None
    each_site: bool
    default_run: Source | None
    starts: int
    seed: int


def calibrate(model: Calibrated, observations: Any = None, **options: Unpack[Options]) -> xr.Dataset:
    """Bayesian calibration: the parameters that best fit the observations and the prior, and their posterior.

    Args:
        model: An emulator, or one for each site by name; a simulator in torch; or `simulators.sites.Sites`.
        observations: For an emulator, what `Observations.read` takes, or that for each site by name. For a simulator,
            a table or NetCDF file with a column for each stream, or one for each site by name.
        space: A simulator's parameters; or other bounds for an emulator's.
        inputs: The parameters to calibrate, as names or patterns. The others stay at their defaults.
        fixed: Values at which to hold parameters.
        prior: Prior means by name. Otherwise each is the default, or the middle of the range.
        prior_sd: By name, in the parameter's units; `inf` is flat. Otherwise 40 % of the range.
        prior_covariance: The matrix B, in place of `prior_sd`.
        observation_covariance: The matrix R, in place of the observations' sd; or one for each site by name.
        streams: Which of a simulator's streams to fit. By default, all that the table has.
        sd: The error of a simulator's streams: a number or a column's name, or these by stream.
        errors: `checked` widens the observations' errors, and counts correlated values for less, where the
            residuals reject what was stated. `stated` takes them as given.
        method: How the optimum is found: `hessian`, by gradients; or `sampled`, the default where there are none.
        each_site: Also calibrate each site alone, if there are several. True by default.
        default_run: A NetCDF file or Dataset of the simulator's own outputs at its defaults, to measure the gain from.
        starts: How many points to start from, the prior mean among them. 8 by default.
        seed: For the starts and the samples.

    Returns:
        `samples` over (chain, draw, input); from them `quantiles` over (level, input), and `sd`, `narrowing` and
        `identified` over `input`; the optimum `best`; the same for each site as `site_best` and so on; and the fit.
        docs/calibration.md lists them all.

    Example:
        >>> square = em.from_function(lambda x: x**2, {"a": (0, 1)})
        >>> result = em.calibrate(square, {"name": ["y"], "value": [0.25], "sd": [0.02]})
        >>> result["quantiles"].sel(level=[0.05, 0.95], input="a").round(2).values.tolist()
        [0.46, 0.53]
    """
    return solve(cost_of(model, observations, options), options)


def mcmc(
    model: Calibrated,
    observations: Any = None,
    *,
    steps: int = 2000,
    walkers: int | None = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Markov chain Monte Carlo: `calibrate`, with chains of a given number and length.

    Args:
        model: As for `calibrate`, and likewise `observations` and the options.
        steps: Of each chain. The first quarter is dropped.
        walkers: How many chains. By default four for each parameter, and at least 32.

    Returns:
        The result of `calibrate`. `sampled_mean`, `sampled_sd` and `sampled_quantiles` repeat its figures.

    Example:
        >>> line = em.from_function(lambda x: x, {"a": (0, 1)})
        >>> em.mcmc(line, {"name": ["y"], "value": [0.5], "sd": [0.1]}, steps=100)["samples"].shape
        (32, 75, 1)
    """
    steps = check_count("steps", steps, 20, MOST_NUMBERS // 32)
    cost = cost_of(model, observations, options)
    inputs = len(cost.prior.mean)
    walkers = check_count("walkers", max(32, 4 * inputs) if walkers is None else walkers, 2)
    if steps * walkers * inputs > MOST_NUMBERS:
        raise EmulatorError(f"The chains would hold over {MOST_NUMBERS:,} numbers. Take fewer steps or walkers.")
    result = solve(cost, options, walkers, steps)
    return result.assign({f"sampled_{key}": result[key] for key in ("mean", "sd", "quantiles")})


@torch.inference_mode(False)
def cost_of(model: Calibrated, observations: Any, options: Options) -> Cost:
    """With the errors as they are stated."""
    for key in options:
        check_choice("option", key, Options.__annotations__)
    target = target_of(model, observations, options)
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
def solve(
    cost: Cost, options: Options, walkers: int | None = None, steps: int | None = None, *, for_outputs: bool = False
) -> xr.Dataset:
    """Fit all sites together, and then each alone. `for_outputs` leaves out the warnings that are no fault there."""
    target, prior, checked = cost.target, cost.prior, is_checked(cost, options)
    count = check_count("starts", options.get("starts", 8), 1, MOST_STARTS)
    seed = check_count("seed", options.get("seed", 0), 0)
    default_run = _default_run(target, options.get("default_run"))
    starts = None
    if _by_gradient(cost, options.get("method")):
        starts = np.vstack([prior.mean, qmc.LatinHypercube(len(prior.mean), rng=seed).random(count - 1)])[:, None]

    fit, sampler = annealed_fit(cost, starts, checked, seed, CHAINS if target.kind == "emulator" else 2 * FEW_CHAINS)
    joint, sites = Sampled(fit, sampler.sample(walkers, steps)), None
    if len(target.sites) > 1 and options.get("each_site", True):
        if starts is not None:
            starts[-1] = fit.optimum.point  # Often the best guess for any one site.
            starts = starts.repeat(len(target.sites), axis=1)
        fit, sampler = annealed_fit(cost.for_each_site(), starts, checked, seed, FEW_CHAINS)
        sites = Sampled(fit, sampler.settled())
    target.check_range(prior.complete(prior.tensor(joint.fit.optimum.point)))
    result = posterior(joint, sites, default_run, checked, seed)
    for message in ([] if for_outputs else ambiguities(result, joint.fit)) + faults(result, joint.fit):
        warn(message)
    return result


def is_checked(cost: Cost, options: Options) -> bool:
    """Whether the observations' errors are to be checked against the residuals."""
    check_choice("kind of errors", errors := options.get("errors", "checked"), ("checked", "stated"))
    return errors == "checked" and not cost.matrices


def _by_gradient(cost: Cost, method: str | None) -> bool:
    check_choice("method", method or "hessian", ("hessian", "sampled"))
    if method == "sampled":
        return False
    if (fault := laplace.gradient_fault(cost)) and method:
        raise EmulatorError(f"{fault} Use method=sampled, or optimise if the model is slow.")
    return not fault


def target_of(model: Calibrated, observations: Any, options: Options) -> Target:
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

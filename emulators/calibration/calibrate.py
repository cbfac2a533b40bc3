"""Bayesian calibration with the variational cost of Raoult et al.: `calibrate`, `mcmc` and their warnings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from scipy import stats
from scipy.stats import qmc

from emulators.calibration import laplace
from emulators.calibration.cost import Cost
from emulators.calibration.mcmc import CHAINS
from emulators.calibration.posterior import ParameterFit, Sampled, annealed_fit, posterior
from emulators.calibration.priors import Prior
from emulators.calibration.residuals import FALSE_ALARMS
from emulators.calibration.targets import Calibrated, target_of
from emulators.core.devices import numpy_on_one_thread
from emulators.core.types import Floats
from emulators.data.io.table import Source
from emulators.data.names import Names
from emulators.data.observed_series import Sd
from emulators.data.space import SpaceLike
from emulators.data.uncertainties import Covariance
from emulators.errors import EmulatorError, check_choice, check_count, counted, listing, warn

MOST_STARTS = 256
MOST_NUMBERS = 10**8
"""That chains of a given length may hold."""
FEW_CHAINS = 64
"""For each site's own fit. A simulator's joint fit has twice as many."""
RIVAL_COST = 3
"""Another optimum matters if its cost is within this of the best: a twentieth of the density."""
RIVAL_DISTANCE = 4
"""In the Hessian's standard deviations."""
AMBIGUITIES = r"The observations do not identify |\d+ starts? ended at another optimum"
"""The warnings that concern the parameters alone, and are no fault in a projection of outputs."""


@torch.inference_mode(False)
def calibrate(
    model: Calibrated,
    observations: Any = None,
    *,
    space: SpaceLike | None = None,
    inputs: Names | None = None,
    fixed: Mapping[str, float | str] | None = None,
    prior: Mapping[str, float] | None = None,
    prior_sd: Mapping[str, float] | None = None,
    prior_covariance: Covariance | None = None,
    observation_covariance: Covariance | Mapping[str, Covariance] | None = None,
    streams: Names | None = None,
    sd: Sd = None,
    errors: str = "checked",
    method: str | None = None,
    each_site: bool = True,
    default_run: Source | None = None,
    starts: int = 8,
    steps: int | None = None,
    walkers: int | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Bayesian calibration: the parameters that best fit the observations and the prior, and their posterior.

    Args:
        model: An emulator, or one for each site by name; a simulator in torch; or `simulators.sites.Sites`.
        observations: For an emulator, what `Observations.read` takes, or that for each site by name. For a simulator,
            a table or NetCDF file with a column for each stream, or one for each site by name.
        space: A simulator's parameters; or other bounds for an emulator's.
        inputs: The parameters to calibrate, as names or patterns. The others stay at their defaults.
        fixed: Values at which to hold parameters. One with categories is always held, by default at its default.
        prior: Prior means by name. Otherwise each is the default, or the middle of the range.
        prior_sd: By name, in the parameter's units; `inf` is flat. Otherwise 40 % of the range. A parameter that is in
            neither has the `distribution` that its space states, if it states one.
        prior_covariance: The matrix B, in place of `prior_sd`.
        observation_covariance: The matrix R, in place of the observations' sd; or one for each site by name.
        streams: Which of a simulator's streams to fit. By default, all that the table has.
        sd: The error of a simulator's streams: a number or a column's name, or these by stream.
        errors: `checked` widens the observations' errors, and counts correlated values for less, where the
            residuals reject what was stated. `stated` takes them as given.
        method: How the optimum is found: `hessian`, by gradients; or `sampled`, the default where there are none.
        each_site: Whether also to calibrate each site alone, if there are several.
        default_run: A NetCDF file or Dataset of the simulator's own outputs at its defaults, to measure the gain from.
        starts: How many points to start from, the prior mean among them.
        steps: The length of each chain, whose first quarter is dropped. By default, they run until they converge.
        walkers: With `steps`, how many chains. By default four for each parameter, and at least 32.
        seed: For the starts and the samples.

    Returns:
        A Dataset with `samples` over (chain, draw, input); from them `quantiles` over (level, input), and `mean`, `sd`,
        `narrowing`, `identified`, `r_hat` and `ess` over `input`; the optimum `best` over `input`; the same for each
        site as `site_best` and so on; and the fit, as `observed`, `before` and `after` over `value`.
        docs/calibration.md lists them all.

    Raises:
        DataError: If the observations name no output of the model, or a value has no error at all.
        EmulatorError: If an option is out of range, no parameter is left free, or the model gives no finite value.

    Example:
        >>> square = em.from_function(lambda x: x**2, {"a": (0, 1)})
        >>> result = em.calibrate(square, {"name": ["y"], "value": [0.25], "sd": [0.02]})
        >>> round(result["best"].item(), 3), round(result["hessian_sd"].item(), 3)
        (0.5, 0.02)
    """
    target = target_of(model, observations, space, streams, sd)
    background = Prior(target.space, target.device, inputs, fixed, prior, prior_sd, prior_covariance)
    cost = Cost(target, background, observation_covariance)
    checked, size = is_checked(cost, errors), len(background.mean)
    starts, seed = check_count("starts", starts, 1, MOST_STARTS), check_count("seed", seed, 0)
    walkers, steps = _chain_sizes(walkers, steps, size)
    baseline = None if default_run is None else target.default_run(default_run)
    with numpy_on_one_thread():
        points = None
        if _by_gradient(cost, method):
            others = background.filled(qmc.LatinHypercube(size, rng=seed).random(starts - 1))
            points = np.vstack([background.mean, others])[:, None]
        chains = CHAINS if target.kind == "emulator" else 2 * FEW_CHAINS
        fit, sampler = annealed_fit(cost, points, checked, seed, chains)
        joint = Sampled(fit, sampler.sample(walkers, steps))
        sites = _each_site(cost, fit, points, checked, seed) if each_site and len(target.sites) > 1 else None
        target.check_range(background.complete(background.tensor(fit.optimum.point)))
        result = posterior(joint, sites, baseline, checked, seed)
        for message in _ambiguities(result, fit) + _faults(result, fit):
            warn(message)
    return result


def mcmc(
    model: Calibrated, observations: Any = None, *, steps: int = 2000, walkers: int | None = None, **options: Any
) -> xr.Dataset:
    """Markov chain Monte Carlo: `calibrate`, with chains of a given number and length.

    Args:
        model: As for `calibrate`.
        observations: As for `calibrate`.
        steps: The length of each chain, whose first quarter is dropped.
        walkers: How many chains. By default four for each parameter, and at least 32.
        **options: Any other keywords of `calibrate`.

    Returns:
        The result of `calibrate`. `sampled_mean`, `sampled_sd` and `sampled_quantiles` repeat its figures.

    Raises:
        EmulatorError: If the chains would hold over 100 million numbers, and wherever `calibrate` raises it.

    Example:
        >>> line = em.from_function(lambda x: x, {"a": (0, 1)})
        >>> em.mcmc(line, {"name": ["y"], "value": [0.5], "sd": [0.1]}, steps=100)["samples"].shape
        (32, 75, 1)
    """
    result = calibrate(model, observations, steps=steps, walkers=walkers, **options)
    return result.assign({f"sampled_{key}": result[key] for key in ("mean", "sd", "quantiles")})


def is_checked(cost: Cost, errors: str) -> bool:
    """Whether the observations' errors are to be checked against the residuals."""
    check_choice("kind of errors", errors, ("checked", "stated"))
    return errors == "checked" and not cost.matrices


def _chain_sizes(walkers: int | None, steps: int | None, inputs: int) -> tuple[int | None, int | None]:
    if steps is None:
        if walkers is not None:
            raise EmulatorError("walkers needs a number of steps, as in steps=2000.")
        return None, None
    steps = check_count("steps", steps, 20, MOST_NUMBERS // 32)
    walkers = check_count("walkers", max(32, 4 * inputs) if walkers is None else walkers, 2)
    if steps * walkers * inputs > MOST_NUMBERS:
        raise EmulatorError(f"The chains would hold over {MOST_NUMBERS:,} numbers. Take fewer steps or walkers.")
    return walkers, steps


def _each_site(cost: Cost, joint: ParameterFit, starts: Floats | None, checked: bool, seed: int) -> Sampled:
    if starts is not None:
        starts = starts.repeat(len(cost.target.sites), axis=1)
        starts[-1] = joint.optimum.point  # Often the best guess for any one site.
    fit, sampler = annealed_fit(cost.for_each_site(), starts, checked, seed, FEW_CHAINS)
    return Sampled(fit, sampler.settled())


def _by_gradient(cost: Cost, method: str | None) -> bool:
    check_choice("method", method or "hessian", ("hessian", "sampled"))
    if method == "sampled":
        return False
    if (fault := laplace.gradient_fault(cost)) and method:
        raise EmulatorError(f"{fault} Use method=sampled, or optimise if the model is slow.")
    return not fault


def _ambiguities(result: xr.Dataset, fit: ParameterFit) -> list[str]:
    """Warnings that one number would not describe a parameter. `AMBIGUITIES` matches each."""
    names = result["input"].to_numpy()
    found = []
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
    return found


def _faults(result: xr.Dataset, fit: ParameterFit) -> list[str]:
    """Signs that the model, its errors or the samples cannot be trusted."""
    names = result["input"].to_numpy()
    found = []
    if len(bound := names[result["on_bound"].to_numpy()]):
        found.append(
            f"The optimum is on a bound of {listing(bound)}. The range may be too narrow, or the parameter may be "
            "making up for a fault of the model."
        )
    if len(unsettled := names[~result["converged"].to_numpy()]):
        found.append(
            f"The chains have not converged for {listing(unsettled)}: R-hat is up to {result['r_hat'].max():.3g}, and "
            f"the effective sample size as low as {result['ess'].min():.0f}. Take more steps, with mcmc."
        )
    return found + _misses(result, fit)


def _rivals(fit: ParameterFit) -> np.ndarray:
    """Which starts ended in another optimum that is nearly as good."""
    offset = fit.ends[:, 0] - fit.optimum.point
    offset[:, fit.cost.prior.region.unused] = 0
    distance = (offset * np.linalg.lstsq(fit.optimum.covariance[0], offset.T)[0].T).sum(axis=1)
    return (fit.costs[:, 0] < fit.optimum.cost + RIVAL_COST) & (distance > RIVAL_DISTANCE**2)


def _misses(result: xr.Dataset, fit: ParameterFit) -> list[str]:
    """Errors that were widened more than a user would expect, and a misfit that is still too large for them."""
    cost, found = fit.cost, []
    families = (series.rows for series in cost.target.series if series.stem is not None)
    scalars = np.concatenate([[], *families]).astype(int)
    if len(widened := scalars[cost.errors.added[scalars] > 0]):
        ratio = np.median((1 - cost.errors.added / result["error_sd"].to_numpy() ** 2)[widened] ** -0.5)
        found.append(
            f"The best fit misses {listing(result['value_label'].to_numpy()[widened], 4)} by {ratio:.2g} times the "
            "stated errors, so those were widened to match. conflicts tells whether a few observations are the cause."
        )
    spread = cost.target.values.groupby("stream")["observed"].std().to_numpy()
    in_series = ~np.isin(range(len(spread)), cost.target.values["stream"][scalars])
    swamped = (result["added_sd"].to_numpy() > 2 * spread) & (spread > 0) & in_series
    if len(lost := result["stream"].to_numpy()[swamped]):
        found.append(
            f"The best fit misses {listing(lost)} by over twice as much as the observed values vary, and their errors "
            "were widened to match. Check the units."
        )
    if ratio := rejected_misfit(fit):
        found.append(
            f"The best fit misses by {ratio:.2g} times the stated errors, so the posterior is too narrow. Allow for "
            "the simulator's own error, as a discrepancy."
        )
    return found


def rejected_misfit(fit: ParameterFit) -> float | None:
    """The root mean square of the standardised misfit at the optimum, if a χ² test rejects it."""
    with torch.no_grad():
        squares = float(fit.cost.squares(fit.cost.prior.tensor(fit.optimum.point)[None]).sum())
    count = fit.cost.fits.used.sum()
    return float(np.sqrt(squares / count)) if squares > stats.chi2.isf(FALSE_ALARMS, count) else None

"""Sampling the posterior of the variational cost with emcee, to check its Gaussian approximation."""

from types import ModuleType
from typing import Any, Unpack

import numpy as np
import torch
import xarray as xr

from emulators.calibration.chains import diagnosed
from emulators.calibration.jumps import from_hessian, from_mixture
from emulators.calibration.marginals import LEVELS, Marginal
from emulators.calibration.posterior import Fit, rivals
from emulators.calibration.variational import Calibrated, Options, cost_of, solve
from emulators.data.table import Floats
from emulators.devices import numpy_on_one_thread
from emulators.errors import EmulatorError, check_count, listing, optional, warn
from emulators.progress import progress

MOST_R_HAT = 1.05
LEAST_ESS = 400
MOST_SHIFT, MOST_RATIO = 0.5, 1.5
MOST_NUMBERS = 10**8


def mcmc(
    model: Calibrated,
    observations: Any = None,
    *,
    steps: int = 2000,
    walkers: int | None = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Calibrate, and then sample exp(-J) within the bounds. It takes every argument of `calibrate`.

    The first quarter of the steps is dropped. There are four walkers for each parameter, and at least 32.

    Returns:
        The result of `calibrate`; `samples` over (chain, draw, input); and over `input`, `sampled_mean`, `sampled_sd`,
        `sampled_quantiles`, `r_hat`, `ess`, and `shift` and `sd_ratio`, which compare the samples with the Hessian.
    """
    emcee = optional("emcee", "mcmc")
    steps = check_count("steps", steps, 20, MOST_NUMBERS // 32)
    stated = cost_of(model, observations, options)
    inputs = len(stated.prior.mean)
    walkers = check_count("walkers", max(32, 4 * inputs) if walkers is None else walkers, 2 * inputs + 2)
    if steps * walkers * inputs > MOST_NUMBERS:
        raise EmulatorError(f"The chains would hold over {MOST_NUMBERS:,} numbers. Take fewer steps or walkers.")
    fit, result = solve(stated, options)
    random = np.random.RandomState(np.random.MT19937(int(options.get("seed", 0))))
    sampler = _sample(emcee, fit, steps, walkers, random)
    result = _with_samples(result, fit.cost.prior.physical(sampler.get_chain().swapaxes(0, 1)))
    result["acceptance"] = sampler.acceptance_fraction.mean()
    _caution(result)
    return result


@numpy_on_one_thread()
def _sample(emcee: ModuleType, fit: Fit, steps: int, walkers: int, random: np.random.RandomState) -> Any:
    """The sampler, after its warm-up and then the steps that count."""
    inputs = fit.ends.shape[2]

    def log_density(points: Floats) -> Floats:
        inside = ((points >= 0) & (points <= 1)).all(axis=1)
        density = np.full(len(points), -np.inf)
        if inside.any():
            with torch.no_grad():
                density[inside] = -fit.cost(fit.cost.prior.tensor(points[inside])[:, None])[:, 0].cpu().numpy()
        return np.where(np.isfinite(density), density, -np.inf)

    # A full step between two walkers carries a third from one mode to another.
    moves = [
        (emcee.moves.DEMove(), 0.7),
        (emcee.moves.DEMove(gamma0=1.0), 0.1),
        (from_hessian(fit, log_density), 0.2),
    ]

    def walk(label: str, first: Floats, count: int) -> Any:
        sampler = emcee.EnsembleSampler(walkers, inputs, log_density, moves=moves, vectorize=True)
        state = emcee.State(first, random_state=np.random.RandomState(random.randint(2**31)).get_state())
        with progress(label, count) as update, np.errstate(invalid="ignore"):
            for step, _ in enumerate(sampler.sample(state, iterations=count, skip_initial_state_check=True)):
                update(step)
        return sampler

    early = walk("Warming up", _first_points(fit, walkers, random), steps // 4).get_chain(discard=steps // 16)
    moves.append((from_mixture(early.reshape(-1, inputs), log_density, random), 1.5))
    return walk("Sampling", early[-1], steps - steps // 4)


def _with_samples(result: xr.Dataset, samples: Floats) -> xr.Dataset:
    """Samples (chains, draws, inputs) take the place of any particles, and are compared with the first posterior."""
    if "samples" in result:
        unchecked = result["samples"][0].to_numpy()
        result = result.drop_vars("samples")
    else:
        unchecked = Marginal.of(result).quantile((np.arange(1000)[:, None] + 0.5) / 1000)
    r_hat, ess = diagnosed(samples)
    result = result.assign(
        samples=(("chain", "draw", "input"), samples),
        sampled_mean=("input", samples.mean(axis=(0, 1))),
        sampled_sd=("input", samples.std(axis=(0, 1), ddof=1)),
        sampled_quantiles=(("level", "input"), np.quantile(samples, LEVELS, axis=(0, 1))),
        r_hat=("input", r_hat),
        ess=("input", ess),
    ).assign_coords(chain=range(samples.shape[0]), draw=range(samples.shape[1]))
    result["shift"] = (result["sampled_mean"] - unchecked.mean(axis=0)) / result["sampled_sd"]
    result["sd_ratio"] = result["sampled_sd"] / unchecked.std(axis=0)
    result["converged"] = (result["r_hat"] < MOST_R_HAT) & (result["ess"] >= LEAST_ESS)
    return result


def _caution(result: xr.Dataset) -> None:
    if len(unsettled := result["input"].to_numpy()[~result["converged"].to_numpy()]):
        warn(
            f"The chains have not converged for {listing(unsettled)}: R-hat is up to {result['r_hat'].max():.3g}, and "
            f"the effective sample size as low as {result['ess'].min():.0f}. Take more steps."
        )
    elif len(unlike := result["input"].to_numpy()[_disagree(result)]):
        source = "The Hessian describes" if result.attrs["method"] == "hessian" else "The particles describe"
        warn(f"{source} the posterior of {listing(unlike)} badly. Use the samples.")


def _disagree(result: xr.Dataset) -> np.ndarray:
    return ((abs(result["shift"]) > MOST_SHIFT) | (abs(np.log(result["sd_ratio"])) > np.log(MOST_RATIO))).to_numpy()


def _first_points(fit: Fit, walkers: int, random: np.random.RandomState) -> Floats:
    """Around the optimum and its rivals, reflected into the cube; or among the particles."""
    if fit.optimum.particles is not None:
        return np.resize(random.permutation(fit.optimum.particles[:, 0]), (walkers, fit.ends.shape[2]))
    centres = np.resize(np.vstack([fit.optimum.point, fit.ends[rivals(fit), 0]]), (walkers, fit.ends.shape[2]))
    points = centres + random.standard_normal(centres.shape) @ np.linalg.cholesky(fit.optimum.covariance[0]).T / 2
    return abs((points + 1) % 2 - 1)

"""Uniform points of the NROY region, however small it is, and the next wave's design."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.data.covariances import Covariance
from emulators.data.ensemble import first_with_same_inputs
from emulators.data.observations import Observations, Observed, as_observations
from emulators.data.rows import Rows, as_matrix
from emulators.data.space import SpaceLike
from emulators.design.failure import FailureModel
from emulators.design.maximin import maximin_subset
from emulators.design.sampling import UniformSampler
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_count, counted, warn
from emulators.matching.candidates import MOST_CANDIDATES, PILOT_ROWS
from emulators.matching.failures import failure_map
from emulators.matching.history import TRUTH_KEPT, binomial_error, input_coords
from emulators.matching.ladder import Descent, descend
from emulators.matching.region import CHUNK_ROWS, RISK, Region, as_emulators
from emulators.matching.rule import RuleOptions
from emulators.models.scaling import InputScaler
from emulators.progress import progress

MOST_POINTS = 200_000
MOST_RUNS = 10_000
CANDIDATES = 100_000
FEWEST_CLIMBERS = 6000
DRAWS_PER_POINT = 100
"""About what the ladder spends on each of its points. Rejection serves where it costs less."""


def sample_nroy(
    emulator: Emulator | Sequence[Emulator],
    observations: Observations | Observed,
    n: int = 10_000,
    *,
    confidence: float | None = None,
    cutoff: float | None = None,
    nth: int | None = None,
    observation_covariance: Covariance | None = None,
    space: SpaceLike | None = None,
    failures: FailureModel | xr.Dataset | None = None,
    risk: float = RISK,
    candidates: int = CANDIDATES,
    seed: int = 0,
) -> xr.Dataset:
    """Draw `n` uniform points of the region that is not ruled out yet, and estimate its volume.

    Args:
        emulator: One, or each wave's in order. A point must pass them all, each on the observations that it predicts.
        observations: `Observations`, or what `Observations.read` takes.
        n: How many points.
        confidence: The least chance that the true parameters pass all the emulators. It, `cutoff`, `nth` and
            `observation_covariance` are as in `history_match`.
        space: Other ranges than the first emulator's, for some or all parameters.
        failures: The result of `failure_analysis`.
        risk: Points with a higher probability of failure are left out of the region.
        candidates: The fewest uniform candidates to judge. More give a finer estimate of a large volume.
        seed: For the draws.

    Returns:
        `points`, `nroy_fraction`, `nroy_fraction_error` and `truth_kept`.
        If nothing is plausible there are no points, and `responsible`, `least_implausibility` and `closest` say why.
    """
    observations, options = as_observations(observations), RuleOptions(confidence, cutoff, nth, observation_covariance)
    region = Region.of(emulator, observations, options, space, failures, risk)
    result = sample_region(region, n, seed, candidates).assign(
        truth_kept=((), region.truth_kept, {"long_name": TRUTH_KEPT})
    )
    if not result.sizes["point"]:
        warn(result.attrs["empty"])
    return result.assign_attrs({"nth": 1} | options.checked(observations).attrs)


def next_wave(
    emulator: Emulator | Sequence[Emulator],
    observations: Observations | Observed,
    n: int = 500,
    *,
    confidence: float | None = None,
    cutoff: float | None = None,
    nth: int | None = None,
    observation_covariance: Covariance | None = None,
    space: SpaceLike | None = None,
    failures: FailureModel | xr.Dataset | None = None,
    risk: float = RISK,
    away_from: Rows | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """`n` NROY parameter sets, far from each other and from the emulators' training runs.

    It keeps out of where runs are likely to fail: by `failures`, or else by the last emulator's own failed runs.
    `away_from` gives more rows to keep clear of, such as runs that are still in the queue.
    The other options are those of `sample_nroy`.
    """
    options = RuleOptions(confidence, cutoff, nth, observation_covariance)
    region = Region.of(emulator, observations, options, space, failures, risk)
    names, known = region.space.names, []
    for one in (one for one in as_emulators(emulator) if one.data and {*names} <= {*one.inputs}):
        found, columns = failure_map(one), [one.inputs.index(name) for name in names]
        known.append((found.x if found else one.training_data().x)[:, columns])
    if failures is None and region.cuts and region.cuts[-1].emulator.inputs == names:
        region = replace(region, failures=region.cuts[-1].failures)
    if away_from is not None:
        known.append(as_matrix(away_from, names)[0])
    return design_within(region, n, np.vstack([np.empty((0, len(names))), *known]), seed)


def design_within(region: Region, n: int, existing: np.ndarray, seed: int) -> pd.DataFrame:
    """A maximin choice among uniform points of the region, away from the `existing` rows."""
    n = check_count("n", n, 1, MOST_RUNS)
    pool = sample_region(region, max(10 * n, 2000), seed, 1)
    if not pool.sizes["point"]:
        raise EmulatorError(f"There is no next wave. {pool.attrs['empty']}")
    existing = existing[np.isfinite(existing).all(axis=1)]
    x = np.vstack([existing, pool["points"].to_numpy()])
    is_first = first_with_same_inputs(x) == np.arange(len(x))
    x = x[len(existing) :][is_first[len(existing) :]]
    if not len(x):
        raise EmulatorError("There is no next wave: every plausible parameter set has been run.")
    if len(x) < n:
        warn(f"The plausible region holds only {counted(len(x), 'new parameter set')}, not {n:,}.")
    scaler = InputScaler(region.space).to(region.device)
    points, others = (scaler(torch.tensor(one, device=region.device)) for one in (x, existing))
    chosen = maximin_subset(points, min(n, len(x)), others[others.isfinite().all(dim=1)])
    design = pd.DataFrame(x[chosen.cpu().numpy()], columns=region.space.names)
    design.attrs = {key: float(pool[key]) for key in ("nroy_fraction", "nroy_fraction_error")}
    return design


@torch.no_grad()
def sample_region(region: Region, n: int, seed: int, candidates: int = CANDIDATES) -> xr.Dataset:
    """As `sample_nroy`. For an empty region, the attribute `empty` is a sentence that says why."""
    n, seed = check_count("n", n, 1, MOST_POINTS), check_count("seed", seed, 0)
    climbers = max(n, FEWEST_CLIMBERS)
    least = check_count("candidates", candidates, 1, MOST_CANDIDATES)
    points, passed, drawn = _reject(region, n, seed, least, DRAWS_PER_POINT * climbers)
    if len(points) == n:
        return _result(region, points, passed / drawn, binomial_error(passed, drawn), [region.cutoff], "rejection")
    descent = descend(region, climbers, seed)
    if descent.reached:
        return _result(region, descent.points[:n], descent.fraction, descent.error, descent.cutoffs, "ladder")
    if passed:  # The implausibility gave the ladder no slope to follow, but the region is there.
        points, passed, drawn = _reject(region, n, seed, max(drawn, DRAWS_PER_POINT * climbers), 0)
        warn(f"Found only {counted(len(points), 'plausible point')} among {drawn:,} candidates.")
        return _result(region, points, passed / drawn, binomial_error(passed, drawn), [region.cutoff], "rejection")
    return _empty(region, descent)


def _reject(region: Region, n: int, seed: int, least: int, most: int) -> tuple[Tensor, int, int]:
    """Up to `n` points, how many passed, and how many were drawn. Gives up once `most` draws look too few."""
    sampler = UniformSampler(region.space, seed, region.device)
    numbers = torch.arange(CHUNK_ROWS, device=region.device)
    judge = region.judge(region.cutoff, None, sampler(numbers[:PILOT_ROWS]))
    found, passed, drawn = [], 0, 0
    with progress("Judging candidates", max(least, most)) as update:
        while drawn < least or (passed < n and _upper_count(passed) * most >= n * drawn):
            x = sampler(numbers + drawn)
            x = x[judge(x) <= region.cutoff]
            found.append(x[: max(0, n - passed)].clone())
            passed, drawn = passed + len(x), drawn + CHUNK_ROWS
            update(drawn)
    return torch.cat(found), passed, drawn


def _upper_count(seen: int) -> float:
    """About the most that a count would be on average, given that this many were seen."""
    return seen + 2 * math.sqrt(seen) + 3


def _result(
    region: Region, points: Tensor, fraction: float, error: float, cutoffs: list[float], method: str
) -> xr.Dataset:
    return xr.Dataset(
        {
            "points": (("point", "input"), points.cpu().numpy()),
            "nroy_fraction": fraction,
            "nroy_fraction_error": ((), error, {"long_name": "standard error from sampling"}),
            "cutoffs": ("rung", np.array(cutoffs, dtype=float)),
        },
        input_coords(region.space),
        {"method": method, "cutoff": region.cutoff},
    )


def _empty(region: Region, descent: Descent) -> xr.Dataset:
    name, why = region.conflicts(descent.points)
    if math.isfinite(descent.least):
        why = why or f"At the closest, the observation of {name!r} is missed by most."
        why += f" The least implausibility found is {descent.least:.3g}, against a cutoff of {region.cutoff:.3g}."
    else:
        why = "Every point tried is likely to fail, or " if region.failures else "Every point tried "
        why += f"has a NaN prediction or misses an observation that has no error, such as that of {name!r}."
    result = _result(region, descent.points[:0], 0.0, 0.0, descent.cutoffs, "ladder")
    closest = ("input", descent.points[0].cpu().numpy())
    result = result.assign(least_implausibility=descent.least, closest=closest, responsible=name)
    return result.assign_attrs(empty=f"No parameter set is plausible. {why}")

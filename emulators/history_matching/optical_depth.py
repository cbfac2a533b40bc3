"""Optical depth and minimum implausibility: the NROY region projected onto pairs of inputs."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import xarray as xr

from emulators.data.categories import category_coords
from emulators.data.names import select
from emulators.data.observations import Observations, Observed
from emulators.data.space import Space, SpaceLike
from emulators.data.uncertainties import Covariance
from emulators.emulator import Emulator
from emulators.errors import DataError, check_count
from emulators.history_matching.candidates import Candidates, sift
from emulators.history_matching.rule import Rule, RuleOptions

MOST_INPUTS, USUAL_INPUTS = 12, 5
TOLERANCE = 0.02


def projections(
    emulator: Emulator,
    observations: Observations | Observed,
    inputs: Sequence[str] | None = None,
    *,
    candidates: int = 100_000,
    bins: int = 12,
    confidence: float | None = None,
    cutoff: float | None = None,
    nth: int | None = None,
    observation_covariance: Covariance | None = None,
    space: SpaceLike | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Optical depth and minimum implausibility, in each cell of each pair of inputs, along all the other inputs.

    Args:
        emulator: It must predict every observed output.
        observations: `Observations`, or what `Observations.read` takes.
        inputs: Names or patterns of up to 12. By default, the five along which the NROY share varies most.
        candidates: How many uniform points to draw. They serve every pair.
        bins: How many cells lie along each input.
        confidence: The least chance that the true parameters are kept.
        cutoff, nth, observation_covariance: With `confidence`, these give the rule, as in `history_match`.
        space: Other ranges to draw some or all parameters from.
        seed: For the candidates.

    Returns:
        A Dataset. `optical_depth` is the share of a cell's candidates that are NROY, and `least_implausibility` the
        least among them, which the true least cannot exceed. Both lie over (row, column, row_bin, column_bin), where
        `row` and `column` name inputs. `nroy_density`, over (row, row_bin), is each input's own histogram of NROY
        points, with a mean of 1.

    Raises:
        EmulatorError: An option is out of its range.
        DataError: The observations do not fit the emulator, or `inputs` names too many, or an unknown one.

    Example:
        >>> first = em.from_function(lambda x: x[:, :1], {"a": (0, 1), "b": (0, 1)})
        >>> observed = {"name": ["y"], "value": [0.125], "sd": [0.125]}
        >>> found = em.projections(first, observed, ["a", "b"], candidates=1000, bins=2, cutoff=3)
        >>> found["optical_depth"].sel(row="a", column="b").values.tolist()
        [[1.0, 1.0], [0.0, 0.0]]
    """
    rule = Rule.of(emulator, observations, RuleOptions(confidence, cutoff, nth, observation_covariance))
    bins = check_count("bins", bins, 2, 50)
    pool = Candidates.of(emulator, check_count("candidates", candidates, bins**2, 5_000_000), space, seed, rule.space)
    names = None if inputs is None else select(inputs, emulator.inputs, "input")
    if names is not None and not 1 <= len(names) <= MOST_INPUTS:
        raise DataError(f"Choose from 1 to {MOST_INPUTS} inputs to project on, not {len(names)}.")
    values, cutoff = sift(pool, rule, TOLERANCE, 0, "Projecting", quiet=True).answers, rule.cutoff
    # A switch has few values, so its points are spread over each one's share of the axis.
    jitter, places = np.random.default_rng(seed).random(pool.count) - 0.5, []
    for rows in np.array_split(np.arange(pool.count), 1 + pool.count // pool.chunk_rows):
        positions = _positions(pool.space, pool.gather(rows), jitter[rows])
        places.append((positions * bins).clip(0, bins - 1).astype(np.int8))
    cells = np.concatenate(places).T
    chosen = _leading(values, cells, cutoff) if names is None else [emulator.inputs.index(name) for name in names]
    cells, passes = cells[chosen].astype(np.intp), values <= cutoff

    depth, least = np.full((2, len(chosen), len(chosen), bins, bins), np.nan)
    with np.errstate(invalid="ignore"):
        for i, j in combinations(range(len(chosen)), 2):
            cell, lowest = cells[i] * bins + cells[j], np.full(bins**2, np.nan)
            np.fmin.at(lowest, cell, values)
            share = np.bincount(cell, passes, bins**2) / np.bincount(cell, minlength=bins**2)
            depth[i, j], least[i, j] = share.reshape(bins, bins), lowest.reshape(bins, bins)
            depth[j, i], least[j, i] = depth[i, j].T, least[i, j].T
        density = np.array([np.bincount(cell, passes, bins) for cell in cells]) * bins / passes.sum()
    shown = Space(pool.space[emulator.inputs[i]] for i in chosen)
    dims = ("row", "column", "row_bin", "column_bin")
    return xr.Dataset(
        {
            "optical_depth": (dims, depth),
            "least_implausibility": (dims, least),
            "nroy_density": (("row", "row_bin"), density),
        },
        {
            **dict.fromkeys(("row", "column"), shown.names),
            **dict.fromkeys(("row_bin", "column_bin"), (np.arange(bins) + 0.5) / bins),
            "lower": ("row", shown.lower),
            "upper": ("row", shown.upper),
            "scale": ("row", [parameter.scale for parameter in shown]),
            **category_coords({own.name: own.allowed_categories for own in shown}, shown.names, "row"),
            "default_position": ("row", _positions(shown, shown.defaults[None], np.zeros(1))[0]),
        },
        {"section": "learned", "kind": "projections", "cutoff": float(cutoff), "candidates": pool.count},
    )


def _positions(space: Space, x: np.ndarray, jitter: np.ndarray) -> np.ndarray:
    """From the parameters' own units to [0, 1] along each one's scale. A fixed one is spread like a switch."""
    positions = np.empty_like(x)
    for i, parameter in enumerate(space):
        values, low, high = x[:, i], parameter.lower, parameter.upper
        if parameter.scale == "switch" or low == high:
            values, low, high = values + jitter, low - 0.5, high + 0.5
        elif parameter.scale == "log":
            values, low, high = np.log(values), np.log(low), np.log(high)
        positions[:, i] = (values - low) / (high - low)
    return positions


def _leading(values: np.ndarray, cells: np.ndarray, cutoff: float) -> list[int]:
    """The inputs along which the NROY share varies most. If few points pass, the best twentieth stand in for them."""
    best = values <= max(cutoff, np.quantile(np.minimum(values, 1e30), 0.05))
    # Each candidate counts once, so a cell that a distribution leaves almost empty counts for almost nothing.
    spread = [np.std((np.bincount(cell, best) / np.bincount(cell).clip(1))[cell]) for cell in cells]
    return np.argsort(np.negative(spread), kind="stable")[:USUAL_INPUTS].tolist()

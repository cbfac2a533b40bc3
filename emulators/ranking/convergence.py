"""How scores and importance change with the number of runs, and whether there are enough."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from emulators.data.ensemble import Ensemble
from emulators.devices import Device
from emulators.errors import DataError, check_count, check_number, counted
from emulators.ranking.importance import choose, constant, gathered
from emulators.ranking.results import labelled
from emulators.ranking.trials import FEWEST_RUNS, Split, run_trials, splits

SIZES = (0.125, 0.25, 0.75)
"""Shares of the ensemble."""
GOOD_FIT = 0.7
MOST_OF = 0.9
"""The share of the outputs that must have enough runs."""


def convergence(
    data: Ensemble,
    methods: str | Sequence[str] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    tolerance: float = 0.05,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    samples: int = 2048,
    device: Device = "auto",
    workers: int | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """`importance` as smaller ensembles would give it, over a first dimension `runs`.

    Each trains on 70 % of its size, and all are scored on the same test runs. Half the runs and all of them are
    always among the `sizes`. As the half is a part of the whole, their difference is about the whole's own error.

    An output has `NAME.enough` runs if some method fits it with R² of 0.7, and no share of the consensus moves by
    more than `tolerance` from half the runs to all. `attrs["verdict"]` says so in words, and `NAME.change` has
    each method's own greatest move. The other arguments are those of `importance`.
    """
    chosen = choose(data, methods, settings, samples, False, device, seed)
    check_number("tolerance", tolerance, 1e-6, 1)
    runs, half = len(data), (len(data) + 1) // 2
    if half < FEWEST_RUNS:
        raise DataError(f"Convergence needs at least {2 * FEWEST_RUNS} runs, so that half of them can be fitted.")
    given = [max(FEWEST_RUNS, round(share * runs)) for share in SIZES] if sizes is None else np.ravel(sizes)
    sizes = sorted({half, runs, *(check_count("Each size", size, FEWEST_RUNS, runs) for size in given)})
    ((train, test),) = splits(data, None, seed)
    plans = [[Split(train[: round(len(train) * size / runs)], test)] for size in sizes]
    each = [gathered(chosen, found) for found in run_trials(data, chosen, plans, False, workers)]
    arrays = {kind: np.stack([one[kind] for one in each]) for kind in each[0]}

    before, after, flat = each[sizes.index(half)], each[-1], constant(data.y)
    moved = np.abs(after["consensus"] - before["consensus"]).max(axis=0)
    fits = np.nan_to_num(after["r2"]).max(axis=0) >= GOOD_FIT
    enough = flat | (fits & (moved <= tolerance))
    arrays |= {"change": np.abs(after["importance"] - before["importance"]).max(axis=1)}
    arrays |= {"constant": flat, "enough": enough}
    passed = bool(flat.all() or enough[~flat].mean() >= MOST_OF)
    verdict = _verdict(passed, runs, fits[~flat], moved[~flat], tolerance)
    coords = {"runs": sizes, "method": [method.name for method in chosen], "input": data.inputs}
    about = {"verdict": verdict, "enough": int(passed), "tolerance": tolerance, "test_runs": len(test)}
    return labelled(data.layout, data.units, arrays, coords, **about)


def _verdict(passed: bool, runs: int, fits: np.ndarray, moved: np.ndarray, tolerance: float) -> str:
    if not len(fits):
        return "No output varies, so there is nothing to rank."
    moving = fits & ~(moved <= tolerance)
    sentences = [
        f"{runs:,} runs are {'' if passed else 'not '}enough: {(fits & ~moving).sum():,} of the "
        f"{counted(len(fits), 'varying output')} had a good fit, and shares that moved by at most {tolerance:g} "
        "from half the runs to all."
    ]
    if moving.any():
        sentences.append(f"The shares of {moving.sum():,} were still moving.")
    if not passed and np.isfinite(moved[moving]).any():
        # Errors fall as the root of the number of runs.
        needed = runs * (np.nanmedian(moved[moving]) / tolerance) ** 2
        sentences.append(f"Roughly {max(float(f'{needed:.1g}'), 2 * runs):,.0f} runs would settle most of those.")
    if not fits.all():
        sentences.append(
            f"No method reached a held-out R² of {GOOD_FIT} for {(~fits).sum():,}. "
            "They need more runs, or are mostly noise."
        )
    return " ".join(sentences)

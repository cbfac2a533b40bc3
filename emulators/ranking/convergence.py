"""How scores and importance change with the number of runs, and whether there are enough."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from emulators.data.ensemble import Ensemble
from emulators.devices import Device
from emulators.errors import DataError, check_count, check_number, counted, listing
from emulators.ranking.consensus import of_variance
from emulators.ranking.importance import choose, gathered
from emulators.ranking.results import labelled
from emulators.ranking.trials import FEWEST_RUNS, Split, constant, run_trials, splits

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
    samples: int | None = None,
    device: Device = "auto",
    workers: int | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """`importance` as smaller ensembles would give it, over a first dimension `runs`.

    Each trains on 70 % of its size, and all are scored on the same test runs. Half the runs and all of them are
    always among the `sizes`. As the half is a part of the whole, their difference is about the whole's own error.

    `NAME.change` is the most that any of a method's shares of the variance moves from half the runs to all. An output
    has `NAME.enough` runs if its best method reaches an R² of 0.7 and moves by at most `tolerance`. The consensus
    is no guide here, as single trees go on moving long after the answer is known. `attrs["verdict"]` has it all in
    words. The other arguments are those of `importance`.
    """
    chosen = choose(data, methods, settings, samples, False, device, seed)
    check_number("tolerance", tolerance, 1e-6, 1)
    runs, half = len(data), (len(data) + 1) // 2
    if half < FEWEST_RUNS:
        raise DataError(f"Convergence needs at least {2 * FEWEST_RUNS} runs, so that half of them can be fitted.")
    given = [max(FEWEST_RUNS, round(share * runs)) for share in SIZES] if sizes is None else np.ravel(sizes).tolist()
    sizes = sorted({half, runs, *(check_count("Each size", size, FEWEST_RUNS, runs) for size in given)})
    ((train, test),) = splits(data, None, seed)
    plans = [[Split(train[: round(len(train) * size / runs)], test)] for size in sizes]
    each = [gathered(chosen, found) for found in run_trials(data, chosen, plans, False, workers)]
    arrays = {kind: np.stack([one[kind] for one in each]) for kind in each[0]}

    names = [method.name for method in chosen]
    flat = constant(data.y)
    before, after = (of_variance(names, one["importance"]) for one in (each[sizes.index(half)], each[-1]))
    change = np.abs(after - before).max(axis=1)
    r2 = np.nan_to_num(each[-1]["r2"], nan=-np.inf)
    moved = change[r2.argmax(axis=0), np.arange(len(flat))]
    fits = r2.max(axis=0) >= GOOD_FIT
    enough = flat | (fits & (moved <= tolerance))
    passed = bool(flat.all() or enough[~flat].mean() >= MOST_OF)
    verdict = _verdict(passed, runs, fits[~flat], moved[~flat], tolerance)
    if slow := [name for name, own in zip(names, change[:, enough & ~flat], strict=True) if _mostly(own > tolerance)]:
        verdict += f" Even where there are enough, the shares by {listing(slow, len(slow))} were mostly still moving."
    arrays |= {"change": change, "constant": flat, "enough": enough}
    about = {"verdict": verdict, "enough": int(passed), "tolerance": tolerance, "test_runs": len(test)}
    return labelled(data.layout, data.units, arrays, {"runs": sizes, "method": names, "input": data.inputs}, **about)


def _mostly(true: np.ndarray) -> bool:
    return bool(2 * true.sum() > len(true))


def _verdict(passed: bool, runs: int, fits: np.ndarray, moved: np.ndarray, tolerance: float) -> str:
    if not len(fits):
        return "No output varies, so there is nothing to rank."
    moving = fits & ~(moved <= tolerance)
    settled = int((fits & ~moving).sum())
    shortfall = "enough only in part" if settled else "not enough"
    sentences = [f"{runs:,} runs are {'enough' if passed else shortfall}."]
    if settled:
        sentences.append(
            f"For {settled:,} of {counted(len(fits), 'varying output')}, the best method fits well, and its shares "
            f"moved by at most {tolerance:g} from half the runs to all."
        )
    if moving.any():
        sentences.append(f"For {counted(int(moving.sum()), 'output')}, the best method's shares were still moving.")
    if not passed and np.isfinite(moved[moving]).any():
        # Errors fall as the root of the number of runs.
        needed = runs * (np.nanmedian(moved[moving]) / tolerance) ** 2
        to_one_digit = float(f"{needed:.1g}")
        sentences.append(f"Roughly {max(to_one_digit, 2 * runs):,.0f} runs would settle most such shares.")
    if not fits.all():
        sentences.append(
            f"For {counted(int((~fits).sum()), 'output')}, no method reached a held-out R² of {GOOD_FIT}. "
            "More runs may mend that, unless the cause is noise."
        )
    return " ".join(sentences)

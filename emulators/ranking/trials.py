"""Trying methods on every column of an ensemble: the split into training and test runs, the jobs, and the scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from emulators import ranks
from emulators.data.ensemble import Ensemble
from emulators.data.space import Parameter, Space
from emulators.data.splits import assign_folds, order_by_inputs
from emulators.errors import DataError, check_count, counted, warn
from emulators.models.scaling import InputScaler, standardise
from emulators.progress import progress
from emulators.ranking.methods import Method

FEWEST_RUNS = 10
TEST_TENTHS = 3
REPEATS = 5
"""How often each input is shuffled."""
WIDEST_GAP = 5
"""From a bound to the nearest run, in mean spacings of the runs. A random design passes it once in 150 times."""
COLUMNS_AT_ONCE = 256
FACTOR_VALUES = 2**26
"""A GP holds runs² numbers for each column, so a job takes about as many columns as hold this many."""
WORTH_PROCESSES = 150_000
"""In runs × columns × methods: some twenty seconds of work, where starting the processes takes five."""


class Split(NamedTuple):
    """Positions of runs. Any first part of `train` is a random sample of it."""

    train: np.ndarray
    test: np.ndarray


def splits(data: Ensemble, folds: int | None, seed: int) -> list[Split]:
    """70 % to train and 30 % to test, or else each fold in turn. The order of the runs changes nothing."""
    order = order_by_inputs(data.x, data.inputs)
    order = order[np.random.default_rng(seed).permutation(len(order))]
    group, distinct = pd.factorize(data.groups[order])
    if len(distinct) < FEWEST_RUNS:
        raise DataError(f"Importance needs at least {FEWEST_RUNS} distinct runs, and there are {len(distinct)}.")
    fold = assign_folds(group, 10 if folds is None else folds, shuffle=False, seed=0)
    held = [fold < TEST_TENTHS] if folds is None else [fold == i for i in range(fold.max() + 1)]
    return [Split(order[~one], order[one]) for one in held]


def trial(
    method: Method, data: Ensemble, parts: Sequence[Split], permute: bool
) -> tuple[dict[str, np.ndarray], list[str]]:
    """One method on the columns of `data`: its mean measures over the splits, its pooled scores, and any warnings."""
    found = [method(data, *part, REPEATS if permute else 0) for part in parts]
    truth = data.y[np.concatenate([part.test for part in parts])]
    result = scores(truth, np.vstack([one.predicted for one in found]))
    result["importance"] = as_shares(np.mean([as_shares(one.importance) for one in found], axis=0))
    result |= {kind: np.mean([one.indices[kind] for one in found], axis=0) for kind in found[0].indices}
    if "total" in result:
        result["base_rows"] = np.full(len(data.outputs), max(one.base_rows for one in found))
    if permute:
        rises = np.sum([one.rises for one in found], axis=0)
        result["permutation"] = as_shares(np.where(np.isnan(result["importance"]), np.nan, rises))
    return result, [message for one in found for message in one.warnings]


def as_shares(values: np.ndarray) -> np.ndarray:
    """Over the first dimension. They sum to 1, or are all 0 where nothing matters."""
    values = values.clip(0)
    total = values.sum(axis=0)
    return values / np.where(total > 0, total, 1)


def constant(y: np.ndarray) -> np.ndarray:
    """Which columns have values, and vary by no more than rounding."""
    _, _, scale = standardise(torch.tensor(y))
    return (scale == 0).numpy() & ~np.isnan(y).all(axis=0)


def scores(truth: np.ndarray, predicted: np.ndarray) -> dict[str, np.ndarray]:
    """For each column. The p-value is the chance of so high a correlation between unrelated values."""
    from scipy.special import stdtr

    known = ~np.isnan(truth)
    count = np.where(known.sum(axis=0) > 0, known.sum(axis=0), np.nan)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.where(known, values, 0).sum(axis=0) / count

    # From the first value, so that a constant has deviations of exactly 0.
    a, b = (one - one[known.argmax(axis=0), np.arange(one.shape[1])] for one in (truth, predicted))
    a, b = a - mean(a), b - mean(b)
    mse = mean((predicted - truth) ** 2)
    spread = np.where(mean(a**2) > 0, mean(a**2), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        r = np.where(mean(b**2) == 0, 0 * spread, mean(a * b) / np.sqrt(spread) / np.sqrt(mean(b**2))).clip(-1, 1)
        p_value = stdtr(count - 2, -r * np.sqrt((count - 2) / (1 - r**2)))
    return {"r2": 1 - mse / spread, "p_value": p_value, "mse": mse, "mae": mean(np.abs(predicted - truth))}


def run_trials(
    data: Ensemble, methods: Sequence[Method], plans: Sequence[Sequence[Split]], permute: bool, workers: int | None
) -> list[list[dict[str, np.ndarray]]]:
    """`trial` for each plan and method, over all columns. Large jobs are shared among processes."""
    from joblib import Parallel, delayed

    columns = data.y.shape[1]
    work = columns * len(methods) * sum(len(part.train) for plan in plans for part in plan)
    if workers is None:
        workers = torch.get_num_threads() if work > WORTH_PROCESSES else 1
    workers = check_count("workers", workers, 1)
    if any(not method.on_arrays and (method.device.type != "cpu" or ranks.size() > 1) for method in methods):
        workers = 1  # The device, or the other ranks, share this work already.
    size = min(COLUMNS_AT_ONCE, FACTOR_VALUES // len(data) ** 2 + 1)
    pieces = [as_table(data, slice(start, start + size)) for start in range(0, columns, size)]
    jobs = [(method, piece, plan, permute) for plan in plans for method in methods for piece in pieces]
    parallel = Parallel(min(workers, len(jobs)), return_as="generator")
    done, messages = [], []
    with progress("Measuring importance", len(jobs)) as update:
        for result, said in parallel(delayed(trial)(*job) for job in jobs):
            done.append(result)
            messages += said
            update(len(done))
    for message in dict.fromkeys(messages):
        warn(message)
    joined = [
        {key: np.concatenate([part[key] for part in done[i : i + len(pieces)]], axis=-1) for key in done[i]}
        for i in range(0, len(done), len(pieces))
    ]
    for method, result in zip(methods, joined[-len(methods) :], strict=True):
        if lost := np.flatnonzero(np.isnan(result["importance"][0])).tolist():
            warn(
                f"{method.name} could not fit {counted(len(lost), 'output')}, such as {data.layout.names[lost[0]]}, "
                "so their importance is NaN. Too few runs may have a value."
            )
    return [joined[i : i + len(methods)] for i in range(0, len(joined), len(methods))]


def as_table(data: Ensemble, columns: slice | np.ndarray) -> Ensemble:
    """Some columns, each as a scalar output."""
    y = np.ascontiguousarray(data.y[:, columns])
    names = [str(i) for i in range(y.shape[1])]
    return replace(data, space=_covered(data), outputs=names, y=y, fields={}, units={}, findings=[], stream=None)


def _covered(data: Ensemble) -> Space:
    """The space, with any bound that is far from the runs moved to their edge, as after a wave of history matching.

    Trees and coefficients know only the runs, so Sobol indices over a wider range would answer another question.
    """
    edges, bounds = np.stack(data.extent), np.stack([data.space.lower, data.space.upper])
    near, far = (InputScaler(data.space)(torch.tensor(one)).numpy() for one in (edges, bounds))
    moved = np.abs(near - far) > WIDEST_GAP * (near[1] - near[0]) / len(data)
    edges = np.where([one.scale == "switch" for one in data.space], edges.round(), edges)
    ends = np.sort(np.where(moved, edges, bounds), axis=0).T
    return Space(
        Parameter(one.name, low, high, scale=one.scale) for one, (low, high) in zip(data.space, ends, strict=True)
    )

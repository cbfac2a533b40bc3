"""Validation scores: R², RMSE, CRPS, coverage and rank histograms; and the confusion matrix of a verdict on limits."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr

from emulators.core.types import Floats
from emulators.data.fields import Field, Layout, nested
from emulators.data.folds import spread_sample
from emulators.data.observations import Observations, Observed
from emulators.data.periods import changes
from emulators.emulator import Emulator, as_limits
from emulators.errors import DataError, EmulatorError

LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
RANK_BINS = 10
RANK_EDGES = [NormalDist().inv_cdf(i / RANK_BINS) for i in range(1, RANK_BINS)]
TILE = 2**16
"""About how many values are tallied at once, so that they stay in the cache."""
MOST_SAMPLED_CELLS = 1000
MOST_SAMPLED_VALUES = 250_000
"""A result keeps each run's values at a sample of a field's cells, for the check on a history match."""
ROUNDING = 16 * np.finfo(float).eps

SCORES = {
    "runs": "runs scored",
    "pmae": "mean absolute error, % of the true range",
    "rmse": "root mean square error",
    "nrmse": "root mean square error, as a share of the true range",
    "mae": "mean absolute error",
    "relative_bias": "total error, % of the true total",
    "r2": "coefficient of determination",
    "crps": "continuous ranked probability score",
    "coverage": "share of runs inside the 95 % interval",
    "standardised_mean": "mean standardised error (ideally 0)",
    "standardised_rms": "root mean square standardised error (ideally 1)",
}
CHANGE_SCORES = {
    "change_r2": "coefficient of determination of a series' change",
    "change_rmse": "root mean square error of a series' change",
}
"""Only a result that has a time series has these. They are NaN for its other outputs."""


def score(
    true: Floats,
    mean: Floats,
    sd: Floats,
    members: Sequence[str],
    outputs: Sequence[str],
    units: Sequence[str],
    layout: Layout | None = None,
) -> xr.Dataset:
    """All scores, from arrays of shape (runs, columns). Pairs with a NaN are skipped.

    A field of the `layout` gets one row of scores, pooled over its cells, and maps. Its values
    for each run are those of the cell that varies most. A time series is also scored on its change.
    """
    layout = layout or Layout(outputs, {})
    width = max(1, TILE // max(1, len(true)))
    tiles = [_tally(*(array[:, i : i + width] for array in (true, mean, sd))) for i in range(0, true.shape[1], width)]
    whole = _Tally(*map(np.concatenate, zip(*tiles, strict=True)))
    scored = ~(np.isnan(true) | np.isnan(mean) | np.isnan(sd))
    rows, shown, extras, of_change = [], [], [], {}
    for (name, part), unit in zip(layout.slices.items(), units, strict=True):
        own = _Tally(*(sums[part] for sums in whole))
        rows.append(_pooled(own, int(scored[:, part].any(axis=1).sum())))
        shown.append(part.start + int(own.each(own.deviations, 0).argmax()))
        if name in layout.fields:
            field = layout.fields[name]
            extras.append(_field_result(name, field, unit, own, true[:, part], mean[:, part], sd[:, part]))
            if (change := _change(field, true[:, part], mean[:, part], scored[:, part])) is not None:
                of_change[name], each_run = change
                extras.append(xr.Dataset({f"{name}.{key}": ("member", run) for key, run in each_run.items()}))
    values = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    both, columns = ("member", "output"), shown if layout.fields else slice(None)
    true, mean, sd = true[:, columns], mean[:, columns], sd[:, columns]
    z = np.where(scored[:, columns], _ratio(-prediction_error(true, mean), sd), np.nan)
    result = xr.Dataset(
        {
            **{name: ("output", values[name], {"long_name": meaning}) for name, meaning in SCORES.items()},
            "constant": ("output", values["constant"]),
            "interval_coverage": (("output", "level"), values["interval_coverage"]),
            "rank_histogram": (("output", "rank"), values["rank_histogram"]),
            "true": (both, true),
            "predicted": (both, mean),
            "sd": (both, sd),
            "standardised_error": (both, z, {"long_name": "(true - predicted) / sd"}),
        },
        {
            "member": pd.Index(members, dtype=object),
            "output": list(outputs),
            "units": ("output", list(units)),
            "level": list(LEVELS),
            "rank": (np.arange(RANK_BINS) + 0.5) / RANK_BINS,
        },
    )
    for key, meaning in CHANGE_SCORES.items() if of_change else ():
        each = [of_change[name][key] if name in of_change else np.nan for name in outputs]
        result[key] = ("output", each, {"long_name": meaning})
    return xr.merge([result, *extras], compat="no_conflicts", combine_attrs="override") if extras else result


def confusion(emulator: Emulator, limits: Observations | Observed, validation: xr.Dataset | None = None) -> xr.Dataset:
    """The confusion matrix of a verdict on limits: whether runs, and their held-out means, are within them all.

    Args:
        emulator: One that has the limited outputs as scalars.
        limits: `Observations`, or what `Observations.read` takes, with `lower` and `upper`.
        validation: A result such as `k_fold`'s. By default, the strictest that the emulator holds.

    Returns:
        The counts `hits`, `misses`, `false_alarms` and `correct_negatives`; the equitable threat score `ets`; and
        Heidke's skill score `hss`. The scores are 1 for a perfect emulator, 0 for one no better than chance, and NaN
        if all runs and all predictions are on one side.

    Raises:
        DataError: If a limit is on an unknown output or a field, or no held-out run has all the limited outputs.
        EmulatorError: If there are no held-out predictions of those outputs.

    Example:
        >>> runs = pd.DataFrame({"a": np.linspace(0, 1, 20)}).eval("y = 2 * a")
        >>> emulator = em.fit(em.read(runs, ["a"], ["y"]), "bayesian_ridge")
        >>> found = em.confusion(emulator, pd.DataFrame({"name": ["y"], "lower": [1.0], "upper": [3.0]}))
        >>> found["hits"].item(), found["misses"].item(), found["ets"].item()
        (10, 0, 1.0)
    """
    limits = as_limits(emulator, limits)
    if validation is None:
        validation = emulator.strictest_validation(limits.names, test=True)
    if validation is None or not set(limits.names) <= set(validation["output"].values):
        raise EmulatorError("A confusion matrix needs held-out predictions of every output that has limits.")
    true, predicted = (validation[key].sel(output=limits.names).to_numpy() for key in ("true", "predicted"))
    known = ~np.isnan(true + predicted).any(axis=1)
    if not known.any():
        raise DataError("No held-out run has all the outputs that have limits.")
    inside, said = limits.within(true[known]), limits.within(predicted[known])
    cells = {
        "hits": inside & said,
        "misses": inside & ~said,
        "false_alarms": ~inside & said,
        "correct_negatives": ~inside & ~said,
    }
    counts = {name: int(runs.sum()) for name, runs in cells.items()}
    return xr.Dataset(
        {**counts, "ets": equitable_threat_score(**counts), "hss": heidke_skill_score(**counts)},
        attrs={"section": "learned", "kind": "confusion", "label": validation.attrs["label"]},
    )


def equitable_threat_score(hits: int, misses: int, false_alarms: int, correct_negatives: int) -> float:
    chance = (hits + misses) * (hits + false_alarms) / (hits + misses + false_alarms + correct_negatives)
    return (hits - chance) / (hits + misses + false_alarms - chance or math.nan)


def heidke_skill_score(hits: int, misses: int, false_alarms: int, correct_negatives: int) -> float:
    spread = (hits + misses) * (misses + correct_negatives) + (hits + false_alarms) * (false_alarms + correct_negatives)
    return 2 * (hits * correct_negatives - misses * false_alarms) / (spread or math.nan)


class _Tally(NamedTuple):
    """For each column, over the runs that are scored. All but `range` and `constant` add up over cells."""

    pairs: np.ndarray
    range: Floats
    constant: np.ndarray
    total: Floats
    deviations: Floats
    """Squared, from the column's own mean."""
    error: Floats
    absolute_error: Floats
    squared_error: Floats
    crps: Floats
    z: Floats
    squared_z: Floats
    covered: np.ndarray
    """(columns, levels)."""
    below: np.ndarray
    """(columns, edges of the rank histogram)."""

    def each(self, sums: np.ndarray, otherwise: float = np.nan) -> Floats:
        return np.where(self.pairs > 0, sums / self.pairs.clip(1), otherwise)


@np.errstate(invalid="ignore")
def _tally(true: Floats, mean: Floats, sd: Floats) -> _Tally:
    scored = ~np.isnan(true + mean + sd)
    # Zeros stand in for the pairs that are not scored, so plain sums serve.
    truth, mean, sd = (np.where(scored, values, 0.0) for values in (true, mean, sd))
    count, total, error = np.count_nonzero(scored, axis=0), truth.sum(axis=0), prediction_error(truth, mean)
    masked = np.where(scored, truth, np.nan)
    low, high = np.fmin.reduce(masked, axis=0, initial=np.nan), np.fmax.reduce(masked, axis=0, initial=np.nan)
    z = _ratio(-error, sd)
    judged = np.where(scored, z, np.nan)
    size = np.abs(judged)
    return _Tally(
        pairs=count,
        range=high - low,
        constant=(high - low <= ROUNDING * np.maximum(-low, high)) & ~error.any(axis=0),
        total=total,
        deviations=np.square(np.where(scored, truth - total / count, 0)).sum(axis=0),
        error=error.sum(axis=0),
        absolute_error=np.abs(error).sum(axis=0),
        squared_error=np.square(error).sum(axis=0),
        crps=crps(-error, sd).sum(axis=0),
        z=z.sum(axis=0),
        squared_z=np.square(z).sum(axis=0),
        covered=np.stack([np.count_nonzero(size <= half_width(level), axis=0) for level in LEVELS], axis=1),
        below=np.stack([np.count_nonzero(judged < edge, axis=0) for edge in RANK_EDGES], axis=1),
    )


def prediction_error(true: Floats, mean: Floats) -> Floats:
    """Predicted minus true. Rounding is no error, or a constant output would have none of its runs covered."""
    error = mean - true
    return np.where(np.abs(error) <= ROUNDING * np.abs(true), 0, error)


@np.errstate(divide="ignore", invalid="ignore")
def _pooled(cells: _Tally, runs: int) -> dict[str, np.ndarray | float]:
    """Ranges and variances are each cell's own, or the pattern that all runs share would flatter the scores."""
    pairs = cells.pairs.sum()
    spread, variance = (np.nansum(each) / pairs for each in (cells.range * cells.pairs, cells.deviations))
    sums = cells.error, cells.absolute_error, cells.squared_error, cells.total
    scores = error_scores(*(each.sum() / pairs for each in sums), variance=variance, spread=spread)
    constant = bool(pairs and cells.constant[cells.pairs > 0].all())
    # Constant cells would pass for well-judged intervals.
    judged, z, squared_z, covered, below = (
        each[constant | ~cells.constant].sum(axis=0)
        for each in (cells.pairs, cells.z, cells.squared_z, cells.covered, cells.below)
    )
    ranks = np.diff([0, *below, judged])
    return {
        **scores,
        "runs": runs,
        "pmae": 100 * _ratio(scores["mae"], spread or np.nan),
        "r2": 1.0 if scores["rmse"] == 0 else scores["r2"],
        "crps": cells.crps.sum() / pairs,
        "coverage": covered[LEVELS.index(0.95)] / judged,
        "standardised_mean": z / judged,
        "standardised_rms": np.sqrt(squared_z / judged),
        "constant": constant,
        "interval_coverage": covered / judged,
        "rank_histogram": ranks if judged <= runs else ranks * runs / judged,
    }


def _field_result(
    name: str, field: Field, units: str, own: _Tally, true: Floats, mean: Floats, sd: Floats
) -> xr.Dataset:
    covered = own.each(own.covered[:, LEVELS.index(0.95)])
    maps = {
        "rmse": (np.sqrt(own.each(own.squared_error)), SCORES["rmse"], units),
        "bias": (own.each(own.error), "mean of predicted - true", units),
        "spread": (np.sqrt(own.each(own.deviations)), "standard deviation of the true values", units),
        "coverage": (np.where(own.constant, np.nan, covered), SCORES["coverage"], "1"),
    }
    folded = {key: field.fold(y).assign_attrs(long_name=label, units=unit) for key, (y, label, unit) in maps.items()}
    cells = spread_sample(len(field), min(MOST_SAMPLED_CELLS, max(1, MOST_SAMPLED_VALUES // len(true))))
    sample = {"true": true, "predicted": mean, "sd": sd}
    return nested(xr.Dataset(folded, {"sampled_cell": cells}), name).assign(
        {f"{name}.{key}": (("member", f"{name}.sampled_cell"), values[:, cells]) for key, values in sample.items()}
    )


def _change(
    field: Field, true: Floats, mean: Floats, scored: np.ndarray
) -> tuple[dict[str, float], dict[str, Floats]] | None:
    """A series' `CHANGE_SCORES`, pooled over its places; and each run's change at the place where that varies most."""
    true_change, predicted = (changes(field, values, scored) for values in (true, mean))
    if true_change is None or predicted is None:
        return None
    rounding = ROUNDING * np.abs(true).max(initial=0, where=scored)
    tally = _tally(true_change, predicted, np.zeros_like(predicted))
    pooled = _pooled(tally, len(true))
    # The difference of two equal levels is only their rounding, which no emulator should be marked on.
    r2 = pooled["r2"] if (tally.range > rounding).any() else np.nan
    shown = tally.each(tally.deviations, 0).argmax()
    scores = {"change_r2": float(r2), "change_rmse": float(pooled["rmse"])}
    return scores, {"true_change": true_change[:, shown], "predicted_change": predicted[:, shown]}


def error_scores(
    error: Floats, absolute: Floats, squared: Floats, true: Floats, *, variance: Floats, spread: Floats
) -> dict[str, Floats]:
    """The scores of a predicted mean, for groups of runs of any shape.

    From the means of the error, its size, its square and the true values; and the true values' variance and range.
    """
    # One test run has no range or variance to compare an error with.
    return {
        "rmse": np.sqrt(squared),
        "nrmse": _ratio(np.sqrt(squared), np.where(spread > 0, spread, np.nan)),
        "mae": absolute,
        "relative_bias": 100 * _ratio(error, np.abs(true)),
        "r2": r_squared(squared, np.where(spread > 0, variance, 0)),
    }


def r_squared(squared_error: Floats | float, squared_deviation: Floats | float) -> Floats:
    """The coefficient of determination, R², from two sums or two means. It is NaN where the truth does not vary."""
    return 1 - squared_error / np.where(squared_deviation > 0, squared_deviation, np.nan)


def crps(residual: Floats, sd: Floats) -> Floats:
    """The continuous ranked probability score of a Gaussian, which is the absolute error when `sd` is 0."""
    z = torch.from_numpy(_ratio(residual, sd))
    density = torch.exp(-(z**2) / 2).numpy() / math.sqrt(2 * math.pi)
    return residual * torch.erf(z / math.sqrt(2)).numpy() + sd * (2 * density - 1 / math.sqrt(math.pi))


def half_width(level: float) -> float:
    """Of a Gaussian's central interval, in standard deviations."""
    return NormalDist().inv_cdf(0.5 + level / 2)


def _ratio(top: Floats | float, bottom: Floats | float) -> Floats:
    """Zero over anything is zero: a perfect prediction of a constant has no error."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(top == 0, 0.0, np.divide(top, bottom))

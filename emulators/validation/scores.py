"""Scores of Gaussian predictions against true values, for each output."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import pandas as pd
import torch
import xarray as xr

from emulators.data.fields import Field, Layout, nested
from emulators.data.splits import spread_sample
from emulators.data.table import Floats

LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
RANK_BINS = 10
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
    for each run are those of the cell that varies most.
    """
    layout = layout or Layout(outputs, {})
    rows, shown, z, extras = [], [], [], []
    for (name, part), unit in zip(layout.slices.items(), units, strict=True):
        own = true[:, part], mean[:, part], sd[:, part]
        errors = _Errors(*own)
        rows.append(errors.pooled())
        cell = int(np.nan_to_num(errors.variance).argmax())
        shown.append(part.start + cell)
        z.append(np.where(errors.scored[:, cell], errors.z[:, cell], np.nan))
        if name in layout.fields:
            extras.append(_field_result(name, layout.fields[name], unit, errors, *own))
    values = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    both, columns = ("member", "output"), shown if layout.fields else slice(None)
    result = xr.Dataset(
        {
            **{name: ("output", values[name], {"long_name": meaning}) for name, meaning in SCORES.items()},
            "constant": ("output", values["constant"]),
            "interval_coverage": (("output", "level"), values["interval_coverage"]),
            "rank_histogram": (("output", "rank"), values["rank_histogram"]),
            "true": (both, true[:, columns]),
            "predicted": (both, mean[:, columns]),
            "sd": (both, sd[:, columns]),
            "standardised_error": (both, np.array(z).T, {"long_name": "(true - predicted) / sd"}),
        },
        {
            "member": pd.Index(members, dtype=object),
            "output": list(outputs),
            "units": ("output", list(units)),
            "level": list(LEVELS),
            "rank": (np.arange(RANK_BINS) + 0.5) / RANK_BINS,
        },
    )
    return xr.merge([result, *extras], compat="no_conflicts", combine_attrs="override") if extras else result


class _Errors:
    """One output's errors over (runs, cells). They are 0 where a pair is not scored, so plain sums serve."""

    def __init__(self, true: Floats, mean: Floats, sd: Floats):
        self.scored = ~np.isnan(true + mean + sd)
        truth, mean, self.sd = (np.where(self.scored, values, 0.0) for values in (true, mean, sd))
        self.count = np.count_nonzero(self.scored, axis=0)
        self.error = mean - truth
        # Rounding is no error, or a constant output would have none of its runs covered.
        self.error[np.abs(self.error) <= ROUNDING * np.abs(truth)] = 0
        self.z = _ratio(-self.error, self.sd)
        masked = np.where(self.scored, truth, np.nan)
        low, high = np.fmin.reduce(masked, axis=0, initial=np.nan), np.fmax.reduce(masked, axis=0, initial=np.nan)
        self.range = high - low
        self.constant = (self.range <= ROUNDING * np.maximum(-low, high)) & ~self.error.any(axis=0)
        self.total = truth.sum()
        self.variance = self.by_cell(np.where(self.scored, truth - self.by_cell(truth), 0) ** 2)

    def by_cell(self, values: np.ndarray) -> Floats:
        with np.errstate(invalid="ignore"):
            return values.sum(axis=0) / self.count

    @np.errstate(divide="ignore", invalid="ignore")
    def pooled(self) -> dict[str, np.ndarray | float]:
        """Ranges and variances are each cell's own, or the pattern that all runs share would flatter the scores."""
        pairs, runs = self.count.sum(), np.count_nonzero(self.scored.any(axis=1))
        # One test run has no range or variance to compare an error with.
        spread, variance = (np.nansum(one * self.count) / pairs or np.nan for one in (self.range, self.variance))
        mae, rmse = np.abs(self.error).sum() / pairs, np.sqrt(np.square(self.error).sum() / pairs)
        constant = bool(pairs and self.constant[self.count > 0].all())
        # Constant cells would pass for well-judged intervals.
        z = self.z[self.scored if constant else self.scored & ~self.constant]
        size, judged = np.abs(z), np.float64(len(z))
        covered = np.array([np.count_nonzero(size <= half_width(level)) for level in LEVELS]) / judged
        edges = [np.count_nonzero(z < NormalDist().inv_cdf(i / RANK_BINS)) for i in range(1, RANK_BINS)]
        ranks = np.diff([0, *edges, len(z)])
        return {
            "runs": runs,
            "pmae": 100 * _ratio(mae, spread),
            "rmse": rmse,
            "nrmse": _ratio(rmse, spread),
            "mae": mae,
            "relative_bias": 100 * _ratio(self.error.sum() / pairs, np.abs(self.total / pairs)),
            "r2": 1 - _ratio(rmse**2, variance if spread > 0 else np.nan),
            "crps": crps(-self.error, self.sd).sum() / pairs,
            "coverage": covered[LEVELS.index(0.95)],
            "standardised_mean": z.sum() / judged,
            "standardised_rms": np.sqrt(z @ z / judged),
            "constant": constant,
            "interval_coverage": covered,
            "rank_histogram": ranks if len(z) <= runs else ranks * runs / judged,
        }


def _field_result(
    name: str, field: Field, units: str, errors: _Errors, true: Floats, mean: Floats, sd: Floats
) -> xr.Dataset:
    covered = errors.by_cell(errors.scored & (np.abs(errors.z) <= half_width(0.95)))
    maps = {
        "rmse": (np.sqrt(errors.by_cell(errors.error**2)), SCORES["rmse"], units),
        "bias": (errors.by_cell(errors.error), "mean of predicted - true", units),
        "spread": (np.sqrt(errors.variance), "standard deviation of the true values", units),
        "coverage": (np.where(errors.constant, np.nan, covered), SCORES["coverage"], "1"),
    }
    folded = {
        key: field.fold(one).assign_attrs(long_name=label, units=unit) for key, (one, label, unit) in maps.items()
    }
    cells = spread_sample(len(field), min(MOST_SAMPLED_CELLS, max(1, MOST_SAMPLED_VALUES // len(true))))
    sample = {"true": true, "predicted": mean, "sd": sd}
    return nested(xr.Dataset(folded, {"sampled_cell": cells}), name).assign(
        {f"{name}.{key}": (("member", f"{name}.sampled_cell"), values[:, cells]) for key, values in sample.items()}
    )


def crps(residual: Floats, sd: Floats) -> Floats:
    """The continuous ranked probability score of a Gaussian, which is the absolute error when `sd` is 0."""
    z = torch.from_numpy(_ratio(residual, sd))
    density = torch.exp(-(z**2) / 2).numpy() / math.sqrt(2 * math.pi)
    return residual * torch.erf(z / math.sqrt(2)).numpy() + sd * (2 * density - 1 / math.sqrt(math.pi))


def half_width(level: float) -> float:
    return NormalDist().inv_cdf(0.5 + level / 2)


def _ratio(top: Floats | float, bottom: Floats | float) -> Floats:
    """Zero over anything is zero: a perfect prediction of a constant has no error."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(top == 0, 0.0, np.divide(top, bottom))

"""Emergent constraints, after Raoult et al.: a relationship across an ensemble, and one observation."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy import optimize, stats

from emulators.calibration.marginals import LEVELS, Marginal, density
from emulators.core.types import Floats
from emulators.data.checks import is_fill
from emulators.errors import DataError, EmulatorError, check_choice, check_number, counted, listing, warn

NODES = 2001
LEAST_SAMPLES = 10
GRID = 801
SIGNIFICANCE = 0.05
LARGEST = float(np.finfo(float).max)


class Line:
    """The least-squares regression of the members' projections on their predictors."""

    def __init__(self, x: Floats, y: Floats):
        self.slope, self.intercept, self.r, self.p_value, self.slope_sd = stats.linregress(x, y)
        self.members, self.x_mean, self.y_mean, self.x_squares = len(x), x.mean(), y.mean(), len(x) * x.var()
        self.variance = np.square(y - self.at(x)).sum() / (len(x) - 2)
        """Of the residuals, with two degrees of freedom taken."""

    def at(self, x: Floats) -> Floats:
        return self.y_mean + self.slope * (x - self.x_mean)

    def prediction_variance(self, x: Floats, x_variance: float = 0) -> Floats:
        """The square of σ_f in equation 1; or its average over a predictor of this mean and variance."""
        return self.variance * (1 + 1 / self.members + ((x - self.x_mean) ** 2 + x_variance) / self.x_squares)

    def constrained(self, mean: Floats, variance: float) -> tuple[Floats, Floats]:
        """The mean and sd of equation 3, which depend on only the predictor's mean and variance."""
        return self.at(mean), np.sqrt(self.prediction_variance(mean, variance) + self.slope**2 * variance)


class ObservedConstraint(NamedTuple):
    """The distribution of the true predictor."""

    nodes: Floats
    """Equally likely values."""
    mean: float
    variance: float
    kind: str


def emergent_constraint(
    x: ArrayLike,
    y: ArrayLike,
    observed: float | ArrayLike | xr.Dataset,
    observed_sd: float | None = None,
    *,
    input: str | None = None,
) -> xr.Dataset:
    """Emergent constraint: the distribution of a projection `y`, from its line against an observed predictor `x`.

    Args:
        x: Each member's predictor. A Series or a DataArray gives names to the members and the axes.
        y: Each member's projection.
        observed: The predictor's value; or samples of it; or a result of `calibrate` or `mcmc`.
        observed_sd: With a value, its standard deviation.
        input: With a calibration of several parameters, the one that `x` is. By default, that of the same name.

    Returns:
        A Dataset with `mean`, `sd`, `quantiles` over `level`, and `pdf` and `cdf` over `y`; the ensemble's own
        `prior_mean` and `prior_sd`; the regression's `slope`, `intercept`, `r` and `p_value`; and `left_out_mean` and
        `left_out_sd` over `member`. docs/emergent-constraints.md lists them all.

    Raises:
        DataError: If `x` and `y` name different members, fewer than 3 have both, or either is constant.
        EmulatorError: If `observed_sd` is missing for a value or given with samples, or `input` is ambiguous.

    Example:
        >>> result = em.emergent_constraint([1, 2, 3, 4, 5], [2.1, 3.9, 6.0, 7.9, 10.1], observed=3.5, observed_sd=0.2)
        >>> round(result["mean"].item(), 2), round(result["sd"].item(), 2), round(result["prior_sd"].item(), 2)
        (7.0, 0.42, 2.83)
    """
    x_name, y_name = (str(getattr(given, "name", None) or usual) for given, usual in ((x, "x"), (y, "y")))
    x_units, y_units = (str(getattr(given, "attrs", {}).get("units", "")) for given in (x, y))
    members = _members(x, y)
    xs, ys = members["x"].to_numpy(), members["y"].to_numpy()
    calibration = _calibrated(observed, input, x_name) if isinstance(observed, xr.Dataset) else None
    if calibration is None and input is not None:
        raise EmulatorError("input names a parameter of a calibration, and the predictor is not one.")
    predictor = _predictor(observed, observed_sd, calibration)
    line = Line(xs, ys)
    mean, sd = line.constrained(np.array(predictor.mean), predictor.variance)

    result = xr.Dataset(
        {
            "mean": mean,
            "sd": sd,
            "prior_mean": ys.mean(),
            "prior_sd": ys.std(),
            "prior_quantiles": ("level", np.quantile(ys, LEVELS)),
            **{key: getattr(line, key) for key in ("slope", "slope_sd", "intercept", "r", "p_value")},
            "observed": predictor.mean,
            "observed_sd": np.sqrt(predictor.variance),
            "outside": np.mean((predictor.nodes < xs.min()) | (predictor.nodes > xs.max())),
            "member_x": ("member", xs),
            "member_y": ("member", ys),
        },
        {"member": members.index.astype(str).to_numpy(dtype=str), "level": list(LEVELS)},
        {"section": "constraint", "predictor": predictor.kind}
        | {"x_name": x_name, "y_name": y_name, "x_units": x_units, "y_units": y_units},
    )
    result = result.merge(_distribution(line, predictor, ys)).merge(_left_out(xs, ys, predictor))
    result = result.merge(_along_x(line, predictor, xs, calibration))
    result["influence"] = (result["left_out_mean"] - mean) / sd
    if not xs.min() <= predictor.mean <= xs.max() or result["outside"] > 0.5:
        warn(
            f"The observed {x_name}, {predictor.mean:.4g} ± {np.sqrt(predictor.variance):.3g}, lies mostly outside the "
            f"ensemble's range of {xs.min():.4g} to {xs.max():.4g}. The constraint extrapolates the line."
        )
    if line.p_value > SIGNIFICANCE:
        warn(f"The relationship is not significant (p = {line.p_value:.2g}), so it gives no real constraint.")
    return result


def _distribution(line: Line, predictor: ObservedConstraint, ys: Floats) -> xr.Dataset:
    """Equation 3: the Gaussians of equation 1, averaged over the predictor."""
    centres = line.at(predictor.nodes)
    # A line with no scatter would leave a spike at each node.
    least = max(float(centres.std()) / 50, 1e-9 * ys.std())
    given = stats.norm(centres, np.sqrt(line.prediction_variance(predictor.nodes)).clip(min=least))
    low, high = given.ppf(1e-5).min(), given.isf(1e-5).max()

    def quantile(level: float) -> float:
        share = optimize.brentq(lambda share: given.cdf(low + share * (high - low)).mean() - level, 0, 1)
        return float(low + share * (high - low))

    y = np.linspace(quantile(2e-5), quantile(1 - 2e-5), GRID)
    curves = {"pdf": ("y", given.pdf(y[:, None]).mean(axis=1)), "cdf": ("y", given.cdf(y[:, None]).mean(axis=1))}
    return xr.Dataset({**curves, "quantiles": ("level", list(map(quantile, LEVELS)))}, {"y": y})


def _left_out(xs: Floats, ys: Floats, predictor: ObservedConstraint) -> xr.Dataset:
    found = np.full((len(xs), 3), np.nan)
    for i in range(len(xs)):
        x, y = np.delete(xs, i), np.delete(ys, i)
        if len(x) > 2 and np.ptp(x) and np.ptp(y):
            line = Line(x, y)
            found[i] = (*line.constrained(np.array(predictor.mean), predictor.variance), line.p_value)
    return xr.Dataset({f"left_out_{key}": ("member", found[:, i]) for i, key in enumerate(("mean", "sd", "p_value"))})


def _along_x(line: Line, predictor: ObservedConstraint, xs: Floats, calibration: xr.Dataset | None) -> xr.Dataset:
    """The line and the predictor's densities, on a grid that is finer where the predictor is likely."""
    ends = [xs.min(), xs.max(), *predictor.nodes[[0, -1]]]
    ends += [] if calibration is None else [calibration["lower"].item(), calibration["upper"].item()]
    margin, sd = np.ptp(ends) / 20, np.sqrt(predictor.variance)
    near = np.linspace(predictor.nodes[0] - sd, predictor.nodes[-1] + sd, GRID // 4)
    x = np.union1d(np.linspace(min(ends) - margin, max(ends) + margin, GRID // 2), near)
    curves = {"line": line.at(x), "prediction_sd": np.sqrt(line.prediction_variance(x))}
    if calibration is not None:
        curves["observed_pdf"] = density(calibration, x)
    elif predictor.kind == "samples":
        curves["observed_pdf"] = stats.gaussian_kde(predictor.nodes)(x)
    elif sd:
        curves["observed_pdf"] = stats.norm.pdf(x, predictor.mean, sd)
    result = xr.Dataset({key: ("x", curve) for key, curve in curves.items()}, {"x": x})
    if calibration is not None:
        result["observed_prior_mean"] = calibration["prior_mean"].item()
        result["observed_prior_pdf"] = "x", Marginal(calibration, "prior_").pdf(x)
        if "site_best" in calibration:
            result["site_pdf"] = ("x", "site"), density(calibration, x, "site_")
            result.coords["site"] = calibration["site"].to_numpy()
    return result


def _members(x: ArrayLike, y: ArrayLike) -> pd.DataFrame:
    columns = {}
    for key, given in (("x", x), ("y", y)):
        values = _numbers(given, key)
        if values.ndim != 1:
            raise DataError(f"{key} needs one number for each member, not the shape {values.shape}.")
        labelled = given.to_series() if isinstance(given, xr.DataArray) else given
        values = np.where(is_fill(values[:, None])[:, 0] | np.isinf(values), np.nan, values)
        columns[key] = pd.Series(values, labelled.index if isinstance(labelled, pd.Series) else None)
    first, second = (column.index for column in columns.values())
    if len(first) != len(second):
        raise DataError(f"x has {len(first):,} members and y has {len(second):,}. Give both for each.")
    if all(isinstance(given, pd.Series | xr.DataArray) for given in (x, y)) and not first.equals(second):
        if not (first.is_unique and first.isin(second).all()):
            raise DataError("x and y name different members. Give both the same names, or give plain arrays.")
        columns["y"] = columns["y"].reindex(first)
    index = first if isinstance(x, pd.Series | xr.DataArray) else second
    members = pd.DataFrame({key: column.to_numpy() for key, column in columns.items()}, index.to_flat_index())
    if len(missing := members.index[members.isna().any(axis=1)]):
        warn(f"Left out {counted(len(missing), 'member')} with no x or no y: {listing(missing)}.")
    members = members.dropna()
    if len(members) < 3:
        raise DataError(f"A line and its error need at least 3 members, not {len(members)}.")
    for key in members:
        if members[key].nunique() == 1:
            raise DataError(f"Every member has the same {key}, so there is no relationship.")
    return members


def _calibrated(result: xr.Dataset, name: str | None, x_name: str) -> xr.Dataset:
    """The part of a calibration that is about one parameter."""
    if result.attrs.get("section") != "posterior":
        raise DataError("That dataset is not a result of calibrate or mcmc.")
    names = result["input"].to_numpy().tolist()
    if name is None:
        matches = [known for known in names if known.casefold() == x_name.casefold()] or names
        if len(matches) > 1:
            raise EmulatorError(f"Say which calibrated parameter x is, as input=NAME: one of {listing(names, 12)}.")
        name = matches[0]
    check_choice("calibrated parameter", name, names)
    own = result.sel(input=name)
    faults = {"is on a bound": own["on_bound"], "is not identified": ~own["identified"]}
    if "converged" in own:
        faults["has chains that did not converge"] = ~own["converged"]
    if found := [fault for fault, holds in faults.items() if holds]:
        warn(f"In the calibration, {name} {' and '.join(found)}. The constraint rests on that.")
    return own


def _predictor(observed: object, sd: float | None, calibration: xr.Dataset | None) -> ObservedConstraint:
    levels = (np.arange(NODES) + 0.5) / NODES
    if sd is not None and (calibration is not None or _numbers(observed, "observed").size > 1):
        raise EmulatorError("Samples and calibrations carry their own spread. Leave observed_sd out.")
    if calibration is not None and "samples" not in calibration:
        nodes = Marginal(calibration).quantile(levels)
        return ObservedConstraint(nodes, nodes.mean(), nodes.var(), "calibration")
    values = _numbers(observed if calibration is None else calibration["samples"], "observed").ravel()
    if not (values.size and np.isfinite(values).all()) or is_fill(values[:, None]).any():
        raise DataError("The observed predictor is empty, missing or not finite, or holds a fill value.")
    if values.size > 1:
        if values.size < LEAST_SAMPLES or not np.ptp(values):
            raise DataError(
                f"The predictor needs at least {LEAST_SAMPLES} samples that differ. Give one value with observed_sd."
            )
        return ObservedConstraint(np.quantile(values, levels), values.mean(), values.var(), "samples")
    if sd is None:
        raise EmulatorError("Give the observation's standard deviation as observed_sd (0 if it is exact).")
    sd = float(given.item()) if (given := _numbers(sd, "observed_sd")).size == 1 else sd
    check_number("observed_sd", sd, 0, LARGEST)
    return ObservedConstraint(values[0] + sd * stats.norm.ppf(levels), values[0], sd**2, "gaussian")


def _numbers(given: object, name: str) -> Floats:
    try:
        return np.asarray(given, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be numbers: {error}.") from error

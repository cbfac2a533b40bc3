"""Regional sensitivity analysis: Monte Carlo filtering, and variance-based indices within the NROY region.

Within a region the inputs depend on each other. Mixing two of its points would leave it, so Sobol's sample does not
serve, and nothing is predicted outside it.
"""

import warnings
from collections.abc import Callable
from itertools import product

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from emulators.core.devices import shrinking
from emulators.core.types import Floats
from emulators.data.categories import HELD_CATEGORIES, named_values
from emulators.data.names import Names
from emulators.data.observations import Observations, Observed
from emulators.data.reading import Rows, as_matrix
from emulators.data.space import Space, SpaceLike
from emulators.design.cube_map import CubeMap
from emulators.emulator import Emulator, as_limits, drawn_space
from emulators.errors import DataError, check_count, check_number, check_type, counted, listing, warn
from emulators.sensitivity.analysis import REPLICATES, SensitivityProblem, shares, varies, verdict

FEWEST_FILTERED = 100
FEWEST_EACH_SIDE = 10


FEWEST_POINTS = 200
FEWEST_MOVED = 2048
MOST_TRIES = 60
TRIAL_VALUES = 2**23


def monte_carlo_filter(
    emulator: Emulator,
    limits: Observations | Observed,
    n: int = 32_768,
    *,
    space: SpaceLike | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Monte Carlo filtering: compare each input's values where the mean is within limits and where it is not.

    This is section 3.4 of McNeall et al. For categories, `ks` is the total variation distance.

    Args:
        emulator: Any emulator, or a wrapped function.
        limits: What `Observations.read` takes. An observation with no limits of its own gets its value ± 2 sd.
        n: How many points to sample.
        space, seed: As for `sobol`.

    Returns:
        A Dataset with the two-sample Kolmogorov-Smirnov statistic `ks` and its `p_value` over (output, input), and
        `within_fraction` over `output`. `joint_ks` and `joint_p_value` over `input`, and `joint_fraction`, are for all
        the limits together. A statistic is NaN if fewer than ten points lie on one side.

    Raises:
        DataError: If an output is unknown, or a sampled prediction is not finite.
        EmulatorError: If `n` is below 100, or the sample would be too large.

    Example:
        >>> model = em.from_function(lambda x: x[:, 0], {"a": (0, 1), "b": (0, 1)})
        >>> result = em.monte_carlo_filter(model, {"name": ["y"], "lower": [0], "upper": [0.5]})
        >>> result["ks"].round(1).values.tolist()
        [[1.0, 0.0]]
    """
    from scipy.special import kolmogorov

    limits = as_limits(emulator, limits)
    analysis = SensitivityProblem(emulator, limits.names, space, seed)
    n = check_count("n", n, FEWEST_FILTERED)
    analysis.check_size(n, n * (len(emulator.inputs) + len(limits)))

    x = analysis.place(analysis.sequence(n)[0])
    with torch.no_grad():
        analysis.allow_float32(x)
        y = analysis.predict(x)
    analysis.refuse_undefined(y)
    analysis.watch(x)
    within = (y >= emulator.tensor(limits.lower)) & (y <= emulator.tensor(limits.upper))
    within = torch.column_stack([within, within.all(dim=1)])
    unordered = {i: len(own.categories) for i, own in enumerate(analysis.space) if own.categories}
    counts = {i: _counts(x[:, i], size, within) for i, size in unordered.items()}
    ks = torch.stack([kolmogorov_smirnov(column, within) for column in x.T]).cpu().numpy().T
    passed = within.sum(dim=0).cpu().numpy()
    one_sided = np.minimum(passed, n - passed) < FEWEST_EACH_SIDE
    if names := np.array(limits.names)[one_sided[:-1]].tolist():
        warn(
            f"Monte Carlo filtering says nothing of {listing(names)}: "
            "all or nearly all points fall on one side of the limits."
        )
    p_value = kolmogorov(ks * np.sqrt(passed * (1 - passed / n))[:, None])
    for i, column in product(counts, np.flatnonzero(~one_sided).tolist()):
        ks[column, i], p_value[column, i] = _total_variation(counts[i][column])
    ks[one_sided] = p_value[one_sided] = np.nan
    variables = {
        "ks": (("output", "input"), ks[:-1]),
        "p_value": (("output", "input"), p_value[:-1]),
        "within_fraction": ("output", passed[:-1] / n),
        "joint_ks": ("input", ks[-1]),
        "joint_p_value": ("input", p_value[-1]),
        "joint_fraction": passed[-1] / n,
    }
    return analysis.result("filtering", variables, samples=n, predictions=n)


@shrinking
def nroy_sensitivity(
    emulator: Emulator,
    region: xr.Dataset | Rows,
    n: int = 16_384,
    *,
    inside: Callable[[np.ndarray], ArrayLike] | None = None,
    outputs: Names | None = None,
    tolerance: float = 0.05,
    seed: int = 0,
) -> xr.Dataset:
    """Sensitivity indices within NROY, or any region: the shares of each output's variance that go with each input.

    `first` is what would go if the input were known, and includes what it tells of the other inputs.
    `total` is what would stay if all the others were known. With dependent inputs, it can be the smaller.

    Args:
        emulator: Any emulator with the region's inputs. It need not be the one that was matched.
        region: A result of `history_match` or `within_limits`, or the points as rows.
        n: The most points to use. `total` takes a quarter of them, or 2,048 if that is more.
        inside: From an array (rows, inputs) to whether each row is in the region. `total` needs it,
            and takes the points to follow the space's distributions within the region.
        outputs: As for `sobol`.
        tolerance: An output has converged if no interval reaches farther than this from its index.
        seed: For the choice of points, and the draws of `total`.

    Returns:
        A Dataset with `first`, and with `inside` also `total`, over (output, input), and the ends of their 95 %
        intervals as `first_low` and so on; and `variance`, `error` and `converged` over `output`.

    Raises:
        DataError: If the region has fewer than 200 points, an input is missing, or a prediction is not finite.
        EmulatorError: If an option is out of range, or the sample would be too large.

    Example:
        >>> model = em.from_function(lambda x: x[:, 0], {"a": (0, 1), "b": (0, 1)})
        >>> diagonal = np.linspace([0, 0], [1, 1], 2000)  # Here b tells all that a does.
        >>> em.nroy_sensitivity(model, diagonal)["first"].round(1).values.tolist()
        [[1.0, 1.0]]
    """
    check_type("emulator", emulator, Emulator)
    n = check_count("n", n, FEWEST_POINTS)
    check_number("tolerance", tolerance, 0, 1)
    points = points_of(emulator, region)
    analysis = SensitivityProblem(emulator, outputs, drawn_space(emulator, region), seed)
    n = min(n, len(points)) // REPLICATES * REPLICATES
    analysis.check_size(n, n * (len(emulator.inputs) + len(analysis.outputs)))
    x = emulator.tensor(points[analysis.rng.choice(len(points), n, replace=False)])

    with torch.no_grad():
        analysis.allow_float32(x)
        y = analysis.predict(x)
        analysis.refuse_undefined(y)
        analysis.watch(x)
        centred = (y - y[0]) - (y - y[0]).mean(dim=0)
        variances = _by_replicate(centred.square())[:, None]
        variance = variances.mean(dim=(0, 1))
        varying = varies(variance, y[0])
        explained = torch.stack(
            [
                _first_order(column, centred, len(own.categories))
                for column, own in zip(x.T, analysis.space, strict=True)
            ],
            dim=1,
        )
        indices = shares("first", explained, variances, varying)
        if inside is not None:
            some = slice(max(FEWEST_MOVED, n // (4 * REPLICATES) * REPLICATES))
            analysis.check_size(x[some].numel(), x[some].numel() * y.shape[1])
            with warnings.catch_warnings():
                # `inside` is asked about many trial points, which are no part of the result.
                warnings.filterwarnings("ignore", "The emulator extrapolates")
                left = _jansen_total(analysis, x[some], y[some], inside)
            analysis.refuse_undefined(left)
            indices |= shares("total", left, _by_replicate(centred[some].square())[:, None], varying)
    variables = {**indices, "variance": variance * varying, **verdict(indices, tolerance)}
    return analysis.result("nroy", variables, samples=n, tolerance=tolerance)


def points_of(emulator: Emulator, region: xr.Dataset | Rows) -> Floats:
    """(points, inputs): those of a match, the samples of a calibration chain after chain, or else the rows given."""
    if isinstance(region, xr.Dataset) and "input" in region.dims and "points" in region:
        region = region["points"]
    elif isinstance(region, xr.Dataset) and "input" in region.dims and "samples" in region:
        samples = region["samples"].transpose(..., "input").to_numpy().reshape(-1, region.sizes["input"])
        held = named_values(region["held_value"], HELD_CATEGORIES).to_dict() if "held_value" in region else {}
        region = pd.DataFrame(samples, columns=region["input"].to_numpy()).assign(**held)
    points, _ = as_matrix(region, emulator.space)
    if len(points) < FEWEST_POINTS:
        raise DataError(
            f"Sensitivity within a region needs at least {FEWEST_POINTS} of its points, and there "
            f"{'is' if len(points) == 1 else 'are'} {len(points)}. Judge more candidates, or keep more of them."
        )
    if missing := int((~np.isfinite(points)).any(axis=1).sum()):
        raise DataError(f"An input is missing in {counted(missing, 'point')} of the region.")
    return points


def kolmogorov_smirnov(values: Tensor, within: Tensor) -> Tensor:
    """The Kolmogorov-Smirnov statistic of `values` (rows,) inside against outside each column of `within`."""
    ordered, order = values.sort()
    inside = within.T[:, order].cumsum(dim=1, dtype=values.dtype)
    outside = torch.arange(1, len(values) + 1, device=values.device) - inside
    gaps = (inside / inside[:, -1:] - outside / outside[:, -1:]).abs()
    # Among equal values, as a switch has, only the last is a point of the distribution.
    return (gaps[:, :-1] * (ordered.diff() > 0)).amax(dim=1)


def _counts(positions: Tensor, categories: int, within: Tensor) -> Floats:
    """(columns of `within`, 2, categories): how many points lie inside, and outside."""
    sides = torch.stack([within.T, ~within.T], dim=1).to(positions)
    return sides.new_zeros(*sides.shape[:2], categories).index_add_(2, positions.long(), sides).cpu().numpy()


def _total_variation(counts: Floats) -> tuple[float, float]:
    """The largest Kolmogorov-Smirnov statistic that any order of the categories gives; and a χ² test's p-value."""
    from scipy.stats import chi2_contingency

    inside, outside = counts / counts.sum(axis=1, keepdims=True)
    return np.abs(inside - outside).sum() / 2, chi2_contingency(counts[:, counts.any(axis=0)]).pvalue


def _by_replicate(values: Tensor) -> Tensor:
    return values.unflatten(0, (REPLICATES, -1)).mean(dim=1)


def _first_order(values: Tensor, y: Tensor, categories: int) -> Tensor:
    """The variance of the centred outputs' mean given one input (replicates, outputs), over bins of equal count.

    Each point is multiplied by the mean of the others in its bin, which has none of the bias of squaring that mean.
    """
    n = len(values)
    bins = min(64, int(n**0.5 / 2))
    # Equal values share a bin.
    place = torch.searchsorted(values.sort().values, values.contiguous()) * bins // n
    if categories:
        bins, place = categories, values.long()
    sums = y.new_zeros(bins, y.shape[1]).index_add_(0, place, y)
    counts = y.new_zeros(bins).index_add_(0, place, torch.ones_like(values))[place, None]
    products = _by_replicate(y * (sums[place] - y) / (counts - 1).clamp_min(1)) + y.square().mean(dim=0) / (n - 1)
    # A point also counts in the others' means, which doubles its sway on the estimate.
    square = _by_replicate((sums[place] / counts).square())
    spread = 2 * products - square
    return (spread - spread.mean(dim=0) + products.mean(dim=0)) * (values != values[0]).any()


def _jansen_total(
    analysis: SensitivityProblem, x: Tensor, y: Tensor, inside: Callable[[np.ndarray], ArrayLike]
) -> Tensor:
    """Jansen's estimator (replicates, inputs, outputs), with each input drawn again until the point is in the region.

    A point that finds no such draw stays put. The region is thin there, so little is lost.
    """
    n, inputs = x.shape
    drawn, everyone = x.clone(memory_format=torch.contiguous_format), torch.arange(n * inputs, device=x.device)
    space = analysis.space
    # An equation leaves no room to any of its parameters, once the others are known.
    summed = {name for row in space.linear_constraints if row.sign == "==" for name in row.weights}
    waiting = everyone[torch.tensor([name not in summed for name in space.names], device=x.device).repeat(n)]
    unconstrained = CubeMap(Space(space), x.device)
    for _ in range(MOST_TRIES if len(waiting) else 0):
        trials = unconstrained.transform(torch.tensor(analysis.rng.random((n, inputs))[:, analysis.by_name]).to(x))
        parts = waiting.split(max(1, TRIAL_VALUES // inputs))
        kept = torch.cat([_judged(inside, space, _moved(x, trials, part)) for part in parts])
        drawn.view(-1)[waiting[kept]] = trials.flatten()[waiting[kept]]
        if not len(waiting := waiting[~kept]):
            break
    stuck = torch.bincount(waiting % inputs, minlength=inputs).cpu().numpy() > n / 10
    if stuck.any():
        warn(
            f"The region is too thin along {listing(np.array(analysis.space.names)[stuck])} "
            "for most draws to land in it, so their total indices are too low."
        )
    changes = torch.stack([analysis.predict(_moved(x, drawn, everyone[i::inputs])) - y for i in range(inputs)], dim=1)
    return _by_replicate(changes.square() / 2)


def _moved(x: Tensor, values: Tensor, places: Tensor) -> Tensor:
    """For each of these flat positions, its row of `x` with that one entry taken from `values`."""
    inputs = x.shape[1]
    return x[places // inputs].scatter_(1, places[:, None] % inputs, values.flatten()[places, None])


def _judged(inside: Callable[[np.ndarray], ArrayLike], space: Space, rows: Tensor) -> Tensor:
    """`inside` is asked only about rows that meet the constraints."""
    if not len(rows := rows[allowed := space.allows(rows)]):
        return allowed
    verdicts = np.asarray(inside(rows.cpu().numpy()))
    if verdicts.shape != (len(rows),) or verdicts.dtype != bool:
        raise DataError("inside must return true or false for each row that it is given.")
    return allowed.masked_scatter(allowed, torch.tensor(verdicts, device=rows.device))

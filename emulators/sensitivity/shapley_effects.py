"""Shapley effects: shares of an output's variance that sum to 1, however the inputs depend on each other."""

import math

import numpy as np
import torch
import xarray as xr
from scipy.special import stdtrit

from emulators.core.devices import numpy_on_one_thread, shrinking
from emulators.core.types import Floats
from emulators.data.names import Names
from emulators.data.reading import Rows
from emulators.emulator import Emulator, chunks
from emulators.errors import DataError, check_count, check_number, listing, warn
from emulators.sensitivity.analysis import CONFIDENCE, REPLICATES, SensitivityProblem, varies
from emulators.sensitivity.chaos import DEPENDENT, ROWS_PER_TERM, Expansion, Factors, root_of
from emulators.sensitivity.regional import FEWEST_POINTS, points_of

ROWS = 16_384
FEWEST_ORDERS, MOST_ORDERS = 32, 256
"""Of the inputs, in each replicate."""
ORDERS_ERROR = 0.0015
"""The standard error from the choice of orders, at which no more are taken."""
MOST_UNEXPLAINED = 0.5


@shrinking
def shapley_effects(
    emulator: Emulator,
    rows: xr.Dataset | Rows,
    n: int = ROWS,
    *,
    outputs: Names | None = None,
    tolerance: float = 0.05,
    seed: int = 0,
) -> xr.Dataset:
    """Shapley effects: each input's share of the predicted mean's variance, for inputs as dependent as these rows.

    As the inputs become known one by one, each explains some more of the variance. Its effect is the mean of that gain
    over all orders. So inputs that interact, or that tell of each other, split what they have in common.
    Nothing is predicted but the rows themselves.

    Args:
        emulator: Any emulator, or a wrapped function.
        rows: A sample of the inputs, as `predict` takes it; or a result of `history_match`, `sample_nroy`,
            `within_limits` or `calibrate`. A few thousand rows give errors of about 0.01.
        n: The most rows to use.
        outputs: As for `sobol`.
        tolerance: An output has converged if no interval reaches farther than this from its effect.
        seed: For the choice of rows and of orders.

    Returns:
        A Dataset with `effect` over (output, input), and the ends of its 95 % interval as `effect_low` and
        `effect_high`. Over `output` are `variance`, `error`, `converged`, and `unexplained`, the share of the variance
        that could not be traced to any input. The intervals allow for it, and past a half the effects are NaN.

    Raises:
        DataError: If there are too few distinct rows, an input is missing, or a prediction is not finite.
        EmulatorError: If an option is out of range.

    Example:
        >>> model = em.from_function(lambda x: x[:, 0] + x[:, 2], {"a": (0, 1), "b": (0, 1), "c": (0, 1)})
        >>> rows = em.latin_hypercube(model.space, 4000).eval("b = a")  # Here b tells all that a does.
        >>> em.shapley_effects(model, rows)["effect"].round(2).values.tolist()
        [[0.25, 0.25, 0.5]]
    """
    analysis = SensitivityProblem(emulator, outputs, seed=seed)
    n = check_count("n", n, FEWEST_POINTS)
    check_number("tolerance", tolerance, 0, 1)
    points = points_of(emulator, rows)
    x, groups, count = _sample(points, n, isinstance(rows, xr.Dataset) and "chain" in rows.dims, analysis)
    with torch.no_grad():
        y = analysis.predict(tensor := emulator.tensor(x))
    analysis.refuse_undefined(y)
    analysis.watch(tensor)
    spread = (y - y[0]).var(dim=0)
    variance = (spread * varies(spread, y[0])).cpu().numpy()

    moving = [i for i in np.argsort(emulator.inputs) if np.ptp(x[:, i]) > 0]
    effect, low, high = np.zeros((3, len(variance), x.shape[1]))
    unexplained = np.zeros(len(variance))
    with numpy_on_one_thread():
        factors = Factors(x[:, moving], [emulator.space[emulator.inputs[i]].scale == "switch" for i in moving])
        for part in chunks(len(variance), 1, "Shapley effects"):
            if variance[i := part.start]:
                own, random = (y[:, i] - y[0, i]).cpu().numpy(), np.random.default_rng(seed)
                expansion = Expansion(factors, (own - own.mean()) / own.std(), count, random)
                effect[i, moving], low[i, moving], high[i, moving], unexplained[i] = _effects(expansion, groups, random)
    for values in (effect, low, high):
        values[unexplained > MOST_UNEXPLAINED] = np.nan
    error = np.maximum(high - effect, effect - low).max(axis=1)
    if len(loose := np.array(analysis.outputs)[~(error <= tolerance) & (unexplained > tolerance / 2)]):
        warn(
            f"The Shapley effects of {listing(loose)} are uncertain, or NaN: up to {unexplained.max():.0%} of the "
            "variance is too rough to be traced to any input from these rows. Give more rows."
        )
    shares = {"effect": effect, "effect_low": low, "effect_high": high}
    others = {"variance": variance, "unexplained": unexplained, "error": error, "converged": error <= tolerance}
    variables = {key: (("output", "input")[: values.ndim], values) for key, values in (shares | others).items()}
    return analysis.result("shapley_effects", variables, samples=len(x), tolerance=tolerance)


def _sample(points: Floats, most: int, chained: bool, analysis: SensitivityProblem) -> tuple[Floats, np.ndarray, float]:
    """Rows in no order; the group that each is left out with; and how many distinct rows they are worth.

    Repeats share a group, and so do the rows of a chain.
    """
    _, distinct = np.unique(points[:, np.argsort(analysis.space.names)], axis=0, return_inverse=True)
    chosen = np.argsort(distinct, kind="stable")[analysis.rng.permutation(len(points))[:most]]
    repeats = np.bincount(distinct[chosen])
    count = len(chosen) ** 2 / float(repeats @ repeats)
    if all(len(np.unique(column)) ** 2 <= len(points) for column in points.T):  # Discrete rows repeat by chance.
        distinct, count = np.arange(len(points)), len(chosen)
    if count < (needed := max(FEWEST_POINTS, 2 * ROWS_PER_TERM * int(np.count_nonzero(np.ptp(points, axis=0))))):
        raise DataError(f"Shapley effects need {needed:,} distinct rows here, and these are worth {count:,.0f}.")
    dealt = analysis.rng.permutation(len(points))[distinct[chosen]] % REPLICATES
    return points[chosen], chosen * REPLICATES // len(points) if chained else dealt, count


def _effects(
    expansion: Expansion, groups: np.ndarray, random: np.random.Generator
) -> tuple[Floats, Floats, Floats, float]:
    """The effects, the ends of their intervals, and the share that is unexplained.

    The error from the rows is a jackknife's, and that from the orders is the spread of replicates.
    """
    values, inputs = np.vstack([expansion.values, expansion.y]), expansion.factors.inputs
    parts = [own @ own.T for own in (values[:, groups == group] for group in range(REPLICATES))]
    whole, rounds = np.sum(parts, axis=0), []
    while True:
        orders = [_balanced_orders(inputs, random) for _ in parts]
        rounds.append([_mean_gains(whole, expansion, own) for own in orders])
        if len(rounds) == 1:
            left_out = [_mean_gains(whole - part, expansion, own) for part, own in zip(parts, orders, strict=True)]
            from_rows = (REPLICATES - 1) * np.var(np.subtract(left_out, rounds[0]), axis=0)
        from_orders = np.mean(rounds, axis=0).var(axis=0, ddof=1) / REPLICATES
        if from_orders.max() < ORDERS_ERROR**2 or len(rounds) * len(orders[0]) >= MOST_ORDERS:
            break
    gains = np.mean(rounds, axis=(0, 1))
    unexplained = float(np.clip(1 - gains.sum(), 0, 1))
    reach = stdtrit(REPLICATES - 1, (1 + CONFIDENCE) / 2) * np.sqrt(from_rows + from_orders) + expansion.missed
    effect = gains.clip(min=0) / (gains.clip(min=0).sum() or 1)
    low, high = np.minimum(gains, effect) - reach, np.maximum(gains + unexplained, effect) + reach
    return effect, low.clip(0, 1), high.clip(0, 1), unexplained


def _balanced_orders(inputs: int, random: np.random.Generator) -> np.ndarray:
    """(orders, inputs): the places of the inputs. Each has every place equally often, and each order its reverse."""
    starts = [random.permutation(inputs) for _ in range(math.ceil(FEWEST_ORDERS / 2 / inputs))]
    places = np.vstack([(start + np.arange(inputs)[:, None]) % inputs for start in starts])
    return np.vstack([places, inputs - 1 - places])


def _mean_gains(sums: Floats, expansion: Expansion, orders: np.ndarray) -> Floats:
    """The rise in adjusted R² that each input brings, on average over the orders.

    `sums` has the products of the terms and then y, summed over rows. With the terms sorted by when their inputs are
    all known, the last row of one Cholesky factor has what each term adds.
    """
    gram, count = sums / sums[0, 0], expansion.count * sums[0, 0] / len(expansion.y)
    gains = np.zeros(orders.shape[1])
    for places in orders:
        ready = (expansion.reads * (places + 1)).max(axis=1)
        sequence = np.append(np.argsort(ready, kind="stable"), len(ready))
        root = root_of(gram.take(sequence, axis=0).take(sequence, axis=1))
        explained, used = (
            np.bincount(ready[sequence[:-1]], each).cumsum()
            for each in (root[-1, :-1] ** 2, root.diagonal()[:-1] ** 2 > DEPENDENT)
        )
        left = (gram[-1, -1] - explained) / (count - used)
        gains -= np.diff(left)[places] / max(left[0], DEPENDENT / count)
    return gains / len(orders)

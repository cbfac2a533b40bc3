"""Space-filling designs: random and maximin Latin hypercubes, Sobol sequences and good lattice points.

Coordinates and weights are whole numbers, so matrix products are exact and no number of threads changes the design.
"""

import itertools
import math

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from emulators.core.types import Floats
from emulators.data.space import Space, SpaceLike, as_space
from emulators.design.cube_map import CubeMap, solved_equations
from emulators.design.one_at_a_time import one_at_a_time_design
from emulators.design.unit_cube import placed
from emulators.errors import EmulatorError, check_choice, check_count, listing

Ranks = NDArray[np.intp]
MOST_RUNS = {"maximin": 5_000, "sobol": 2**20, "lattice": 20_000, "latin_hypercube": 2**20}
ONE_AT_A_TIME = "one_at_a_time"
MOST_TRIED = 512
SIFTED_AT_ONCE, MOST_SIFTED = 2**12, 2**20
PUSHES, EXCHANGES, TRIED_AT_ONCE, MOST_STARTS = 120, 1500, 32, 30


def make_design(
    space: SpaceLike, n: int | None = None, method: str = "maximin", seed: int = 0, *, default_run: bool = False
) -> pd.DataFrame:
    """A space-filling design, spread evenly in each parameter's scale or distribution, within any constraints.

    Args:
        space: The parameters and their ranges: a `Space`, or what makes one.
        n: How many runs. By default, ten for each parameter.
        method: `maximin`, a Latin hypercube whose points lie far apart; `sobol`, the start of a scrambled Sobol
            sequence; `lattice`, good lattice points, which need no seed; `latin_hypercube`, a random one; or
            `one_at_a_time`, the default run and each parameter at its minimum and maximum, which takes no `n`.
        seed: For the random choices.
        default_run: Put one more row first, with every parameter at its default.

    Returns:
        A row for each run, and a column for each parameter in its own units.

    Raises:
        EmulatorError: The method is unknown or cannot make `n` points, or the default run lacks a default.

    Example:
        >>> design = em.make_design({"depth": (0, 8), "albedo": (0, 1)}, 4)
        >>> sorted(design["depth"])
        [1.0, 3.0, 5.0, 7.0]
    """
    space = as_space(space)
    check_choice("design method", method, [*MOST_RUNS, ONE_AT_A_TIME])
    if method == ONE_AT_A_TIME:
        if n is not None:
            raise EmulatorError("A one-at-a-time design has two runs for each parameter, so leave n out.")
        return one_at_a_time_design(space)
    n = 10 * len(space) if n is None else n
    n = check_count(f"n for a {method} design", n, 1, MOST_RUNS[method])
    seed = check_count("seed", seed, 0)
    if default_run and (lacking := [parameter.name for parameter in space if parameter.default is None]):
        raise EmulatorError(f"The default run needs a default for {listing(lacking)}.")
    if default_run and not space.allows(space.defaults):
        raise EmulatorError(f"The default run does not meet {listing(space.constraints)}. Correct the defaults.")
    space = space.narrowed()
    if method == "latin_hypercube":
        table = latin_hypercube(space, n, seed)
    else:
        unit = np.full((n, len(space)), 0.5)
        solved = [space.names[equation.column] for equation in solved_equations(space, torch.device("cpu"))]
        if free := [space[name] for name in space.free if name not in solved]:
            unit[:, [own in free for own in space]] = _in_unit_cube(Space(free), n, method, seed)
        for part in space.constrained_parts() if method == "maximin" else ():
            columns = [space.names.index(name) for name in part.names]
            unit[:, columns] = _within(part, unit[:, columns], seed)
        table = placed(space, unit)
    return space.table(np.vstack([space.defaults, space.matrix(table)])) if default_run else table


def latin_hypercube(space: SpaceLike, n: int, seed: int = 0) -> pd.DataFrame:
    """A random Latin hypercube: one point in each `n`-th of every parameter's range, on its own scale.

    Args:
        space: A `Space`, its file, or a mapping from names to (lower, upper).
        n: How many points.
        seed: For the draws.

    Returns:
        A DataFrame of `n` rows, with a column for each parameter in its own units.

    Raises:
        EmulatorError: If `n` is not a positive whole number, or `space` cannot be read.

    Example:
        >>> sorted(em.latin_hypercube({"a": (0, 4)}, 4)["a"].astype(int))
        [0, 1, 2, 3]
    """
    from scipy.stats import qmc

    space = as_space(space)
    unit = qmc.LatinHypercube(len(space), rng=check_count("seed", seed, 0)).random(check_count("n", n, 1))
    return placed(space, unit)


def _in_unit_cube(space: Space, n: int, method: str, seed: int) -> Floats:
    if method == "lattice":
        return good_lattice_points(n, len(space))
    if method == "sobol":
        from scipy.stats import qmc

        return qmc.Sobol(len(space), rng=seed).random_base2(math.ceil(math.log2(n)))[:n]
    # Runs that set a switch alike are no farther apart for lying in different strata of it.
    steps = np.where([parameter.scale == "switch" for parameter in space], space.upper - space.lower + 1, n).clip(max=n)
    levels = np.floor((np.floor((np.arange(n)[:, None] + 0.5) * steps / n) + 0.5) * n / steps)
    return (maximin_ranks(levels, np.random.default_rng(seed)) + 0.5) / n


def _within(part: Space, unit: Floats, seed: int) -> Floats:
    """If any point breaks a constraint, as many allowed points of a Sobol sequence, each paired with a near one."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist
    from scipy.stats import qmc

    cube, used = CubeMap(part, torch.device("cpu")), np.ptp(unit, axis=0) > 0
    if cube.allowed(torch.from_numpy(unit)).all() or not used.any():
        return unit
    sequence, found = qmc.Sobol(int(used.sum()), rng=seed), np.empty((0, len(part)))
    while len(found) < len(unit):
        if sequence.num_generated >= MOST_SIFTED:
            return unit  # So little is allowed that random draws must serve.
        points = np.full((SIFTED_AT_ONCE, len(part)), 0.5)
        points[:, used] = sequence.random(SIFTED_AT_ONCE)
        found = np.vstack([found, points[cube.allowed(torch.from_numpy(points)).numpy()]])
    return found[linear_sum_assignment(cdist(unit, found[: len(unit)], "sqeuclidean"))[1]]


def maximin_ranks(levels: Floats, rng: np.random.Generator) -> Ranks:
    """A maximin Latin hypercube, as a permutation of each column of `levels` (points, inputs): rising whole numbers."""
    # A small design soon sticks where no swap helps, and is cheap to begin again.
    starts = [_ranks(rng.random(levels.shape)) for _ in range(np.clip(600 // levels.size, 1, MOST_STARTS))]
    if len(levels) < 3 or levels.shape[1] < 2:
        return starts[0]
    starts[::4] = [_pushed_apart(ranks, levels) for ranks in starts[::4]]
    found = (_exchanged(ranks, levels, rng) for ranks in starts)
    return max(found, key=lambda ranks: _squared_distances(np.take_along_axis(levels, ranks, 0)).min())


def _pushed_apart(ranks: Ranks, levels: Floats) -> Ranks:
    """Let all points repel their neighbours at once, and rank each column again to keep one point in each stratum."""
    n, d = levels.shape
    best, widest, velocity, loose = ranks, -1.0, np.zeros((n, d)), ranks.astype(float)
    for stride in np.linspace(0.1, 0.005, PUSHES if n <= 1500 else PUSHES // 3) * n ** (1 - 1 / d):
        points = np.take_along_axis(levels, ranks, 0)
        squares = _squared_distances(points)
        if (least := squares.min()) > widest:
            best, widest = ranks, least
        weights = _crowding(squares, np.median(squares.min(axis=1)), 4 if d > 8 else 3)
        weights *= 1024
        np.rint(weights.clip(max=2**20, out=weights), out=weights)
        force = weights.sum(axis=1)[:, None] * points - weights @ points
        # Every stratum must stay filled, so the part of the force that only pushes outwards is of no use.
        centred = points - (n - 1) / 2
        force -= centred * ((force * centred).sum(axis=0) / (centred * centred).sum(axis=0))
        size = np.sqrt((force * force).mean(axis=1, keepdims=True))
        velocity = 0.5 * velocity + force / (size + size.mean() + 1)
        loose += stride * velocity
        ranks = _ranks(loose)
        loose += 0.5 * (ranks - loose)
    return best


def _exchanged(ranks: Ranks, levels: Floats, rng: np.random.Generator) -> Ranks:
    """Swap one coordinate of a crowded point with another point's, whenever that lowers Morris and Mitchell's φ."""
    n, d = levels.shape
    points = np.take_along_axis(levels, ranks, 0)
    squares = _squared_distances(points)
    nearest, trials = squares.min(axis=1), np.arange(TRIED_AT_ONCE)
    best, widest, last_swap = ranks.copy(), nearest.min(), 0
    for step in range(EXCHANGES):
        if step - last_swap > 10 + n:
            break
        i = int(np.argmin(nearest * (1 + rng.random(n) / d)))
        others, columns = (i + rng.integers(1, n, TRIED_AT_ONCE)) % n, rng.integers(d, size=TRIED_AT_ONCE)
        mine, theirs = points[i, columns, None], points[others, columns, None]
        change = (theirs - mine) * (theirs + mine - 2 * points.T[columns])
        change[trials, others] = change[:, i] = 0  # The two stay as far apart as they were.
        after = np.stack([squares[i] + change, squares[others] - change])
        gain = _crowding(squares[others], widest).sum(axis=1) - _crowding(after.copy(), widest).sum(axis=(0, 2))
        trial = int(gain.argmax())
        if gain[trial] + _crowding(squares[i].copy(), widest).sum() <= 0:
            continue
        pair, column, last_swap = [i, others[trial]], columns[trial], step
        for array in (points, ranks):
            array[pair, column] = array[pair[::-1], column]
        stale = squares[pair].min(axis=0) <= nearest
        stale[pair] = True
        squares[pair], squares[:, pair] = after[:, trial], after[:, trial].T
        nearest = np.minimum(nearest, after[:, trial].min(axis=0))
        nearest[stale] = squares[stale].min(axis=1)
        if nearest.min() >= widest:
            best, widest = ranks.copy(), nearest.min()
    return best


def _ranks(values: Floats) -> Ranks:
    ranks = np.empty(values.shape, dtype=np.intp)
    np.put_along_axis(ranks, np.argsort(values, axis=0, kind="stable"), np.arange(len(values))[:, None], 0)
    return ranks


def _squared_distances(points: Floats) -> Floats:
    """Squared distances plus 1, so that none is zero. A point is infinitely far from itself."""
    norms, ones = (points * points).sum(axis=1), np.ones(len(points))
    squares = np.column_stack([-2 * points, norms + 1, ones]) @ np.column_stack([points, ones, norms]).T
    np.fill_diagonal(squares, np.inf)
    return squares


def _crowding(squares: Floats, typical: float, squarings: int = 4) -> Floats:
    """In place, (typical / squares) to the power 2 ** squarings."""
    np.divide(typical, squares, out=squares)
    for _ in range(squarings):
        squares *= squares
    return squares


def good_lattice_points(n: int, d: int) -> Floats:
    """Good lattice points: x[k, i] = (2 (k h[i] mod n) − 1) / 2n for k = 1 … n, where a remainder of 0 counts as n.

    If `n` has too few generators, this is the lattice of n + 1 without its last point, which is a corner.
    """
    size = next(size for size in itertools.count(n) if len(_generators(size)) >= d)
    if size > n + 1:
        raise EmulatorError(
            f"Good lattice points for {d} parameters cannot number {n}. The next size that serves is {size - 1}."
        )
    remainders = (np.arange(1, n + 1)[:, None] * generating_vector(size, d) - 1) % size + 1
    return (2 * remainders - 1) / (2 * n)


def generating_vector(n: int, d: int) -> NDArray[np.int64]:
    """Choose each component in turn, and then again, to lower the wrap-around discrepancy.

    The differences between a lattice's points are its points, so that discrepancy is a sum over n terms, not n².
    """
    options = _generators(n)
    options = options[:: max(1, len(options) // max(MOST_TRIED, 2 * d))]
    gaps = options[:, None] * np.arange(1, n // 2 + 1) % n / n
    factors = (1.5 - gaps * (1 - gaps)) / (4 / 3)
    chosen, product = [0], factors[0].copy()
    for place in [*range(1, d)] * 3:
        if place < len(chosen):
            product /= factors[chosen.pop(place)]
        # Ties are common, and rounding must not decide them.
        discrepancy = (factors * product).sum(axis=1)
        discrepancy[chosen] = np.inf
        chosen.insert(place, int(np.argmax(discrepancy <= discrepancy.min() * (1 + 1e-12))))
        product *= factors[chosen[place]]
    return options[chosen]


def _generators(n: int) -> NDArray[np.int64]:
    """Whole numbers with no factor in common with `n`. Of h and n − h, one is the other's mirror image."""
    numbers = np.arange(1, max(1, n // 2) + 1)
    return numbers[np.gcd(numbers, n) == 1]

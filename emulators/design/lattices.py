"""Good lattice points, with a generating vector of low discrepancy."""

import itertools

import numpy as np
from numpy.typing import NDArray

from emulators.data.table import Floats
from emulators.errors import EmulatorError

MOST_TRIED = 512


def good_lattice_points(n: int, d: int) -> Floats:
    """x[k, i] = (2 (k h[i] mod n) − 1) / 2n for k = 1 … n, where a remainder of 0 counts as n.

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

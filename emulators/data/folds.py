"""Dividing runs into folds, and sampling them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from emulators.errors import check_count


def assign_folds(groups: NDArray[np.intp], folds: int, *, shuffle: bool, seed: int) -> NDArray[np.intp]:
    """Each run's fold. A group shares one, so that no run is predicted from its twin or its own cell.

    Unshuffled, a group's fold is its position modulo `folds`.
    """
    distinct, position = np.unique(groups, return_inverse=True)
    folds = check_count("folds", folds, 2, len(distinct))
    if shuffle:
        position = np.random.default_rng(check_count("seed", seed, 0)).permutation(len(distinct))[position]
    return position % folds


def order_by_inputs(x: NDArray[np.float64], names: Sequence[str]) -> NDArray[np.intp]:
    """The rows' lexicographic order, with the inputs taken by name, so no order of rows or columns changes it."""
    return np.lexsort(x[:, np.argsort(names)].T)


def spread_sample(total: int, size: int) -> NDArray[np.intp]:
    """One position from each of `size` equal stretches. A fixed step could fall in with the period of a table."""
    if total <= size:
        return np.arange(total)
    edges = np.arange(size + 1) * total // size
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])

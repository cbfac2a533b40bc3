"""Cross-validation folds, the canonical order of rows, and stratified samples of them."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from emulators.data.space import Space
from emulators.errors import check_count


def assign_folds(
    groups: NDArray[np.intp], folds: int, *, order: NDArray[np.intp] | None = None, seed: int | None = None
) -> NDArray[np.intp]:
    """Group k-fold: each row's fold, from dealing the groups out in turn. Fewer groups than `folds` fill fewer.

    Args:
        groups: A label for each row. A group shares a fold, so that no run is predicted from its twin or its own cell.
        folds: How many. `check_folds` checks a number that the user gave.
        order: A permutation of the rows. Groups are dealt as they first come in it, and by default by their labels.
        seed: If given, the groups are shuffled from that order.
    """
    if order is None:
        turn = np.unique(groups, return_inverse=True)[1]
    else:
        turn = np.empty_like(order)
        turn[order] = pd.factorize(groups[order])[0]
    if seed is not None:
        turn = np.random.default_rng(seed).permutation(turn.max() + 1)[turn]
    return turn % folds


def check_folds(folds: object, groups: NDArray[np.intp]) -> int:
    """The user's number of folds, if these groups can fill them."""
    return check_count("folds", folds, 2, len(np.unique(groups)))


def order_by_inputs(x: NDArray[np.float64], space: Space) -> NDArray[np.intp]:
    """The canonical row order: lexicographic, with inputs taken by name, so no order of rows or columns changes it."""
    return np.lexsort(space.canonical(x)[:, np.argsort(space.names)].T)


def with_same_gaps(known: np.ndarray) -> list[np.ndarray]:
    """The columns of `known` (rows, outputs), in sets that have values in the very same rows."""
    sets: dict[bytes, list[int]] = {}
    for column, rows in enumerate(known.T):
        sets.setdefault(rows.tobytes(), []).append(column)
    return [np.array(columns) for columns in sets.values()]


def spread_sample(total: int, size: int) -> NDArray[np.intp]:
    """One position from each of `size` equal stretches. A fixed step could fall in with the period of a table."""
    if total <= size:
        return np.arange(total)
    edges = np.arange(size + 1) * total // size
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])

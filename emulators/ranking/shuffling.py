"""How much worse a model predicts when one input at a time is shuffled among the rows."""

from collections.abc import Callable

import numpy as np


def rise_in_error(
    predict: Callable[[np.ndarray], np.ndarray], x: np.ndarray, y: np.ndarray, repeats: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The predictions of `y` (rows, columns) at `x`, and the rise (inputs, columns) in their summed squared errors.

    Each input is shuffled `repeats` times, so that no row keeps its own value. With no repeats, the rise is 0.
    """
    base = predict(x).reshape(y.shape)
    rises = np.zeros((x.shape[1], y.shape[1]))
    if not repeats:
        return base, rises
    random = np.random.default_rng(seed)
    donors = np.empty((repeats, len(x)), np.intp)
    for donor in donors:
        cycle = random.permutation(len(x))
        donor[cycle] = np.roll(cycle, 1)
    copies, errors = np.tile(x, (repeats, 1)), np.square(base - y)
    for i, column in enumerate(x.T):
        copies[:, i] = column[donors.ravel()]
        shuffled = np.square(predict(copies).reshape(repeats, *y.shape) - y)
        rises[i] = np.nansum(shuffled - errors, axis=(0, 1)) / repeats
        copies[:, i] = np.tile(column, repeats)
    return base, rises

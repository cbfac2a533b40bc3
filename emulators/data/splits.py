"""Dividing runs into folds."""

import numpy as np
from numpy.typing import NDArray

from emulators.data.checks import first_with_same_inputs
from emulators.data.table import Floats
from emulators.errors import check_count


def assign_folds(x: Floats, folds: int, *, shuffle: bool, seed: int) -> NDArray[np.intp]:
    """Each run's fold. Repeats share one, so that no run is predicted from its twin.

    Unshuffled, a run's fold is its position modulo `folds`.
    """
    distinct, position = np.unique(first_with_same_inputs(x), return_inverse=True)
    folds = check_count("folds", folds, 2, len(distinct))
    if shuffle:
        position = np.random.default_rng(check_count("seed", seed, 0)).permutation(len(distinct))[position]
    return position % folds

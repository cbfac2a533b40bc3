"""A field's mask, its gaps, and the one number for each run by which the checks judge it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from emulators.data.fields import Field
from emulators.data.table import Floats


class Screened(NamedTuple):
    field: Field
    values: Floats
    """(runs, unmasked cells)."""
    departure: Floats
    """Each run's root mean square distance from the median field: NaN if it has no field, infinite if a cell is."""
    gaps: np.ndarray
    """How many of the unmasked cells each run lacks."""


def screen(field: Field, values: Floats) -> Screened:
    """Mask the cells that most runs lack. Then take the field as missing in runs that lack most of the rest."""
    present = ~np.isnan(values)
    ran = present[present.any(axis=1)]
    share = ran.mean(axis=0) if len(ran) else np.ones(len(field))
    kept = share >= 0.5
    if not kept.any():
        kept = share > 0
    if not kept.all():
        grid = field.grid.to_numpy().copy()
        grid.flat[field.cells[~kept]] = np.nan
        field = replace(field, grid=field.grid.copy(data=grid), sparse=int((share[~kept] > 0).sum()))
        values, present = values[:, kept], present[:, kept]
    gaps = len(field) - present.sum(axis=1)
    if (lost := gaps > len(field) / 2).any():
        values = np.where(lost[:, None], np.nan, values)
    # NaN sorts last. NumPy's nanmedian would loop over the cells in Python.
    count = np.maximum(present[~lost].sum(axis=0), 1)
    median = np.sort(values, axis=0)[(count - 1) // 2, np.arange(len(field))]
    with np.errstate(all="ignore"):
        distance = np.abs(values - np.where(np.isfinite(median), median, 0))
        reach = np.fmax.reduce(distance, axis=1)
        # Measured in each run's largest distance, so that no units overflow when squared.
        distance /= np.where(np.isfinite(reach) & (reach > 0), reach, 1)[:, None]
        departure = reach * np.sqrt(np.nansum(distance**2, axis=1) / (len(field) - gaps))
    return Screened(field, values, departure, gaps)

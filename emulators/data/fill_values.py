"""Fill values: the numbers, such as -9999, that by convention stand for a missing one."""

import numpy as np

from emulators.core.types import Floats, Mask

FILL_VALUES = (*(part - 10**n for n in range(2, 7) for part in (1, 0.1, 0.01)), -32767, -32768)
"""-99, -99.9, -99.99, -999 and so on."""
HUGE_FILL_VALUES = (1e20, 1e30, 1e35, 1e36, 9.96921e36)


def is_fill_code(values: Floats) -> Mask:
    """Which values are among the conventional codes, whatever stands beside them."""
    code = np.zeros(values.shape, dtype=bool)
    suspect = (values <= max(FILL_VALUES)) | (values > 1e19)
    found = values[suspect]
    is_code = np.zeros(len(found), dtype=bool)
    for fill in (*FILL_VALUES, *HUGE_FILL_VALUES):
        # The tolerances allow for float32 storage, and for 9.97e36 as people type it.
        tolerance = abs(fill) * (1e-3 if fill == HUGE_FILL_VALUES[-1] else 1e-7)
        is_code |= np.abs(np.abs(found) - abs(fill)) <= tolerance
    code[suspect] = is_code
    return code


def fills_in_rows(rows: Floats) -> Mask:
    """The fill values in a table with one quantity in each row, such as a value with its limits.

    A code is a real number where its row has another of its kind: -99 to -80, -99 to 99, or 1e18 to 1e20.
    """
    code = is_fill_code(rows)
    others = np.where(code | np.isinf(rows), np.nan, rows)[:, None, :]
    own = rows[:, :, None]
    alike = np.where(
        np.abs(own) > 1e19,
        np.abs(others) > np.abs(own) * 1e-6,
        (others < own / 2) | ((others == -own) & (own > -100)),
    )
    return code & ~alike.any(axis=2)

"""Running an artefact beside the emulator that it came from."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from emulators.emulator import Emulator
from emulators.errors import EmulatorError
from emulators.storage import probe_rows

TOLERANCES = {"float64": 1e-9, "float32": 1e-3}
"""As shares of each output's spread, which is its standard deviation over the training runs."""
MORE_ROWS = 29
SAFETY = 30
"""How many times the emulator's own rounding an artefact may be off by."""

Run = Callable[[np.ndarray], Sequence[np.ndarray]]
"""From rows to their mean and standard deviation."""


def checked_rows(emulator: Emulator) -> np.ndarray:
    """The checkpoint's probe rows, then others between the runs."""
    data, rng = emulator.training_data(), np.random.default_rng(0)
    first, second = data.x[rng.integers(len(data), size=(2, MORE_ROWS))]
    return np.vstack([probe_rows(data), first + rng.random(first.shape) * (second - first)])


def expected(emulator: Emulator, x: np.ndarray) -> np.ndarray:
    """(2, rows, columns): the mean and the standard deviation."""
    mean, variance = emulator.moments(emulator.tensor(x))
    return np.stack([mean.detach().cpu(), variance.detach().sqrt().cpu()])


def spreads(emulator: Emulator) -> np.ndarray:
    """Of each column. All the cells of a field have that of the one that varies most."""
    y = emulator.training_data().columns(emulator.outputs)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        spread = np.nan_to_num(np.nanstd(y - np.nanmin(y, axis=0), axis=0))
    for part in emulator.layout.slices.values():
        spread[part] = spread[part].max()
    return spread


def check(emulator: Emulator, run: Run, dtype: str) -> float:
    """Refuse an artefact that disagrees with the emulator. Returns its worst error, as a share of the spread."""
    rows, spread = checked_rows(emulator), spreads(emulator)
    x = rows.astype(dtype)
    wanted = expected(emulator, x)
    allowed = TOLERANCES[dtype] * spread + SAFETY * _own_rounding(emulator, rows[-MORE_ROWS:])
    allowed = allowed + 4 * np.finfo(dtype).eps * np.abs(wanted)
    worst = 0.0
    for count in (len(x), 1):
        found = np.stack(run(x[:count]))
        if found.shape != wanted[:, :count].shape or found.dtype != dtype:
            raise EmulatorError(
                f"For {count} rows of {dtype} the export gives {found.dtype} {found.shape[1:]}. It was not written."
            )
        with np.errstate(over="ignore", invalid="ignore"):
            error = np.where(found == wanted[:, :count].astype(dtype), 0, np.abs(found - wanted[:, :count]))
        if len(wrong := np.argwhere(~(error <= allowed[:, :count]))):
            at = tuple(wrong[0])
            raise EmulatorError(
                f"In {dtype} the export gives {found[at]:.12g} as the {('mean', 'sd')[at[0]]} of "
                f"{emulator.layout.names[at[2]]}, where Python gives {wanted[at]:.12g}. It was not written."
            )
        error = np.abs(np.nan_to_num(found - wanted[:, :count]))
        worst = max(worst, (error / np.where(spread > 0, spread, np.inf)).max())
    return float(worst)


def _own_rounding(emulator: Emulator, rows: np.ndarray) -> np.ndarray:
    """(2, 1, columns): how far the last bits of the inputs move the prediction. A noiseless GP magnifies them."""
    low, high = emulator.training_data().extent
    nudged = np.nextafter(rows + 2**-51 * (high - low), np.inf)
    return np.abs(expected(emulator, nudged) - expected(emulator, rows)).max(axis=1, keepdims=True)

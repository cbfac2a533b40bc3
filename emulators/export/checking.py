"""The check of an export: its predictions against Python's, in each precision."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from emulators.checkpoint.storage import probe_rows
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, listing

TOLERANCES = {"float64": 1e-9, "float32": 1e-3}
"""As shares of each output's spread, which is its standard deviation over the training runs."""
MORE_ROWS = 29
SAFETY = 10
"""An artefact that misses a tolerance by more than this many times the emulator's own rounding is at fault."""

Artefact = Callable[[np.ndarray], Sequence[np.ndarray]]
"""A loaded export: a function from rows to their mean and standard deviation."""


class CheckNotRun(Exception):
    """The compiler or runtime that would run an artefact is missing. The message says which."""


def check(emulator: Emulator, run: Artefact, dtypes: Sequence[str]) -> tuple[dict[str, float], str, list[str]]:
    """Each precision's worst error as a share of the spread, a sentence on them, and one for each missed tolerance.

    An error that rounding cannot explain raises an `EmulatorError`.
    """
    by_column = {dtype: _errors(emulator, run, dtype) for dtype in dtypes}
    errors = {dtype: float(error.max()) for dtype, error in by_column.items()}
    found = " and ".join(f"{error:.0e} in {dtype}" for dtype, error in errors.items())
    agreement = f"The worst difference from Python, as a share of an output's spread, is {found}."
    misses = [
        f"In {dtype} the export misses the tolerance of {TOLERANCES[dtype]:g} of the spread for {listing(names)}, "
        f"with a difference of {errors[dtype]:.1e}. The emulator's own rounding is about as large."
        for dtype, error in by_column.items()
        if (names := _outputs_with(emulator, error > TOLERANCES[dtype]))
    ]
    return errors, f"Checked on the probe rows. {agreement}", misses


def checked_rows(emulator: Emulator) -> np.ndarray:
    """The checkpoint's probe rows, then others between the runs."""
    data = emulator.typical_runs
    rng = np.random.default_rng(0)
    first, second = data.x[rng.integers(len(data), size=(2, MORE_ROWS))]
    return np.vstack([probe_rows(data), data.space.between(first, second, rng.random(first.shape))])


def expected(emulator: Emulator, x: np.ndarray) -> np.ndarray:
    """(2, rows, columns): the mean and the standard deviation."""
    mean, variance = emulator.moments(emulator.tensor(x))
    return np.stack([mean.detach().cpu(), variance.detach().sqrt().cpu()])


def spreads(emulator: Emulator) -> np.ndarray:
    """Each column's sd over the runs. All the cells of a field have that of the one that varies most."""
    y = emulator.typical_runs.columns(emulator.outputs)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        spread = np.nan_to_num(np.nanstd(y - np.nanmin(y, axis=0), axis=0))
    for part in emulator.layout.slices.values():
        spread[part] = spread[part].max()
    return spread


def _outputs_with(emulator: Emulator, columns: np.ndarray) -> list[str]:
    """The outputs that have any of the marked columns."""
    return [name for name, part in emulator.layout.slices.items() if columns[part].any()]


def refuse_overflow(emulator: Emulator) -> None:
    if names := _outputs_with(emulator, ~np.isfinite(expected(emulator, checked_rows(emulator))).all(axis=(0, 1))):
        raise EmulatorError(
            f"Python's own mean or variance of {listing(names)} is not finite between the runs, so there is nothing "
            "to export. Fit again in other units, or with another transform."
        )


def beyond_float32(emulator: Emulator) -> str:
    """Names the outputs that float32 cannot hold to its tolerance, and the inputs that it can hardly tell apart."""
    narrow = np.finfo(np.float32)
    low, high = emulator.typical_runs.extent
    size = np.abs(expected(emulator, checked_rows(emulator))).max(axis=(0, 1))

    def lost(size: np.ndarray, spread: np.ndarray) -> np.ndarray:
        step = np.maximum(float(narrow.eps) / 2 * size, float(narrow.smallest_subnormal))
        return (size > narrow.max) | ((spread > 1e-14 * size) & (step > TOLERANCES["float32"] * spread))

    inputs = lost(np.maximum(-low, high), high - low)
    columns = lost(size, spreads(emulator))
    names = [name for name, is_lost in zip(emulator.inputs, inputs, strict=True) if is_lost]
    names += _outputs_with(emulator, columns)
    return f"Float32 cannot hold {listing(names)} to a thousandth of the spread." if names else ""


def _errors(emulator: Emulator, run: Artefact, dtype: str) -> np.ndarray:
    """Each column's worst error, as a share of its spread. What rounding cannot explain is refused."""
    rows, spread = checked_rows(emulator), spreads(emulator)
    x = rows.astype(dtype)
    wanted = expected(emulator, x)
    allowed = TOLERANCES[dtype] * spread + SAFETY * _own_rounding(emulator, rows[-MORE_ROWS:])
    allowed = allowed + 4 * np.finfo(dtype).eps * np.abs(wanted)
    worst = np.zeros_like(spread)
    for count in (len(x), 1):
        found = np.stack(run(x[:count]))
        if found.shape != wanted[:, :count].shape or found.dtype != dtype:
            raise EmulatorError(
                f"For {count} rows of {dtype} the export gives {found.dtype} {found.shape[1:]}. It was not written."
            )
        error = np.abs(found - wanted[:, :count])
        if len(wrong := np.argwhere(~(error <= allowed[:, :count]))):
            at = tuple(wrong[0])
            raise EmulatorError(
                f"In {dtype} the export gives {found[at]:.12g} as the {('mean', 'sd')[at[0]]} of "
                f"{emulator.layout.names[at[2]]}, where Python gives {wanted[at]:.12g}. It was not written."
            )
        worst = np.maximum(worst, error.max(axis=(0, 1)))
    return worst / np.where(spread > 0, spread, np.inf)


def _own_rounding(emulator: Emulator, rows: np.ndarray) -> np.ndarray:
    """(2, 1, columns): how far the last bits of the inputs move the prediction. A noiseless GP magnifies them."""
    low, high = emulator.typical_runs.extent
    nudged = np.nextafter(rows + 2**-51 * (high - low), np.inf)
    return np.abs(expected(emulator, nudged) - expected(emulator, rows)).max(axis=1, keepdims=True)

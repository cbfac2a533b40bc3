"""Regular latitude-longitude grids: the resolution that cells' centres show, and the axes and bounds that follow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from emulators.core.types import Floats, Ints
from emulators.data.grids.places import NEAR
from emulators.errors import EmulatorError, check_number

EARTH_RADIUS = 6_371_000.0
"""In metres."""
FEWEST_NEIGHBOURS, ENOUGH_NEIGHBOURS = 5, 20
"""Pairs of cells that are one step apart. Between these, it takes a pair for every two cells to show a resolution."""
FINEST_SHARE = 40
"""Cells are tried as a sample of a grid that is up to this many times finer."""

Resolution = float | Sequence[float]
"""In degrees: one number, or that of latitude and that of longitude."""
Steps = tuple[float, float]
"""A cell's height and width in degrees. One that is not known is 0."""


class Axis(NamedTuple):
    """The latitudes or longitudes of cells, and their bounds (cells, 2) if those are known."""

    centres: Floats
    bounds: Floats | None = None

    def with_width(self, step: float, limit: float = np.inf) -> "Axis":
        """With bounds half a step to each side, in the axis's direction, and within ±`limit`. A step of 0 adds none."""
        if not step:
            return self
        half = np.copysign(step / 2, self.centres[-1] - self.centres[0])
        return self._replace(bounds=(self.centres[:, None] + [-half, half]).round(8).clip(-limit, limit))


def checked_resolution(resolution: Resolution | None) -> Steps | None:
    """The user's resolution, as a height and a width."""
    if resolution is None:
        return None
    pair: list[Any] = list(resolution) if isinstance(resolution, list | tuple) else [resolution] * 2
    if len(pair) != 2:
        raise EmulatorError(f"resolution is a cell's size in degrees, or [lat, lon], not {resolution!r}.")
    for step in pair:
        check_number("resolution", step, 1e-4, 180)
    return pair[0], pair[1]


def shown_resolution(lat: Floats, lon: Floats) -> Steps | None:
    """That of the regular grid on which these cells touch one another. Scattered cells lie on many, and show none."""
    (height, row), (width, column) = _closest_step(lat), _closest_step(lon)
    if row is None or column is None:
        return None
    stride = column.max() + 2
    place = row * stride + column
    pairs = [int(np.isin(place + offset, place).sum()) for offset, step in ((stride, height), (1, width)) if step]
    enough = sum(pairs) >= np.clip(len(place) / 2, FEWEST_NEIGHBOURS, ENOUGH_NEIGHBOURS)
    return (height, width) if enough and all(pairs) else None


def even_step(centres: Floats) -> float:
    """The step of a map's own axis, or 0 if it is uneven, too short to tell, or thinned out from a finer one."""
    step, places = _closest_step(centres)
    return step if places is not None and len(centres) > 2 and (np.abs(np.diff(places)) == 1).all() else 0.0


def filled_axis(values: Floats, step: float, most: int) -> tuple[Floats, Ints] | None:
    """Up to `most` centres, `step` apart, that include these values; and where each value is. None if none do."""
    places = _places(values, step)
    if places is None or places.max() >= most:
        return None
    centres = (values.min() + step * np.arange(places.max() + 1)).round(8)
    centres[places] = values
    return centres, places


def square_metres(lat: Floats, steps: Steps) -> Floats:
    """The areas of cells of this size at these latitudes."""
    south, north = (np.deg2rad((lat + side * steps[0] / 2).clip(-90, 90)) for side in (-1, 1))
    return EARTH_RADIUS**2 * np.deg2rad(steps[1]) * (np.sin(north) - np.sin(south))


def _closest_step(values: Floats) -> tuple[float, Ints | None]:
    """The step between the closest values, and each value's count of such steps, if that can be a cell's size."""
    distinct = np.unique(values)
    if not len(gaps := np.diff(distinct)):
        return 0.0, np.zeros(len(values), dtype=np.int64)
    # Printed coordinates are rounded, so the step is measured over the whole span.
    step = np.ptp(distinct) / np.rint(gaps / gaps[gaps < 1.3 * gaps.min()].mean()).sum()
    return step, None if _is_thinned(distinct[0], step) else _places(values, step)


def _places(values: Floats, step: float) -> Ints | None:
    if not step:
        return np.zeros(len(values), dtype=np.int64)
    places = np.rint((values - values.min()) / step)
    off = np.abs(values.min() + places * step - values).max()
    return places.astype(np.int64) if off <= min(2 * NEAR, 0.1 * step) else None


def _is_thinned(centre: float, step: float) -> bool:
    """Whether this is a centre of finer cells, and not of cells of this size: 10.25 with a step of 2, or of 1."""
    halves = 2 * centre / step * np.arange(1, FINEST_SHARE + 1)
    whole = np.abs(halves - np.rint(halves)) < 1e-6
    return bool(abs(halves[0] - round(halves[0])) * step > 4 * NEAR and (whole & (np.rint(halves) % 2 == 1)).any())

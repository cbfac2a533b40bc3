"""Counting the rows that do not join, and saying why when none does."""

from collections.abc import Iterable

import numpy as np

from emulators.data.ensemble import Finding
from emulators.errors import listing
from emulators.grids.catalogue import Layer, layer_label
from emulators.grids.parts import Keys, Part
from emulators.grids.places import Places, row_names

MOST_NAMED = 8


class Losses:
    """For each reason, a count and the first few rows."""

    def __init__(self) -> None:
        self._named: dict[tuple[str, bool], list[Finding]] = {}

    def add(self, reason: str, keys: Keys, scenario: str, count: int | None = None) -> None:
        """`keys` may be only the first of `count` rows."""
        count = len(keys.cell) if count is None else count
        names = row_names(*keys.take(np.arange(min(len(keys.cell), MOST_NAMED))), scenario).tolist() or ["some"]
        found = [Finding(name, reason, "", True) for name in names[:count]]
        self.extend([*found[:-1], found[-1]._replace(rows=count - len(found) + 1)] if count else [])

    def extend(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            named = self._named.setdefault((finding.reason, finding.left_out), [])
            if len(named) < MOST_NAMED:
                named.append(finding)
            else:
                named[-1] = named[-1]._replace(rows=named[-1].rows + finding.rows)

    def add_partial_years(self, part: Part) -> None:
        for year in part.partial_years:
            reason = f"in a year that {part.origin.label} has only part of"
            self.extend([Finding(str(year), reason, "", True, int(part.filled(next(iter(part.units))).sum()))])

    @property
    def findings(self) -> list[Finding]:
        return [finding for named in self._named.values() for finding in named]


def why_apart(lead: Part, layer: Layer) -> str:
    """Why no row of `lead` is in `layer`."""
    ours, theirs = lead.origin.label, layer_label(layer)
    start = f"No row of {ours} joins {theirs}"
    if lead.years is not None and layer[0].years is not None:
        years = np.concatenate([part.years for part in layer if part.years is not None])
        if not np.isin(lead.years, years).any():
            return f"{start}: its years are {_span(lead.years)}, and those of the other are {_span(years)}."
    own, other = lead.places, layer[0].places
    if own is None or other is None or any((part.cells_of(own) >= 0).any() for part in layer):
        return f"{start}: they share cells and years, but no cell in the same year."
    if own.lon is None or own.lat is None or other.lon is None or other.lat is None:
        names = [() if one.names is None else one.names[:4] for one in (own, other)]
        return f"{start}: its cells have names such as {listing(names[0])}, and the other's {listing(names[1])}."
    some = own.take(np.flatnonzero(own.ids >= 0)[:1000])
    if (other.find(Places(ours, some.lat, some.lon)) >= 0).mean() > 0.5:
        return f"{start}, but they would with lon and lat exchanged. One of them has the two the wrong way round."
    distance, nearest = other.nearest(some)
    best = np.array([distance[:, 0].argmin()])
    return (
        f"{start}: they share no cell. The nearest are {some.take(best).words()[0]} and "
        f"{other.take(nearest[best]).words()[0]}, {distance[best[0], 0]:.3g}° apart. Nothing is interpolated. "
        "Put both on one grid, and check that both give the centres of the cells."
    )


def _span(years: np.ndarray) -> str:
    return f"{years.min()} to {years.max()}"

"""Area weights of gridded rows: from their cells' coordinates, or from a table or map of areas."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pandas as pd

from emulators.core.types import Floats
from emulators.data.areas import cell_areas
from emulators.data.checks import fills_as_nan
from emulators.data.ensemble import Ensemble
from emulators.data.grids.lattice import Resolution, checked_resolution, square_metres
from emulators.data.grids.parts import Keys, Wanted
from emulators.data.grids.places import Places
from emulators.data.grids.sources import GridSource, open_sources
from emulators.errors import DataError, EmulatorError, counted, listing


class CellWeights(NamedTuple):
    """A weight for each cell, and what kind it is."""

    values: Floats
    name: str = ""
    """Empty if all cells count the same."""
    units: str | None = None
    """None if the weights are only relative, so that no total can be made from them."""


def cell_weights(
    data: Ensemble, weights: GridSource | None = None, resolution: Resolution | None = None
) -> CellWeights:
    """For the cells of these rows, as they first come. `grid_scores` describes the options."""
    first = ~pd.Index(data.labels["cell"]).duplicated()
    cells = {name: values[first] for name, values in data.labels.items()}
    size, by_area = checked_resolution(resolution), isinstance(weights, str) and weights == "area"
    if size and not by_area:
        raise EmulatorError("resolution gives the cells' areas, so it needs weights=area.")
    if weights is None:
        return CellWeights(np.ones(len(cells["cell"])))
    if not by_area:
        return _looked_up(cells, weights)
    if "lat" not in cells:
        raise DataError("Area weights need lon and lat, and these cells have only names. Give a table of their areas.")
    if size:
        return CellWeights(square_metres(cells["lat"], size), "area", "m2")
    return CellWeights(cell_areas(cells["lat"], cells["lon"]), "area")


def _looked_up(cells: dict[str, np.ndarray], source: GridSource) -> CellWeights:
    with ExitStack() as stack:
        parts = [part for opened in open_sources(source, stack) for part in opened.parts()]
        part, names = parts[0], [name for part in parts for name in part.units]
        label = part.origin.label
        if len(names) != 1 or part.places is None or part.years is not None:
            raise DataError(f"Weights are one variable over cells, with no years, but {label} has {listing(names)}.")
        if "lat" in cells and part.places.lat is not None:
            at = part.locate(Keys(Places("", cells["lon"], cells["lat"]), np.arange(len(cells["cell"])), None))
        else:
            cell = pd.Index(part.places.ids).get_indexer(cells["cell"])
            at = np.where(cell < 0, -1, part.locate(Keys(part.places, cell, None)))
        values = np.full(len(at), np.nan)
        values[at >= 0] = part.read([Wanted(names[0])], at[at >= 0])[0]
    values = fills_as_nan(values)
    if bad := int((~((values >= 0) & np.isfinite(values))).sum()):
        raise DataError(f"{label} has no weight, or a negative one, for {counted(bad, 'cell')} of the {len(at):,}.")
    return CellWeights(values, names[0], part.units[names[0]])

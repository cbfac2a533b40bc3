"""Cell areas, for the weights of a spatial mean: as a file states them, or else from the geometry of its grid."""


import numpy as np
from numpy.typing import ArrayLike

from emulators.core.types import Floats

LONGEST_STEP = 3
"""A step along an axis that is more than this many times its neighbour is a gap in the grid, and no cell's width."""
FULLEST_MESH = 0.05
"""Points that fill more than this share of the crossings of their latitudes and longitudes lie between meridians."""


def cell_areas(lat: ArrayLike, lon: ArrayLike) -> Floats:
    """Relative areas of cells, from their centres alone.

    Args:
        lat: The centres' latitudes in degrees, over (y, x) or along a list of points. NaN where there is no cell.
        lon: Their longitudes, of the same shape.

    Returns:
        An area for each cell, in no particular unit, and 0 where there is none.
    """
    north, east = np.broadcast_arrays(np.asarray(lat, float), np.asarray(lon, float))
    known = (np.abs(north) <= 90) & np.isfinite(east)
    north, east = np.where(known, north, np.nan), np.where(known, east, np.nan)
    areas = np.zeros(north.shape)
    if north.ndim != 2 or 1 in north.shape:
        areas[known] = _listed(north[known], east[known])
    elif (axes := _axes(north, east)) is not None:
        areas = _rectilinear(*axes)
    elif (axes := _axes(north.T, east.T)) is not None:
        areas = _rectilinear(*axes).T
    else:
        areas = _curvilinear(north, east)
    # A cell beside a hole in the coordinates has no size of its own, nor has any cell of an idealised run.
    sized = areas > 0
    return np.where(sized, areas, np.median(areas[sized]) if sized.any() else 1.0) * known


def _axes(lat: Floats, lon: Floats) -> tuple[Floats, Floats] | None:
    """The latitude of each row and the longitude of each column, if they have one each."""
    rows, columns = np.fmax.reduce(lat, axis=1), np.fmax.reduce(lon, axis=0)
    return None if (abs(lat - rows[:, None]) > 1e-4).any() or (abs(lon - columns) > 1e-4).any() else (rows, columns)


def _rectilinear(lat: Floats, lon: Floats) -> Floats:
    south, north = (np.deg2rad(edge.clip(-90, 90)) for edge in _edges(lat))
    west, east = _edges(lon)
    return np.outer(np.sin(north) - np.sin(south), east - west)


def _edges(centres: Floats) -> tuple[Floats, Floats]:
    """Halfway to each neighbour. At an end, or beside a gap, a cell reaches as far as it does on its other side."""
    order = np.argsort(centres)
    steps = np.diff(centres[order], prepend=np.nan, append=np.nan)
    sides = np.stack([steps[:-1], steps[1:]])
    shorter = np.fmin(*sides)
    below, above = np.where(sides <= LONGEST_STEP * shorter, sides, shorter)[:, np.argsort(order)] / 2
    return centres - below, centres + above


def _curvilinear(lat: Floats, lon: Floats) -> Floats:
    """The Jacobian of the map from positions in the array to the sphere."""
    down, across = np.gradient(_unit_vectors(lat, lon), axis=(0, 1))
    return np.linalg.norm(np.cross(down, across), axis=-1)


def _listed(lat: Floats, lon: Floats) -> Floats:
    """Cells between meridians narrow towards the poles. Those of a mesh, or a projected grid, are about equal."""
    crossings = len(np.unique(lat.round(4))) * len(np.unique(lon.round(4)))
    if len(lat) < FULLEST_MESH * crossings:
        from scipy.spatial import KDTree

        points = _unit_vectors(lat, lon)
        nearest, third = KDTree(points).query(points[:: -(-len(lat) // 1000)], k=[2, 4])[0].T
        # In a scattered sample of cells, or along a transect, the third nearest is about twice as far as the first.
        if np.mean(third < 1.3 * nearest) > 0.5:
            return np.ones(len(lat))
    return np.cos(np.deg2rad(lat))


def _unit_vectors(lat: Floats, lon: Floats) -> Floats:
    north, east = np.deg2rad(lat), np.deg2rad(lon)
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], axis=-1)

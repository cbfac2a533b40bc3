"""Cell areas, for the weights of a spatial mean: as a file states them, or else from the geometry of its grid."""

import re
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from emulators.core.types import Floats, Ints
from emulators.data.coordinates import (
    Variables,
    in_degrees,
    latitude_and_longitude,
    shared_along,
    time_variables,
)
from emulators.data.time_bounds import find_bounds

LONGEST_STEP = 3
"""A step along an axis that is more than this many times its neighbour is a gap in the grid, and no cell's width."""
FULLEST_MESH = 0.05
"""Points that fill more than this share of the crossings of their latitudes and longitudes lie between meridians."""

AREAS = ("area", "cell_area", "grid_area", "areacella", "areacell", "area2d")
"""What models call their cells' areas, in any case."""
_SQUARED = re.compile(r"|(k?m|met(er|re)s?|rad(ians?)?)\W*[2²]|sr|steradians?|ha|hectares?|square .*", re.IGNORECASE)
_MAP_FACTORS = (("MAPFAC_MX", "MAPFAC_MY"), ("MAPFAC_M", "MAPFAC_M"))
"""WRF's cells are DX by DY, divided by these."""


class Geometry(NamedTuple):
    """A file's variables at one time, from which the areas of its cells follow."""

    variables: Variables
    read: Callable[[str], xr.Variable]
    """A variable's values, with no dimension of time."""
    plane: tuple[Hashable, ...]
    """The horizontal dimensions."""
    lat: str | None
    lon: str | None

    def weights(self, name: Hashable) -> xr.Variable:
        """The area that each of a variable's values stands for, in no particular unit.

        It is over the plane, or else over the variable's list of gathered points.
        """
        areas = self.stated(name)
        areas = self._from_coordinates() if areas is None else areas
        areas = areas.set_dims(self._sizes | dict(areas.sizes)).transpose(*self.plane)
        if gathered := self.gathered(name):
            areas = xr.Variable(gathered[0], areas.to_numpy()[gathered[1]])
        # CLM's patches, columns and land units each take a share of their cell.
        for share in (key for key in self.variables if str(key).endswith("1d_wtgcell")):
            areas = areas * self.read(share) if areas.dims[0] in self.variables[share].dims else areas
        return areas.fillna(0).clip(min=0)

    def stated(self, name: Hashable) -> xr.Variable | None:
        """The cells' areas if the file gives them, and only their land if the variable is a mean over that."""
        own = self.variables[name]
        attrs = {**getattr(own, "encoding", {}), **own.attrs}
        flat = {str(key): other for key, other in self.variables.items() if {*self.plane} <= {*other.dims}}
        flat.pop(str(name), None)
        kinds = {key: str(other.attrs.get("standard_name")) for key, other in flat.items()}
        measures = re.findall(r"area\s*:\s*(\S+)", str(attrs.get("cell_measures")))
        usual = [key for key in flat if kinds[key] == "cell_area" or key.casefold() in AREAS]
        areas = self._first(
            [*measures, *(key for key in usual if _SQUARED.fullmatch(flat[key].attrs.get("units", "")))]
        )
        for x, y in _MAP_FACTORS:
            if areas is None and (first := self._first([x])) is not None and (second := self._first([y])) is not None:
                areas = 1 / (first * second)
        # CLM's values are means over land, though it does not say so. CAM's, beside its LANDFRAC, are not.
        over_land = "where land" in str(attrs.get("cell_methods"))
        land = self._first(["landfrac", *(key for key in flat if over_land and kinds[key] == "land_area_fraction")])
        if land is None:
            return areas
        return (self._from_coordinates() if areas is None else areas) * land

    def gathered(self, name: Hashable) -> tuple[Hashable, tuple[Ints, ...]] | None:
        """A dimension of the variable that lists points of the plane, and their positions in it.

        CF calls that compression by gathering. CLM's vector output is of the same kind.
        """
        for dim in (dim for dim in self.variables[name].dims if dim not in self.plane):
            packed = str(self.variables[dim].attrs.get("compress")).split() if dim in self.variables else []
            if self.plane and sorted(packed) == sorted(map(str, self.plane)):
                at = np.unravel_index(self.read(str(dim)).to_numpy().astype(int), [self._sizes[key] for key in packed])
                return dim, tuple(at[packed.index(str(key))] for key in self.plane)
            for x in (
                key for key, own in self.variables.items() if str(key).endswith("1d_ixy") and own.dims[-1:] == (dim,)
            ):
                if self.plane and (y := x.replace("_ixy", "_jxy")) in self.variables:
                    return dim, tuple(self.read(key).to_numpy().astype(int) - 1 for key in (y, x)[-len(self.plane) :])
        return None

    @property
    def _sizes(self) -> dict[Hashable, int]:
        sizes = {dim: size for own in self.variables.values() for dim, size in zip(own.dims, own.shape, strict=True)}
        return {dim: sizes[dim] for dim in self.plane}

    def _first(self, names: list[str]) -> xr.Variable | None:
        """The first of these that has a value for each cell. A model leaves those that it does not use at 0."""
        found = (self.read(name).astype(float) for name in names if name in self.variables)
        return next((own for own in found if {*own.dims} == {*self.plane} and (own > 0).any()), None)

    def _degrees(self, name: Hashable, axis: str) -> xr.Variable:
        return in_degrees(self.read(str(name)), self.variables[axis].attrs).astype(float)

    def _from_coordinates(self) -> xr.Variable:
        if self.lat is None:
            return xr.Variable((), 1.0)
        lat = self._degrees(self.lat, self.lat)
        lon = self._degrees(self.lon, self.lon) if self.lon else xr.Variable((), 0.0)
        corners = [
            self._degrees(found, name).transpose(*centres.dims, ...)
            if name and (found := find_bounds(self.variables, name))
            else None
            for name, centres in ((self.lat, lat), (self.lon, lon))
        ]
        if corners[0] is not None and corners[0].ndim == lat.ndim + 1:
            return _between_corners(corners[0], corners[1])
        sizes = self._sizes
        if lat.dims == (self.lat,) and not lon.ndim:  # Zonal means.
            return xr.Variable(lat.dims, cell_areas(lat.to_numpy()[:, None], [0, 1])[:, 0])
        return xr.Variable(self.plane, cell_areas(*(own.set_dims(sizes).transpose(*sizes) for own in (lat, lon))))


def area_weights(dataset: xr.Dataset, name: Hashable, runs: Hashable = None) -> xr.DataArray | None:
    """The area that each of a variable's values stands for, or None if it has no latitude in degrees.

    Args:
        dataset: With the variable's coordinates, and any areas, bounds or land fractions of its cells.
        name: The variable.
        runs: A dimension along which those must be the same.

    Returns:
        Relative areas, over the variable's horizontal dimensions; and over time as well if they move.
    """
    times = [*time_variables(dataset.variables, dataset.coords), "Time"]
    others = {key: own for key, own in dataset.variables.items() if key != name and {*own.dims} - {runs, *times}}

    def geometry(part: xr.Dataset, lat: str | None, lon: str | None) -> Geometry:
        def read(key: str) -> xr.Variable:
            return shared_along(part.variables[key], [runs, *times], repr(key)).compute()

        dims = dict.fromkeys(dim for key in (lat, lon) if key for dim in part.variables[key].dims)
        return Geometry(part.variables, read, tuple(dim for dim in dims if dim not in (runs, *times)), lat, lon)

    lat, lon = latitude_and_longitude(others)
    if not geometry(dataset, lat, lon).gathered(name):
        own = {key: other for key, other in others.items() if {*other.dims} <= {*dataset[name].dims}}
        lat, lon = latitude_and_longitude(own)
    if lat is None or (abs(dataset[lat]).where(abs(dataset[lat]) < 1e3) > 90.001).any():
        return None
    if time := next((dim for dim in times if dim in dataset[lat].dims and dataset[lat].diff(dim).any()), None):
        steps = (geometry(dataset.isel({time: i}), lat, lon) for i in range(dataset.sizes[time]))
        weights = xr.Variable.concat([step.weights(name) for step in steps], str(time))
    else:
        weights = geometry(dataset, lat, lon).weights(name)
    return xr.DataArray(weights, {dim: dataset[dim].variable for dim in weights.dims if dim in dataset.coords})


def _between_corners(lat: xr.Variable, lon: xr.Variable | None) -> xr.Variable:
    """From CF's bounds, which are last among their dimensions: two edges of each kind, or a polygon's corners."""
    if lon is not None and lat.shape[-1] > 2 and lat.shape == lon.shape:
        corners = _unit_vectors(lat.to_numpy(), lon.to_numpy())
        spokes = corners[..., 1:, :] - corners[..., :1, :]
        fan = np.nansum(np.cross(spokes[..., :-1, :], spokes[..., 1:, :]), axis=-2)
        return xr.Variable(lat.dims[:-1], np.linalg.norm(fan, axis=-1))
    heights = xr.Variable(lat.dims[:-1], np.ptp(np.sin(np.deg2rad(lat.to_numpy().clip(-90, 90))), axis=-1))
    if lon is None:
        return heights
    widths = np.ptp(lon.to_numpy(), axis=-1)
    return heights * xr.Variable(lon.dims[:-1], np.where((widths > 180) & (widths < 360), 360 - widths, widths))


def cell_areas(lat: ArrayLike, lon: ArrayLike) -> Floats:
    """Relative areas of cells, from their centres alone.

    Args:
        lat: The centres' latitudes in degrees, over (y, x) or along a list of points. NaN where there is no cell.
        lon: Their longitudes, of the same shape.

    Returns:
        An area for each cell, and 0 where there is none. On a regular grid it is the cosine of the latitude.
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
    sized, cosine = areas > 0, np.cos(np.deg2rad(north))
    inner = sized & (np.abs(north) < 90)
    if not inner.any():
        return 1.0 * known  # All the cells of an idealised run have one place.
    areas /= np.median(areas[inner] / cosine[inner])
    # Steps that differ only by the rounding of the coordinates are equal.
    if np.allclose(areas[inner], cosine[inner], rtol=0.005, atol=0):
        return np.nan_to_num(cosine)
    # A cell beside a hole in the coordinates has no size of its own.
    return np.where(sized, areas, np.median(areas[sized])) * known


def _axes(lat: Floats, lon: Floats) -> tuple[Floats, Floats] | None:
    """The latitude of each row and the longitude of each column, if they have one each."""
    rows, columns = np.fmax.reduce(lat, axis=1), np.fmax.reduce(lon, axis=0)
    return None if (abs(lat - rows[:, None]) > 1e-4).any() or (abs(lon - columns) > 1e-4).any() else (rows, columns)


def _rectilinear(lat: Floats, lon: Floats) -> Floats:
    onwards, placed = lon.copy(), np.isfinite(lon)
    onwards[placed] = np.unwrap(lon[placed], period=360)
    (south, north), (west, east) = np.deg2rad(np.clip(_edges(lat), -90, 90)), _edges(onwards)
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

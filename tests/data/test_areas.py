"""Cell areas on every layout, against the sphere's own geometry. All grids here are synthetic."""

import numpy as np
import pytest
import xarray as xr

import emulators as em
from emulators.data.areas import area_weights, cell_areas


def alike(found, wanted, rtol=1e-6):
    found, wanted = np.asarray(found), np.asarray(wanted)
    np.testing.assert_allclose(found / found.sum(), wanted / wanted.sum(), rtol=rtol)


def rotated(lat, lon, tilt=50):
    """The true coordinates of a grid whose equator is tilted north."""
    north, east, turn = np.deg2rad(lat), np.deg2rad(lon), np.deg2rad(tilt)
    x, y, z = np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)
    x, z = x * np.cos(turn) - z * np.sin(turn), x * np.sin(turn) + z * np.cos(turn)
    return np.rad2deg(np.arcsin(z)), np.rad2deg(np.arctan2(y, x))


def mesh(lat, lon):
    return np.meshgrid(np.array(lat, float), np.array(lon, float), indexing="ij")


@pytest.mark.parametrize("lon", [[0, 2, 4], [356, 358, 0, 2], [178, -180, -178], [0, 2, 100, 102]])
def test_a_regular_grid_has_the_cosine_of_its_latitude(lon):
    lat, lon = mesh([70, 60, 50, -10, -20], lon)
    np.testing.assert_allclose(cell_areas(lat, lon), np.cos(np.deg2rad(lat)))
    np.testing.assert_allclose(cell_areas(lat.T, lon.T), np.cos(np.deg2rad(lat.T)))


def test_polar_caps_and_gaussian_latitudes():
    lat, lon = mesh([-90, -60, -40, 0, 40, 60, 90], [0, 120, 240])
    assert cell_areas(lat, lon)[0].sum() / cell_areas(lat, lon).sum() == pytest.approx((1 - np.sin(np.deg2rad(75))) / 2)
    sines, weights = np.polynomial.legendre.leggauss(48)
    alike(cell_areas(*mesh(np.rad2deg(np.arcsin(sines)), [0, 180]))[1:-1, 0], weights[1:-1], 0.01)


def test_a_rotated_grid_has_the_areas_that_it_had_before_it_was_turned():
    lat, lon = mesh(np.arange(-45, 46), np.arange(-30, 31))
    alike(cell_areas(*rotated(lat, lon)), np.cos(np.deg2rad(lat)), 1e-3)


def test_lists_of_points():
    rng = np.random.default_rng(0)
    lat, lon = (own.ravel() for own in mesh(np.arange(-55.25, 80, 0.5), np.arange(0.25, 360, 0.5)))
    for some in (slice(None), rng.choice(len(lat), 4), rng.choice(len(lat), 400), np.arange(200) * 721):
        alike(cell_areas(lat[some], lon[some]), np.cos(np.deg2rad(lat[some])))
    # A Fibonacci lattice shares the sphere equally, and so nearly do the land points of a small projected grid.
    index = np.arange(2000) + 0.5
    assert np.ptp(cell_areas(np.rad2deg(np.arcsin(1 - index / 1000)), index * 137.507764 % 360)) == 0
    lat, lon = rotated(*mesh(np.arange(-5, 5, 0.1), np.arange(-5, 5, 0.1)))
    land = rng.random(lat.shape) < 0.8
    assert np.ptp(cell_areas(lat[land], lon[land])) == 0


def test_cells_with_no_place_have_no_area():
    lat, lon = mesh([0, 30, 60], [0, 10, 20])
    lat[1, 1] = lon[1, 1] = np.nan
    np.testing.assert_allclose(cell_areas(lat, lon), np.nan_to_num(np.cos(np.deg2rad(lat))))
    assert (cell_areas(np.zeros((3, 3)), np.zeros((3, 3))) == 1).all()


EDGES, MERIDIANS = np.array([0.0, 5, 40, 50, 90]), np.array([-20.0, 10, 20])
EXACT = np.outer(np.diff(np.sin(np.deg2rad(EDGES))), np.diff(MERIDIANS))


def stretched():
    coords = {
        "j": ("j", (EDGES[1:] + EDGES[:-1]) / 2, {"units": "degree_N", "bounds": "j_edges"}),
        "i": ("i", [355.0, 15], {"standard_name": "longitude", "bounds": "i_edges"}),
    }
    bounds = {"j_edges": (("j", "nv"), np.c_[EDGES[:-1], EDGES[1:]]), "i_edges": (("i", "nv"), [[340.0, 10], [10, 20]])}
    return xr.Dataset({"y": (("j", "i"), np.arange(8.0).reshape(4, 2)), **bounds}, coords)


def test_what_a_file_states_comes_before_the_centres():
    grid, given = stretched(), xr.DataArray(np.arange(1.0, 9).reshape(4, 2), dims=("j", "i"))
    alike(area_weights(grid, "y"), EXACT)
    alike(area_weights(grid.assign(area=given.assign_attrs(units="km^2")), "y"), given)
    alike(area_weights(grid.assign(area=given.assign_attrs(units="m2 m-2")), "y"), EXACT)
    grid = grid.assign(size=given.T, sftlf=(100 / given).assign_attrs(standard_name="land_area_fraction"))
    grid["y"].attrs["cell_measures"] = "area: size"
    alike(area_weights(grid, "y"), given)
    grid["y"].attrs["cell_methods"] = "area: mean where land time: mean"
    alike(area_weights(grid, "y"), np.ones((4, 2)))


def test_a_mesh_in_radians_with_the_corners_of_its_cells():
    lat, lon = np.array([0.0, 60, 30]), np.array([0.0, 179.5, 90])
    half = np.array([[0.5], [1], [2]])
    corners = {"clat": lat[:, None] + half * [-1, -1, 1, 1], "clon": lon[:, None] + half * [-1, 1, 1, -1]}
    grid = xr.Dataset({"y": ("cell", np.zeros(3))})
    for name, centres, standard in (("clat", lat, "latitude"), ("clon", lon, "longitude")):
        grid[f"{name}_vertices"] = ("cell", "nv"), np.deg2rad(corners[name])
        attrs = {"standard_name": standard, "units": "radian", "bounds": f"{name}_vertices"}
        grid[name] = "cell", np.deg2rad(centres), attrs
    alike(area_weights(grid, "y"), np.cos(np.deg2rad(lat)) * half[:, 0] ** 2, 2e-3)


def test_fields_and_their_derived_means_go_by_area():
    a = xr.DataArray(np.linspace(1, 2, 10), dims="member")
    grid = stretched()
    runs = grid.assign(a=a, y=a * grid["y"], j_edges=grid["j_edges"].expand_dims(member=10))
    data = em.read(runs, "a", "y", weights="area")
    alike(data.fields["y"].grid, EXACT)

    lat, lon = mesh([0, 30, 60], [0, 10])
    points = {"latitude": (("y", "x"), lat.reshape(1, -1)), "longitude": (("y", "x"), lon.reshape(1, -1))}
    runs = xr.Dataset({"a": a, "t": a * xr.DataArray(lat.reshape(1, -1), dims=("y", "x")), **points})
    means = {"area": {"t": {"mean": "all"}}, "plain": {"t": {"mean": "all", "weights": "equal"}}}
    found = em.derive(em.fit(em.read(runs, "a", "t"), "bayesian_ridge"), means).predict({"a": [1.0]}).mean
    assert found["area"].item() == pytest.approx(np.average(lat, weights=np.cos(np.deg2rad(lat))), rel=1e-5)
    assert found["plain"].item() == pytest.approx(30, rel=1e-5)


def test_an_area_that_differs_between_runs_is_no_weight():
    a = xr.DataArray([1.0, 2, 3], dims="member")
    grid = stretched()
    with pytest.raises(em.DataError, match="'area' changes along 'member'"):
        em.read(grid.assign(a=a, y=a * grid["y"], area=a * (1 + grid["y"])), "a", "y", weights="area")

"""History files as CLM, JULES, WRF and CF lay them out. The values are synthetic, with exact means."""

from pathlib import Path

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import emulators as em

DESIGN = pd.DataFrame({"member": ["r1", "r2", "r3"], "a": [0.1, 0.5, 0.9]})
LAT, LON = np.array([0.0, 30, 60]), np.array([0.0, 10, 350, 340])
NORTH, EAST = np.meshgrid(LAT, LON, indexing="ij")
VALUES = NORTH + np.arange(4)
COSINE = np.cos(np.deg2rad(NORTH))
EVERYWHERE = {"all": {"lat": [-90, 90]}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def collect(runs, names, **options):
    """The first run's values. Each run is one Dataset, or a list of its files."""
    first = names if isinstance(names, str) else names[0]
    for i, member in enumerate(DESIGN.member):
        run = runs(i) if callable(runs) else runs
        for part, file in enumerate(run if isinstance(run, list) else [run]):
            file.assign({first: file[first].copy(data=file[first] + i)}).to_netcdf(f"{member}_{part}.nc")
    data = em.collect("{member}_*.nc", DESIGN, names, **options)
    return data.layout.fold(data.y, ["member"]).isel(member=0)


LAND = np.array([[1, 0.1, np.nan, 1], [0.5, 1, 1, np.nan], [1, 0.2, 1, 0.7]])


def clm():
    """With a grid of cells, and two patches in each that has land."""
    y, x = (np.repeat(at, 2) for at in np.nonzero(LAND > 0))
    shares, plane = np.tile([0.25, 0.75], len(x) // 2), ("lat", "lon")
    variables = {
        "GPP": (("time", *plane), (VALUES + 0 * LAND)[None], {"units": "gC/m^2/s", "cell_methods": "time: mean"}),
        "TLAI": (("time", "pft"), (VALUES[y, x] + np.tile([3, -1], len(x) // 2))[None]),
        "area": (plane, 1e6 * COSINE + 0 * LAND, {"units": "km^2"}),
        "landfrac": (plane, LAND),
        "pfts1d_lon": ("pft", LON[x], {"units": "degrees_east"}),
        "pfts1d_lat": ("pft", LAT[y], {"units": "degrees_north"}),
        "pfts1d_ixy": ("pft", x + 1),
        "pfts1d_jxy": ("pft", y + 1),
        "pfts1d_wtgcell": ("pft", shares),
        "time_bounds": (("time", "hist_interval"), [[-1 / 48, 31]]),
    }
    time = {"units": "days since 2000-01-01 00:00:00", "calendar": "noleap", "bounds": "time_bounds"}
    degrees = {"lat": ("lat", LAT, {"units": "degrees_north"}), "lon": ("lon", LON, {"units": "degrees_east"})}
    return xr.Dataset(variables, {"time": ("time", np.float32([31]), time), **degrees})


def test_clm_means_go_by_land_area_on_cells_and_on_patches():
    places = EVERYWHERE | {"cell": {"lat": 31, "lon": -9}}
    found = collect(clm(), ["GPP", "TLAI"], places=places)
    wanted = [np.average(VALUES, weights=np.nan_to_num(COSINE * LAND)), 32]
    np.testing.assert_allclose(found["GPP"].squeeze(), wanted)
    np.testing.assert_allclose(found["TLAI"].squeeze(), wanted)
    assert found["time"].dt.month.item() == 1


def test_clm_areas_reach_the_field_through_the_collected_file():
    from emulators.cli import main

    collect(clm(), "GPP")
    DESIGN.to_csv("design.csv", index=False)
    main(["collect", "files='{member}_0.nc'", "design=design.csv", "variables=[GPP]"])
    weights = em.read("ensemble.nc", "a", "GPP", weights="area").fields["GPP"].grid.squeeze()
    np.testing.assert_allclose(weights, 1e6 * COSINE * LAND)
    runs = xr.concat([clm().assign(a=a, TLAI=a * clm()["TLAI"]) for a in (1.0, 2, 3)], "member", data_vars="all")
    data = em.read(runs, "a", "TLAI", weights="area")
    assert np.average(data.y[0], weights=data.fields["TLAI"].weights) == pytest.approx(
        np.average(VALUES, weights=np.nan_to_num(COSINE * LAND))
    )


def test_runs_may_spell_one_unit_in_two_ways():
    def run(i):
        return clm().assign(GPP=clm()["GPP"].assign_attrs(units=["gC m-2 s-1", "gC/m^2/s", "gC/m^2/s"][i]))

    assert collect(run, "GPP", places={"p": {"x": 1, "y": 1}})["GPP"].item() == 31


@pytest.mark.parametrize("shape", [(3, 4), (1, 12), (12, 1)])
@pytest.mark.parametrize("units", [("degrees North", "degrees East"), ("degrees", "degrees")])
def test_jules_on_a_grid_and_on_land_points(shape, units):
    variables = {"gpp_gb": VALUES, "latitude": NORTH, "longitude": EAST}
    run = xr.Dataset({name: (("y", "x"), values.reshape(shape)) for name, values in variables.items()})
    run["latitude"].attrs["units"], run["longitude"].attrs["units"] = units
    point = {(3, 4): {"x": 1, "y": 1}, (1, 12): {"x": 5}, (12, 1): {"y": 5}}[shape]
    found = collect(run, "gpp_gb", places=EVERYWHERE | {"p": point, "q": {"lat": 59, "lon": 11}})["gpp_gb"]
    np.testing.assert_allclose(found, [np.average(VALUES, weights=COSINE), 31, 61])


@pytest.mark.parametrize(
    "attrs",
    [
        ({"units": "degreeN"}, {"units": "degreeE"}),
        ({"standard_name": "latitude"}, {"standard_name": "longitude"}),
        ({"long_name": "Latitude", "units": "degrees"}, {"long_name": "Longitude", "units": "degrees"}),
    ],
)
def test_coordinates_under_any_names_beside_rotated_axes(attrs):
    plane = ("lat", "lon")
    run = xr.Dataset(
        {"y": (("t", *plane), [VALUES, VALUES]), "phi": (plane, NORTH, attrs[0]), "lam": (plane, EAST, attrs[1])},
        {
            "lat": ("lat", [-1.0, 0, 1], {"standard_name": "grid_latitude", "units": "degrees"}),
            "lon": ("lon", [-1.0, 0, 1, 2], {"standard_name": "grid_longitude", "units": "degrees"}),
            "when": ("t", [0.0, 6], {"units": "hours since 2000-01-01"}),
        },
    )
    found = collect(run, "y", places={"p": {"lat": 30, "lon": 10}}, times="2000-01-01 06")
    assert found["y"].item() == 31
    years = run.assign_coords(when=("t", [0.0, 366], {"units": "days since 2000-01-01"}))
    data = em.read_grid(years, ["lat"], ["y"])
    assert sorted(data.x[:, 0]) == sorted([*NORTH.ravel()] * 2)


@pytest.mark.parametrize("concatenated", [False, True])
def test_observed_land_points_meet_the_runs_and_not_in_another_order(concatenated):
    def jules(a):
        variables = {"gpp": a * (1 + VALUES), "latitude": NORTH, "longitude": EAST}
        return xr.Dataset({name: (("y", "x"), values.reshape(1, -1)) for name, values in variables.items()})

    design = pd.DataFrame({"member": range(1, 13), "a": np.linspace(1, 2, 12)})
    for member, a in design.itertuples(index=False):
        jules(a).to_netcdf(f"{member}.nc")
    together = xr.concat([jules(a).assign(a=a) for a in design.a], "member", data_vars="all")
    data = em.read(together, "a", "gpp") if concatenated else em.collect("{member}.nc", design, "gpp")
    emulator, rows = em.fit(data, "bayesian_ridge"), {"a": [1.5, 1.9]}
    found = em.implausibility(emulator, em.Observations.read(jules(1.5), sd=1), rows)
    assert found[0] < 0.01 and found[1] > 3
    with pytest.raises(em.DataError, match="in another order"):
        em.implausibility(emulator, em.Observations.read(jules(1.5).isel(x=slice(None, None, -1)), sd=1), rows)


def test_a_long_table_of_cell_years_under_any_names():
    columns = {
        "phi": ("record", NORTH.ravel(), {"units": "degrees_north"}),
        "lam": ("record", EAST.ravel(), {"units": "degrees_east"}),
        "when": ("record", np.full(12, 366), {"units": "days since 2000-01-01"}),
    }
    data = em.read_grid(xr.Dataset({"y": ("record", VALUES.ravel())}, columns), ["lat", "lon", "year"], ["y"])
    assert {*map(tuple, np.c_[data.x[:, [0, 2]], data.y])} == {*zip(NORTH.flat, [2001] * 12, VALUES.flat, strict=True)}


def test_compression_by_gathering():
    land = np.flatnonzero(LAND > 0)
    coords = {"lat": LAT, "lon": LON, "landpoint": ("landpoint", land, {"compress": "lat lon"})}
    found = collect(xr.Dataset({"y": ("landpoint", VALUES.ravel()[land])}, coords), "y", places=EVERYWHERE)
    assert found["y"].item() == pytest.approx(np.average(VALUES, weights=COSINE * (LAND > 0)))


def wrf(shifts, first=0):
    """A nest of 0.1° cells that has moved west by these many. T2 is the longitude, and the land is east of 10.45°."""
    j, i = np.mgrid[:9, :12]
    lon = np.float32([10 + 0.1 * (i - shift) for shift in shifts])
    fields = {"T2": lon, "XLAT": np.float32(50 + 0.1 * j + 0 * lon), "XLONG": lon, "LANDMASK": 1.0 * (lon > 10.45)}
    stamps = np.array([f"2005-08-28_{first + hour:02d}:00:00" for hour in range(len(shifts))], "S19")
    variables = {name: (("Time", "south_north", "west_east"), values) for name, values in fields.items()}
    return xr.Dataset(variables | {"Times": ("Time", stamps)})


@pytest.mark.parametrize("split", [False, True])
def test_places_stay_on_the_ground_while_each_nest_goes_its_own_way(split):
    def run(i):
        shifts = [i, i, 2 + i, 4]
        return [wrf([shift], hour) for hour, shift in enumerate(shifts)] if split else wrf(shifts)

    places = {
        "mast": {"lat": 50.4, "lon": 10.3, "size": 3},
        "box": {"lon": [10.1, 10.4]},
        "land": {"mask": "LANDMASK"},
        "nest": {"x": 0, "y": 0},
        "left": {"lat": 50.4, "lon": 10.9},
    }
    wanted = [[10.3] * 4, [10.25] * 4, [10.8, 10.8, 10.7, 10.6], [10, 10, 9.8, 9.6], [10.9, 10.9, 10.9, np.nan]]
    with pytest.warns(em.EmulatorWarning):
        found = collect(run, "T2", places=places)["T2"]
    np.testing.assert_allclose(found, wanted, rtol=1e-6)
    assert "lon" not in collect(run, "T2").coords
    with pytest.raises(em.DataError, match="'far' is never within the moving grid"):
        collect(run, "T2", places={"far": {"lat": 0, "lon": 0}})


def test_wrf_regions_go_by_the_map_factor():
    run = wrf([0])
    run["MAPFAC_M"] = run["XLONG"] - 9
    found = collect(run, "T2", places=EVERYWHERE)["T2"]
    assert found.item() == pytest.approx(np.average(run["T2"], weights=run["MAPFAC_M"] ** -2))


def test_a_geogrid_file_has_no_date():
    run = wrf([0]).rename(XLAT="XLAT_M", XLONG="XLONG_M").assign(Times=("Time", np.array(["0000-00-00_00:00:00"], "S")))
    computational = {"CLAT": (run["XLAT_M"] * 0).assign_attrs(units="degrees latitude")}
    found = collect(xr.Dataset(computational | dict(run)), "T2", places={"p": {"lat": 50.1, "lon": 10.2}})
    assert found["T2"].item() == pytest.approx(10.2)


def test_a_grid_of_years_may_repeat_its_coordinates_but_not_move():
    years = {"Time": ("Time", [0.0, 365], {"units": "days since 2001-01-01"})}
    data = em.read_grid(wrf([0, 0]).drop_vars("Times").assign_coords(years), ["lon"], ["T2"])
    np.testing.assert_allclose(data.x, data.y, rtol=1e-6)
    with pytest.raises(em.DataError, match="'XLONG' in dataset 1 changes along 'Time'"):
        em.read_grid(wrf([0, 1]).drop_vars("Times").assign_coords(years), ["lon"], ["T2"])


@pytest.mark.parametrize(
    ("kind", "packing"),
    [
        ("i2", {"scale_factor": np.float32(0.001), "add_offset": np.float32(285)}),
        ("i2", {"scale_factor": -0.01, "add_offset": 280.0, "missing_value": np.int16(-1)}),
        ("u2", {"scale_factor": 0.01, "valid_range": np.uint16([0, 65535])}),
        ("i4", {"scale_factor": 1e-6}),
        ("i4", {}),
        ("f4", {"scale_factor": 1e-30}),
        ("f8", {}),
    ],
)
def test_what_was_never_written_is_missing_in_every_reader(kind, packing):
    def write(path, dims, values):
        with netCDF4.Dataset(path, "w") as file:
            for dim, size in dims.items():
                file.createVariable(file.createDimension(dim, size).name, "f8", dim)[:] = np.arange(size)
            file.createVariable("a", "f8", next(iter(dims)))[:] = np.arange(next(iter(dims.values())))
            y = file.createVariable("y", kind, tuple(dims))
            y.setncatts(packing)
            y[: len(values)] = values

    written = np.arange(281.0, 288)
    write("runs.nc", {"member": 9}, written)
    for source in ("runs.nc", xr.load_dataset("runs.nc")):
        with pytest.warns(em.EmulatorWarning, match="Left out 2 runs"):
            np.testing.assert_allclose(em.read(source, "a", "y").y.ravel(), written, rtol=1e-6)
    write("observed.nc", {"depth": 9}, written)
    assert em.Observations.read("observed.nc", sd=1).fields["y"].value.count() == 7
    for member in DESIGN.member:
        Path(f"{member}_0.nc").write_bytes(Path("observed.nc").read_bytes())
    np.testing.assert_allclose(em.collect("{member}_0.nc", DESIGN, "y").y[0], written, rtol=1e-6)

import tracemalloc
from pathlib import Path

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.manual import commands
from helpers.wrf_files import NX, NY, design, value, write_runs, write_wrf

import emulators as em
from emulators.cli import main
from emulators.data.collect import extraction
from emulators.data.collect.collecting import pair_files

PATTERN = "runs/{member}/wrfout*"
POINT = {"p": {"x": 3, "y": 2}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def paths():
    return write_runs(Path(), design())


def folded(data):
    return data.layout.fold(data.y, ["member"], {"member": data.members})


def exact(data, t, z, y, x):
    a, b = (xr.DataArray(column, dims="member") for column in data.x.T)
    return value(a, b, xr.DataArray(t, dims="time"), xr.DataArray(z, dims="level"), y, x)


def close(found, wanted):
    np.testing.assert_allclose(found, wanted.broadcast_like(found).transpose(*found.dims), rtol=1e-6, atol=1e-6)


def centroid(ys, xs):
    """The cells are as wide as each other in degrees, so their areas go with the cosine of their latitudes."""
    y, x = np.meshgrid(ys, xs)
    return tuple(np.average(at, weights=np.cos(np.deg2rad(46 + 0.1 * y + 0.01 * x))) for at in (y, x))


@pytest.mark.parametrize(
    ("place", "y", "x"),
    [
        ({"x": 7, "y": 6}, 6, 7),
        ({"x": 0, "y": 1, "size": [1, 3]}, 1, 0),
        ({"lat": 46.23, "lon": 10.31, "size": 3}, 2, 3),
        ({"x": [2, 5], "y": 0}, *centroid([0], range(2, 6))),
        ({"lon": [10.1, 10.2]}, *centroid(range(7), [1, 2])),
        ({"mask": "LANDMASK"}, *centroid(range(4, 7), range(8))),
        ({"mask": "LANDMASK", "equals": 0, "x": [0, 1]}, *centroid(range(4), [0, 1])),
    ],
)
def test_staggered_winds_come_to_the_centre_of_each_kind_of_place(paths, place, y, x):
    data = em.collect(PATTERN, design(), ["U", "V", "W"], places={"p": place}, levels=[0, 3], times=[1, 2, 4])
    assert data.units == dict.fromkeys("UVW", "m s-1")
    for found in folded(data).values():
        assert found.dims == ("member", "place", "level", "time")
        close(found, exact(data, [1, 2, 4], [0, 3], y, x))


def test_whole_grids_soil_layers_and_dates(paths, monkeypatch):
    monkeypatch.setattr(extraction, "BLOCK", 150)
    times = {"first": "2015-03-20_01:00:00", "last": "2015-03-20"}
    data = em.collect(PATTERN, design(), ["V", "TSLB", "T2"], levels={"bottom_top": 2}, times=times)
    found = folded(data)
    assert found["time"].dt.hour.values.tolist() == [1, 2, 3, 4] and found.sizes["soil_layers_stag"] == 2
    y, x = xr.DataArray(np.arange(NY), dims="south_north"), xr.DataArray(np.arange(NX), dims="west_east")
    close(found["V"], exact(data, [1, 2, 3, 4], [2], y, x))
    close(found["TSLB"], exact(data, [1, 2, 3, 4], [0, 1], y, x).rename(level="soil_layers_stag"))
    close(found["lon"], 10 + 0.1 * x)


def test_bad_files_are_failed_runs_with_their_reasons():
    table = design(14)
    paths = write_runs(Path(), table)
    paths[0].unlink()
    paths[1].write_bytes(paths[1].read_bytes()[:-40])
    paths[2].write_bytes(b"")
    write_wrf(paths[3], 1, 1, form="NETCDF4")
    paths[3].write_bytes(paths[3].read_bytes()[:9000])
    write_wrf(paths[4], 1, 1, steps=3)
    write_wrf(paths[5], 1, 1, north=50)
    write_wrf(paths[6], 1, 1, units="knots")
    with netCDF4.Dataset(paths[7], "a") as file:
        file["V"][4] = np.ma.masked
    with netCDF4.Dataset(paths[8], "a") as file:
        file.renameVariable("V", "other")
    write_wrf(paths[9], 1, 1, steps=0)
    write_wrf(paths[10], table.a[10], table.b[10], steps=7)
    with pytest.warns(em.EmulatorWarning, match="run0005 .lacks 2 times of 5, from 2015-03-20 03:00") as caught:
        data = em.collect(PATTERN, table, "V", places=POINT)
    assert len(caught) == 1 and "Kept 1 run, with times that the others lack" in str(caught[0].message)
    words = ["no file", *["damaged"] * 3, "short", "another grid", "other units", "short", "variable missing", "short"]
    assert all(word in reason for word, reason in zip(words, data.left_out["reason"], strict=True))
    assert data.members == table.member[10:].tolist()
    close(folded(data)["V"], exact(data, np.arange(5), np.arange(4), 2, 3))


def test_runs_that_stop_at_once_do_not_set_the_length():
    table = design(5)
    write_runs(Path(), table, steps=1)
    write_runs(Path(), table[:1])
    with pytest.warns(em.EmulatorWarning, match="Left out 4 runs, failed, with a short file"):
        assert em.collect(PATTERN, table, "T2", places=POINT).layout.size == 5


@pytest.mark.parametrize("files", ["out/wrfout_d01_2015-03-01_{member}", "out/wrfout*", "out"])
def test_numbers_and_not_the_order_pair_files_with_rows(files):
    table = design(11)
    write_runs(Path(), table, "out/wrfout_d01_2015-03-01_{number}", steps=2, year=1)
    for given in (table.drop(columns="member"), table.sample(frac=1, random_state=0)):
        data = em.collect(files, given, "T2", places=POINT)
        close(folded(data)["T2"], exact(data, [0, 1], [0], 2, 3).squeeze())


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def test_pairing():
    touch("a [1]/x_run1_2000.nc", "a [1]/x_run10_2001.nc", "a [1]/x_control_2000.nc")
    for files in ("a [1]/*.nc", "a [1]/*{member}*", list(Path("a [1]").iterdir())):
        found = pair_files(files, ["run10", "run1", "control", "run2"])
        assert {name: path.name.split("_")[1] for name, (path,) in found.items()} == {n: n for n in found}
        assert len(found) == 3
    touch("b/run1/o.nc", "b/run1_old/o.nc", "b/old2/o.nc")
    with pytest.warns(em.EmulatorWarning, match="Passed over 2 files"):
        assert pair_files("b/{member}/o.nc", ["run1", "run2"]) == {"run1": [Path("b/run1/o.nc")]}
    touch("c/0.nc", "c/1.nc", "c/2.nc")
    for files, members, message in [
        ("c/*.nc", ["1", "2", "3"], "members are numbered from 1 and the files from 0"),
        ("c/*.nc", ["wet", "dry", "hot"], "No file has the name or number"),
        ("e/*", ["1"], "no file that matches"),
        ({"rn1": "c/1.nc"}, ["run1"], "Did you mean 'run1'"),
    ]:
        with pytest.raises(em.DataError, match=message):
            pair_files(files, members)


def cf_runs(table, change=lambda run, row: run):
    for row in table.itertuples():
        lat, lon = xr.DataArray([60.0, 30, 0], dims="latitude"), xr.DataArray(np.arange(0.0, 360, 60), dims="longitude")
        time = xr.DataArray([30.0, 60], dims="t", attrs={"units": "days since 2000-01-01", "calendar": "360_day"})
        gpp = (row.a * lat + row.b * time + lon / 60).where((lat != 30) | (lon != 0)).assign_attrs(units="g")
        run = xr.Dataset({"gpp": gpp, "edges": (("t", "n"), [[0.0, 30], [30, 60]])})
        run = run.assign_coords(latitude=lat, longitude=lon, t=time.assign_attrs(bounds="edges"))
        packing = {"dtype": "i4", "scale_factor": 1e-6, "_FillValue": -1}
        change(run, row).to_netcdf(f"{row.member}.nc", encoding={"gpp": packing})


def test_cf_regions_are_weighted_by_area_and_cross_the_meridian():
    def change(run, row):
        run = run.assign(gpp=run.gpp.where(run.latitude != 0)) if row.Index == 5 else run
        return run.isel(t=[1, 0]) if row.Index == 1 else run

    cf_runs(design(), change)
    places = {"box": {"lat": [0, 30], "lon": [-60, 0]}, "point": {"lat": 55, "lon": -110}}
    with pytest.warns(em.EmulatorWarning, match="run0006"):
        data = em.collect("{member}.nc", design(), "gpp", places=places)
    found, (a, b) = folded(data)["gpp"][:5], data.x[:5].T
    assert found["time"].dt.strftime("%m-%d").values.tolist() == ["01-16", "02-16"]
    weight = np.cos(np.pi / 6)
    np.testing.assert_allclose(found.sel(place="box")[:, 1], 60 * b + (5 + weight * (30 * a + 5)) / (2 + weight))
    np.testing.assert_allclose(found.sel(place="point")[:, 0], 60 * a + 30 * b + 4)
    assert data.findings[0].reason == "with means over fewer cells than most runs"


def test_land_points_and_plain_numbers():
    for row in design().itertuples():
        land = {"lat": ("land", [10.0, 11, 12]), "lon": ("land", [5.0, 5, 6])}
        xr.Dataset({"lai": ("land", row.a * np.arange(3)), "total": row.b, **land}).to_netcdf(f"{row.member}.nc")
    data = em.collect("*.nc", design(), ["lai", "total"], places={"site": {"lat": 11.9, "lon": 6.1}})
    assert not data.fields
    np.testing.assert_allclose(data.y, data.x * [2, 1])


def test_times_that_differ_only_in_their_eighth_digit_stay_apart():
    time = ("time", 20010101.5 + np.arange(4), {"units": "day as %Y%m%d.%f"})
    for row in design().itertuples():
        xr.Dataset({"et": ("time", row.a * np.arange(1, 5))}, {"time": time}).to_netcdf(f"{row.member}.nc")
    data = em.collect("*.nc", design(), "et")
    np.testing.assert_allclose(data.y, data.x[:, :1] * np.arange(1, 5))


def test_a_large_file_is_not_loaded():
    for row in design(2).itertuples():
        with netCDF4.Dataset(f"{row.member}.nc", "w") as file:
            for dim, size in {"time": 50, "y": 3000, "x": 3000}.items():
                file.createDimension(dim, size)
            file.createVariable("h", "f4", ("time", "y", "x"), chunksizes=(1, 20, 20))[:, 2, 3] = row.a
    tracemalloc.start()
    data = em.collect("*.nc", design(2), "h", places=POINT)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(data.y, np.tile(data.x[:, :1], 50), rtol=1e-6)
    assert peak < 150e6  # The variable has 1,800 MB.
    with pytest.raises(em.DataError, match="the limit is 200,000,000"):
        em.collect("*.nc", design(2), "h")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variables": "v"}, "Did you mean 'V'"),
        ({"places": {"p": {"x": 8, "y": 0}}}, "Place 'p': x must be a whole number from 0 to 7"),
        ({"places": {"p": {"x": 0, "y": 3, "size": 3}}}, "past the edge"),
        ({"places": {"p": {"x": 3, "y": 3, "size": 2}}}, "must be odd"),
        ({"places": {"p": {"x": 3}}}, "both x and y"),
        ({"places": {"p": {"lat": 10, "lon": 46}}}, "outside the grid"),
        ({"places": {"p": {"lat": [0, 1]}}}, "no cell"),
        ({"places": {"x": 1, "y": 2}}, "give it as"),
        ({"levels": 4}, "from 0 to 3"),
        ({"variables": ["V", "TSLB"], "levels": 0}, "by dimension"),
        ({"times": "2015-03-2"}, "no time 2015-03-2. They go from 2015-03-20 00:00:00"),
        ({"times": range(10**12)}, "from 0 to 4"),
        ({"design": design().rename(columns={"a": "V"})}, "these repeat: 'V'"),
        ({"design": design().drop(columns="member")[1::2]}, "sorted or filtered"),
        ({"design": design().drop(columns="member").assign(sim=[2, 1, 3, 4, 5, 6])}, "Give key=sim"),
        ({"design": design().assign(note="rerun")}, "list those as inputs"),
    ],
)
def test_mistakes_are_named(paths, options, message):
    with pytest.raises(
        em.DataError if "levels" not in options and "times" not in options else em.EmulatorError
    ) as caught:
        em.collect(**{"files": PATTERN, "design": design(), "variables": "V"} | options)
    assert message in str(caught.value)


def test_the_documented_command_writes_a_file_that_others_take(capsys):
    table = design(12)
    Path("design").mkdir()
    table.to_csv("design/design.csv", index=False)
    write_runs(Path("design"), table, year=1)[4].unlink()
    for words in commands("docs/collecting.md")[:2]:
        main(words)
    assert "Wrote 12 runs to ensemble.nc, of which 11 can be used" in capsys.readouterr().out
    assert pd.read_csv("ensemble-checks.csv")[["member", "reason"]].values.tolist() == [
        ["run0005", "failed, with no file"]
    ]
    with pytest.warns(em.EmulatorWarning, match="run0005"):
        data = em.read("ensemble.nc", ["a", "b"], ["V", "T2"])
    close(folded(data)["V"].sel(place="land"), exact(data, np.arange(5), np.arange(3), 5, 4))
    assert em.load(next(Path("checkpoints").glob("*.safetensors"))).outputs == ["V", "T2"]
    main([*commands("docs/collecting.md")[0], "times=0"])
    assert xr.load_dataset("earlier/1/ensemble.nc", decode_times=False).sizes["time"] == 5

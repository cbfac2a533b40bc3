"""NetCDF's valid ranges, through every reader."""

import pickle

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import emulators as em
from emulators.data.collect.run_files import opened
from emulators.data.io import netcdf
from emulators.data.io.formats import read_table
from emulators.data.io.netcdf import open_netcdf
from emulators.runs.outputs import read_output

RAW = np.arange(10, 50).reshape(4, 10)
PACKING = {"scale_factor": np.float32(0.1), "add_offset": np.float32(200)}


def write(path, raw, dtype, attrs):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("member", raw.shape[0])
        file.createDimension("cell", raw.shape[1])
        variable = file.createVariable("v", dtype, ("member", "cell"))
        variable[:] = raw.astype(dtype)
        variable.setncatts(attrs)
    return path


def lazily(path):
    with open_netcdf(path) as dataset:
        return np.stack([dataset["v"][row].to_numpy() for row in range(dataset.sizes["member"])])


def as_users_dataset(path):
    return read_table(xr.load_dataset(path)).array("v").to_numpy()


def as_run(path):
    with opened(path) as file:
        return np.stack([file.read("v", (row, slice(None))) for row in range(file.size("member"))])


READERS = [lazily, lambda path: read_table(path).array("v").to_numpy(), as_users_dataset, as_run]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("code", [-888.8, -1e34, "-888.8"])
def test_a_missing_value_of_another_type_than_its_variable_is_applied(tmp_path, read, code):
    path = write(tmp_path / "v.nc", np.where(RAW % 7, RAW, float(code)), "f4", {"missing_value": code})
    np.testing.assert_array_equal(read(path), np.where(RAW % 7, RAW, np.nan))


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("dtype", "attrs", "low", "high"),
    [
        ("f4", {"valid_range": np.float32([12, 47])}, 12, 47),
        ("i4", {"valid_min": 12}, 12, 99),
        ("f8", {"valid_max": 47.0, "missing_value": 10.0}, 11, 47),
        ("i2", PACKING | {"valid_range": np.int16([12, 47])}, 12, 47),
        ("i2", PACKING | {"valid_range": np.float32([201.2, 204.7])}, 12, 47),
        ("i2", {"scale_factor": -0.5, "valid_min": np.int16(12)}, 12, 99),
        ("i1", {"_Unsigned": "true", "valid_range": np.int8([12, -6])}, 12, 99),
    ],
)
def test_values_outside_are_missing_and_the_ends_are_not(tmp_path, read, dtype, attrs, low, high):
    with pytest.warns(em.EmulatorWarning, match="'v' in .* outside its valid range"):
        found = read(write(tmp_path / "v.nc", RAW, dtype, attrs))
    expected = RAW * attrs.get("scale_factor", 1) + attrs.get("add_offset", 0)
    np.testing.assert_allclose(found, np.where((low <= RAW) & (high >= RAW), expected, np.nan), rtol=1e-6)


@pytest.mark.parametrize("read", READERS)
def test_flags_may_fill_most_cells_and_a_range_in_words_is_none(tmp_path, read):
    flagged = np.where(RAW < 18, RAW, 250 + RAW % 5)
    with pytest.warns(em.EmulatorWarning, match="count as missing"):
        assert np.isfinite(read(write(tmp_path / "lai.nc", flagged, "u1", {"valid_range": [0, 100]}))).sum() == 8
    for attrs in ({"valid_range": [0, 100]}, {"valid_range": "see the paper"}):
        np.testing.assert_array_equal(read(write(tmp_path / "sound.nc", RAW, "f4", attrs)), RAW)


def test_a_range_that_would_mask_most_of_a_variable_is_refused_with_its_cure(tmp_path, monkeypatch):
    monkeypatch.setattr(netcdf, "SAMPLE", 20)
    cause = r"Most values of 'v' in .* outside its valid range, 150 to 350, .* Correct or remove its valid_range"
    path = write(tmp_path / "celsius.nc", RAW, "f4", {"valid_range": [150, 350]})
    for read in (*READERS[:-1], lambda path: em.Observations.read(path, sd=1), lambda path: read_output([path])):
        with pytest.raises(em.DataError, match=cause):
            read(path)
    with netCDF4.Dataset(path, "a") as file:
        file.renameDimension("member", "depth")
    with pytest.raises(em.DataError, match=cause) as caught:
        em.collect(dict.fromkeys("123", path), pd.DataFrame({"a": [0.1, 0.5, 0.7]}), "v")
    assert str(caught.value).count("Most values") == 1


def test_a_range_refuses_nothing_until_its_variable_is_read(tmp_path):
    stale = ("member", "cell"), RAW + 0.0, {"valid_range": [150.0, 350.0]}
    runs = xr.Dataset({"a": ("member", [1.0, 2, 3, 4]), "y": ("member", [2.0, 3, 5, 7]), "v": stale})
    runs.to_netcdf(tmp_path / "r.nc")
    assert em.read(tmp_path / "r.nc", "a", "y").y.ravel().tolist() == [2, 3, 5, 7]


def test_ensembles_observations_and_grids(tmp_path):
    values = np.random.default_rng(0).uniform(1, 2, 12)
    marked = "row", np.where(np.arange(12) == 3, 2.5, values), {"valid_range": [1.0, 2.0]}
    lon = "row", np.arange(12) * 30.0, {"valid_range": [-180.0, 180.0]}
    runs = xr.Dataset({"a": ("row", values), "y": marked, "lon": lon, "lat": ("row", values)})
    runs.assign(member=("row", np.arange(12), {"valid_min": 0})).to_netcdf(path := tmp_path / "runs.nc")
    runs[["y"]].to_netcdf(tmp_path / "observed.nc")
    with pytest.warns(em.EmulatorWarning):
        assert em.read(path, ["a", "lon"], "y").left_out.member.tolist() == ["3"]
        assert em.Observations.read(tmp_path / "observed.nc", sd=0.1).fields["y"].value.count() == 11
        for source in (path, xr.load_dataset(path)):
            assert len(em.read_grid(source, ["a"], ["y"])) == 11
        with open_netcdf(path) as dataset:
            assert pickle.loads(pickle.dumps(dataset))["y"].count() == 11
    anomalies = xr.load_dataset(path)[["a", "y"]] - 1.5
    assert pd.notna(read_table(anomalies).numbers("y")).all()


def test_collecting_warns_once_for_all_the_files(tmp_path):
    files = {str(run): write(tmp_path / f"{run}.nc", RAW + run, "f4", {"valid_max": 45.0}) for run in (1, 2, 3)}
    for path in files.values():
        with netCDF4.Dataset(path, "a") as file:
            file.renameDimension("member", "depth")
    with pytest.warns(em.EmulatorWarning) as caught:
        data = em.collect(files, pd.DataFrame({"a": [0.1, 0.5, 0.7]}), "v")
    assert np.nanmax(data.y) == 45 and sum("valid range" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")
def test_a_run_that_leaves_its_range_fails_alone(tmp_path):
    for run in range(1, 6):
        values = xr.DataArray(RAW + run / 10 + 500 * (run == 2), dims=("depth", "cell"), attrs={"valid_max": 60.0})
        values.to_dataset(name="v").to_netcdf(tmp_path / f"{run}.nc")
    data = em.collect(tmp_path / "{member}.nc", pd.DataFrame({"a": range(10, 15)}), "v", keep_extremes=True)
    assert data.members == ["1", "3", "4", "5"]
    assert data.left_out.reason.tolist() == ["failed, outside a valid range"]

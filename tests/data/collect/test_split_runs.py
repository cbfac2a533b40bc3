"""Runs whose output is in several files."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.wrf_files import design, write_runs

import emulators as em

TABLE = design(4)
PLACES = {"p": {"x": 3, "y": 2}, "q": {"x": 1, "y": 1, "size": 3}}


def collect(folder, **options):
    return em.collect(folder / "{member}/*", TABLE, ["V", "T2"], **{"places": PLACES} | options)


def write(folder, *parts):
    for name, first, steps in parts:
        write_runs(folder, TABLE, "{member}/" + name, first=first, steps=steps)


@pytest.mark.parametrize("options", [{}, {"places": None}, {"times": [1, "2015-03-20 05"]}])
@pytest.mark.parametrize("overlap", [0, 2])
def test_parts_are_joined_by_their_times_and_not_their_names(tmp_path, options, overlap):
    write(tmp_path / "whole", ("out", 0, 7))
    write(tmp_path / "split", ("c", 0, 3 + overlap), ("a", 3, 3), ("b", 6, 1), ("just opened", 7, 0))
    whole, split = (collect(tmp_path / name, **options) for name in ("whole", "split"))
    np.testing.assert_array_equal(split.y, whole.y)
    xr.testing.assert_identical(split.fields["V"].grid, whole.fields["V"].grid)


def test_a_restart_counts_and_a_lost_part_fails_only_its_run(tmp_path):
    write(tmp_path, ("a", 0, 3), ("b", 2, 2), ("c", 4, 2))
    expected = collect(tmp_path, times={"first": 2}).y
    write_runs(tmp_path, TABLE.assign(a=0.0), "{member}/a", steps=3)
    (tmp_path / "run0004/b").unlink()
    with pytest.warns(em.EmulatorWarning, match="short file.*run0004"):
        np.testing.assert_array_equal(collect(tmp_path, times={"first": 2}).y, expected[:3])


@pytest.mark.parametrize(
    ("other", "fault"),
    [({}, "overlap in time"), ({"first": 1, "steps": 1}, "overlap in time"), ({"first": 5, "north": 50}, "grids")],
)
def test_files_that_are_not_one_series_are_refused(tmp_path, other, fault):
    write(tmp_path, ("d01", 0, 5))
    write_runs(tmp_path, TABLE, "{member}/d02", **other)
    with pytest.raises(em.DataError, match=f"run0001 has more than one file.*{fault}"):
        collect(tmp_path)


@pytest.mark.parametrize(("calendar", "years"), [("360_day", (999, 1000)), ("standard", (2260, 2300))])
def test_yearly_files_with_their_own_origins(tmp_path, calendar, years):
    files = {str(run): [tmp_path / f"{run}.{year}.nc" for year in years] for run in (1, 2, 3)}
    for run, paths in files.items():
        for year, path in zip(years, paths, strict=True):
            time = "time", [0, 10], {"units": f"days since {year:04d}-01-01", "calendar": calendar}
            xr.Dataset({"gpp": ("time", [year + int(run), 2.0 * year])}, {"time": time}).to_netcdf(path)
    data = em.collect(files, pd.DataFrame({"a": [0.1, 0.5, 0.7]}), "gpp")
    assert data.y[0].tolist() == [years[0] + 1, 2 * years[0], years[1] + 1, 2 * years[1]]
    assert data.fields["gpp"].grid.time.dt.year.to_numpy().tolist() == np.repeat(years, 2).tolist()


@pytest.mark.parametrize(
    "attrs", [{"units": "days since 2000-01-01", "calendar": "360_day"}, {"units": "months since 2000-04-01"}, {}]
)
def test_parts_that_count_time_differently_are_refused(tmp_path, attrs):
    (tmp_path / "1").mkdir()
    for first, own in ((0, {"units": "days since 2000-01-01"}), (2, attrs)):
        part = xr.Dataset({"v": ("time", [1.0, 2.0])}, {"time": ("time", [first, first + 1.0], own)})
        part.to_netcdf(tmp_path / f"1/{first}.nc")
    with pytest.raises(em.DataError, match="count time differently"):
        em.collect(tmp_path / "{member}/*.nc", pd.DataFrame({"a": [0.5]}), "v")

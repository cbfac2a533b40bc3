"""Dates are aligned by the day, month or year that they stand for. All data here are synthetic."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import emulators as em
from emulators.data.alignment import aligned
from emulators.data.time_bounds import with_stamps_placed


def series(start, freq, count=24, later="0h", calendar="standard"):
    time = xr.date_range(start, periods=count, freq=freq, calendar=calendar) + pd.Timedelta(later).to_pytimedelta()
    return xr.DataArray(np.arange(count, dtype=float), {"time": time}, name="y")


def bounded(start, freq, side, count=24):
    """As a file holds it, with each step stamped at its start (0) or end (1)."""
    edges = xr.date_range(start, periods=count + 1, freq=freq).to_numpy()
    bounds = np.c_[edges[:-1], edges[1:]]
    time = ("time", bounds[:, side], {"bounds": "edges"})
    return xr.Dataset({"y": ("time", np.arange(count, dtype=float)), "edges": (("time", "nv"), bounds)}, {"time": time})


def on(array, grid):
    return aligned(array, grid, "The observed 'y'", "the emulator").to_numpy()


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize(
    ("freq", "other", "later"),
    [
        ("D", "D", "12h"),
        ("D", "D", "705min"),
        ("MS", "MS", "14D"),
        ("MS", "MS", "372h"),
        ("MS", "ME", "0h"),
        ("YS", "YS", "182D"),
        ("YS", "YE", "0h"),
    ],
)
def test_stamps_anywhere_in_their_step_are_matched(freq, other, later, calendar):
    starts, others = series("2001", freq, calendar=calendar), series("2001", other, later=later)
    np.testing.assert_array_equal(on(others[3:], starts), starts.where(starts >= 3))
    np.testing.assert_array_equal(on(starts, others[3:-2]), others[3:-2])


@pytest.mark.parametrize(
    ("observed", "grid"),
    [
        (series("2001", "MS", later="348h"), series("2001", "D", 800)),
        (series("2001", "YS", later="182D"), series("2001", "MS", 300, later="14D")),
        (series("2001", "YS", later="195D"), series("2001", "YS")),
        (series("2001", "D", later="23h"), series("2001", "D")),
        (series("2001", "12h"), series("2001", "D")),
    ],
)
def test_steps_of_another_length_or_place_are_refused(observed, grid):
    with pytest.raises(em.DataError, match="same dates"):
        on(observed, grid)


@pytest.mark.parametrize(("freq", "later"), [("MS", "14D"), ("D", "12h"), ("YS", "182D")])
def test_bounds_keep_a_stamp_at_the_end_in_its_own_step(freq, later):
    starts, ends = (with_stamps_placed(bounded("2001", freq, side))["y"] for side in (0, 1))
    for other in (starts, series("2001", freq, later=later)):
        np.testing.assert_array_equal(on(other, ends), np.arange(24))
        np.testing.assert_array_equal(on(ends, other), np.arange(24))


def test_stamps_that_may_be_at_the_end_are_not_passed_in_silence():
    with pytest.raises(em.DataError, match="may mark the end of each step"):
        on(series("2001", "MS", later="14D"), series("2001-02", "MS"))
    ends = with_stamps_placed(bounded("2001", "MS", 1))["y"]
    with pytest.raises(em.DataError, match="may mark the end of each step or its start"):
        on(series("2001-07", "MS", 3), ends)
    for first in ("2001-01", "2001-02"):  # Whole years, if stamped at the start and at the end.
        np.testing.assert_array_equal(on(series(first, "MS", 12), ends)[:12], np.arange(12))


def test_a_variable_taken_from_its_file_keeps_its_months():
    """Its time still names the bounds that were left behind."""
    ends, middles = bounded("2001", "MS", 1)["y"], series("2001", "MS", later="14D")
    np.testing.assert_array_equal(on(ends, middles), np.arange(24))
    np.testing.assert_array_equal(on(ends[5:8], ends)[5:8], [5, 6, 7])
    with pytest.raises(em.DataError, match="may mark the end"):
        on(ends.sel(time="2002"), middles)


def test_coordinates_meet_by_what_they_are_and_not_by_name():
    grid = series("2001", "D", 3) * xr.DataArray([1.0, 10], {"lat": [0.0, 30]})
    observed = grid.rename(time="valid_time", lat="j").isel(j=[1, 0])
    observed["j"].attrs["units"] = "degreesN"
    np.testing.assert_array_equal(on(observed, grid), grid)


def test_a_checkpoint_remembers_that_its_runs_were_stamped_at_the_end(tmp_path):
    a = xr.DataArray(np.linspace(1, 2, 8), dims="member")
    runs = bounded("2001", "MS", 1)
    runs["time"].encoding["units"] = "days since 2001-01-01"
    runs.assign(a=a, y=a * runs["y"]).to_netcdf(tmp_path / "runs.nc")
    em.fit(em.read(tmp_path / "runs.nc", "a", "y"), "bayesian_ridge").save(tmp_path / "y.safetensors")
    grid = em.load(tmp_path / "y.safetensors").fields["y"].grid
    np.testing.assert_array_equal(on(series("2001", "MS", later="14D"), grid), np.arange(24))


def test_29_february_is_left_out_of_a_no_leap_run():
    observed, grid = series("2004-02-26", "D", 6, "12h"), series("2004-02-26", "D", 5, calendar="noleap")
    np.testing.assert_array_equal(on(observed, grid), [0, 1, 2, 4, 5])

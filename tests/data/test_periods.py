import numpy as np
import pytest
import xarray as xr

import emulators as em
from emulators.data.calendars import timeline
from emulators.data.periods import period_means
from emulators.design.failure_analysis import failure_analysis

PERIODS = {"modern": "1995-2000", "anom": "1995-2000 minus 1990-1991"}


def monthly(calendar="noleap"):
    """Synthetic monthly means of a daily series, stamped at each month's end, and that series."""
    days = xr.date_range("1990-01-01", "2001-01-01", calendar=calendar, use_cftime=True, inclusive="left")
    edges = xr.date_range("1990-01-01", "2001-01-01", freq="MS", calendar=calendar, use_cftime=True).to_numpy()
    daily = xr.DataArray(np.random.default_rng(0).random((8, len(days))), {"time": days}, ("member", "time"))
    npp = daily.resample(time="MS").mean().assign_coords(time=edges[1:]).assign_attrs(units="GtC/yr")
    bounds = ("time", "ends"), np.column_stack([edges[:-1], edges[1:]])
    runs = xr.Dataset({"npp": npp, "k": ("member", np.arange(8.0)), "time_bnds": bounds}, {"member": list("abcdefgh")})
    runs["time"].attrs["bounds"], runs["time"].encoding["units"] = "time_bnds", "days since 1990-01-01"
    return runs, daily


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "all_leap", "julian"])
def test_weighted_months_give_the_mean_of_the_days(calendar, tmp_path):
    runs, daily = monthly(calendar)
    modern, early = (daily.sel(time=slice(*years)).mean("time") for years in (("1995", "2000"), ("1990", "1991")))
    means = period_means(runs, PERIODS)
    np.testing.assert_allclose(means[["npp_modern", "npp_anom"]].to_dataarray(), [modern, modern - early], atol=1e-13)
    runs.to_netcdf(tmp_path / "runs.nc")
    for outputs in ("npp", "npp*", ["npp_modern", "npp_anom"], "!k"):
        data = em.read(tmp_path / "runs.nc", "k", outputs, periods=PERIODS)
        assert data.units == {"npp_modern": "GtC/yr", "npp_anom": "GtC/yr"}
        np.testing.assert_allclose(data.y.T, [modern, modern - early], atol=1e-13)


def test_plain_years_in_any_order_and_every_way_to_write_a_period():
    years = np.arange(2014, 1849, -1)
    series = xr.DataArray([years, 2 * years], {"year": years}, ("member", "year"), "c")
    periods = {"": (1995, 2014), "one": 1900, "dash": "1995–2014", "anom": [[1995, 2014], [1850, 1869]]}
    means = period_means(series, periods).isel(member=0).to_pandas().to_dict()
    assert means == pytest.approx({"c": 2004.5, "c_one": 1900, "c_dash": 2004.5, "c_anom": 145})


def test_a_map_over_time_becomes_a_map(tmp_path):
    runs, _ = monthly()
    runs.assign(npp=runs.npp * xr.DataArray([1, 2], {"lat": [0.0, 60.0]})).to_netcdf(tmp_path / "maps.nc")
    data = em.read(tmp_path / "maps.nc", "k", "npp_anom", periods=PERIODS, weights="area")
    assert data.fields["npp_anom"].weights == pytest.approx([1, 0.5])
    np.testing.assert_allclose(data.y, np.outer(period_means(runs, PERIODS)["npp_anom"], [1, 2]))


def test_a_run_that_stopped_early_has_no_mean():
    runs, _ = monthly()
    runs["npp"][0, -1], runs["npp"][1, -5:], runs["npp"][2, 30] = np.nan, -9999, np.nan
    runs["npp"][3] = 0
    design, results = runs[["k"]].to_dataframe(), runs.drop_vars("k")
    with pytest.warns(em.EmulatorWarning, match="Left out 2 runs, failed"):
        data = em.read([design, results], "k", "npp", periods=PERIODS, units={"npp": "PgC"})
    assert data.members == list("cdefgh") and data.units["npp_anom"] == "PgC"
    result = failure_analysis(runs, "k", "npp", periods=PERIODS, collapsed="npp_modern < 0.1")
    assert result["status"].values.tolist()[:5] == ["failed", "failed", "sound", "collapsed", "sound"]


@pytest.mark.parametrize(
    ("change", "periods", "message"),
    [
        (lambda runs: runs, {"late": "1995-2014"}, "2001.*from 1990 to 2000"),
        (lambda runs: runs.drop_isel(time=70), PERIODS, "needs all of 1995"),
        (lambda runs: runs, {"late": "1995-14"}, "years in full"),
        (lambda runs: runs, ["1995-2000"], "by name"),
        (lambda runs: runs.drop_vars("time"), PERIODS, "no coordinate"),
        (lambda runs: runs.assign(npp_anom=runs.k), PERIODS, "repeat: 'npp_anom'"),
        (lambda runs: runs.isel(time=0, drop=True), PERIODS, "over the runs and time"),
    ],
)
def test_periods_that_cannot_be_had_are_refused(change, periods, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.read(change(monthly()[0]), "k", "npp", periods=periods)


@pytest.mark.parametrize(
    ("calendar", "year", "days"),
    [("standard", 0, 366), ("standard", 1900, 365), ("julian", 1900, 366), ("noleap", 2000, 365), ("360_day", 4, 360)],
)
def test_a_year_is_as_long_as_its_calendar_says(calendar, year, days):
    attrs = {"units": f"months since {year}-01-01", "calendar": calendar}
    assert timeline(xr.DataArray(np.arange(12), attrs=attrs), None, "it").years[year].days.sum() == days

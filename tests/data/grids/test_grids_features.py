"""Yearly features from monthly and daily forcing, against xarray and against sums done by hand."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.grid_data import as_table, tidy_rows, write_out, yearly

import emulators as em

CLIMATE = ["temp", "prec", "insol", "temp_min", "temp_max", "mtemp_max", "gdd0"]
PLACES = {"lat": [60.25], "lon": [10.25, 10.75]}
TARGET = xr.Dataset({"y": (("year", "lat", "lon"), [[[1.0, 2]], [[3, 4]]])}, {"year": [2003, 2004], **PLACES})


def forcing(freq, calendar):
    time = xr.date_range("2003-01-01", "2005-01-01", freq=freq, calendar=calendar, inclusive="left", use_cftime=True)
    noise = np.random.default_rng(0).random((3, len(time), 1, 2))
    season = -np.cos(np.arange(len(time)) * 4 * np.pi / len(time))[:, None, None]
    values = {"tas": (275 + 12 * season + 5 * noise[0], "K"), "pr": (5e-5 * noise[1], "kg m-2 s-1")}
    values["rsds"] = 200 * noise[2], "W m-2"
    variables = {name: (("time", "lat", "lon"), own, {"units": units}) for name, (own, units) in values.items()}
    return xr.Dataset(variables, {"time": time, **PLACES})


def features(source, names=CLIMATE, **options):
    return tidy_rows(em.read_grid([source, TARGET], names, ["y"], **options))[names]


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
@pytest.mark.parametrize("freq", ["MS", "D", "6h"])
def test_the_papers_features_match_xarray(freq, calendar, tmp_path):
    grid = forcing(freq, calendar)
    days = grid.time.dt.days_in_month if freq == "MS" else xr.full_like(grid.time, 1 if freq == "D" else 0.25, float)
    celsius = grid.tas - 273.15

    def total(values):
        return (values * days).groupby("time.year").sum()

    expected = xr.Dataset(
        {
            "temp": total(celsius) / total(1),
            "prec": total(grid.pr) * 86400,
            "insol": total(grid.rsds) / total(1),
            "temp_min": celsius.groupby("time.year").min(),
            "temp_max": celsius.groupby("time.year").max(),
            "mtemp_max": celsius.resample(time="MS").mean().groupby("time.year").max(),
            "gdd0": total(celsius.clip(min=0)),
        }
    )
    grid.to_netcdf(tmp_path / "forcing.nc")
    np.testing.assert_allclose(features(tmp_path / "forcing.nc"), expected.to_dataframe(["lon", "lat", "year"]))


def test_other_names_units_and_layouts_give_the_same_features():
    grid = forcing("MS", "standard")
    expected, days = features(grid), grid.time.dt.days_in_month
    cru = xr.Dataset({"tmp": grid.tas - 273.15, "pre": grid.pr * 86400 * days, "sw": grid.rsds * 0.0864}).drop_attrs()
    options = {"units": {"tmp": "degrees Celsius", "pre": "mm/month", "sw": "MJ/m2/day"}, "rename": {"sw": "rsds"}}
    table = cru.convert_calendar("standard", use_cftime=False).to_dataframe().reset_index()
    by_month = table.assign(year=table.time.dt.year, month=table.time.dt.month).drop(columns="time")
    counted = cru.assign_coords(time=("time", np.arange(24) + 0.5, {"units": "months since 2003-01-01"}))
    for source in (cru, table, table.astype({"time": str}), by_month, counted):
        np.testing.assert_allclose(features(source, **options), expected)
    named = grid.rename(tas="T").assign(T=grid.tas.assign_attrs(standard_name="air_temperature"))
    np.testing.assert_allclose(features(named), expected)


def test_months_stamped_at_their_end_go_by_their_bounds(tmp_path):
    grid = forcing("MS", "noleap")
    edges = np.append(0.0, grid.time.dt.days_in_month.cumsum())
    attrs = {"units": "days since 2003-01-01", "calendar": "noleap", "bounds": "time_bounds"}
    cesm = grid.assign_coords(time=("time", edges[1:], attrs))
    cesm["time_bounds"] = ("time", "nb"), np.column_stack([edges[:-1], edges[1:]])
    cesm.to_netcdf(tmp_path / "cesm.nc")
    for source in (tmp_path / "cesm.nc", xr.load_dataset(tmp_path / "cesm.nc")):
        np.testing.assert_allclose(features(source), features(grid))


def test_daily_extremes_are_preferred_and_aggregates_have_units():
    grid = forcing("D", "noleap")
    grid["tasmin"] = (grid.tas - 4).assign_attrs(units="K")
    data = em.read_grid([grid, TARGET], ["temp_min", "tas_min", "tas", "temp", "pr_sum", "prec"], ["y"])
    np.testing.assert_allclose(data.x[:, 0::2] - data.x[:, 1::2], [[-277.15, 273.15, 0]] * 4, atol=1e-9)
    assert [own.units for own in data.space] == ["degC", "K", "K", "degC", "kg m-2/yr", "mm/yr"]


def test_a_year_with_a_gap_a_fill_value_or_too_few_steps_is_left_out():
    for bad in (np.nan, -9999, 1e20):
        grid = forcing("D", "noleap")
        grid.tas[400, 0, 1] = bad
        with pytest.warns(em.EmulatorWarning, match=r"1 cell-year, missing an input: \(10.75, 60.25\) 2004"):
            assert len(features(grid, ["gdd0"])) == 3
    with pytest.warns(em.EmulatorWarning, match="2 cell-years, with no row in dataset 1"):
        assert len(features(forcing("MS", "noleap").isel(time=slice(-1)))) == 2
    with pytest.warns(em.EmulatorWarning, match="2 cell-years, in a year that dataset 1 has only part of: 2004"):
        em.read_grid(forcing("D", "noleap").isel(time=slice(-1)), ["tas"], ["pr"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d.drop_attrs(), "it has no units. State them with units="),
        (lambda d: d.assign(tas=d.tas.assign_attrs(units="degF")), "its units are 'degF'"),
        (lambda d: d.isel(time=[0, 12]), "takes monthly or daily values"),
        (lambda d: d.drop_vars("tas"), "nothing to derive it from"),
        (lambda d: d.isel(time=slice(5)), "no whole year"),
    ],
)
def test_forcing_that_does_not_allow_a_feature(change, cause):
    with pytest.raises(em.DataError, match=cause):
        features(change(forcing("MS", "noleap")), ["gdd0"])


def test_monthly_amounts_of_lpj_guess_add_up(tmp_path):
    table = as_table(yearly())
    months = {name[:3]: table.a for name in pd.date_range("2001", periods=12, freq="MS").month_name()}
    files = [
        write_out(tmp_path / name, table[["lon", "lat", "year"]].assign(**months)) for name in ("mnpp.out", "mlai.out")
    ]
    data = em.read_grid([*files, yearly()], ["a"], ["mnpp", "mlai", "mlai.Feb"], units={"mnpp": "kgC/m2/yr"})
    np.testing.assert_allclose(data.y, data.x * [12, 1, 1])


def test_initial_pools_and_the_timer():
    past = yearly().sel(year=slice(2002)).rename(y="VegC")
    runs = {"historical": past, "future": yearly(1).sel(year=slice(2003, None)).rename(y="VegC")}

    def check(rows, years):
        at = {"lon": rows.lon.to_xarray(), "lat": rows.lat.to_xarray()}
        np.testing.assert_array_equal(rows.vegc_init, past.VegC.sel(year=years, **at))

    def read(source=runs, **options):
        return tidy_rows(em.read_grid(source, ["a", "vegc_init", "time_since_disturbance"], ["VegC"], **options))

    rows = read(disturbed=2002, where="year >= 2002")
    check(rows, 2001)
    assert (rows.time_since_disturbance == rows.year - 2002).all() and len(rows) == 44
    check(read(disturbed=1950, initial_year=2000), 2000)
    felled = xr.Dataset({"felled": 2001 + (past.lon > 0) + 0 * past.lat})
    with pytest.warns(em.EmulatorWarning, match="16 cell-years, missing an input"):
        rows = read([runs, felled], disturbed="felled")
    check(rows, (2000 + (rows.lon > 0)).to_xarray())
    with pytest.raises(em.DataError, match="disturbed="):
        read()
    with pytest.raises(em.DataError, match=r"that of 1949.*initial_year="):
        read(disturbed=1950)


def with_bounds(grid, months):
    ends = xr.date_range("2003-01-01", periods=40, freq="MS", calendar="noleap", use_cftime=True)
    at = ends.get_indexer(grid.indexes["time"])
    grid = grid.assign(time_bnds=(("time", "nv"), np.column_stack([ends[at], ends[at + months]])))
    grid.time.encoding.update(bounds="time_bnds", units="hours since 2003-01-01")
    return grid


def test_steps_that_do_not_cover_the_year_are_refused(tmp_path):
    grid = forcing("MS", "noleap")
    july, twice = grid.isel(time=[6, 18]), grid.isel(time=slice(0, None, 6))
    with_bounds(july, 1).to_netcdf(tmp_path / "july.nc")
    table = july.assign_coords(time=[2003, 2004]).rename(time="year").to_dataframe().reset_index().assign(month=7)
    for source, cause in (
        (with_bounds(july, 1), "each lasts 31 days"),
        (tmp_path / "july.nc", "each lasts 31 days"),
        (with_bounds(twice, 1), "there are 2 a year"),
        (twice, "only the months 1, 7"),
        (table, "'month' of table 1 holds only 7"),
        (july.assign_coords(month=7), "holds only 7"),
    ):
        with pytest.raises(em.DataError, match=cause):
            features(source, ["temp"], units={"tas": "K"})
    years, seasons = grid.isel(time=[0, 12]), grid.isel(time=slice(0, None, 3))
    halves = xr.DataArray(np.tile([181, 184], 2) / 182.5, dims="time")
    for source, weights in ((years, 1), (with_bounds(years, 12), 1), (with_bounds(twice, 6), halves), (seasons, 1)):
        expected = (source.tas * weights).groupby("time.year").mean().transpose("lon", ...) - 273.15
        np.testing.assert_allclose(features(source, ["temp"]).temp, expected.to_numpy().ravel())


def test_one_date_a_year_is_questioned_unless_it_marks_the_whole_year(tmp_path):
    july = forcing("MS", "noleap").isel(time=[6, 18])
    july.to_netcdf(tmp_path / "july.nc")
    for source in (july, tmp_path / "july.nc"):
        with pytest.warns(em.EmulatorWarning, match="one date a year, such as 2003-07-01, and no time bounds"):
            expected = features(source, ["temp"]).temp
    for day in ("07-02", "12-31"):
        annual = july.assign_coords(time=pd.to_datetime([f"2003-{day}", f"2004-{day}"]))
        np.testing.assert_allclose(features(annual, ["temp"]).temp, expected)


@pytest.mark.parametrize(("shift", "units"), [(-273.15, "K"), (0, "degC")])
@pytest.mark.parametrize("name", ["temp", "gdd0"])
def test_impossible_temperatures_are_refused(shift, units, name):
    grid = forcing("MS", "noleap")
    with pytest.raises(em.DataError, match=f"'tas' in dataset 1: its units are '{units}', but it holds .* units="):
        features(grid.assign(tas=(grid.tas + shift).assign_attrs(units=units)), [name])


def monthly_table(folder, name):
    """Every month of the first year holds 1, and of the second 2."""
    months = dict.fromkeys(pd.date_range("2001", periods=12, freq="MS").strftime("%b"), (1.0, 2.0))
    table = pd.DataFrame({"Lon": 1.25, "Lat": 2.25, "Year": [2000, 2001], **months})
    table.to_csv(folder / name, sep=" ", index=False)
    return folder / name


@pytest.mark.parametrize(
    ("file", "output", "options", "how"),
    [
        ("mnpp.out", "mnpp", {}, "sum"),
        ("ssp585_mgpp.out", "ssp585_mgpp", {}, "sum"),
        ("MNPP_run2.out.gz", "MNPP_run2", {}, "sum"),
        ("run2maet1.out", "ET", {"rename": {"run2maet1": "ET"}}, "sum"),
        ("mlai.out.gz", "mlai", {}, "mean"),
        ("base-mwcont_upper.out", "base-mwcont_upper", {}, "mean"),
        ("copy.out", "mnpp", {"rename": {"copy": "mnpp"}}, "sum"),
        ("copy.out", "copy", {"units": {"copy": "kgC/m2/month"}}, "sum"),
        ("copy.out", "copy", {"units": {"copy": "m2 m-2"}}, "mean"),
        ("mnpp.out", "mnpp", {"units": {"mnpp": "gC/m2/day"}}, "mean"),
    ],
)
def test_months_are_summed_or_averaged_by_what_they_are_and_that_is_stated(tmp_path, file, output, options, how):
    data = em.read_grid(monthly_table(tmp_path, file), ["year"], [output], **options)
    np.testing.assert_allclose(data.y[:, 0], [12, 24] if how == "sum" else [1, 2])
    assert data.aggregates == {output: how}
    assert f"{'Summed' if how == 'sum' else 'Averaged'} over each year: {output}." in data.summary()


@pytest.mark.parametrize("stem", ["copy", "npp", "mnpp_over_mlai", "mnppx"])
@pytest.mark.parametrize("units", ["", "kgC/m2", "kgC/m2/yr"])
def test_months_of_an_unknown_kind_are_refused_with_the_cure(tmp_path, stem, units):
    path = monthly_table(tmp_path, f"{stem}.out")
    with pytest.raises(em.DataError, match=f"Ask for {stem}_sum or {stem}_mean"):
        em.read_grid(path, ["year"], [stem], units={stem: units})
    data = em.read_grid(path, ["year"], ["total", f"{stem}_mean", "Jul"], rename={f"{stem}_sum": "total"})
    np.testing.assert_allclose(data.y, [[12, 1, 1], [24, 2, 2]])


def test_a_sum_of_months_in_yearly_units_is_not_quietly_a_mean(tmp_path):
    with pytest.raises(em.DataError, match="units of one month's value"):
        em.read_grid(monthly_table(tmp_path, "copy.out"), ["year"], ["copy_sum"], units={"copy": "kgC/m2/yr"})

"""History matching against an observed field. All data here are synthetic."""

import numpy as np
import pytest
import torch
import xarray as xr
from helpers.common import inside
from helpers.maps import LAT, LON, SEA, fit_maps, make_maps, observed_map, true_maps

import emulators as em
from emulators.history_matching.implausibility import Criterion
from emulators.history_matching.sieve import Sieve

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")
TOTAL = {"name": ["total"], "value": [0.7], "sd": [0.1]}


@pytest.fixture(scope="module")
def mapped():
    return fit_maps(make_maps(60, noise=0.02), ["heat", "total"], weights="area")


def values(emulator, observed, rows=None, **errors):
    observations = em.Observations.read(observed, **errors)
    return em.implausibility(emulator, observations, inside(20) if rows is None else rows, tolerance=0).to_numpy()


def by_formula(emulator, observed, variance, rows):
    mean, sd = emulator.predict(rows)
    squares = (observed - mean["heat"]) ** 2 / (sd["heat"] ** 2 + variance)
    return np.sqrt(squares.weighted(np.cos(np.deg2rad(squares["lat"]))).mean(["lat", "lon"])).to_numpy()


def test_implausibility_is_the_weighted_rms_of_standardised_errors(mapped):
    sd = xr.DataArray(np.linspace(0.1, 0.3, len(LAT)), {"lat": LAT})
    expected = by_formula(mapped, observed_map(), sd**2 + 0.15**2, inside(20))
    np.testing.assert_allclose(values(mapped, observed_map(), sd=sd, discrepancy=0.15), expected)


def test_correlated_cells_are_not_independent_evidence(mapped):
    """An error that all cells share counts once: two standard deviations give an I of two, not two times √42."""
    truth = [[0.4, 0.6, 0.5]]
    np.testing.assert_allclose(values(mapped, observed_map() + 2, truth, sd=1), 2, rtol=0.01)


def test_duplicated_cells_change_nothing():
    maps = make_maps(noise=0.02)
    copies = xr.DataArray(np.ones(3), {"copy": [0, 1, 2]})
    once = values(fit_maps(maps), observed_map(), sd=0.1)
    thrice = values(fit_maps(maps.assign(heat=maps["heat"] * copies)), (observed_map() * copies).rename("heat"), sd=0.1)
    np.testing.assert_allclose(thrice, once, rtol=1e-4)


@pytest.mark.parametrize("nth", [1, 2])
def test_the_sieve_gives_the_exact_verdicts(mapped, nth):
    rows = np.random.default_rng(0).random((5000, 3))
    observations = em.Observations.read([observed_map(), TOTAL], sd=0.15)
    mean, sd = mapped.predict(rows)
    total = abs(mean["total"] - 0.7) / np.sqrt(sd["total"] ** 2 + 0.1**2)
    each = np.column_stack([total, by_formula(mapped, observed_map(), 0.15**2, rows)])
    exact = np.sort(each, axis=1)[:, -nth]
    # Rows on either side of the cutoff by a hair.
    cutoff = np.sort(exact)[1500:1502].mean()
    assert Sieve(
        mapped, Criterion.implausibility(mapped, observations, cutoff, nth), None, torch.tensor(rows[:512])
    ).rough
    match = em.history_match(mapped, observations, rows, cutoff=cutoff, nth=nth)
    np.testing.assert_array_equal(match["nroy"], exact <= cutoff)
    np.testing.assert_allclose(match["ruled_out"], (each > cutoff).mean(axis=0))
    np.testing.assert_allclose(em.implausibility(mapped, observations, rows, nth=nth), exact, atol=1e-3)


@pytest.mark.filterwarnings("ignore:The prediction is NaN")
@pytest.mark.parametrize("options", [{}, {"bounds": {"heat": (0, None)}}, {"transforms": {"heat": "sqrt"}}])
def test_exact_observations_constant_cells_and_missing_inputs(options):
    emulator = fit_maps(make_maps(), components=2, **options)
    rows = np.random.default_rng(0).random((5000, 3))
    rows[7, 0] = np.nan
    observed = observed_map().where(observed_map() != 7, emulator.predict(rows[0]).mean["heat"][0, -1, -1].item())
    match = em.history_match(emulator, em.Observations.read(observed, sd=0), rows, cutoff=3)
    np.testing.assert_array_equal(match["nroy"], values(emulator, observed, rows, sd=0) <= 3)
    assert 0 < match["nroy_fraction"] < 1 and match["undefined"] == 1 and not match["nroy"][7]


def test_held_out_runs_check_the_match(mapped):
    match = em.history_match(mapped, em.Observations.read(observed_map(), sd=0.3), 100, cutoff=3)
    errors = (make_maps(60, noise=0.02)["heat"] - observed_map()) ** 2
    meeting = errors.weighted(np.cos(np.deg2rad(errors["lat"]))).mean(["lat", "lon"]) <= (3 * 0.3) ** 2
    assert (match["runs_meeting"], match["runs_wrongly_ruled_out"]) == (meeting.sum(), 0)


@pytest.mark.parametrize(
    "saved",
    [
        lambda one: one.T.sortby("lat", ascending=False),
        lambda one: one.assign_coords(lat=np.float32(LAT + 1e-5)),
        lambda one: one.assign_coords(lon=(LON + 180) % 360 - 180).sortby("lon"),
        lambda one: one.rename(lat="latitude", lon="longitude").expand_dims(time=[2000]),
        lambda one: one.fillna(-9999),
    ],
)
def test_the_same_grid_saved_another_way_is_aligned(mapped, saved, tmp_path):
    saved(observed_map()).to_netcdf(tmp_path / "observed.nc")
    np.testing.assert_array_equal(values(mapped, tmp_path / "observed.nc", sd=1), values(mapped, observed_map(), sd=1))


def test_only_shared_cells_are_compared_and_all_are_counted(mapped):
    region = observed_map().fillna(1).isel(lat=slice(2, None))
    np.testing.assert_allclose(values(mapped, region, sd=1), by_formula(mapped, region, 1, inside(20)))
    match = em.history_match(mapped, em.Observations.read(region, sd=1), 100)
    counts = [match[name].item() for name in ("cells", "cells_unobserved", "cells_unemulated")]
    assert counts == [(~SEA[2:]).sum(), (~SEA[:2]).sum(), SEA[2:].sum()]


def test_errors_may_lie_beside_the_field(mapped):
    observed, expected = observed_map(), values(mapped, observed_map(), sd=0.2, discrepancy=0.1)
    spread = xr.full_like(observed, 0.2).assign_attrs(standard_name="heat standard_error")
    named = xr.Dataset({"heat": observed, "heat_sd": spread, "heat_discrepancy": 0.1})
    ancillary = xr.Dataset({"heat": observed.assign_attrs(ancillary_variables="error"), "error": spread})
    np.testing.assert_array_equal(values(mapped, named), expected)
    np.testing.assert_array_equal(values(mapped, ancillary, discrepancy=0.1), expected)


@pytest.mark.parametrize(
    ("observed", "sd", "message"),
    [
        (observed_map().assign_coords(lon=LON + 10), 1, "Regrid"),
        (observed_map().interp(lat=np.arange(-75, 76, 15)), 1, "Regrid"),
        (observed_map().assign_attrs(units="mm"), 1, "given in 'mm'"),
        (observed_map().mean("lon"), 1, "has dimensions"),
        (observed_map().mean(), 1, "as one number"),
        (observed_map().rename("total"), 1, "as one number"),
        (xr.ones_like(observed_map()).where(SEA), 1, "no value in any"),
        (observed_map(), None, "no standard deviation"),
        (observed_map(), -1, "negative"),
    ],
)
def test_what_cannot_be_aligned_is_refused(mapped, observed, sd, message):
    with pytest.raises(em.DataError, match=message):
        values(mapped, observed, sd=sd)


@pytest.mark.parametrize("analysis", ["within_limits", "confusion", "monte_carlo_filter"])
@pytest.mark.parametrize("name", ["heat", "total"])
def test_limits_refuse_a_field(mapped, analysis, name):
    with pytest.raises(em.DataError, match=f"{name} is a field"):
        getattr(em, analysis)(mapped, em.Observations.read(observed_map().rename(name), sd=1))


def test_calendars_are_aligned_by_date():
    def series(x, calendar):
        time = xr.date_range("2000-02-26", periods=5, calendar=calendar)
        return xr.DataArray(true_maps(x)[:, 4, :5], {"time": time}, ["member", "time"], "heat")

    maps = make_maps()[["a", "b", "c"]]
    emulator = fit_maps(maps.assign(heat=series(maps.to_dataframe().to_numpy(), "noleap")))
    observed = series(np.array([[0.4, 0.6, 0.5]]), "noleap")[0]
    expected = values(emulator, observed, sd=0.1)
    np.testing.assert_array_equal(values(emulator, observed.convert_calendar("standard"), sd=0.1), expected)
    with pytest.raises(em.DataError, match=r"2000-02-29.*calendars are 360_day and noleap"):
        values(emulator, series(np.array([[0.4, 0.6, 0.5]]), "360_day")[0], sd=0.1)


def test_a_towers_file_serves_a_no_leap_emulator_of_one_of_its_variables(tmp_path):
    def series(x):
        time = xr.date_range("2000-02-26", periods=5, calendar="noleap")
        return xr.DataArray(true_maps(x)[:, 4, :5], {"time": time}, ["member", "time"], "Qle_daily")

    maps = make_maps()[["a", "b", "c"]]
    emulator = fit_maps(maps.assign(Qle_daily=series(maps.to_dataframe().to_numpy())), ["Qle_daily"])
    clean = series(np.array([[0.4, 0.6, 0.5]]))[0]
    days = clean.convert_calendar("standard", missing=99.0)
    days["time"] = days["time"] + np.timedelta64(12, "h")
    errors = xr.full_like(days, 0.1)
    file = xr.Dataset({"Qle_daily": days, "Qle_uc_daily": errors, "Qh_daily": days, "Qh_uc_daily": errors})
    file.assign(latitude=("y", [50.0]), longitude=("x", [10.0])).to_netcdf(tmp_path / "tower.nc")
    with pytest.warns(em.EmulatorWarning) as caught:
        found = em.implausibility(emulator, tmp_path / "tower.nc", inside(20), tolerance=0)
        assert em.history_match(emulator, tmp_path / "tower.nc", 100, cutoff=3)["cells_unemulated"] == 1
    assert {str(one.message) for one in caught} == {
        "Left out the observed Qh_daily: the emulator gives only Qle_daily.",
        "Left out 1 value of 'Qle_daily' on 29 February, which the runs do not have.",
    }
    np.testing.assert_array_equal(found, values(emulator, clean, sd=0.1))
    with pytest.raises(em.DataError, match="Did you mean 'Qle_daily'"):
        values(emulator, file[["Qh_daily", "Qh_uc_daily"]])


def test_a_spare_variable_is_left_out_but_a_misspelt_one_is_refused():
    outputs = ["Qle_daily", "Qg_daily", "cVeg"]
    emulator = em.from_function(lambda x: x, {"a": (0, 1), "b": (0, 1), "c": (0, 1)}, outputs)
    spare = em.Observations.read(xr.Dataset({"Qle_daily": 0.5, "Qh_daily": 0.5}), sd=0.1)
    with pytest.warns(em.EmulatorWarning, match="Left out the observed Qh_daily") as caught:
        found = em.induced_constraints(emulator, spare, em.history_match(emulator, spare, 2000, cutoff=3))
    assert found["observed"].values.tolist() == [True, False, False]
    assert {one.filename for one in caught} == {__file__}
    for name in ("cvegg", "cVge"):
        with pytest.raises(em.DataError, match="Did you mean 'cVeg'"):
            em.history_match(emulator, em.Observations.read(xr.Dataset({"Qle_daily": 0.5, name: 0.5}), sd=0.1), 100)


def test_a_table_of_cells_is_an_observed_field():
    table = {"lat": [0, 30, 30], "lon": [5, 5, 15], "site": list("abc"), "value": [1, 2, -9999], "sd": [0.1, 0.2, 0.3]}
    with pytest.warns(em.EmulatorWarning, match=r"Skipped 1 observation with no value: gpp\[lat=30,lon=15\]"):
        observed = em.Observations.read(table | {"units": ["g"] * 3}, output="gpp", along=["lat", "lon"])
    value, sd, _ = observed.fields["gpp"]
    assert observed.units == ["g"] and value.sel(lon=5).values.tolist() == [1, 2] and sd.sel(lat=30, lon=5) == 0.2
    limits = em.Observations.read({"pft": [3, 1], "lower": [0, 2], "upper": [4, 10]}, output="lai", along="pft")
    assert limits.fields["lai"].sd.to_series().to_dict() == {3: 1, 1: 2}
    with pytest.raises(em.DataError, match=r"repeat.*gpp\[lat=30\]"):
        em.Observations.read(table, output="gpp", along="lat")
    with pytest.raises(em.DataError, match="both output and along"):
        em.Observations.read(table, along="lat")

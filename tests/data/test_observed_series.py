"""A simulator's observations as they come: their uncertainties, times and sites. All but CalLMIP's are synthetic."""

import runpy

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import ROOT
from helpers.series import weather

import emulators as em
from emulators.calibration.targets import SimulatedTarget
from emulators.data.observed_series import read_series
from emulators.simulators import land
from emulators.simulators.demo import synthetic_forcing
from emulators.simulators.sites import Sites

DAYS = pd.to_datetime(["2004-02-27", "2004-02-28", "2004-03-01", "2004-03-02", "2004-03-14"])
MONTHS = pd.to_datetime(["2001-01-01", "2001-02-01", "2001-03-01", "2001-05-01", "2011-01-01"])
VALUES = [1.0, 2.0, 3.0, 4.0, 5.0]


def read(columns, outputs=("gpp",), sd=None):
    return read_series({"gpp": VALUES} | columns, outputs, None, sd)


def tower(days=5, start="2004-02-27", units="W/m2"):
    """Laid out as a CalLMIP file is."""
    rng = np.random.default_rng(days)
    variables = {"latitude": ("y", [50.0], {"units": "degrees_north"}), "longitude": ("x", [10.0])}
    for name in ("Qle", "Qh"):
        variables[f"{name}_daily"] = ("time", rng.normal(2, 1, days), {"units": units})
        variables[f"{name}_uc_daily"] = ("time", rng.uniform(0.5, 1, days), {"units": units})
    return xr.Dataset(variables, {"time": pd.date_range(start, periods=days)})


@pytest.mark.parametrize(
    "name",
    [
        *("gpp_sd", "gpp_uc", "gpp_unc", "GPP_std", "gpp_se", "gpp_err", "gpp_sigma", "gpp_uncertainty", "GPP_RANDUNC"),
        *("gpp_JOINTUNC", "sd_gpp", "gpp (SD)", "gpp.std.dev", "GPPunc", "gppError", "gpp standard error", "sd"),
        *("gppsd", "GPPERR", "gpp_σ", "gpp (s.d.)", "gpp_uncertainity"),
    ],
)
def test_a_standard_deviation_is_found_under_its_usual_names(name):
    assert read({name: 0.25, "year": range(5)}).values["sd"].tolist() == [0.25] * 5
    assert em.Observations.read(xr.Dataset({"gpp": ("level", VALUES), name: ("level", [0.25] * 5)})).sd == [0.25]
    heading = name.replace("gpp", "value").replace("GPP", "VALUE")
    assert em.Observations.read({"name": ["y"], "value": [1], heading: [0.25]}).sd == [0.25]


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["gpp_var"], "not one standard deviation"),
        (["gpp_unc_95"], "not one standard deviation"),
        (["gpp_err (%)"], "not one standard deviation"),
        (["gpp_2sigma"], "not one standard deviation"),
        (["gpp_relerr"], "not one standard deviation"),
        (["gpp_q05"], "not one standard deviation"),
        (["gpp_lower", "gpp_upper"], "not one standard deviation"),
        (["gpp_RANDUNC", "gpp_JOINTUNC"], "one of 2"),
        (["gp_sd"], "matches no observed name"),
    ],
)
def test_a_doubtful_uncertainty_is_named_with_its_cure(names, reason):
    columns = dict.fromkeys(names, 0.25)
    with pytest.warns(em.EmulatorWarning, match=f"{reason}.*sd=") as caught:
        assert not read(columns).values["sd"].any()
    assert all(name in str(caught[0].message) for name in names)
    assert (read(columns, sd={"gpp": names[-1]}).values["sd"] == 0.25).all()

    dataset = xr.Dataset({"gpp": ("level", VALUES), **columns})
    with pytest.raises(em.DataError, match=f"{reason}.*sd="):
        em.Observations.read(dataset)
    assert em.Observations.read(dataset, sd={"gpp": names[-1]}).sd == [0.25]


@pytest.mark.parametrize("name", ["gpp_discrepency", "gp_discrepancy"])
def test_a_misspelt_discrepancy_is_named(name):
    with pytest.warns(em.EmulatorWarning, match=f"Ignored {name}.*gpp_discrepancy"):
        read({name: 0.25})


def test_a_variable_given_as_the_discrepancy_is_not_also_the_sd():
    dataset = xr.Dataset({"gpp": ("level", VALUES), "gpp_err": 0.25})
    found = em.Observations.read(dataset, sd=0.1, discrepancy="gpp_err")
    assert (found.names, found.sd, found.discrepancy) == (["gpp"], [0.1], [0.25])
    with pytest.raises(em.DataError, match="no standard deviation"):
        em.Observations.read(dataset, discrepancy="gpp_err")


def test_a_list_of_files_is_refused_with_the_way_to_name_sites():
    with pytest.raises(em.DataError, match="one for each site by name"):
        read_series(["north.nc", "south.nc"], ["gpp"], None, None)


def test_a_variance_is_no_scalars_sd():
    with pytest.raises(em.DataError, match=r"variance \(which is not one standard deviation"):
        em.Observations.read({"name": ["y"], "value": [1], "variance": [4]})


@pytest.mark.parametrize(
    "attrs", [{"units": "%"}, {"long_name": "95 % confidence interval"}, {"standard_error_multiplier": 2}]
)
def test_attributes_can_cast_doubt(attrs):
    dataset = tower()
    dataset["Qh_uc_daily"].attrs |= attrs
    with pytest.warns(em.EmulatorWarning, match="Ignored Qh_uc_daily"):
        values = read_series(dataset, ["Qle_daily", "Qh_daily"], None, None).values
    assert (values["sd"] > 0).tolist() == [True] * 5 + [False] * 5


def test_cf_ancillary_variables_serve_a_simulator():
    error = ("time", [0.25] * 5, {"standard_name": "gpp standard_error"})
    dataset = xr.Dataset({"gpp": ("time", VALUES, {"ancillary_variables": "e q"}), "e": error, "q": ("time", [0] * 5)})
    assert (read_series(dataset, ["gpp"], None, None).values["sd"] == 0.25).all()


def test_a_given_sd_wins_and_says_so():
    with pytest.warns(em.EmulatorWarning, match="gpp_uc .which gives way"):
        assert (read({"gpp_uc": 0.25}, sd=2).values["sd"] == 2).all()
    with pytest.warns(em.EmulatorWarning, match="Qle_uc_daily .which gives way"):
        assert em.Observations.read(tower(), sd=2).names == ["Qle_daily", "Qh_daily"]


def test_an_output_named_like_an_uncertainty_is_still_an_output():
    assert not read({"gpp_std": 0.25}, ["gpp", "gpp_std"]).values["sd"].any()
    assert read_series({"gpp": VALUES, "gpp_upper": 1}, ["gpp", "gpp_upper"], "gpp", None).units == {"gpp": ""}
    assert em.Observations.read(xr.Dataset({"tas": 1.0, "tas_p95": 2.0}), sd=0.1).names == ["tas", "tas_p95"]
    dataset = xr.Dataset({"tas": 1.0, "tas_std": 2.0})
    assert em.Observations.read(dataset, sd=0.1).names == ["tas", "tas_std"]
    dataset = dataset.assign(tas_sd=3.0, tas_std_sd=4.0, tas_std_discrepancy=1.0)
    assert em.Observations.read(dataset).sd.tolist() == [3, 4]


def test_values_whose_uncertainty_is_missing_are_left_out_and_counted():
    sd = [0.1, np.nan, -9999, 0, 0.5]
    with pytest.warns(em.EmulatorWarning, match="Left out 2 values"):
        assert read({"gpp_uc": sd}).values[["row", "sd"]].values.tolist() == [[0, 0.1], [3, 0], [4, 0.5]]
    with pytest.warns(em.EmulatorWarning, match="Left out 2 values"):
        observed = em.Observations.read(xr.Dataset({"gpp": ("level", VALUES), "gpp_uc": ("level", sd)}))
    np.testing.assert_array_equal(observed.fields["gpp"].value, [1, np.nan, np.nan, 4, 5])
    with pytest.warns(em.EmulatorWarning, match="gpp_uc .* is empty"):
        assert read({"gpp_uc": -9999}).values["sd"].tolist() == [0] * 5


@pytest.mark.parametrize(
    "columns",
    [
        {"date": DAYS},
        {"time": DAYS + pd.Timedelta(hours=12)},
        {"Date": DAYS.strftime("%Y-%m-%d")},
        {"date": DAYS.strftime("%d/%m/%Y")},
        {"date": DAYS.strftime("%m/%d/%Y")},
        {"date": DAYS.strftime("%d %b %Y")},
        {"TIMESTAMP": DAYS.strftime("%Y%m%d").astype(int)},
        {"time": DAYS.strftime("%Y%m%d").astype(int)},
        {"year": DAYS.year, "month": DAYS.month, "day": DAYS.day},
        {"year": DAYS.year, "month": DAYS.strftime("%b"), "day": DAYS.day},
        {"year": DAYS.year, "doy": DAYS.day_of_year},
    ],
)
def test_absent_days_are_gaps_however_the_dates_are_written(columns):
    shuffle = [3, 0, 4, 2, 1]
    found = read({name: column[shuffle] for name, column in columns.items()})
    np.testing.assert_array_equal(found.steps, np.array([0, 1, 3, 4, 16])[shuffle])
    np.testing.assert_array_equal(found.table["time"].dt.floor("D"), DAYS[shuffle])


@pytest.mark.parametrize(
    ("columns", "steps", "kind"),
    [
        ({"date": MONTHS}, [0, 1, 2, 4, 120], "M"),
        ({"year": MONTHS.year, "month": MONTHS.month}, [0, 1, 2, 4, 120], "M"),
        ({"year": [1990, 1991, 1992, 1995, 2000]}, [0, 1, 2, 5, 10], "f"),
        ({"year": [1990, 1990, 1990, 1991, 1991]}, [0, 1, 2, 3, 4], "f"),
        ({"time": [0.1, 0.2, 0.3, 0.7, 0.8]}, [0, 1, 2, 6, 7], "f"),
        ({"day": [1, 1, 1, 1, 2], "hour": [0, 6, 12, 18, 12]}, [0, 1, 2, 3, 6], "f"),
        ({"year": 2004, "doy": [1, 1, 2, 2, 2], "hour": [2300, 2330, 0, 30, 130]}, [0, 1, 2, 3, 5], "M"),
        ({"date": "2004-07-15", "time": ["0:00", "0:30", "01:00", "02:00", "12:00"]}, [0, 1, 2, 4, 24], "M"),
        ({"time": xr.date_range("2004-02-27", periods=5, calendar="noleap", use_cftime=True)}, [0, 1, 2, 3, 4], "M"),
        ({"time": xr.date_range("2004-02-27", periods=5, calendar="360_day", use_cftime=True)}, [0, 1, 2, 3, 4], "f"),
    ],
)
def test_the_step_is_inferred(columns, steps, kind):
    found = read(columns)
    assert (found.steps.tolist(), found.table["time"].dtype.kind) == (steps, kind)


def test_dates_that_read_two_ways_are_named_and_not_guessed():
    with pytest.warns(em.EmulatorWarning, match="'01/01/2001' in data row 1 could have the day or the month first"):
        found = read({"date": MONTHS.strftime("%d/%m/%Y")})
    assert found.steps.tolist() == [0, 1, 2, 3, 4] and "time" not in found.table.coords


def test_sites_files_follow_one_another_with_their_own_uncertainties(tmp_path):
    towers = {"south": tower(5), "north": tower(7, "1999-01-01")}
    towers["north"]["Qle_daily"][2] = np.nan
    for site, dataset in towers.items():
        dataset.to_netcdf(tmp_path / f"{site}.nc", encoding={"Qle_daily": {"_FillValue": 1e20}})
    files, rows = {site: tmp_path / f"{site}.nc" for site in towers}, torch.arange(12.0)

    def simulator(p):
        return {"Qle_daily": p["a"] * rows, "runoff": -p["a"] * rows, "total": p["a"]}

    target = SimulatedTarget(simulator, files, {"a": (-9, 9)}, "Qle_daily", None)
    whole = xr.concat([dataset[["Qle_daily", "Qle_uc_daily"]] for dataset in towers.values()], "time")
    assert target.table["site"].values.tolist() == ["south"] * 5 + ["north"] * 7
    np.testing.assert_array_equal(target.table["time"], whole["time"])
    assert target.values["row"].tolist() == [*range(7), *range(8, 12)] and target.streams == {"Qle_daily": "W/m2"}
    assert [entry.cells.tolist() for entry in target.series] == [[0, 1, 3, 4, 5, 6], [0, 1, 2, 3, 4]]
    streams = target.simulate_all(torch.tensor([[1.0], [2.0]], dtype=torch.float64))
    assert list(streams) == ["Qle_daily", "runoff"]
    np.testing.assert_array_equal(streams["runoff"], [-np.arange(12), -2 * np.arange(12)])

    cost = {"space": {"a": (-9, 9)}, "prior_sd": {"a": np.inf}, "errors": "stated", "each_site": False}
    with pytest.warns(em.EmulatorWarning) as caught:
        result = em.calibrate(lambda p: {"Qle_daily": p["a"] + 0 * rows}, files, **cost)
    assert any("Left out Qh_daily" in str(entry.message) for entry in caught)
    weights = whole["Qle_uc_daily"].where(whole["Qle_daily"].notnull(), np.inf) ** -2
    np.testing.assert_allclose(result["best"], whole["Qle_daily"].weighted(weights).mean(), rtol=1e-6)


def test_sites_in_other_units_are_refused():
    with pytest.raises(em.DataError, match="'W/m2' in the dataset and 'mm/d'"):
        read_series({"a": tower(), "b": tower(units="mm/d")}, ["Qle_daily", "Qh_daily"], None, None)


def test_the_land_models_sites_keep_their_uncertainties_gaps_and_other_streams():
    rows = weather().assign(gpp_unc=0.5, tmin_sd=1.0)
    rows.loc[rows["year"] == 2002, ["gpp", "et"]] = np.nan
    sites = Sites(rows)
    target = SimulatedTarget(sites, None, None, "gpp", None)
    assert (target.values["sd"] == 0.5).all()
    assert target.series[0].cells.tolist() == [*range(12), *range(24, 48)]
    assert target.table["time"].dt.year.values.tolist() == sites.months["year"].tolist()
    x = np.array([target.space.lower * 0.6 + target.space.upper * 0.4] * 3)
    np.testing.assert_allclose(target.simulate_all(torch.tensor(x))["et"], sites.run(target.space.names, x)["et"])


def test_tower_fluxes_conserve_carbon_and_energy():
    forcing, _ = synthetic_forcing(torch.zeros((), dtype=torch.float64))
    fluxes = land.tower_fluxes({"t_opt": torch.tensor([[18.0], [28.0]])}, forcing)
    assert fluxes["nee"].shape == (2, 4, 12) and fluxes["nee"].abs().max() > 1
    np.testing.assert_allclose(fluxes["nee"].sum(dim=-1), 0, atol=1e-10)
    radiation = 0.55 * forcing.radiation[:, 0] / 0.0864
    np.testing.assert_allclose(fluxes["latent_heat"] + fluxes["sensible_heat"], radiation.expand(2, -1, -1))


@pytest.mark.long
@pytest.mark.filterwarnings(
    "ignore:The optimum is on a bound", "ignore:The observations do not identify", "ignore:.*another optimum"
)
def test_the_callmip_example_fits_every_value_with_the_files_uncertainty(real_data, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMULATORS_DATA", str(real_data))
    example = runpy.run_path(ROOT / "examples/callmip/calibrate.py")
    files = [xr.load_dataset(path) for path in example["observations"].values()]
    stated = np.concatenate([file[f"{name}_uc_daily"] for name in ("NEE", "Qle", "Qh") for file in files])
    np.testing.assert_allclose(example["result"]["observed_sd"], stated[~np.isnan(stated)])
    rmse = example["result"]["rmse"].sel(split="train", stream=["NEE_daily", "Qle_daily"])
    assert (rmse.sel(fit="after") < rmse.sel(fit="before")).all()
    bands, runs = (xr.load_dataset(f"results/callmip/{name}.nc") for name in ("bands", "constrained_ensemble"))
    low, high = bands["NEE_daily"].sel(stage="constrained", level=[0.05, 0.95]).to_numpy()
    assert ((low <= runs["NEE_daily"]) & (runs["NEE_daily"] <= high)).mean() == pytest.approx(0.9, abs=0.06)

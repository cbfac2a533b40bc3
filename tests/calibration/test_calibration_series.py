"""Calibration against series and fields, whose errors are checked; and the land model at flux sites."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.linear_gaussian import analytic, assert_posterior, quietly
from helpers.series import OPTIONS, lines, months, profile, weather

import emulators as em
from emulators.calibration.cost import Cost, Errors
from emulators.calibration.priors import Prior
from emulators.calibration.targets import EmulatedTarget
from emulators.simulators import land
from emulators.simulators.sites import Sites


def test_series_with_gaps_sites_and_true_errors_are_exact():
    rows = months().assign(gpp_sd=0.3, site=["NA"] * 48 + ["b"] * 72, split=(["train"] * 20 + ["test"] * 4) * 5)
    rows.loc[::7, "et"], rows.loc[3, "gpp"] = np.nan, -9999
    result = em.calibrate(lines(rows), rows, sd={"et": 0.3}, **OPTIONS)
    wave = np.sin(rows["month"] * np.pi / 6)
    a, y = np.c_[np.r_[wave * 0 + 1, -wave], np.r_[wave, wave * 0 + 1]], np.r_[rows["gpp"], rows["et"]]

    def expected(chosen):
        used = np.tile(chosen & (rows["split"] == "train"), 2) & (y > -99)
        return analytic(np.zeros(2), np.eye(2), 0.09 * np.eye(used.sum()), a[used], y[used])

    assert_posterior(result, *expected(True))
    np.testing.assert_allclose(result["site_best"].sel(site="NA"), expected(rows["site"] == "NA")[0], atol=1e-8)
    miss = (y - a @ result["best"].to_numpy())[120:][rows["split"] == "test"]
    assert result["rmse"].sel(fit="after", split="held_out", stream="et") == pytest.approx(np.nanmean(miss**2) ** 0.5)


def test_errors_that_are_too_small_and_correlated_are_found_out():
    rows = months(1200, 0.7)
    result = em.calibrate(lines(rows), rows, sd={"*": 0.03}, **OPTIONS)
    np.testing.assert_allclose(result["added_sd"], 0.3, rtol=0.1)
    np.testing.assert_allclose(result["independent"], 1200 * 0.3 / 1.7, rtol=0.35)
    with pytest.warns(em.EmulatorWarning, match="times the stated errors"):
        stated = em.calibrate(lines(rows), rows, sd={"*": 0.03}, errors="stated", **OPTIONS)
    # Each parameter shifts one stream and scales a wave in the other. These are the errors' spectrum at the two.
    power = 0.3**2 * (1 - 0.7**2) / (1 - 2 * 0.7 * np.cos([0, np.pi / 6]) + 0.7**2)
    np.testing.assert_allclose(result["sd"], (np.array([1200, 600]) / power).sum() ** -0.5, rtol=0.12)
    np.testing.assert_allclose(stated["sd"], 0.03 / 1800**0.5, rtol=0.05)

    shuffled = rows.sample(frac=1, random_state=0)
    tiny = shuffled.assign(gpp=shuffled["gpp"] * 1e-9, et=shuffled["et"] + 1e6)

    def converted(p):
        streams = lines(shuffled)(p)
        return {"gpp": streams["gpp"] * 1e-9, "et": streams["et"] + 1e6}

    other = em.calibrate(converted, tiny, sd={"gpp": 0.03e-9, "et": 0.03}, **OPTIONS)
    assert_posterior(other, result["best"], result["covariance"].to_numpy(), 1e-5)


def test_columns_are_found_in_any_case_and_dates_order_the_rows():
    rows = months(correlation=0.7)
    usual = em.calibrate(lines(rows), rows, sd=0.3, **OPTIONS)
    rows = rows.assign(date=pd.date_range("2001", periods=120, freq="MS").astype(str)).sample(frac=1, random_state=0)
    typed = pd.DataFrame({"Date": rows["date"], "GPP": rows["gpp"], "et": rows["et"], "GPP_SD": 0.3, "ET_sd": 0.3})
    assert_posterior(em.calibrate(lines(rows), typed, **OPTIONS), usual["best"], usual["covariance"].to_numpy())
    with pytest.warns(em.EmulatorWarning, match="no column for gpp"):
        em.calibrate(lines(rows), typed.rename(columns={"GPP": "GPP_NT"}), **OPTIONS)


@pytest.mark.long
def test_particles_check_the_errors_of_each_site_as_the_hessian_does():
    rows = months(correlation=0.7).assign(site=["a"] * 48 + ["b"] * 72)
    exact, sampled = (em.calibrate(lines(rows), rows, method=how, **OPTIONS) for how in ("hessian", "sampled"))
    for key in ("sd", "site_sd", "added_sd", "independent"):
        np.testing.assert_allclose(sampled[key], exact[key], rtol=0.1)
    assert (abs(sampled["site_best"] - exact["site_best"]) < 0.2 * exact["site_sd"]).all()


def test_a_whole_site_can_be_held_out():
    rows = months().assign(Site=["a"] * 60 + ["b"] * 60, Split=["test"] * 60 + ["train"] * 60)
    result = em.calibrate(lines(rows), rows, **OPTIONS)
    alone = em.calibrate(lines(rows[60:]), rows[60:], **OPTIONS)
    np.testing.assert_allclose(result["best"], alone["best"], atol=1e-6)
    np.testing.assert_allclose(result["site_sd"].sel(site="a"), 1, rtol=0.1)


def test_labels_do_not_decide_whether_a_dimension_is_ordered():
    names = list("abcdefghijklmnop")

    def result(labels):
        runs = em.latin_hypercube({"a": (0, 1)}, 12).rename_axis("member").to_xarray()
        shape = xr.DataArray(np.linspace(1, 2, 16), {"pft": labels})
        emulator = em.fit(em.read(runs.assign(lai=runs["a"] * shape), ["a"], ["lai"], {"a": (0, 1)}), "gp")
        observed = (0.4 * shape + np.random.default_rng(0).normal(0.05, 0.2, 16)).rename("lai")
        return quietly(em.calibrate, emulator, em.Observations.read(observed, sd=0.05), starts=1)

    np.testing.assert_allclose(result(names)["quantiles"], result(np.arange(16))["quantiles"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"split": "trian"}, "Did you mean 'train'"),
        ({"et": np.nan}, "no value to fit for the stream 'et'"),
        ({"et_sd": -1}, "negative or infinite in data row 1"),
        ({"et": np.inf}, "not finite"),
        ({"year": [*range(119), np.nan]}, "row 120 .* no year. If it is a total"),
        ({"site": ["North", *["north"] * 119]}, "Whatever their case.*north"),
    ],
)
def test_faults_in_a_table_of_series_are_named(change, message):
    with pytest.raises(em.DataError, match=message):
        em.calibrate(lines(months()), months().assign(**change), **OPTIONS)


def test_errors_that_cannot_be_found_or_that_swamp_the_values_are_named():
    rows = months()
    with pytest.raises(em.DataError, match="Give an sd above 0"):
        em.calibrate(lines(rows[:1]), rows[:1], **OPTIONS)
    with pytest.warns(em.EmulatorWarning) as caught:
        em.calibrate(lines(rows), rows.assign(gpp=rows["gpp"] + 273), sd=0.3, **OPTIONS)
    assert any(str(warning.message).startswith("The best fit misses gpp by over twice") for warning in caught)


def test_a_simulator_may_use_numpy():
    rows = months()
    exact = em.calibrate(lines(rows), rows, sd=0.3, **OPTIONS)
    result = em.calibrate(lambda p: {k: v.numpy() for k, v in lines(rows)(p).items()}, rows, sd=0.3, **OPTIONS)
    assert (abs(result["quantiles"] - exact["quantiles"]) < 0.25 * exact["sd"]).all()


def test_faults_of_a_simulator_are_named():
    for simulator, message in (
        (lines(months(12)), r"here \(\d+, 120\), not \(\d+, 12\)"),
        (lambda p: p["a"], "by name"),
        (lambda p: p["c"], "raised KeyError: 'c'.* each of a, b"),
        (lambda p: {"gpp": torch.tensor(p["a"].numpy() * np.ones(120))}, "no gradient.*method=sampled"),
    ):
        with pytest.raises(em.EmulatorError, match=message):
            em.calibrate(simulator, months(), method="hessian", **OPTIONS)


def test_condensed_cells_give_the_posterior_of_all_the_cells(monkeypatch):
    """Two fields, one of them with fewer cells than twice its scores, and a scalar."""

    def outputs(a, b):
        return {
            "v": profile(a, b),
            "s": a + np.sin(3 * b),
            "w": profile(b, a).isel(level=[3, 20, 29]).rename(level="z"),
        }

    runs = em.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 12).rename_axis("member").to_xarray()
    data = em.read(runs.assign(outputs(runs["a"], runs["b"])), ["a", "b"], ["v", "s", "w"], {"a": (0, 1), "b": (0, 1)})
    emulator, truth = em.fit(data, "gp", components=2), outputs(0.6, 0.4)
    observations = em.Observations.read(xr.Dataset(truth) + 0.03, sd=0.02)
    condensed = quietly(em.calibrate, emulator, observations, starts=2)
    monkeypatch.setattr("emulators.calibration.targets._Site.linear_cells", lambda site: None)
    whole = quietly(em.calibrate, emulator, observations, starts=2)
    # Condensed, the cells' variances follow x by one factor, and not each by its own.
    assert (abs(condensed["quantiles"] - whole["quantiles"]) < 0.25 * whole["sd"]).all()


@pytest.mark.parametrize("transform", [None, "log"])
def test_a_fields_emulator_error_is_shared_between_its_cells(transform):
    runs = em.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 12).rename_axis("member").to_xarray()
    data = em.read(runs.assign(v=profile(runs["a"], runs["b"])), ["a", "b"], ["v"], {"a": (0, 1), "b": (0, 1)})
    emulator = em.fit(data, "gp", components=3, transforms={"v": transform})
    observed = profile(0.6, 0.4) + np.random.default_rng(0).normal(0, 0.02, 30)
    observed[4] = np.nan
    kept, observations = np.arange(30) != 4, em.Observations.read(observed[::-1], sd=0.02)
    result = quietly(em.calibrate, emulator, observations, errors="stated", starts=2)
    cost = Cost(EmulatedTarget(emulator, observations, None), Prior(emulator.space, emulator.device), None)
    target, ones, x = cost.target, np.ones(29), torch.tensor([[[0.6, 0.4]]]).double()
    target.linear, (mean, variance) = None, (moment.numpy() for moment in target.predict(x))
    shared, own = target.shared * np.sqrt(variance[0]), target.independent * variance[0]
    covariance = shared.T @ shared + np.diag(own + 0.02**2)
    # Where the errors were taken, the cost is that of a Gaussian with their covariance.
    found = cost.with_errors(Errors(variance[0], ones, 0 * ones, ones)).squares(x)
    miss = observed.to_numpy()[kept] - mean[0]
    assert found.item() == pytest.approx(miss @ np.linalg.solve(covariance, miss), rel=1e-3)
    assert (abs(result["best"] - [0.6, 0.4]) < 3 * result["sd"]).all()
    dense = quietly(em.calibrate, emulator, observations, observation_covariance=0.02**2 * np.eye(29), starts=2)
    assert_posterior(dense, result["best"], result["covariance"].to_numpy(), 1e-6)
    assert result["v.after"].isnull().values.tolist() == (~kept).tolist()


def test_a_site_is_the_land_model_in_balance():
    rows = weather()
    rows.loc[rows["year"] == 2002, ["gpp", "et"]] = np.nan
    sites = Sites(rows.sample(frac=1, random_state=0))
    drivers = torch.tensor(rows[["tmin", "rad", "precip", "co2"]].to_numpy()).reshape(2, 4, 12, 4).unbind(-1)
    forcing = land.Forcing(drivers[0] + 4, *drivers[1:3], drivers[3][..., 0], drivers[3][..., 0] * 0)
    t_opt = torch.tensor([[20.0, 28.0], [24.0, 24.0]], dtype=torch.float64)
    whole = land.simulate({"t_opt": t_opt}, forcing, monthly=True)
    for name, values in sites.simulate({"t_opt": t_opt}).items():
        np.testing.assert_allclose(values, whole[f"monthly_{name}"][:, :, [0, 2, 3]].flatten(1), rtol=2e-3)
        np.testing.assert_allclose(sites.run(["t_opt"], [24.0])[name], values[1])


def test_other_bounds_for_the_land_model_keep_its_other_parameters():
    options = {"space": {"t_opt": (5, 45)}, "inputs": "t_opt", "errors": "stated", "sd": 1, "starts": 1}
    result = quietly(em.calibrate, Sites(weather(["cool"], 1)), **options)
    assert "light_use" in result["held"]
    own = result.sel(input="t_opt")
    assert (own["upper"], own["units"], own["prior_mean"]) == (45, "°C", pytest.approx(23))


def test_faults_in_the_weather_are_named():
    with pytest.raises(em.DataError, match="fails for cool 2001"):
        Sites(weather()[1:])
    with pytest.raises(em.DataError, match="'rad' has gaps at cool, warm"):
        Sites(weather().assign(rad=-9999))
    with pytest.raises(em.EmulatorError, match="Did you mean 'warm'"):
        Sites(weather(), ["worm"])


@pytest.mark.long
def test_the_land_models_own_parameters_are_recovered_at_each_site():
    rows, rng = weather(), np.random.default_rng(0)
    truth = Sites(rows).simulate({"t_opt": torch.tensor([19.0, 27.0]), "priestley_taylor": 1.1})
    rows = rows.assign(**{name: rng.normal(values.numpy(), 0.1) for name, values in truth.items()})
    result = quietly(em.calibrate, Sites(rows), inputs=["t_opt", "priestley_taylor"], starts=2)
    assert (abs(result["site_best"] - [[19, 1.1], [27, 1.1]]) < 3 * result["site_sd"]).all()
    assert (result["site_sd"] < [0.3, 0.01]).all()
    # No one value suits both, and the joint posterior does not pretend so.
    assert result["sd"][0] > 5 * result["site_sd"][:, 0].max()

"""Constrained projections, parameter sets and joint draws, against analytic answers and held-out runs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.jules import jules_series
from helpers.linear_gaussian import OUTPUTS, SD, WIDE, A, Y, analytic, linear, quietly, table
from helpers.series import OPTIONS, lines, months, profile
from helpers.twins import PRIOR, curves, fitted
from scipy import stats

import emulators as em
from emulators.cli import main

PAST = {"name": ["past"], "value": [50.0], "sd": [0.5]}


def assert_band(band, mean, sd, tolerance=0.15):
    exact = mean + np.multiply.outer(stats.norm.ppf(band["level"]), sd)
    assert (abs(band - exact) < tolerance * sd).all()


@pytest.fixture(scope="module")
def shared_error():
    """The future is the past plus 5, and the emulator cannot predict either to better than 10."""
    random = np.random.default_rng(0)
    a = random.random(100)
    past = 100 * a + 10 * random.normal(size=100)
    runs = {"a": a, "past": past, "future": past + 5, "other": 100 * a + 10 * random.normal(size=100)}
    return em.fit(em.read(runs, ["a"], ["past", "future", "other"], {"a": (0, 1)}), "gp")


@pytest.fixture(scope="module")
def fields():
    runs = em.latin_hypercube({"a": (0, 1), "b": (0, 1)}, 30).rename_axis("member").to_xarray()
    v = profile(runs["a"], runs["b"])
    year, lat = (
        xr.DataArray(np.linspace(0, 1, 20), {"year": range(2000, 2020)}),
        xr.DataArray([1.0, 2], {"lat": [0, 9]}),
    )
    outputs = {"v": v, "c": runs["a"] + runs["b"] * year, "map": (v * lat).rename(level="lon"), "s": runs["a"] ** 2}
    return em.fit(em.read(runs.assign(outputs), ["a", "b"], list(outputs), {"a": (0, 1), "b": (0, 1)}), "gp")


def test_a_linear_gaussian_projection_is_the_kalman_update():
    """Three outputs are observed, and each output has an error of its own."""
    bands = em.project(linear(sd=0.3), table()[:3], prior_sd={"*": 1})
    prior = A @ A.T + 0.09 * np.eye(5)
    mean, covariance = analytic(np.zeros(5), prior, np.diag(SD[:3] ** 2), np.eye(5)[:3], Y[:3])
    assert list(bands) == OUTPUTS and bands["u"].dims == ("stage", "level") and bands["u"].attrs["observed"] == Y[0]
    found = bands.to_dataarray().transpose(..., "variable")
    assert_band(found.sel(stage="prior"), 0, np.sqrt(prior.diagonal()))
    assert_band(found.sel(stage="constrained"), mean, np.sqrt(covariance.diagonal()))


@pytest.mark.parametrize("source", [None, em.calibrate, em.history_match, em.sample_nroy])
def test_an_error_that_past_and_future_share_cancels(shared_error, source):
    bands = em.project(shared_error, PAST, result=source and source(shared_error, PAST)).sel(stage="constrained")
    assert_band(bands["past"], 50, 0.5, 0.2)
    assert_band(bands["future"], 55, 0.5, 0.2)
    assert np.ptp(bands["other"].sel(level=[0.05, 0.95]).values) == pytest.approx(3.29 * 200**0.5, rel=0.2)


def test_a_match_of_an_exact_function_is_weighed_by_the_likelihood():
    space = {"a": (0, 1), "k": {"lower": 0, "upper": 1, "scale": "switch"}, "held": (2, 2)}
    model = em.from_function(lambda x: torch.stack([x[:, 0], 10 * x[:, 0] + x[:, 2], x[:, 1]], 1), space, list("uvw"))
    observed = table(0.5, 0.05, ["u"])
    bands = em.project(model, observed, result=em.history_match(model, observed, 50_000))
    assert_band(bands["v"].sel(stage="constrained"), 7, 0.5)
    np.testing.assert_allclose(bands["v"].sel(stage="prior"), 2 + 10 * bands["level"], atol=0.02)
    assert bands["w"].sel(level=[0.05, 0.95]).values.tolist() == [[0, 1], [0, 1]]


def test_series_maps_and_sums_keep_their_dimensions(fields, tmp_path):
    emulator = em.derive(fields, {"gain": {"c": {"mean": {"year": "2015-2019 minus 2000-2004"}}}})
    truth = emulator.predict({"a": [0.6], "b": [0.4]}).mean.isel(row=0, drop=True)
    observed = em.Observations.read(truth["c"][:10], sd=0.02)
    bands = quietly(em.project, emulator, observed)
    assert bands["v"].dims == ("stage", "level", "v.level") and bands["map"].dims[2:] == truth["map"].dims
    for name, array in bands.items():
        (_, _), (low, high) = wide = array.sel(level=[0.05, 0.95]).to_numpy()
        assert (
            (low <= truth[name]).all() and (truth[name] <= high).all() and (high - low < wide[0, 1] - wide[0, 0]).all()
        )
    np.testing.assert_array_equal(bands["c.observed"].dropna("year"), truth["c"][:10])
    bands.to_netcdf(tmp_path / "bands.nc")
    summary = em.write_report(tmp_path / "report.html", xr.load_dataset(tmp_path / "bands.nc"))
    assert summary[0].startswith("Given the observations, c at the last step is ")
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 3


def test_each_sites_emulator_is_conditioned(shared_error):
    bands = em.project({"n": shared_error, "s": shared_error}, {"n": PAST, "s": PAST}, "future")
    assert list(bands) == ["future at n", "future at s"]
    assert_band(bands["future at s"].sel(stage="constrained"), 55, 0.5**1.5, 0.3)


def test_a_simulator_gives_bands_at_unobserved_times_and_for_unobserved_streams():
    rows = months(48).drop(columns="et")
    rows.loc[24:, "gpp"] = np.nan
    options = {"sd": 0.3, "streams": "gpp", "errors": "stated"}
    result = em.calibrate(lines(rows), rows, **OPTIONS, **options)
    bands = em.project(lines(rows), rows, result=result, **options)
    wave = np.sin(rows["month"].to_numpy() * np.pi / 6)
    for name, slopes in (("gpp", np.c_[wave * 0 + 1, wave]), ("et", np.c_[-wave, wave * 0 + 1])):
        sd = np.sqrt((slopes @ result["covariance"].to_numpy() * slopes).sum(axis=1))
        assert_band(bands[name].sel(stage="constrained"), slopes @ result["best"].to_numpy(), sd)
    assert bands["gpp.observed"].count() == 24 and bands["time"].dt.month.values.tolist() == rows["month"].tolist()


def test_mistakes_are_named(shared_error):
    result, match = em.calibrate(shared_error, PAST), em.history_match(shared_error, PAST, 1000)
    for arguments, message in (
        ({"outputs": ["futur"]}, "Did you mean 'future'"),
        ({"result": result, "observations": PAST | {"value": [51.0]}}, "other observations"),
        ({"result": result, "observations": PAST | {"sd": [5.0]}}, "other errors"),
        ({"result": result.assign(after=result["after"] + 1)}, "another emulator"),
        ({"result": match, "observations": PAST | {"value": [51.0]}}, "another value or sd of past"),
        ({"result": "posterior.nc"}, "opens a stored one"),
        ({"result": result, "prior": {"a": 0.5}}, "prior does not go with a result"),
        ({"result": result.drop_vars("prior_samples")}, "must be repeated"),
        ({"result": match.isel(point=slice(10))}, "at least 50 NROY points"),
        ({"result": result.assign_coords(input=["b"])}, "no values of a"),
    ):
        with pytest.raises(em.EmulatorError, match=message):
            em.project(shared_error, **{"observations": PAST} | arguments)
    with pytest.warns(em.EmulatorWarning, match="No NROY point fits"):
        em.project(shared_error, PAST | {"value": [150.0]}, result=em.sample_nroy(shared_error, PAST, 100))
    with pytest.raises(em.EmulatorError, match="sample_nroy finds more"):
        em.parameter_sets(match, 1000)


def test_parameter_sets_follow_each_stage_and_can_be_run(tmp_path):
    b = 0.5 + 0.5 * np.eye(2)
    result = em.calibrate(linear(), table(), fixed={"c": 0.6}, prior_covariance=b)
    mean, covariance = analytic(np.zeros(2), b, np.diag(SD**2), A[:, :2], Y - 0.6 * A[:, 2])
    for stage, centre, spread in (("prior", 0, b), ("constrained", mean, covariance)):
        sets = em.parameter_sets(result, 1000, stage=stage)
        assert list(sets) == list(WIDE) and (sets["c"] == 0.6).all()
        white = (sets[["a", "b"]].to_numpy() - centre) @ np.linalg.inv(np.linalg.cholesky(spread)).T
        np.testing.assert_allclose(white.T @ white / 1000, np.eye(2), atol=0.15)
    (tmp_path / "run.txt").write_text("{{ a }} {{ b }} {{ c }}")
    folders = em.write_runs(sets := em.parameter_sets(result, 3), tmp_path / "runs", tmp_path / "run.txt")
    np.testing.assert_allclose(np.loadtxt(folders[2] / "run.txt"), sets.iloc[2])


def test_parameter_sets_of_a_match_are_nroy(shared_error):
    match = em.history_match(shared_error, PAST, 10_000)
    assert em.history_match(shared_error, PAST, em.parameter_sets(match))["nroy"].all()
    np.testing.assert_array_equal(np.sort(em.parameter_sets(match, stage="prior")["a"] // 0.01), np.arange(100))


def test_joint_draws_share_the_errors_that_held_out_runs_do(shared_error):
    draws = em.draw(shared_error, {"a": [0.3, 0.7]}, 2000)
    np.testing.assert_allclose(draws["past"].std("draw"), shared_error.predict({"a": [0.3, 0.7]}).sd["past"], rtol=0.1)
    np.testing.assert_allclose(draws["future"] - draws["past"], 5, atol=0.01)
    assert abs(xr.corr(draws["past"], draws["other"], "draw")).max() < 0.25


def test_the_commands_project(shared_error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared_error.save("y.safetensors")
    pd.DataFrame(PAST).to_csv("obs.csv", index=False)
    keys = ["checkpoint=y.safetensors", "observations=obs.csv"]
    main(["evaluate", *keys, "analysis.candidates=10000", "out=match"])
    main(["project", *keys, "outputs=[future]", "sets=7"])
    main(["project", *keys, "result=match", "out=again"])
    for folder in ("match", "results/projection", "again"):
        bands = pd.read_csv(f"{folder}/bands.csv").set_index(["output", "stage"])
        np.testing.assert_allclose(bands.loc[("future", "constrained"), ["q5", "q95"]], [54.18, 55.82], atol=0.1)
        assert "Given the observations, future is 55" in Path(folder, "report.html").read_text(encoding="utf-8")
    assert pd.read_csv("results/projection/prior_sets.csv")["member"].iloc[-1] == "prior0007"
    with pytest.raises(SystemExit, match="does not go with result"):
        main(["project", *keys, "result=match", "prior={a:0.5}"])


def test_evaluate_projects_outputs_of_any_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a = np.linspace(0, 1, 20)
    runs = {"a": a, "stage": 2 * a, "=GPP (g/m2)": 3 * a, "observed": 4 * a, "constant": 1 + 0 * a}
    quietly(em.fit, quietly(em.read, runs, ["a"], list(runs)[1:]), "gp").save("y.safetensors")
    table(1.0, 0.01, ["stage"]).to_csv("obs.csv", index=False)
    main(["evaluate", "checkpoint=y.safetensors", "observations=obs.csv", "analysis.candidates=10000", "out=."])
    medians = xr.load_dataset("bands.nc").sel(stage="constrained", level=0.5).to_dataarray().to_series()
    assert medians.to_dict() == pytest.approx({"stage_": 1, "_GPP (g_m2)": 1.5, "observed": 2, "constant": 1}, abs=0.01)
    assert "'=GPP (g/m2)" in pd.read_csv("bands.csv")["output"].tolist()


def held(bands, truth):
    low, high = (bands.sel(stage="constrained", level=level).to_numpy() for level in (0.05, 0.95))
    return (low <= truth) & (truth <= high)


@pytest.mark.long
@pytest.mark.parametrize("source", [em.calibrate, em.history_match])
@pytest.mark.parametrize("count", [1, 40])
def test_bands_hold_the_truth_in_twin_experiments(source, count):
    """The first of 60 synthetic outputs are observed, through 40 runs, and the last 20 are projected."""
    emulators, hits, own = [fitted(curves, "abcd", 40, seed) for seed in range(5)], [], []
    more = [100_000] if source is em.history_match else []
    for seed in range(100):
        random, emulator = np.random.default_rng(seed), emulators[seed % 5]
        x = (PRIOR if source is em.calibrate else stats.uniform).rvs(size=(1, 4), random_state=random)
        truth, (mean, variance) = curves(x)[0], emulator.moments(torch.tensor(x))
        own.append((abs(mean[0].numpy() - truth) < 1.645 * variance[0].sqrt().numpy())[40:])
        observed = table(random.normal(truth[:count], 0.03), 0.03, emulator.outputs[:count])
        bands = quietly(em.project, emulator, observed, result=quietly(source, emulator, observed, *more))
        hits.append(held(bands.to_dataarray(), truth)[40:])
    print(f"\n{count} observed, from {source.__name__}: {np.mean(hits):.3f}; the emulator's own {np.mean(own):.3f}")
    # Where the emulator's error is most of a band, that is as cautious as the emulator's own interval.
    assert 0.85 <= np.mean(hits) <= max(0.96, np.mean(own) + 0.02)


@pytest.mark.long
@pytest.mark.parametrize("model", ["auto", "gp"])
def test_jules_vegetation_carbon_is_projected_from_its_past(real_data, model):
    train, test = jules_series(real_data, "cv")
    emulator = em.derive(quietly(em.fit, train, model), {"past": {"cv": {"mean": {"year": [1960, 1990]}}}})
    random, hits, shares = np.random.default_rng(0), [], []
    for run in test.columns(["cv"]):
        observed = table(random.normal(run[99:130].mean(), 5), 5, ["past"])
        band = quietly(em.project, emulator, observed, "cv")["cv"].sel(year=2014)
        prior, constrained = band.sel(level=0.95) - band.sel(level=0.05)
        hits.append(held(band, run[-1]))
        shares.append((constrained / prior).item())
    print(
        f"\nJULES, {model}: {np.mean(hits):.3f} of {len(hits)}; width {np.mean(shares):.3f}, at most {max(shares):.3f}"
    )
    assert 0.83 <= np.mean(hits) <= 0.97 and np.mean(shares) <= 0.2

"""Emergent constraints, and the commands that calibrate and constrain."""

import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import ROOT, fit_runs, make_runs
from helpers.manual import commands
from helpers.series import weather
from scipy import integrate, stats

import emulators as em
from emulators.cli import main

X = np.linspace(0, 1, 12)
Y = 3 - 2 * X + np.random.default_rng(0).normal(0, 0.2, 12)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def published(here, real_data, monkeypatch):
    monkeypatch.setenv("EMULATORS_DATA", str(real_data))


def test_the_distribution_is_the_integral_of_equation_3():
    result, line = em.emergent_constraint(X, Y, 0.7, 0.15), stats.linregress(X, Y)
    scatter = np.std(Y - line.intercept - line.slope * X, ddof=2)

    def integrand(x, y, of):
        sd = np.sqrt(scatter**2 * (1 + 1 / 12) + (line.stderr * (x - X.mean())) ** 2)
        return of(y, line.intercept + line.slope * x, sd) * stats.norm.pdf(x, 0.7, 0.15)

    x = np.linspace(-0.5, 2, 2001)[:, None]
    for key, of in (("pdf", stats.norm.pdf), ("cdf", stats.norm.cdf)):
        expected = integrate.trapezoid(integrand(x, result["y"].to_numpy(), of), x, axis=0)
        np.testing.assert_allclose(result[key], expected, atol=3e-4)
    assert (result["pdf"] * result["y"]).integrate("y") == pytest.approx(result["mean"].item(), rel=1e-3)
    assert (result["pdf"] * (result["y"] - result["mean"]) ** 2).integrate("y") == pytest.approx(
        result["sd"].item() ** 2, rel=3e-3
    )
    np.testing.assert_allclose(np.interp(result["quantiles"], result["y"], result["cdf"]), result["level"], atol=1e-4)
    found = [result[key] for key in ("slope", "intercept", "r", "p_value", "slope_sd", "prior_sd")]
    np.testing.assert_allclose(found, [*line, Y.std()])
    without = em.emergent_constraint(X[1:], Y[1:], 0.7, 0.15)
    np.testing.assert_allclose([result["left_out_mean"][0], result["left_out_sd"][0]], [without["mean"], without["sd"]])


def test_samples_units_order_and_gaps():
    usual = em.emergent_constraint(X, Y, 0.7, 0.1)
    sampled = em.emergent_constraint(X, Y, stats.norm.ppf(np.arange(0.5, 4000) / 4000, 0.7, 0.1))
    np.testing.assert_allclose(sampled["quantiles"], usual["quantiles"], atol=1e-3)
    other = em.emergent_constraint(X + 1e6, Y * 1e-9, 0.7 + 1e6, 0.1)
    np.testing.assert_allclose(other["quantiles"] * 1e9, usual["quantiles"], rtol=1e-7)
    x, y = pd.Series([*X, 0.5, 0.6], list("abcdefghijklmn")), pd.Series([*Y, np.nan, -9999], list("abcdefghijklmn"))
    with pytest.warns(em.EmulatorWarning, match="2 members with no x or no y: m, n"):
        assert em.emergent_constraint(x, y[::-1], 0.7, 0.1)["sd"] == pytest.approx(usual["sd"].item())


@pytest.mark.parametrize("sd", [0, 0.1])
def test_a_perfect_line_passes_the_observation_through(sd, tmp_path):
    result = em.emergent_constraint([0, 1, 2], [1, 3, 5], 1, sd)
    np.testing.assert_allclose(result["quantiles"], 3 + 2 * sd * stats.norm.ppf(result["level"]), atol=1e-3)
    assert re.search(r"y is 3(\.0+)? ", em.write_report(tmp_path / "page.html", result)[0])


def test_warnings():
    with pytest.warns(em.EmulatorWarning, match="outside the ensemble's range of 0 to 1"):
        assert em.emergent_constraint(X, Y, 1.1, 0.1)["outside"] == pytest.approx(stats.norm.cdf(1), abs=1e-3)
    with pytest.warns(em.EmulatorWarning, match="not significant"):
        em.emergent_constraint(X, (X - 0.5) ** 2, 0.5, 0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y[1:], 0.5, 0.1), "12 members and y has 11"),
        ((X[:2], Y[:2], 0.5, 0.1), "at least 3"),
        ((X * 0, Y, 0.5, 0.1), "same x"),
        ((X, Y, 0.5), "observed_sd"),
        ((X, Y, 0.5, -1), "observed_sd must be a number"),
        ((X, Y, np.nan, 1), "missing"),
        ((X, Y, "warm", 1), "must be numbers"),
        ((X, Y, [0.4, 0.5], 1), "Leave observed_sd out"),
        ((X, Y, (0.5, 0.1)), "at least 10 samples"),
        ((X, Y, xr.Dataset()), "not a result of calibrate"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.emergent_constraint(*arguments)


def shown_commands(page, without="study="):
    return [words for words in commands(f"docs/{page}") if not re.search(without, " ".join(words))]


def test_the_commands_of_the_manual(here, observed):
    with warnings.catch_warnings(action="ignore"):
        import arviz

    emulator = fit_runs(make_runs(noise=0.02))
    emulator.save("y.safetensors")
    observed.to_csv("obs.csv", index=False)
    pd.DataFrame({"model": ["=<b>", *"bcdefghijkl"], "a": X, "warming": Y}).to_csv("ensemble.csv", index=False)
    for command in shown_commands("calibration.md", "study=|simulator="):
        main([*command, *["mcmc.steps=100"] * (command[0] == "calibrate")])
    result = xr.load_dataset("results/calibration/posterior.nc")
    np.testing.assert_array_equal(
        arviz.from_netcdf("results/calibration/chains.nc").posterior["a"], result["samples"][..., 0]
    )
    np.testing.assert_allclose(pd.read_csv("predictions.csv")[["y_mean", "z_mean"]].iloc[0], result["after"])
    assert "emulator&#39;s prediction" in Path("results/calibration/report.html").read_text(encoding="utf-8")

    for command in shown_commands("emergent-constraints.md"):
        main(command)
    assert xr.load_dataset("results/constraint/constraint.nc")["observed"] == pytest.approx(
        result["sampled_mean"][0].item()
    )
    assert xr.load_dataset("results/constraint/earlier/1/constraint.nc")["observed"] == 0.4
    assert "=<b>" not in Path("results/constraint/report.html").read_text(encoding="utf-8")
    assert pd.read_csv("results/constraint/influence.csv")["member"][0] == "'=<b>"


def test_a_simulator_is_calibrated_from_the_command_line(here, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path.copy())
    light = np.arange(24.0)
    Path("fluxes.py").write_text(
        "import torch\nrun = lambda p: {'gpp': p['light_use'] * torch.arange(24), 'et': p['alpha'].expand(-1, 24)}\n"
    )
    noise = 0.1 * (-1) ** light
    pd.DataFrame({"gpp": 1.2 * light + noise, "et": 1.1 + noise}).to_csv("months.csv", index=False)
    Path("parameters.csv").write_text("name,lower,upper\nlight_use,0.5,2\nalpha,0.8,1.5\n")
    (command,) = shown_commands("calibration.md", "study=|checkpoint=")
    main([*command, "observed.sd=0.1", "method=sampled"])
    sds = 0.1 / np.sqrt([light @ light, 24])
    np.testing.assert_allclose(pd.read_csv("results/calibration/posterior.csv")["sd"], sds, rtol=0.1)
    assert (abs(pd.read_csv("results/calibration/best.csv")[["light_use", "alpha"]] - [1.2, 1.1]) < sds / 2).all(
        axis=None
    )
    assert "What is projected, given the observations?" in Path("results/calibration/report.html").read_text(
        encoding="utf-8"
    )
    result = em.emergent_constraint(0.5 + X, Y, xr.load_dataset("results/calibration/posterior.nc"), input="alpha")
    assert result["observed_sd"] == pytest.approx(sds[1], rel=0.1)


def test_a_fill_value_among_the_samples_is_refused():
    with pytest.raises(em.DataError, match="fill value"):
        em.emergent_constraint(X, Y, [*X, -9999])


def test_a_calibration_of_sites_feeds_the_constraint(here):
    weather(years=2).assign(gpp=lambda rows: rows["rad"] / 3, et=2.0).to_csv("sites.csv", index=False)
    main(["calibrate", "flux_table=sites.csv", "inputs=t_opt", "streams=gpp", "observed.sd=1", "starts=1"])
    calibration = xr.load_dataset("results/calibration/posterior.nc")
    assert pd.read_csv("results/calibration/sites.csv")["site"].tolist() == ["cool", "warm"]
    result = em.emergent_constraint(15 + 20 * X, Y, calibration)
    assert result["observed"] == pytest.approx(calibration["quantiles"].sel(level=0.5).item(), abs=0.1)
    np.testing.assert_allclose(result["site_pdf"].integrate("x"), 1, atol=0.02)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("calibrate", "Give checkpoint="),
        ("calibrate flux_table=a.csv checkpoint=b", "checkpoint does not go with flux_table"),
        ("calibrate simulator=a.py:f checkpoint=b", "checkpoint does not go with simulator"),
        ("calibrate checkpoint=[a,b] observations=c", "Give one checkpoint"),
        ("constrain table=summed.csv observed=1", "'Multi-model mean' .* looks like a summary"),
        ("constrain", "Give the ensemble"),
        ("constrain table=ensemble.csv", "in one way"),
        ("constrain table=ensemble.csv x=xx observed=1", "Did you mean 'x'"),
        ("constrain table=ensemble.csv calibration=none.nc", "Cannot read none.nc"),
    ],
)
def test_the_commands_name_mistakes(here, command, message):
    pd.DataFrame({"x": X, "y": Y}).to_csv("ensemble.csv", index=False)
    Path("summed.csv").write_text("model,x,y\nA,1,2\nB,2,3\nC,3,7\nMulti-model mean,2,4\n")
    with pytest.raises(SystemExit, match=message):
        main(command.split())


def test_the_booth_ensemble(published):
    main(["train", "study=emergent"])
    result = xr.load_dataset("results/emergent/constraint.nc")
    found = [result[key] for key in ("mean", "sd", "prior_mean", "prior_sd")]
    np.testing.assert_allclose(found, [492.9, 91.9, 606.6, 128.4], atol=0.05)
    assert result["p_value"] == pytest.approx(0.000153, abs=5e-7)


@pytest.mark.long
def test_the_flux_sites_study(published, capsys):
    main(["calibrate", "study=flux_sites", "mcmc.steps=1200"])
    assert xr.load_dataset("results/flux_sites/posterior.nc")["converged"].all()
    rmse = xr.load_dataset("results/flux_sites/posterior.nc")["rmse"].sel(split="held_out")
    assert (rmse.sel(fit=["after", "site_after"]) < 0.8 * rmse.sel(fit="before")).all()
    main(["constrain", "study=emergent", "calibration=results/flux_sites/posterior.nc"])
    assert "extrapolates" in capsys.readouterr().err


@pytest.mark.long
def test_the_clm5_study(published, capsys):
    main(["calibrate", "study=clm5"])
    result = xr.load_dataset("results/clm5/posterior.nc")
    before, after = result["rmse"].to_numpy().ravel()
    assert before == pytest.approx(13.0, abs=0.05) and after < 11.1 and result["converged"].all()
    assert "the emulator's prediction" in capsys.readouterr().out


def test_a_posterior_that_0_3_0_stored_still_serves(tmp_path):
    """Two sites observe a parameter itself, as 0.4 and 0.5, each with an sd of 0.05."""
    stored = xr.load_dataset(ROOT / "tests" / "posteriors" / "0.3.0.nc")
    assert em.emergent_constraint(X, Y, stored)["observed_sd"] == pytest.approx(0.05 / 2**0.5, rel=0.02)
    assert "a = 0.45 (0.392 to 0.508; 86 % narrower" in em.write_report(tmp_path / "report.html", stored)[0]

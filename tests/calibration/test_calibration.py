"""Variational calibration and MCMC, against analytic posteriors and twin experiments."""

import threading
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import fit_runs, make_runs
from helpers.linear_gaussian import INPUTS, OUTPUTS, SD, WIDE, A, Y, analytic, assert_posterior, linear, quietly, table
from scipy import stats

import emulators as em
from emulators.calibration.laplace import descend

UNIT = dict.fromkeys(INPUTS, (0, 1))


def assert_samples(result, exact):
    """Within about four standard errors of 5,000 independent samples."""
    levels = result["level"].to_numpy()[:, None]
    assert (abs(exact.cdf(result["quantiles"]) - levels) < 4 * np.sqrt(levels * (1 - levels) / 5000)).all()
    np.testing.assert_allclose(result["sd"], exact.std(), rtol=0.05)


def as_function(emulator, factor=1, offset=0):
    """With the same means and sds in other units, but with independent errors."""

    def converted(x):
        mean, variance = emulator.moments((x - offset) / factor)
        return mean * factor + offset, variance.sqrt() * factor

    return em.from_function(converted, dict.fromkeys(INPUTS, (offset, offset + factor)), emulator.outputs)


def test_a_linear_gaussian_problem_is_exact_with_emulator_variance_and_discrepancy():
    result = em.calibrate(linear(sd=0.2), table().assign(discrepancy=0.1), prior={"a": 1}, prior_sd={"*": 2, "c": 0.5})
    prior, b, r = np.array([1.0, 0, 0]), np.diag([4, 4, 0.25]), np.diag(SD**2 + 0.05)
    mean, covariance = analytic(prior, b, r)
    assert_posterior(result, mean, covariance)
    assert_samples(result, stats.norm(mean, np.sqrt(covariance.diagonal())))
    np.testing.assert_allclose(result["narrowing"], 1 - np.sqrt(covariance.diagonal() / b.diagonal()), atol=0.015)
    miss, departure = Y - A @ mean, mean - prior
    assert result["cost"] == pytest.approx(
        (miss @ np.linalg.solve(r, miss) + departure @ np.linalg.solve(b, departure)) / 2
    )
    np.testing.assert_allclose(result["after_sd"], np.sqrt((A @ covariance @ A.T).diagonal() + 0.04), rtol=0.04)


def test_full_covariances_are_exact_and_matched_by_name(tmp_path):
    b = pd.DataFrame(0.6 ** abs(np.arange(3) - np.arange(3)[:, None]) * 3, INPUTS, INPUTS)
    r = pd.DataFrame((0.5 + 0.5 * np.eye(5)) * SD * SD[:, None], OUTPUTS, OUTPUTS)
    expected = analytic(np.zeros(3), b.to_numpy(), r.to_numpy() + 0.09 * np.eye(5))
    b.iloc[::-1, [1, 2, 0]].to_csv(tmp_path / "b.csv")
    for prior, errors, rows in ((b.to_numpy(), r.to_numpy(), table()), (tmp_path / "b.csv", r, table()[::-1])):
        result = em.calibrate(linear(sd=0.3), rows, prior_covariance=prior, observation_covariance=errors, starts=2)
        assert_posterior(result, *expected)


def test_a_flat_prior_gives_least_squares_and_a_log_scale_a_lognormal():
    result = em.calibrate(linear(), table(), prior_sd={"*": np.inf}, starts=1)
    assert_posterior(result, np.linalg.lstsq(A / SD[:, None], Y / SD)[0], np.linalg.inv(A.T / SD**2 @ A))
    logged = em.from_function(torch.log, {"k": {"lower": 1e-3, "upper": 1e3, "scale": "log"}})
    result = em.calibrate(logged, table(2.0, 0.5, ["y"]), prior={"k": 1}, prior_sd={"k": 1}, starts=1)
    assert_samples(result, stats.lognorm(0.2**0.5, 0, np.exp(1.6)))


@pytest.mark.parametrize(("factor", "offset"), [(1e-9, 0), (1, 1e6)])
def test_units_do_not_matter(emulator, observed, factor, offset):
    other, usual = (
        as_function(emulator, factor, offset),
        quietly(em.calibrate, as_function(emulator), observed, starts=2),
    )
    result = quietly(
        em.calibrate, other, table(observed.value * factor + offset, observed.sd * factor, ["y", "z"]), starts=2
    )
    np.testing.assert_allclose((result["best"] - offset) / factor, usual["best"], atol=1e-5)
    np.testing.assert_allclose(result["hessian_sd"] / factor, usual["hessian_sd"], rtol=1e-4)
    np.testing.assert_allclose(result["sd"] / factor, usual["sd"], rtol=0.05)
    assert result["cost"] == pytest.approx(usual["cost"].item(), abs=1e-6)


def test_it_says_what_is_on_a_bound_or_not_identified():
    with pytest.warns(em.EmulatorWarning, match="on a bound of a[.]"):
        result = em.calibrate(linear(WIDE | {"a": (-20, 0.3)}), table(sd=4 * SD), prior={"a": 0})
    assert result["best"][0] == 0.3 and result["quantiles"][-1, 0] < 0.3
    assert result["on_bound"].values.tolist() == [True, False, False]
    sums = em.from_function(
        lambda x: torch.stack([x[:, 0] + x[:, 1], x[:, 2]], dim=1), WIDE | {"d": (0, 1)}, ["u", "v"]
    )
    with pytest.warns(em.EmulatorWarning, match="do not identify a, b, d[.]"):
        result = em.calibrate(sums, table([1, 2], 0.1, ["u", "v"]))
    assert_samples(result.sel(input=["d"]), stats.truncnorm(-1.25, 1.25, 0.5, 0.4))
    assert abs(result["narrowing"].sel(input="d")) < 0.02 and result["hessian_sd"].sel(input="d") == pytest.approx(0.4)


def test_scalars_that_miss_their_stated_errors_are_widened():
    with pytest.warns(em.EmulatorWarning, match="times the stated errors, so the posterior is too narrow"):
        stated = em.calibrate(linear(), table(sd=SD / 100), errors="stated", starts=1)
    with pytest.warns(em.EmulatorWarning, match="misses u, v, w, x and 1 more by .* so those were widened"):
        checked = em.calibrate(linear(), table(sd=SD / 100), starts=1)
    # The classical estimate of the errors' scale, on 2 degrees of freedom, is the least that would do.
    scale = np.sqrt(np.linalg.lstsq(A / SD[:, None], Y / SD)[1] / 2) * 100
    assert (checked["sd"] > scale * stated["sd"]).all()


def test_many_starts_find_the_better_optimum_and_name_a_rival():
    model = em.from_function(lambda x: torch.cat([x**2, x], dim=1), {"a": (-2, 2)}, ["u", "v"])
    clear = table([1, -1], [0.05, 0.3], ["u", "v"])
    for starts in (1, 8):  # One start ends at the worse optimum, and the particles then find the other.
        assert em.calibrate(model, clear, prior={"a": 0.7}, starts=starts)["best"] == pytest.approx(-1, abs=0.01)
    with pytest.warns(em.EmulatorWarning) as caught:
        result = em.mcmc(model, table([1], 0.05, ["u"]), steps=250)
    assert any("another optimum" in str(warning.message) for warning in caught) and not result["identified"]
    assert result["covariance"].item() == pytest.approx(1, abs=0.05) and result["hessian_sd"] < 0.03
    assert (result["samples"] > 0).mean() == pytest.approx(0.5, abs=0.1)


def test_the_posterior_keeps_out_of_where_runs_collapse():
    runs = make_runs(200)
    runs.loc[runs["c"] > 0.7, ["y", "z"]] = -5
    emulator = em.fit(quietly(em.read, runs, INPUTS, ["y"], UNIT, collapsed="y < -4"), "gp")
    sets = em.parameter_sets(quietly(em.calibrate, emulator, table(1.0, 0.1, ["y"])), 1000)
    assert (sets["c"] > 0.75).mean() < 0.01 and (sets["c"] > 0.6).mean() > 0.1


def test_parameters_can_be_held():
    space = WIDE | {"b": {"lower": 0, "upper": 1, "scale": "switch"}}
    with pytest.raises(em.EmulatorError, match="'b' is a switch"):
        em.calibrate(linear(space), table())
    expected = analytic(np.zeros(2), np.eye(2), np.diag(SD**2 + 1), A[:, [0, 2]], Y - A[:, 1])
    for model, options in ((linear(space, 1.0), {"fixed": {"b": 1}}), (linear(WIDE | {"b": (1, 1)}, 1.0), {})):
        result = em.calibrate(model, table(), prior_sd={"*": 1}, starts=1, **options)
        assert_posterior(result, *expected)
        assert result["held_value"].sel(held="b") == 1


def test_sites_are_calibrated_together_and_alone():
    flipped = em.from_function(lambda x: x.flip(1) @ torch.tensor(A).T, dict(reversed(WIDE.items())), OUTPUTS)
    observations = {"north": table(), "south": table(Y + 0.1)[:4]}
    result = em.calibrate({"north": linear(), "south": flipped}, observations, prior_sd={"*": 1}, starts=2)
    both = analytic(np.zeros(3), np.eye(3), np.diag([*SD, *SD[:4]]) ** 2, np.vstack([A, A[:4]]), [*Y, *Y[:4] + 0.1])
    assert_posterior(result, *both)
    mean, covariance = analytic(np.zeros(3), np.eye(3), np.diag(SD[:4] ** 2), A[:4], Y[:4] + 0.1)
    np.testing.assert_allclose(result["site_best"].sel(site="south"), mean, atol=1e-8)
    np.testing.assert_allclose(result["site_covariance"].sel(site="south"), covariance, atol=1e-10)


def test_the_search_steps_back_from_where_the_model_fails():
    model = em.from_function(lambda x: (0.8 - x).log(), {"a": (0, 1)})
    result = em.calibrate(model, table(np.log(0.1), 0.01, ["y"]))
    assert result["best"] == pytest.approx(0.7, abs=1e-4) and np.isinf(result["start_cost"]).any()


def test_an_error_in_the_model_leaves_no_thread_behind():
    calls, before = [], set(threading.enumerate())

    def failing(x):
        calls.append(1)
        return x**3 if len(calls) < 7 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        em.calibrate(em.from_function(failing, {"a": (0, 1)}), table(0.3, 0.01, ["y"]))
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("model", ["kriging", "mlp", "deep_ensemble", "lasso", "svm", "bayesian_ridge", "mars"])
def test_the_hessian_of_each_smooth_model_matches_differences(model, observed):
    emulator = fit_runs(make_runs(noise=0.02), model, space=UNIT)
    result = quietly(em.calibrate, as_function(emulator), observed, prior_sd={"*": 0.05}, starts=2)

    def cost(x):
        mean, variance = (moment.numpy() for moment in emulator.moments(torch.tensor(x)))
        total = variance + observed.sd.to_numpy() ** 2
        return ((mean - observed.value.to_numpy()) ** 2 / total + np.log(total)).sum(1) / 2 + ((x - 0.5) ** 2).sum(
            1
        ) * 200

    best, step = result["best"].to_numpy(), 1e-4 * np.eye(3)
    above, centre, below = cost(best + step), cost(best[None]), cost(best - step)
    assert (np.minimum(above, below) > centre).all()
    np.testing.assert_allclose(
        (above + below - 2 * centre) / 1e-8, np.diag(np.linalg.inv(result["hessian_covariance"])), rtol=0.1
    )


def test_on_a_bound_the_quantiles_follow_the_slope_of_the_cost():
    model = em.from_function(lambda x: x, {"a": (0, 1)})
    for value in (1.25, -0.25):
        with pytest.warns(em.EmulatorWarning, match="on a bound"):
            result = em.calibrate(model, table(value, 0.1, ["y"]), prior_sd={"a": np.inf}, starts=1)
        assert_samples(result, stats.truncnorm(-value / 0.1, (1 - value) / 0.1, value, 0.1))
        assert abs(result["shift"]) < 0.05 and abs(result["sd_ratio"] - 1) < 0.06


def test_particles_match_the_analytic_posterior_with_no_gradient():
    model = em.from_function(lambda x: torch.tensor(x.numpy()[:, :3] @ A.T), WIDE | {"d": (0, 1)}, OUTPUTS)
    with pytest.warns(em.EmulatorWarning, match="do not identify d[.]"):
        result = em.calibrate(model, table(), prior_sd={"*": 1}, method="sampled").sel(input=INPUTS, other_input=INPUTS)
    mean, covariance = analytic(np.zeros(3), np.eye(3), np.diag(SD**2))
    sd = np.sqrt(covariance.diagonal())
    assert (abs(result["quantiles"].sel(level=[0.16, 0.5, 0.84]) - mean - np.outer([-1, 0, 1], sd)) < 0.2 * sd).all()
    np.testing.assert_allclose(result["covariance"] / sd / sd[:, None], covariance / sd / sd[:, None], atol=0.15)
    np.testing.assert_allclose(result["after_sd"] ** 2, (A @ covariance @ A.T).diagonal(), rtol=0.4)


def test_particles_weigh_separate_modes_and_see_a_bound():
    model = em.from_function(lambda x: x**2, {"a": (-2, 2), "b": (0, 1)}, ["u", "v"])
    observations = table([1, 1.1], 0.05, ["u", "v"])
    result = quietly(em.calibrate, model, observations, prior={"a": 0.5}, prior_sd={"a": 1}, method="sampled")
    assert (result["samples"].sel(input="a") > 0).mean() == pytest.approx(1 / (1 + np.exp(-1)), abs=0.06)
    assert result["on_bound"].values.tolist() == [False, True]


@pytest.mark.parametrize(
    "model", ["cart", *(pytest.param(m, marks=pytest.mark.long) for m in ("random_forest", "xgboost"))]
)
def test_trees_give_the_posterior_that_a_grid_does(model, observed):
    emulator = fit_runs(make_runs(), model, space=UNIT)
    axis = (np.arange(40) + 0.5) / 40
    grid = np.stack(np.meshgrid(axis, axis, axis), axis=-1).reshape(-1, 3)
    mean, variance = (moment.numpy() for moment in emulator.moments(torch.tensor(grid)))
    density = stats.norm.pdf(observed.value.to_numpy(), mean, np.sqrt(variance + observed.sd.to_numpy() ** 2)).prod(1)
    density *= stats.norm.pdf(grid, 0.5, 0.4).prod(axis=1)
    centre, sd = np.average(grid, 0, density), np.sqrt(np.cov(grid.T, aweights=density).diagonal())
    for result in (quietly(em.calibrate, emulator, observed), quietly(em.mcmc, emulator, observed, steps=200)):
        assert (abs(result["samples"].mean(["chain", "draw"]) - centre) < 0.15 * sd).all()
        np.testing.assert_allclose(result["sd"], sd, rtol=0.1)
    assert abs(result["shift"]).max() < 0.2
    with pytest.raises(em.EmulatorError, match=r"holds trees.*method=sampled"):
        em.calibrate(emulator, observed, method="hessian")


def test_functions_without_gradients_are_sampled():
    for function, message in (
        (lambda x: np.sin(x.numpy()).sum(axis=1), "has no gradient.*method=sampled.*optimise"),
        (lambda x: x.detach().sum(dim=1), "has no gradient"),
        (lambda x: x[:, 0] + x[:, 1].detach(), "depends on b, but has no gradient"),
    ):
        with pytest.raises(em.EmulatorError, match=message):
            em.calibrate(em.from_function(function, UNIT), table(1.0, 0.1, ["y"]), method="hessian")
        result = quietly(em.calibrate, em.from_function(function, UNIT), table(1.0, 0.1, ["y"]))
        assert result.attrs["method"] == "sampled" and result["after"].item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": {"aa": 1}}, "Did you mean 'a'"),
        ({"prior": {"a": 21}}, "from -20 to 20"),
        ({"prior_sd": {"a": 0}}, "name it in fixed"),
        ({"prior_sd": 0.1}, "Expected a mapping"),
        ({"prior_sd": {"a": 1}, "prior_covariance": np.eye(3)}, "not both"),
        ({"prior_covariance": np.ones((3, 3))}, "positive definite"),
        ({"prior_covariance": np.triu(np.ones((3, 3)))}, "symmetric"),
        ({"observation_covariance": np.eye(4)}, "for each of u, v, w, x, y"),
        ({"inputs": "a"}, "'b' is not among the inputs"),
        ({"fixed": {"*": 0}}, "No parameter is left"),
        ({"starts": 1e6}, "from 1 to 256"),
        ({"walkers": 8}, "needs a number of steps"),
        ({"errors": "state"}, "Did you mean 'stated'"),
        ({"observations": table(sd=0.0)}, "Give an sd above 0"),
        ({"observations": table(names=list("uvwxq"))}, "no emulated output 'q'"),
        ({"observations": table(Y[:2], [1e-7, 1], OUTPUTS[:2])}, "rounding would spoil"),
        ({"observations": None}, "Give the observations"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.calibrate(linear(), **{"observations": table()} | options)


def test_mcmc_matches_the_analytic_posterior_and_arviz(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        import arviz

    result = em.mcmc(linear(), table(), prior_sd={"*": 1}, steps=300, starts=1)
    mean, covariance = analytic(np.zeros(3), np.eye(3), np.diag(SD**2))
    assert (abs(result["sampled_mean"] - mean) < 0.08 * result["sd"]).all()
    np.testing.assert_allclose(result["sampled_sd"], np.sqrt(covariance.diagonal()), rtol=0.05)
    assert abs(result["shift"]).max() < 0.08 and abs(result["sd_ratio"] - 1).max() < 0.05
    np.testing.assert_allclose(result["r_hat"], arviz.rhat(result[["samples"]])["samples"])
    np.testing.assert_allclose(result["ess"], arviz.ess(result[["samples"]])["samples"])
    result.to_netcdf(tmp_path / "result.nc")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "result.nc"), result)


def test_mcmc_follows_a_posterior_that_is_not_gaussian():
    model = em.from_function(lambda x: (x**2, 0.02 + 0.5 * x), {"a": (0, 1)})
    result = quietly(em.mcmc, model, table(0.1, 0.05, ["y"]), steps=300)
    x = np.linspace(0, 1, 2001)
    density = stats.norm.pdf(0.1, x**2, np.hypot(0.05, 0.02 + 0.5 * x)) * stats.norm.pdf(x, 0.5, 0.4)
    expected = np.interp(result["level"], density.cumsum() / density.sum(), x)
    np.testing.assert_allclose(result["sampled_quantiles"][:, 0], expected, atol=0.02)


@pytest.mark.long
def test_mcmc_converges_quickly_on_a_bent_ridge():
    model = em.from_function(lambda x: x[:, :1] * x[:, 1:], {"a": (0, 1), "b": (0, 1)})
    with pytest.warns(em.EmulatorWarning):
        result = em.mcmc(model, table(0.2, 0.02, ["y"]), prior_sd={"*": np.inf}, steps=500, starts=1)
    # The density of a is nearly 1 / a, from 0.2 to 1.
    assert result["converged"].all()
    np.testing.assert_allclose(result["sampled_mean"], 0.8 / np.log(5), atol=0.02)


def test_short_chains_are_reported_and_repeat():
    with pytest.warns(em.EmulatorWarning, match="not converged"):
        first, second = (em.mcmc(linear(), table(), steps=20, walkers=8, starts=1, seed=3)["samples"] for _ in range(2))
    xr.testing.assert_equal(first, second)


def test_chains_that_are_too_long_are_refused_before_the_calibration(monkeypatch):
    monkeypatch.delattr("emulators.calibration.calibrate.annealed_fit")
    with pytest.raises(em.EmulatorError, match="Take fewer steps or walkers"):
        em.mcmc(linear(), table(), steps=10**6, walkers=1000)


def test_a_misspelt_keyword_is_refused():
    for function in (em.calibrate, em.mcmc):
        with pytest.raises(TypeError, match="unexpected keyword argument 'start'"):
            function(linear(), table(), start=3)
    with pytest.raises(em.EmulatorError, match="Did you mean 'starts'"):
        em.project(linear(), table(), start=3)


def test_a_projection_does_not_warn_of_parameters_that_the_observations_leave_ambiguous():
    model = em.from_function(lambda x: x[:, :1] ** 2, {"a": (-1, 1), "b": (0, 1)})
    observed = {"name": ["y"], "value": [0.25], "sd": [0.01]}
    with pytest.warns(em.EmulatorWarning) as caught:
        em.calibrate(model, observed)
    assert [("not identify" in str(w.message), "another optimum" in str(w.message)) for w in caught] == [(1, 0), (0, 1)]
    with warnings.catch_warnings(action="error"):
        em.project(model, observed)


def test_a_descent_that_fails_leaves_no_thread_waiting():
    def evaluate(points):
        raise ZeroDivisionError

    threads = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        descend(evaluate, np.full((3, 2, 2), 0.5))
    assert threading.active_count() == threads

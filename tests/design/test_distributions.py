"""Parameters with distributions, against scipy, SALib and conjugate answers."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.page import Page
from SALib.analyze import sobol as their_sobol
from SALib.sample import sobol as sobol_sampler
from scipy import stats

import emulators as em
from emulators.design.unit_cube import UniformSampler
from emulators.report.history_matching import Densities

SHAPES = {
    "normal(2, 0.5)": stats.norm(2, 0.5),
    "lognormal(0.5, 0.4)": stats.lognorm(0.4, scale=np.exp(0.5)),
    "beta(2, 5)": stats.beta(2, 5, 1, 3),
    "beta(0.5, 0.7)": stats.beta(0.5, 0.7, 1, 3),
    "triangular(1.75)": stats.triang(0.25, 1, 3),
    "triangular(1)": stats.triang(0, 1, 3),
}


def space_with(distribution, **keys):
    return em.Space({"a": {"lower": 1, "upper": 4, "distribution": distribution, **keys}, "b": (0, 1)})


def cdf_of(text, lower=1, upper=4):
    whole = SHAPES[text].cdf
    return lambda x: (whole(x) - whole(lower)) / (whole(upper) - whole(lower))


@pytest.mark.parametrize("text", SHAPES)
@pytest.mark.parametrize("scale", ["linear", "log"])
def test_designs_and_candidates_follow_the_truncated_distribution(text, scale):
    space = space_with(text, scale=scale)
    levels = np.sort(cdf_of(text)(em.make_design(space, 20)["a"]))
    np.testing.assert_allclose(levels, (np.arange(20) + 0.5) / 20, atol=1e-5)
    x = UniformSampler(space, 0, torch.device("cpu"))(torch.arange(50_000))
    assert stats.kstest(x[:, 0], cdf_of(text)).pvalue > 0.01
    assert space_with(SHAPES[text], scale=scale) == space


def test_every_way_of_writing_one_gives_the_same_space(tmp_path):
    (path := tmp_path / "parameters.csv").write_text(
        "name,lower,upper,Distribution,mean,sd\na,1,4,Normal,2,0.5\nb,0,1,,,"
    )
    space = space_with("normal(2, 0.5)")
    assert space == em.Space.read(path) == em.Space.read(space.to_frame()) == space_with("normal", mean=2, sd=0.5)
    assert space_with("beta(2,5; 3,5)") == space_with("beta(2.5, 3.5)")
    assert space == space_with("gaussian(sd=.5, mean=2)") == space_with({"name": "normal", "mu": 2, "sigma": 0.5})


def test_what_is_left_out_comes_from_the_default_or_from_scipys_own_ends():
    assert space_with("normal(sd=0.5)", default=2) == space_with("normal(2, 0.5)", default=2)
    assert space_with("triangular", default=2) == space_with("triangular(2)", default=2)
    assert em.Space({"a": stats.truncnorm(-2, 4, 2, 0.5), "b": (0, 1)}) == space_with("normal(2, 0.5)")
    with pytest.raises(em.DataError, match="needs bounds"):
        em.Space({"a": stats.norm(2, 0.5)})
    with pytest.raises(em.DataError, match="runs from 1 to 5"):
        space_with(stats.uniform(1, 4))


def test_a_table_with_min_max_and_a_single_equals_sign():
    table = pd.DataFrame({"name": ["a", "b"], "Min": 0, "Max": 1, "constraints": ["a + b = 1", ""]})
    assert em.Space.read(table) == em.Space({"a": (0, 1), "b": (0, 1)}, ["a + b == 1"])
    with pytest.raises(em.DataError, match="Call it `distribution`"):
        em.Space.read(table.assign(prior="normal(0.5, 0.1)"))
    with pytest.raises(em.DataError, match="the one category"):
        em.Space.read(pd.DataFrame({"name": ["scheme"], "categories": ["old / new"]}))


@pytest.mark.parametrize("family", ["lognormal", "beta"])
def test_a_mean_and_sd_are_those_of_the_value(family):
    space = em.Space({"a": {"lower": 0, "upper": 20, "distribution": family, "mean": 2, "sd": 0.5}})
    values = em.latin_hypercube(space, 20_000)["a"]
    np.testing.assert_allclose([values.mean(), values.std()], [2, 0.5], atol=2e-3)


@pytest.mark.parametrize(
    ("given", "keys", "cause"),
    [
        ("gamma(2, 3)", {}, "distribution"),
        ("normal", {}, "a mean and an sd"),
        ("normal(2, 0)", {}, "above 0"),
        ("normal(2, 1, 3)", {}, "a mean and an sd"),
        ("normal(2, 1)", {"mean": 3}, "a mean and an sd"),
        ("normal(200, 1)", {}, "outside its bounds"),
        ("triangular(7)", {}, "mode"),
        ("triangular(1,2)", {}, "mode"),
        ("normal(2, 1)", {"scale": "switch"}, "switch"),
        ("", {"sd": 1}, "no distribution"),
        (stats.gamma(2), {}, "scipy"),
    ],
)
def test_a_faulty_distribution_is_refused(given, keys, cause):
    with pytest.raises(em.DataError, match=cause):
        space_with(given, **keys)


def test_narrower_bounds_truncate_and_a_stated_distribution_replaces():
    narrower = space_with("beta(2, 5)").updated(em.Space({"a": (1.5, 3)}))
    assert stats.kstest(em.latin_hypercube(narrower, 2000)["a"], cdf_of("beta(2, 5)", 1.5, 3)).statistic < 1e-3
    assert narrower.updated(space_with("uniform"))["a"].is_uniform
    assert narrower.holding({"a": 2}).held == {"a": 2}


def test_sobol_and_fast_agree_with_salib():
    def model(x):
        return x[:, 0] * x[:, 1] + 2 * x[:, 2] ** 2 + x[:, 3] * x[:, 0]

    space = {
        "a": {"lower": 0, "upper": 3, "distribution": "normal(2, 0.7)"},
        "b": {"lower": 0, "upper": 50, "distribution": "lognormal(0, 0.4)"},
        "c": {"lower": 0, "upper": 2, "distribution": "triangular(0.5)"},
        "d": (0, 2),
    }
    bounds = [[0, 3, 2, 0.7], [0, 0.4], [0, 2, 0.25], [0, 2]]
    problem = {"num_vars": 4, "names": [*space], "bounds": bounds, "dists": ["truncnorm", "lognorm", "triang", "unif"]}
    rows = sobol_sampler.sample(problem, 2**14, calc_second_order=False, seed=0)
    theirs = their_sobol.analyze(problem, model(rows), calc_second_order=False, num_resamples=2, seed=1)
    for method, tolerance in ((em.sobol, 0.005), (em.fast, 0.02)):
        ours = method(em.from_function(model, space)).isel(output=0)
        np.testing.assert_allclose(ours["first"], theirs["S1"], atol=tolerance)
        np.testing.assert_allclose(ours["total"], theirs["ST"], atol=tolerance)


@pytest.mark.parametrize(("sd", "method"), [(0.1, "rejection"), (1e-4, "ladder")])
def test_the_nroy_fraction_is_a_probability_under_the_distribution(sd, method, tmp_path):
    model = em.from_function(lambda x: x[:, :1], space_with("normal(2, 0.5)"))
    sample = em.sample_nroy(model, {"name": ["y"], "value": [2.6], "sd": [sd]}, 2000, cutoff=3)
    exact = np.ptp(cdf_of("normal(2, 0.5)")([2.6 - 3 * sd, 2.6 + 3 * sd]))
    assert sample.attrs["method"] == method
    assert abs(sample["nroy_fraction"] - exact) < 3 * sample["nroy_fraction_error"]
    sample.to_netcdf(tmp_path / "sample.nc")
    before = em.parameter_sets(xr.load_dataset(tmp_path / "sample.nc"), 1000, stage="prior")
    assert stats.kstest(before["a"], cdf_of("normal(2, 0.5)")).statistic < 2e-3


@pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")
@pytest.mark.parametrize(("text", "scale"), [*((text, "linear") for text in SHAPES), ("beta(2, 5)", "log")])
def test_the_posterior_is_the_distribution_times_the_likelihood(text, scale):
    model = em.from_function(lambda x: x[:, :1], space_with(text, scale=scale))
    result = em.calibrate(model, {"name": ["y"], "value": [2.6], "sd": [0.4]}, errors="stated").sel(input="a")
    x = 1 + 3 * (np.arange(30_000) + 0.5) / 30_000
    density = SHAPES[text].pdf(x) * stats.norm(2.6, 0.4).pdf(x)
    mean = np.average(x, weights=density)
    sd = np.average((x - mean) ** 2, weights=density) ** 0.5
    np.testing.assert_allclose([result["mean"], result["sd"]], [mean, sd], atol=0.03)
    assert stats.kstest(result["prior_samples"], cdf_of(text)).statistic < 2e-3
    if text != "beta(0.5, 0.7)":  # Its density has no greatest value.
        assert result["best"] == pytest.approx(x[(density * x ** (scale == "log")).argmax()], abs=1e-3)


def test_a_prior_given_to_calibrate_takes_the_distributions_place():
    model = em.from_function(lambda x: x, em.Space({"a": {"lower": 0, "upper": 9, "distribution": "beta(2, 9)"}}))
    observed = pd.DataFrame({"name": ["y"], "value": [5.0], "sd": [0.25]})
    result = em.calibrate(model, observed, prior={"a": 4}, prior_sd={"a": 0.5}, errors="stated")
    assert result["best"].item() == pytest.approx(4.8)
    flat = em.calibrate(model, observed, space={"a": {"lower": 0, "upper": 9, "distribution": "uniform"}})
    assert flat["best"].item() == pytest.approx(5)


def test_a_next_wave_and_a_searchs_first_design_follow_the_distribution():
    space = em.Space({"a": {"lower": -9, "upper": 9, "distribution": "normal(0, 1)"}, "b": (0, 1)})
    observed = {"name": ["y"], "value": [0.5], "sd": [0.1]}
    wave = em.next_wave(em.from_function(lambda x: x[:, 1:], space), observed, 200, cutoff=3)
    assert stats.kstest(wave["a"], "norm").statistic < 0.06
    first = em.optimise(lambda x: float(x[0] ** 2), space, budget=20, initial=20)["x"][:, 0]
    np.testing.assert_allclose(np.sort(stats.norm.cdf(first)), (np.arange(20) + 0.5) / 20, atol=1e-5)


def test_the_report_does_not_take_a_priors_shape_for_something_learned(tmp_path):
    space = em.Space({**dict.fromkeys("abcd", (0, 1)), "constraints": "b < c"})
    model = em.from_function(lambda x: x[:, 3:], space.updated({"a": {"distribution": "beta(2, 9)"}}))
    match = em.history_match(model, {"name": ["y"], "value": [0.5], "sd": [0.1]}, 200_000, cutoff=3)
    densities = Densities(match)
    assert densities.constraint[3] > 0.4 and densities.constraint[:3].max() < 0.01
    np.testing.assert_allclose(densities.marginal(0)[:8], 0.6, atol=0.03)
    assert np.isnan(densities.pair(1, 2)[-1, 0]) and np.nanmedian(densities.pair(1, 2)) == pytest.approx(0.6, abs=0.02)
    em.write_report(tmp_path / "report.html", match)
    assert "The most constrained inputs are d." in Page(tmp_path / "report.html").text

"""Shapley effects, against analytic answers."""

import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import emulators as em

ROWS = 4000


def wrapped(function, inputs, outputs=("y",)):
    return em.from_function(function, {f"x{i:02}": (-50, 50) for i in range(inputs)}, outputs)


def effects(function, rows, **options):
    return em.shapley_effects(wrapped(function, rows.shape[1]), rows, **options).isel(output=0)


def gaussian_effects(covariance, slopes, explained=lambda share: share):
    """Shapley's sum over all subsets. `explained` is a function of the share of the linear form that is known."""
    inputs, along, found = len(slopes), covariance @ slopes, np.zeros(len(slopes))
    for size in range(1, inputs + 1):
        for subset in map(list, combinations(range(inputs), size)):
            known = along[subset] @ np.linalg.solve(covariance[np.ix_(subset, subset)], along[subset])
            inside = np.isin(range(inputs), subset)
            weight = np.where(inside, 1 / size, -1 / max(1, inputs - size)) / math.comb(inputs, size)
            found += weight * explained(known / (slopes @ along))
    return found


def gaussians(inputs, correlation, seed=0):
    random = np.random.default_rng(seed)
    covariance = correlation ** abs(np.subtract.outer(range(inputs), range(inputs)))
    slopes = np.append(random.normal(size=inputs - 1), 0)
    return covariance, slopes, random.multivariate_normal(np.zeros(inputs), covariance, ROWS)


@pytest.mark.parametrize("inputs", [3, 12])
@pytest.mark.parametrize("correlation", [0.2, 0.95, -0.7])
def test_a_linear_function_of_correlated_gaussians(inputs, correlation):
    covariance, slopes, rows = gaussians(inputs, correlation)
    result = effects(lambda x: x @ torch.tensor(slopes), rows)
    np.testing.assert_allclose(result["effect"], gaussian_effects(covariance, slopes), atol=0.02)
    assert result["effect"].sum() == pytest.approx(1)
    assert result["converged"]


def test_a_square_of_correlated_gaussians():
    covariance, slopes, rows = gaussians(6, 0.8)
    found = effects(lambda x: (x @ torch.tensor(slopes)) ** 2, rows)["effect"]
    np.testing.assert_allclose(found, gaussian_effects(covariance, slopes, np.square), atol=0.02)


def test_intervals_hold_the_analytic_effects():
    held = []
    for seed in range(20):
        covariance, slopes, rows = gaussians(4, 0.6, seed)
        result = effects(lambda x, slopes=slopes: x @ torch.tensor(slopes), rows[:1000])
        exact = gaussian_effects(covariance, slopes)
        held.append((result["effect_low"] <= exact) & (exact <= result["effect_high"]))
        assert result["error"] < 0.08
    assert np.mean(held) > 0.87


def test_ishigami_among_inputs_with_no_effect():
    rows = np.random.default_rng(0).uniform(-np.pi, np.pi, (ROWS, 32))
    found = effects(lambda x: x[:, 0].sin() * (1 + 0.1 * x[:, 2] ** 4) + 7 * x[:, 1].sin() ** 2, rows)["effect"]
    np.testing.assert_allclose(found[:3], [0.3139 + 0.2437 / 2, 0.4424, 0.2437 / 2], atol=0.02)
    assert found[3:].max() < 0.002


def test_dependence_that_is_not_gaussian():
    random = np.random.default_rng(0)
    # In a triangle, and among three fractions, one input explains a quarter of another.
    triangle, fractions = np.sort(random.random((ROWS, 2))), random.dirichlet([1, 1, 1], ROWS)
    np.testing.assert_allclose(effects(lambda x: x[:, 0], triangle)["effect"], [7 / 8, 1 / 8], atol=0.02)
    np.testing.assert_allclose(effects(lambda x: x[:, 0], fractions)["effect"], [7 / 12, 5 / 24, 5 / 24], atol=0.02)
    # The second input is the square of the first: they are uncorrelated, and either tells all.
    parabola = random.uniform(-1, 1, (ROWS, 1)) ** [1, 2]
    np.testing.assert_allclose(effects(lambda x: x[:, 1], parabola)["effect"], [0.5, 0.5], atol=0.01)
    angle, radius = random.uniform(0, 2 * np.pi, ROWS), random.normal(1, 0.01, ROWS)
    ring = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), random.random((ROWS, 3))])
    np.testing.assert_allclose(effects(lambda x: x[:, :2].square().sum(1), ring)["effect"][:2], 0.5, atol=0.02)


def test_discrete_and_constant_inputs_and_a_constant_output():
    random = np.random.default_rng(0)
    rows = np.column_stack([random.integers(5, size=ROWS), random.integers(2, size=ROWS), np.ones(ROWS)])
    levels = torch.tensor([0.0, 2, -1, 1, -2])
    model = wrapped(lambda x: torch.stack([levels[x[:, 0].long()] + 2 * x[:, 1], x[:, 2]], 1), 3, ["y", "flat"])
    result = em.shapley_effects(model, rows)
    np.testing.assert_allclose(result["effect"], [[2 / 3, 1 / 3, 0], [0, 0, 0]], atol=0.02)
    assert not result["effect"][:, 2].any()


def test_units_and_the_order_of_rows_and_columns_change_nothing():
    rows = pd.DataFrame(gaussians(3, 0.5)[2], columns=list("abc"))
    one = em.from_function(lambda x: x[:, 0] * x[:, 1] + x[:, 2], dict.fromkeys("abc", (0, 1)))
    other = em.from_function(lambda x: 1e-9 * (x[:, 2] * x[:, 1] + x[:, 0] / 1e6), dict.fromkeys("cba", (0, 1)))
    found = em.shapley_effects(other, rows.eval("c = c * 1e6")[::-1])["effect"].sel(input=list("abc"))
    np.testing.assert_allclose(found, em.shapley_effects(one, rows)["effect"], atol=1e-6)


def test_a_match_and_a_posterior_serve_as_rows(tmp_path):
    space = dict.fromkeys("abcd", (0, 1))
    model = em.from_function(lambda x: torch.stack([x[:, 0] - x[:, 1], x[:, 0]], 1), space, ["gap", "y"])
    observed = {"name": ["gap"], "value": [0], "sd": [0.01]}
    with pytest.warns(em.EmulatorWarning, match="do not identify"):
        posterior = em.calibrate(model, observed, fixed={"d": 0.5})
    for region in em.history_match(model, observed, 100_000), posterior:
        result = em.shapley_effects(model, region, outputs="y")
        np.testing.assert_allclose(result["effect"], [[0.5, 0.5, 0, 0]], atol=0.02)
    summary = em.write_report(tmp_path / "report.html", result)
    assert summary[0].startswith("Shapley effects: the outputs vary most with a")


def test_a_field_is_analysed_by_its_mean():
    x = em.latin_hypercube(em.Space({"a": (0, 1), "b": (0, 1)}), 40)
    maps = np.outer(x["a"], [1, 2, 3]) + np.outer(x["b"], [3, -1, 1])
    runs = xr.Dataset({"a": ("run", x["a"]), "b": ("run", x["b"]), "v": (("run", "level"), maps)})
    emulator = em.fit(em.read(runs, ["a", "b"], ["v"]), "bayesian_ridge")
    found = em.shapley_effects(emulator, em.latin_hypercube(emulator.space, ROWS))["effect"]
    np.testing.assert_allclose(found, [[0.8, 0.2]], atol=0.02)


def test_what_cannot_be_traced_is_not_shared_out():
    rows = np.random.default_rng(0).random((1000, 3))
    with pytest.warns(em.EmulatorWarning, match="too rough"):
        result = effects(lambda x: (1e4 * x.sum(1)).sin(), rows)
    assert result["effect"].isnull().all()
    assert not result["converged"]
    with pytest.raises(em.EmulatorError, match="distinct rows"):
        effects(lambda x: x[:, 0], np.tile(rows[:80], (10, 1)))


@pytest.mark.parametrize("method", [em.sobol, em.fast, em.morris, em.one_at_a_time])
def test_methods_for_independent_inputs_refuse_constraints(method):
    model = em.from_function(lambda x: x[:, 0], em.Space({"a": (0, 1), "b": (0, 1)}, constraints=["a < b"]))
    with pytest.raises(em.EmulatorError, match=r"a < b.*em\.shapley_effects"):
        method(model)

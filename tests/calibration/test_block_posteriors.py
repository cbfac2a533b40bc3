"""Calibration of combined and freed emulators, against posteriors that are known exactly. All are synthetic."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.linear_gaussian import analytic, quietly, table
from helpers.pfts import BIOME, PFT, fit_pfts, leaf_area, make_pfts
from helpers.twins import PRIOR
from scipy import stats

import emulators as em


def freed(function, space, own, blocks):
    """`function` takes the inputs as columns (runs, 1), and returns each block's output (runs, blocks)."""
    names = [f"y{i}" for i in range(blocks)]
    tied = em.from_function(lambda x: function(*x.T[..., None]).expand(-1, blocks), space, names)
    return em.free(tied, own, {"pft": {name: i for i, name in enumerate(names)}})


def linear_blocks(blocks, shared, own, sd):
    """Three outputs a block. Returns the emulator, its matrix and observations. The bounds are 8 prior sds away."""
    random = np.random.default_rng(0)
    slopes = torch.tensor(random.normal(size=(shared + own, 3 * blocks)))
    inputs, names = [f"x{i}" for i in range(shared + own)], [f"y{i}" for i in range(3 * blocks)]
    tied = em.from_function(lambda x: x @ slopes, dict.fromkeys(inputs, (-8, 8)), names)
    model = em.free(tied, inputs[shared:], {"pft": {name: i // 3 for i, name in enumerate(names)}})
    matrix = model.means(torch.eye(len(model.inputs)).double()).numpy().T
    observed = matrix @ random.normal(size=len(model.inputs)) + sd * random.normal(size=len(names))
    return model, matrix, table(observed, sd, names)


def assert_gaussian(result, mean, covariance):
    """In the exact posterior's whitened coordinates, so that narrow directions count as much as wide ones."""
    samples = result["samples"].to_numpy().reshape(-1, len(mean))
    white = np.linalg.solve(np.linalg.cholesky(covariance), (samples - mean).T)
    assert result["converged"].all()
    assert abs(white.mean(axis=1)).max() < 0.12
    assert abs(np.cov(white) - np.eye(len(mean))).max() < 0.17
    assert np.square(white).mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("blocks", "shared", "own", "method"),
    [(3, 2, 3, "sampled"), pytest.param(14, 20, 12, "hessian", marks=pytest.mark.long)],
)
def test_a_linear_gaussian_posterior(blocks, shared, own, method):
    model, matrix, observed = linear_blocks(blocks, shared, own, 0.3)
    result = quietly(em.calibrate, model, observed, prior_sd={"*": 1}, errors="stated", method=method)
    size, noise = len(model.inputs), 0.09 * np.eye(len(matrix))
    assert_gaussian(result, *analytic(np.zeros(size), np.eye(size), noise, matrix, observed["value"].to_numpy()))


def test_errors_and_a_prior_that_link_the_blocks():
    model, matrix, observed = linear_blocks(3, 1, 2, 0.5)
    prior, noise = 0.5 + 0.5 * np.eye(7), 0.2 + 0.05 * np.eye(9)
    result = quietly(em.calibrate, model, observed, prior_covariance=prior, observation_covariance=noise)
    assert_gaussian(result, *analytic(np.zeros(7), prior, noise, matrix, observed["value"].to_numpy()))


def assert_marginals(result, names, grid, density, tolerance=0.045):
    """The greatest gap between each one's distribution function and that of a density at even steps."""
    for name in names:
        samples = result["samples"].sel(input=name).to_numpy().ravel()
        exact = (density.cumsum() - density / 2) / density.sum()
        assert stats.kstest(samples, lambda x, exact=exact: np.interp(x, grid, exact)).statistic < tolerance, name


GRID = (np.arange(300) + 0.5) / 300


def by_quadrature(block, shared_prior, count):
    """From one block's density (shared, own), the marginals of the shared input and of an own one among `count`."""
    evidence = block.sum(axis=1)
    return shared_prior * evidence**count, (shared_prior * evidence ** (count - 1)) @ block


def test_a_curved_ridge_takes_hamiltonian_trajectories(monkeypatch):
    monkeypatch.setattr("emulators.calibration.gibbs.SLOW", 2)
    model = freed(lambda s, a: a + s**2 / 2, dict.fromkeys("sa", (0, 1)), "a", 3)
    result = quietly(em.calibrate, model, table(0.9, 0.1, model.outputs), errors="stated")
    block = PRIOR.pdf(GRID) * stats.norm.pdf(GRID + GRID[:, None] ** 2 / 2, 0.9, 0.1)
    shared, own = by_quadrature(block, PRIOR.pdf(GRID), 3)
    assert_marginals(result, ["s"], GRID, shared)
    assert_marginals(result, model.inputs[1:], GRID, own)


@pytest.mark.parametrize("blocks", [3, pytest.param(10, marks=pytest.mark.long)])
def test_two_solutions_in_each_block(blocks):
    model = freed(lambda s, a: (a - 0.4) ** 2 + s / 50, dict.fromkeys("sa", (0, 1)), "a", blocks)
    result = quietly(em.calibrate, model, table(0.1, 0.01, model.outputs), errors="stated")
    block = PRIOR.pdf(GRID) * stats.norm.pdf((GRID - 0.4) ** 2 + GRID[:, None] / 50, 0.1, 0.01)
    shared, own = by_quadrature(block, PRIOR.pdf(GRID), blocks)
    assert_marginals(result, ["s"], GRID, shared)
    assert_marginals(result, model.inputs[1:], GRID, own)


@pytest.mark.parametrize("constraint", ["a < b", "a + b == 1"])
def test_distributions_and_constraints_hold(constraint):
    parameters = [em.Parameter("s", 0, 1, distribution="beta(2, 5)")]
    parameters += [em.Parameter(name, 0, 1, distribution="uniform") for name in "ab"]
    model = freed(lambda s, a, b: s + b + 0 * a, em.Space(parameters, [constraint]), ["a", "b"], 4)
    result = quietly(em.calibrate, model, table(0.8, 0.1, model.outputs), errors="stated")
    assert model.space.allows(em.parameter_sets(result, 2000)).all()
    block = stats.norm.pdf(GRID[:, None] + GRID, 0.8, 0.1) * (GRID if "<" in constraint else 1)
    shared, own = by_quadrature(block, stats.beta.pdf(GRID, 2, 5), 4)
    assert_marginals(result, ["s"], GRID, shared)
    assert_marginals(result, [f"b[pft={i}]" for i in range(4)], GRID, own)


def test_a_combination_with_a_constraint_across_its_blocks_and_one_unobserved():
    one, two, three = (
        em.from_function(lambda x: x.sum(dim=1), {"s": (0, 1), name: (0, 1)}, [f"y{name}"]) for name in "abc"
    )
    model = em.combine([one, two, three])
    space = em.Space(model.space, ["a < b"])
    result = quietly(em.calibrate, model, table([1, 0.9], 0.1, ["ya", "yb"]), space=space)
    x = PRIOR.rvs((1_000_000, 4), np.random.default_rng(0))
    weights = stats.norm.pdf(x[:, :1] + x[:, 1:3], [1, 0.9], 0.1).prod(axis=1) * (x[:, 1] < x[:, 2])
    for name, column in zip("sabc", x.T, strict=True):
        assert_marginals(result, [name], GRID, np.histogram(column, len(GRID), (0, 1), weights=weights)[0])


def test_each_site_and_held_parameters():
    model, matrix, observed = linear_blocks(2, 2, 1, 0.3)
    sites = {"north": observed, "south": observed.assign(value=observed["value"] + 1)}
    result = quietly(em.calibrate, model, sites, fixed={"x0": 0}, prior_sd={"*": 1}, errors="stated")
    for site, own in sites.items():
        mean, covariance = analytic(np.zeros(3), np.eye(3), 0.09 * np.eye(6), matrix[:, 1:], own["value"].to_numpy())
        samples, sd = result["site_samples"].sel(site=site).to_numpy(), np.sqrt(covariance.diagonal())
        np.testing.assert_allclose((samples.mean(axis=0) - mean) / sd, 0, atol=0.15)
        np.testing.assert_allclose(samples.std(axis=0), sd, rtol=0.12)


def test_a_projection_has_the_exact_bands():
    model, matrix, observed = linear_blocks(3, 2, 2, 0.3)
    seen = np.arange(9) % 3 > 0
    bands = quietly(em.project, model, observed[seen], prior_sd={"*": 1}, errors="stated")
    mean, covariance = analytic(np.zeros(8), np.eye(8), 0.09 * np.eye(6), matrix[seen], observed["value"][seen].values)
    for name, row in zip(model.outputs, matrix, strict=True):
        found = bands[name].sel(stage="constrained", level=[0.05, 0.5, 0.95])
        scores = (found - row @ mean) / np.sqrt(row @ covariance @ row)
        np.testing.assert_allclose(scores, [-1.645, 0, 1.645], atol=0.2)


@pytest.mark.long
def test_twins_through_a_freed_emulator_of_a_field():
    models = [em.free(quietly(fit_pfts, make_pfts(25, seed)), ["sla", "root"], "pft") for seed in range(5)]
    held = []
    for seed in range(40):
        random, model = np.random.default_rng(seed), models[seed % 5]
        truth = pd.Series(PRIOR.rvs(7, random), model.inputs)
        lai = leaf_area(truth["q10"], *(truth[[f"{name}[pft={i}]" for i in PFT]].values for name in ("sla", "root")))
        cells = pd.DataFrame({"cell": range(len(BIOME)), "value": lai + 0.03 * random.normal(size=6), "sd": 0.03})
        result = quietly(em.calibrate, model, em.Observations.read(cells, output="lai", along="cell"))
        low, high = result["quantiles"].sel(level=[0.05, 0.95]).to_numpy()
        held.append((low <= truth) & (truth <= high))
    print(f"\nfreed: {np.mean(held):.3f}, by parameter {np.mean(held, axis=0).round(2)}")
    assert 0.85 <= np.mean(held) <= 0.96

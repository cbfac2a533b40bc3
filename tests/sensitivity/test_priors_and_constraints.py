"""Sensitivity and attribution under distributions and constraints, against exact answers."""

import numpy as np
import pytest
from scipy import stats

import emulators as em

WIDE = em.Space({"a": {"lower": -50, "upper": 50, "distribution": "normal(0, 1)"}, "b": (0, 12**0.5)})
"""Both have a variance of 1."""
ORDERED = em.Space(dict.fromkeys("abc", (0, 1)), "a < b")


def total(x):
    return x.sum(dim=1)


def ordered_total(x):
    assert (x[:, 0] < x[:, 1]).all()
    return total(x)


def fitted(space, drawn_from):
    runs = em.make_design(drawn_from, 40, "sobol")
    return em.read(runs.assign(y=runs.sum(axis=1)), outputs=["y"], space=space)


def test_far_bounds_of_a_distribution_do_not_sway_one_at_a_time_methods():
    model = em.from_function(total, WIDE)
    np.testing.assert_allclose(em.one_at_a_time(model)["variance"], 1, atol=0.05)
    slope = 2 * np.ptp(stats.norm.ppf([1 / 8, 5 / 8]))
    np.testing.assert_allclose(em.morris(model)["mu_star"][0], [slope, 12**0.5], rtol=1e-5)


def test_an_analysis_takes_a_distribution_or_a_constraint_alone():
    model = em.from_function(total, {"a": (0, 1), "b": (0, 1)})
    found = em.sobol(model, space={"A": {"distribution": "beta(2, 2)"}})
    np.testing.assert_allclose(found["first"][0], [3 / 8, 5 / 8], atol=0.005)
    for method in (em.sobol, em.fast):
        np.testing.assert_allclose(method(model, space={"constraints": "a < 0.5"})["first"][0], [0.2, 0.8], atol=0.01)
    with pytest.raises(em.DataError, match="shapley_effects"):
        em.sobol(model, space={"constraints": ["a < b"]})


def test_total_indices_within_a_region_keep_to_the_constraints():
    model = em.from_function(ordered_total, ORDERED)
    rows = em.latin_hypercube(ORDERED, 16_384)
    found = em.nroy_sensitivity(model, rows, inside=lambda x: ordered_total(model.tensor(x)).numpy() < 9)
    # Given b, a is uniform below it, with a variance of b² / 12. The sum's variance is 1/6 + 1/12.
    np.testing.assert_allclose(found["total"][0], [1 / 6, 1 / 6, 1 / 3], atol=0.025)


def test_shapley_values_never_mix_rows_into_a_point_that_breaks_a_constraint():
    model = em.from_function(ordered_total, ORDERED)
    values = em.shapley(model, np.array([[0.1, 0.2, 0.9]]), 2000).isel(row=0, output=0)
    assert values.to_series().to_dict() == pytest.approx({"a + b": -0.7, "c": 0.4}, abs=0.02)
    with pytest.raises(em.DataError, match="players"):
        em.shapley(model, np.array([[0.1, 0.2, 0.9]]), method="sums")


def test_a_background_follows_the_distributions_and_not_the_runs():
    box = {"a": (0, 1), "b": (0, 1)}
    space = em.Space(box).updated({"a": {"distribution": "beta(2, 8)"}})
    emulator = em.fit(fitted(space, box), "bayesian_ridge")
    assert em.shapley(emulator, np.array([[0.5, 0.5]]))["base_value"].item() == pytest.approx(0.7, abs=0.01)


@pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")
@pytest.mark.parametrize(("space", "shares"), [(WIDE, [0.5, 0.5]), (ORDERED, [1 / 3] * 3)])
def test_importance_is_a_share_of_the_variance_within_the_space(space, shares):
    found = em.importance(fitted(space, space), methods=["gp"])
    np.testing.assert_allclose(found["y"].sel(estimator="gp", input=space.names), shares, atol=0.05)

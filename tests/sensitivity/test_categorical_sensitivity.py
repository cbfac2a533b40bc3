"""Sensitivity to unordered categories, against exact answers that no listing of them changes."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.schemes import SCHEMES, scheme_function, scheme_runs

import emulators as em

ORDERS = [list(SCHEMES), sorted(SCHEMES, key=SCHEMES.get)]
EFFECTS = np.array(list(SCHEMES.values()))
SHARE = EFFECTS.var() / (EFFECTS.var() + 16 / 12)


@pytest.mark.parametrize("order", ORDERS)
def test_variance_shares_are_exact(order):
    emulator = scheme_function(order)
    for found in (em.sobol(emulator, 4096), em.fast(emulator)):
        for kind in ("first", "total"):
            assert found[kind].sel(input="scheme").item() == pytest.approx(SHARE, abs=0.02)
    rows = em.latin_hypercube(emulator.space, 4000)
    assert em.shapley_effects(emulator, rows)["effect"].sel(input="scheme").item() == pytest.approx(SHARE, abs=0.02)
    assert em.nroy_sensitivity(emulator, rows)["first"].sel(input="scheme").item() == pytest.approx(SHARE, abs=0.02)


def test_fast_is_right_for_many_categories():
    effects = torch.tensor(np.random.default_rng(0).normal(size=15))
    space = {"a": (0, 1), "scheme": [f"s{i}" for i in range(15)]}
    found = em.fast(em.from_function(lambda x: 4 * x[:, 0] + effects[x[:, 1].long()], space))
    share = effects.numpy().var() / (effects.numpy().var() + 16 / 12)
    np.testing.assert_allclose(found["first"][0], [1 - share, share], atol=0.03)


@pytest.mark.parametrize("order", ORDERS)
def test_morris_compares_every_pair_of_categories(order):
    found = em.morris(scheme_function(order)).sel(input="scheme", output="y")
    assert found["mu_star"].item() == pytest.approx(np.abs(EFFECTS[:, None] - EFFECTS).sum() / 12, rel=0.01)
    assert np.isnan(found["mu"])


@pytest.mark.parametrize("order", ORDERS)
def test_filtering_takes_the_total_variation_distance(order):
    found = em.monte_carlo_filter(scheme_function(order), {"name": ["y"], "lower": [2.5], "upper": [9]})
    inside = ((EFFECTS + 4 - 2.5) / 4).clip(0, 1)
    wanted = np.abs(inside / inside.sum() - (1 - inside) / (1 - inside).sum()).sum() / 2
    assert found["ks"].sel(input="scheme").item() == pytest.approx(wanted, abs=0.01)


def test_shapley_values_and_curves_take_names():
    emulator, rows = scheme_function(SCHEMES), pd.DataFrame({"a": 0.5, "scheme": list(SCHEMES), "b": 0.5})
    values = em.shapley(emulator, rows, background=rows)
    np.testing.assert_allclose(values.sel(group="scheme", output="y"), EFFECTS - EFFECTS.mean(), atol=1e-9)
    curves = em.one_at_a_time(emulator, at={"scheme": "jarvis"})
    assert curves["mean"].sel(input="b", output="y")[0].item() == pytest.approx(5, abs=1e-9)


def test_importance_and_screening_count_a_choice_as_one_input():
    runs = scheme_runs(200).assign(y=lambda runs: 4 * runs["a"] + runs["scheme"].map(SCHEMES))
    data = em.read(runs, ["scheme", "b", "a"], ["y"])
    found = em.importance(data, ["lasso", "svm", "bayesian_ridge", "cart", "mars"], permutation=True)["y"]
    shares = found.sel(input="scheme").to_series()
    sd_share = SHARE**0.5 / (SHARE**0.5 + (1 - SHARE) ** 0.5)
    np.testing.assert_allclose(shares[["lasso", "svm"]], sd_share, atol=0.04)
    np.testing.assert_allclose(shares[["bayesian_ridge", "cart"]], SHARE, atol=0.08)
    assert shares["mars"] > 0.5
    screened = em.screen(data)
    assert screened["selected"].to_series().to_dict() == {"scheme": True, "b": False, "a": True}
    shuffled = em.permutation_importance(em.fit(data, "bayesian_ridge"))["y"]
    assert shuffled.sel(input="scheme").item() == pytest.approx(SHARE, abs=0.08)

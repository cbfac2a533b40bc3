"""Rollouts of a linear emulator of a linear model, whose answers are exact."""

import numpy as np
import pandas as pd
import pytest
from helpers.pools import FORCING, OUTPUTS, STATE, as_grid, pool_runs

import emulators as em

pytestmark = pytest.mark.filterwarnings("ignore:The (state leaves|emulator extrapolates|bands are extrapolated)")


@pytest.fixture(scope="module")
def linear():
    return em.fit(as_grid(pool_runs()), "bayesian_ridge", state=STATE)


def means(prediction):
    return np.column_stack([prediction.mean[name] for name in OUTPUTS])


def test_a_rollout_follows_the_model_and_equals_a_loop_over_predict(linear):
    grid = as_grid(pool_runs(cells=5, seed=1))
    found = em.rollout(linear, grid)
    assert linear.state == STATE
    assert linear.inputs == [*FORCING, "previous(Veg)", "previous(Soil)"]
    assert list(found.mean["row"].values) == grid.members
    np.testing.assert_array_equal(found.mean["lead"], grid.labels["year"] - 2000)
    np.testing.assert_allclose(means(found), grid.y, atol=2e-3)
    state = grid.y[grid.labels["year"] == 2000, :2]
    for year in range(2001, 2030):
        rows = grid.labels["year"] == year
        new = means(linear.predict(np.hstack([grid.x[rows], state])))
        np.testing.assert_allclose(means(found)[rows], new, rtol=0, atol=1e-11)
        state = new[:, :2]


def test_a_checkpoint_gives_the_same_rollout(linear, tmp_path):
    linear.save(tmp_path / "pools.safetensors")
    loaded, grid = em.load(tmp_path / "pools.safetensors"), as_grid(pool_runs(cells=3, seed=1))
    assert loaded.state == STATE
    assert loaded.validation["rollout"].equals(linear.validation["rollout"])
    pd.testing.assert_frame_equal(em.rollout(loaded, grid).to_frame(), em.rollout(linear, grid).to_frame())


def test_budgets_close_at_every_step():
    budget = "change(Veg) + change(Soil) = -NEE"
    emulator = em.fit(as_grid(pool_runs(noise=0.1)), "cart", state=STATE, budgets=budget, bounds={"Veg": (0, None)})
    found = means(em.rollout(emulator, as_grid(pool_runs(cells=1, seed=1))))
    assert np.abs(np.diff(found[:, 0] + found[:, 1]) + found[1:, 2]).max() < 1e-11

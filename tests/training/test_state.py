"""Fitting emulators with state: nets on rollouts, what is held out, and what is refused."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.pools import OUTPUTS, STATE, as_grid, pool_runs, step

import emulators as em
from emulators.export.manifest import describe
from emulators.models.nets.rollouts import RolloutModule
from emulators.training.steps import RolloutFolds, StepTable

pytestmark = pytest.mark.filterwarnings("ignore:The (state leaves|emulator extrapolates|bands are extrapolated)")
BUDGET = "change(Veg) + change(Soil) = -NEE"
QUICK = {"state": STATE, "width": 16, "steps": 20, "horizon": 4}


def limited(veg, soil, rain, fertility):
    growth = (0.5 * rain + fertility) * (0.3 + np.tanh(veg / 3))
    return 0.9 * veg + growth, 0.97 * soil + 0.1 * veg, 0.03 * soil - growth


@pytest.fixture(scope="module")
def nets():
    grid, bounds = as_grid(pool_runs(cells=60, step=limited)), dict.fromkeys(STATE, (0, None))
    return em.fit(grid, state=STATE, members=2, width=32, steps=400, horizon=10, budgets=BUDGET, bounds=bounds)


def test_nets_follow_new_cells_far_better_than_persistence(nets):
    scores = em.rollout_scores(nets, as_grid(pool_runs(cells=50, step=limited, seed=1)))
    assert (scores["nrmse"].sel(lead=29) < 0.03).all()
    assert (scores["rmse"] < 0.1 * scores["persistence_rmse"]).sel(lead=29).all()
    assert 0.8 < scores["coverage"].mean() < 0.99
    assert nets.validation["rollout"].attrs["label"].startswith("rollouts of held-out cells")


def test_a_thousand_steps_stay_within_the_bounds_and_the_budget(nets):
    forcing = pd.DataFrame({"cell": np.repeat([0, 1], 1000), "year": [*range(1000)] * 2})
    forcing["rain"] = forcing["fertility"] = 0.7 * forcing["cell"]
    mean, sd = em.rollout(nets, forcing, initial={"Veg": 0.0, "Soil": 1.0})
    veg, soil, flux = mean[OUTPUTS].to_array().values.reshape(3, 2, 1000)
    assert min(veg.min(), soil.min()) >= 0
    assert max(veg.max(), soil.max()) < 100
    assert np.abs(np.diff(veg + soil) + flux[:, 1:]).max() < 1e-9
    assert sd["Soil"][-1] > sd["Soil"][1029] > sd["Soil"][1000]


def test_the_manifest_says_which_columns_feed_back(nets):
    manifest = describe(nets)
    assert (manifest["state"], manifest["state_input_columns"], manifest["state_output_columns"]) == (
        STATE,
        [2, 3],
        [0, 1],
    )


def test_training_follows_the_very_rollout_that_the_emulator_makes(monkeypatch):
    """With a bound, a category and a warp, the departures that the loss sees are the errors of `rollout`."""
    from emulators.models.nets import rollouts

    table = pool_runs(cells=1, years=41).assign(kind=lambda rows: np.where(rows["year"] % 3, "wet", "dry"))
    grid, seen = as_grid(table, ["kind", "rain"]), []
    monkeypatch.setattr(RolloutModule, "_length", lambda self, share: 40)
    monkeypatch.setattr(rollouts, "_drift", lambda departure, counts: seen.append(departure.detach()) or 0.0)
    emulator = em.fit(grid, "mlp", state=STATE, steps=1, learning_rate=1e-8, warp=True, bounds={"Veg": (0, None)})
    error = em.rollout(emulator, grid).mean[STATE].to_array().values.T - grid.y[:, :2]
    found = seen[0][0, :, 0].double().numpy()
    np.testing.assert_allclose(found / np.abs(found).max(axis=0), (error / np.abs(error).max(axis=0))[1:], atol=1e-3)


def test_other_units_give_the_same_fit():
    table = pool_runs()
    other = table.assign(Veg=table["Veg"] * 1e-9, Soil=table["Soil"] + 1e6)
    first, second = (em.rollout(em.fit(as_grid(own), "mlp", **QUICK), as_grid(own)) for own in (table, other))
    np.testing.assert_allclose(second.mean["Veg"] * 1e9, first.mean["Veg"], atol=1e-3)
    np.testing.assert_allclose(second.mean["Soil"] - 1e6, first.mean["Soil"], atol=1e-3)
    np.testing.assert_allclose(second.sd["Veg"] * 1e9, first.sd["Veg"], rtol=1e-2)


def test_gaps_missing_values_and_a_constant_state_are_borne():
    table = pool_runs().assign(Rock=2.0, Lost=np.nan)
    table.loc[::7, "NEE"], table.loc[::50, "Veg"] = np.nan, np.nan
    with pytest.warns(em.EmulatorWarning):
        grid = as_grid(table.drop(table.index[::31]), outputs=[*OUTPUTS, "Rock", "Lost"])
        emulator = em.fit(grid, "mlp", **QUICK | {"state": [*STATE, "Rock"]})
    steps = emulator.training_data()
    assert list(emulator.failures) == ["Lost"]
    np.testing.assert_allclose(step(*steps.x[:, [2, 3, 0, 1]].T)[0], steps.y[:, 0])
    mean, sd = em.rollout(emulator, as_grid(pool_runs(cells=2).assign(Rock=3.0), outputs=[*STATE, "Rock"]))
    assert (mean["Rock"] == 3).all() and np.isfinite(sd["Veg"]).all() and (sd["Rock"] == 0).all()


def managed(cells):
    """Three forcings, each under two managements."""
    table = pool_runs(cells, scenarios=("a", "b", "c"), parting=4)
    other = table.assign(scenario=table["scenario"] + "2", fertility=table["fertility"] + 1, Veg=table["Veg"] + 1)
    return pd.concat([table, other])


@pytest.mark.parametrize(
    ("table", "label", "together"),
    [
        (lambda: pool_runs(30, scenarios=("a", "b"), parting=9), "cells", ["cell"]),
        (lambda: managed(3), "forcing", ["cell", "rain"]),
        (lambda: pool_runs(20, years=4, scenarios=tuple("abcdefghij")), "cells and scenarios", ["cell"]),
        (lambda: pool_runs(20, years=4, scenarios=tuple("abcdefghij")), "cells and scenarios", ["scenario"]),
        (lambda: pool_runs(1, years=60), "periods", ["year"]),
    ],
)
def test_a_trial_never_learns_from_what_tests_it(table, label, together):
    steps = StepTable.of(as_grid(table()), STATE, None, None)
    folds, rows = RolloutFolds.of(steps, 0), pd.DataFrame(steps.data.labels).assign(rain=steps.data.x[:, 0])
    assert folds.label.startswith(f"rollouts of held-out {label}")
    keys = pd.MultiIndex.from_frame(rows[together])
    for unseen, tested in zip(folds.unseen, folds.tested, strict=True):
        assert tested.any() and not keys[tested].isin(keys[~unseen]).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": ["Vegg"]}, "Did you mean 'Veg'"),
        ({"state": []}, "matches no output"),
        ({"transforms": {"Veg": "log"}}, "bounds but no transform"),
        ({"lags": {"rain": 0}}, "lags of rain must be a whole number"),
        ({"running_means": {"snow": 3}}, "no input 'snow'"),
        ({"state": None, "lags": {"rain": 1}}, "for an emulator with state"),
        ({"model": "cart", "horizon": 5}, "learns from single steps"),
        ({"tune": True}, "cannot be tuned"),
        ({"budgets": "change(Veg) = -NEE"}, "break the budget"),
    ],
)
def test_what_cannot_be_fitted_is_refused(options, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.fit(as_grid(pool_runs()), **{"state": STATE} | options)


def test_rows_that_form_no_chains_are_refused(nets):
    with pytest.raises(em.DataError, match="Read them with read_grid"):
        em.fit(em.read(pool_runs(), ["rain"], ["Veg"]), state="Veg")
    with pytest.raises(em.DataError, match="Only 0 rows follow"):
        em.fit(as_grid(pool_runs(years=1)), state="Veg")
    with pytest.raises(em.DataError, match="use rollout"):
        nets.predict(as_grid(pool_runs()))
    with pytest.raises(em.EmulatorError, match="rollout_scores"):
        em.k_fold(nets)
    with pytest.raises(em.EmulatorError, match="has no state"):
        em.rollout(em.from_function(torch.sin, {"rain": (0, 1)}), pool_runs())


@pytest.mark.cuda
def test_a_gpu_trains_and_rolls_out_as_the_cpu_does():
    grid = as_grid(pool_runs())
    emulator = em.fit(grid, budgets=BUDGET, bounds={"Veg": (0, None)}, device="cuda", **QUICK)
    on_gpu, whole = em.rollout(emulator, grid).to_frame(), em.rolled_out(emulator, grid, cell=0)
    pd.testing.assert_frame_equal(on_gpu, em.rollout(emulator.to("cpu"), grid).to_frame(), atol=1e-9)
    assert whole.predict({"fertility": grid.x[:1, 1]}).mean["Veg_2029"] == pytest.approx(on_gpu["Veg_mean"].iloc[29])

"""Rollouts of a linear emulator of a linear model, whose answers are exact."""

import numpy as np
import pandas as pd
import pytest
from helpers.pools import FORCING, OUTPUTS, STATE, as_grid, pool_runs

import emulators as em
from emulators.export.manifest import describe
from emulators.validation import rollout

pytestmark = pytest.mark.filterwarnings("ignore:The (state leaves|emulator extrapolates|bands are extrapolated)")
START = {"Veg": 5.0, "Soil": 15.0}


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


def test_the_first_row_closes_a_total_that_was_printed_to_few_digits():
    table = pool_runs().eval("Total = Veg + Soil").round(3)
    grid = as_grid(table, outputs=[*STATE, "Total"])
    mean = em.rollout(em.fit(grid, "bayesian_ridge", state=STATE, budgets="Total = Veg + Soil"), grid).mean
    assert np.abs(grid.y @ [1, 1, -1]).max() > 9e-4
    assert np.abs(mean["Veg"] + mean["Soil"] - mean["Total"]).max() < 1e-9
    np.testing.assert_array_equal(mean["Veg"][mean["lead"] == 0], grid.y[grid.labels["year"] == 2000, 0])


def test_no_true_state_after_the_first_is_used(linear):
    table = pool_runs(cells=3, seed=1)
    spoilt = table.assign(Veg=table["Veg"].where(table["year"] == 2000, 3.0))
    np.testing.assert_array_equal(*(means(em.rollout(linear, as_grid(own))) for own in (table, spoilt)))


def test_scenarios_go_on_from_the_history_that_they_share(linear):
    table = pool_runs(cells=3, scenarios=("dry", "wet"), parting=12, seed=1)
    past = table.query("year < 2012 and scenario == 'dry'").assign(scenario="historical")
    for source in (table, pd.concat([past, table.query("year >= 2012")])):
        grid = as_grid(source)
        found = em.rollout(linear, grid)
        assert len(grid) == 3 * (12 + 2 * 18)
        np.testing.assert_array_equal(found.mean["lead"], grid.labels["year"] - 2000)
        np.testing.assert_allclose(means(found), grid.y, atol=2e-3)


def test_scenarios_whose_forcing_meets_again_keep_their_own_states(linear):
    forcing = pd.DataFrame({"cell": 0, "year": range(2000, 2010), "rain": 0.5, "fertility": 0.5})
    drought = forcing.assign(rain=np.where(forcing["year"] == 2003, 0.0, 0.5))
    found = em.rollout(linear, {"usual": forcing, "drought": drought}, initial={"Veg": 7.5, "Soil": 25})
    veg = found.mean["Veg"].to_dataframe().pivot(index="year", columns="scenario", values="Veg")
    np.testing.assert_allclose(veg["usual"], 7.5, atol=1e-3)
    np.testing.assert_allclose(veg["usual"] - veg["drought"], [0, 0, 0, *(0.25 * 0.9 ** np.arange(7))], atol=1e-3)


def test_a_gap_is_not_bridged(linear):
    table = pool_runs(cells=2, seed=1).query("not (cell == 1 and year == 2010)")
    grid = as_grid(table)
    with pytest.warns(em.EmulatorWarning, match="starts again from the grid's own state after 1 gap"):
        found = em.rollout(linear, grid)
    assert found.mean["lead"].values.tolist() == [*range(30), *range(10), *range(19)]
    np.testing.assert_allclose(means(found), grid.y, atol=2e-3)
    with pytest.warns(em.EmulatorWarning, match="no prediction in 19 rows"):
        alone = em.rollout(linear, table.drop(columns=OUTPUTS), initial={"Veg": 5, "Soil": 20}).mean
    np.testing.assert_array_equal(alone["Veg"].isnull(), (alone["cell"] == 1) & (alone["year"] > 2010))


def test_missing_forcing_is_a_gap(linear):
    table = pool_runs(cells=1, seed=1)
    table.loc[10, "rain"] = -9999
    with pytest.warns(em.EmulatorWarning, match="after 1 gap"):
        found = em.rollout(linear, table)
    assert found.mean["lead"].values.tolist() == [*range(10), 0, *range(19)]


def test_an_initial_state_is_looked_up_by_cell_and_year(linear):
    table = pool_runs(cells=4, seed=1)
    forcing, whole = table.query("year > 2009").drop(columns=OUTPUTS), em.rollout(linear, as_grid(table), start=2009)
    expected = whole.mean.isel(row=whole.mean["lead"] > 0).to_dataframe().sort_values(["cell", "year"])
    for initial in (table, table.query("year == 2009").drop(columns="year")[::-1]):
        found = em.rollout(linear, forcing, initial=initial).mean.to_dataframe().sort_values(["cell", "year"])
        np.testing.assert_allclose(found[[*OUTPUTS, "lead"]], expected[[*OUTPUTS, "lead"]], rtol=0, atol=1e-12)
    with pytest.raises(em.DataError, match="no row for 1 rollout, such as that from cell 2, year 2009"):
        em.rollout(linear, forcing, initial=table.query("cell != 2"))


def test_blocks_of_cells_and_their_order_change_nothing(linear, monkeypatch):
    grid = as_grid(pool_runs(cells=7, scenarios=("dry", "wet"), parting=5, seed=1))
    whole, order = em.rollout(linear, grid).to_frame(), np.random.default_rng(0).permutation(len(grid))
    monkeypatch.setitem(rollout.BLOCK_ROWS, "cpu", 100)
    pd.testing.assert_frame_equal(em.rollout(linear, grid.take(order)).to_frame(), whole.iloc[order], atol=1e-12)


def test_lagged_forcing_recovers_a_delayed_response(tmp_path):
    table = pool_runs().sort_values(["cell", "year"])
    rain = table.groupby("cell")["rain"]
    before = [rain.shift(back).fillna(rain.transform("first")) for back in range(3)]
    table["Veg"] = (before[2] - sum(before) / 3).groupby(table["cell"]).cumsum()
    grid = as_grid(table, ["rain"], ["Veg"])
    em.fit(grid, "bayesian_ridge", state="Veg", lags={"rain": [2]}, running_means={"r*": 3}).save(tmp_path / "e")
    emulator = em.load(tmp_path / "e")
    assert emulator.inputs == ["rain", "rain_lag2", "rain_mean3", "previous(Veg)"]
    for start in (None, 2010):
        np.testing.assert_allclose(em.rollout(emulator, grid, start=start).mean["Veg"], grid.y[:, 0], atol=2e-3)
    assert describe(emulator)["lagged_inputs"][1] == {"name": "rain_mean3", "mean_of": "rain", "steps_ago": [0, 2]}


def test_scores_by_lead_are_those_of_the_rollout_beside_persistence(linear):
    grid = as_grid(pool_runs(cells=6, seed=1, noise=0.1))
    scores, found = em.rollout_scores(linear, grid), em.rollout(linear, grid)
    true, mean = grid.y.reshape(6, 30, 3), means(found).reshape(6, 30, 3)
    np.testing.assert_allclose(scores["rmse"].T, np.sqrt(((mean - true) ** 2).mean(axis=0))[1:])
    np.testing.assert_allclose(scores["persistence_rmse"].T, np.sqrt(((true[:, :1] - true) ** 2).mean(axis=0))[1:])
    np.testing.assert_allclose(em.holdout(linear, grid)["rmse"], np.sqrt((scores["rmse"] ** 2).mean("lead")))
    assert linear.validation["rollout"].sizes["lead"] == 29
    with pytest.warns(em.EmulatorWarning, match="trained on most of these rows"):
        em.rollout_scores(linear, as_grid(pool_runs()))


def test_grid_scores_are_those_of_rollouts(linear):
    grid = as_grid(pool_runs(cells=6, seed=1, noise=0.1).eval("cell = cell + 100"))
    found = em.grid_scores(linear, grid)["rmse"].sel(scenario="all", biome="all", period="all")
    np.testing.assert_allclose(found, em.holdout(linear, grid)["rmse"])


def test_bands_grow_as_the_true_errors_do_and_cover_them():
    emulator = em.fit(as_grid(pool_runs(cells=200, noise=0.2)), "bayesian_ridge", state=STATE)
    emulator = em.derive(emulator, {"Total": {"Veg": 1, "Soil": 1}})
    scores = em.rollout_scores(emulator, as_grid(pool_runs(cells=1000, noise=0.2, seed=1)))
    exact = 0.2 * np.sqrt(np.cumsum(0.81 ** np.arange(29)))
    np.testing.assert_allclose(scores["sd"].sel(output="Veg"), exact, rtol=0.15)
    assert (scores["sd"].sel(output="Soil").diff("lead") > -1e-3).all()
    np.testing.assert_allclose(scores["coverage"].mean("lead"), 0.9, atol=0.04)


def test_an_initial_state_out_of_bounds_is_refused():
    emulator = em.fit(as_grid(pool_runs()), "bayesian_ridge", state=STATE, bounds={"Veg": (0, None)})
    with pytest.raises(em.DataError, match="Veg = -3, outside its bounds"):
        em.rollout(emulator, pool_runs(cells=1), initial=START | {"Veg": -3})


def test_a_derived_output_has_the_same_scores_whenever_it_is_added():
    emulator = em.fit(as_grid(pool_runs(noise=0.2)), "bayesian_ridge", state=STATE)
    test = as_grid(pool_runs(noise=0.2, seed=1).eval("cell = cell + 100"))
    emulator.validation["holdout"] = em.holdout(emulator, test)
    emulator = em.derive(emulator, {"Total": {"Veg": 1, "Soil": 1}})
    stored, anew = emulator.validation["holdout"], em.holdout(emulator, test)
    np.testing.assert_allclose(stored["sd"].sel(output="Total"), anew["sd"].sel(output="Total"), atol=1e-12)
    assert "Total" in em.grid_scores(emulator, test)["output"]
    mean = em.rollout(emulator, pool_runs(cells=2)).mean
    np.testing.assert_allclose(mean["Total"], mean["Veg"] + mean["Soil"], equal_nan=False)


def test_a_state_outside_the_training_range_is_counted(linear):
    forcing = pd.DataFrame({"cell": 0, "year": range(25), "rain": 0.5, "fertility": 0.5})
    with pytest.warns(em.EmulatorWarning, match="leaves the training range of Veg.* first after 1 step"):
        mean = em.rollout(linear, forcing, initial={"Veg": 25, "Soil": 10}).mean
    assert mean["outside"][0] and not mean["outside"][-1]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows.query("year % 2 == 0"), {}, "no row comes 1 year after"),
        (lambda rows: rows, {"start": 2029}, "from 2029 on"),
        (lambda rows: rows.drop(columns="rain"), {}, "rain"),
        (lambda rows: rows.drop(columns="Veg"), {}, "Veg.*initial"),
        (lambda rows: rows.query("year == 2000").drop(columns="year"), {}, "cells and years"),
        (lambda rows: rows, {"initial": {"Veg": 1}}, "needs a number for Soil"),
        (lambda rows: rows, {"initial": {"Veg": 1, "Soils": 2}}, "Did you mean 'Soil'"),
        (lambda rows: rows, {"initial": {"Veg": [1], "Soil": [2]}}, "initial state as one number for each name"),
        (lambda rows: rows.query("year % 10 == 0"), {"initial": START}, "no row comes 1 year after"),
        (lambda rows: rows, {"initial": START, "start": 1990}, "that of 1990.* no values for 1991"),
        (lambda rows: rows.assign(rain=rows.rain.where(rows.year > 2004)), {"initial": START}, "1999.*start=2004"),
        (as_grid, {"where": "year > 2010"}, "give where to read_grid"),
    ],
)
def test_what_cannot_be_rolled_out_is_refused(linear, change, options, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.rollout(linear, change(pool_runs(cells=2)), **options)

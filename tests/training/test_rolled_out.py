"""Emulators of whole rollouts, on a linear model whose answers are known."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.pools import STATE, as_grid, pool_runs, step

import emulators as em

pytestmark = pytest.mark.filterwarnings("ignore:The (state leaves|emulator extrapolates)")
NOISE, INPUTS = 0.1, ["fertility", "initial(Veg)"]
FORCING = pd.DataFrame({"cell": 0, "year": range(2001, 2021), "rain": np.linspace(0.2, 0.8, 20), "fertility": 0.5})
START = {"Veg": 5.0, "Soil": 15.0}


@pytest.fixture(scope="module")
def stepper():
    return em.fit(as_grid(pool_runs(cells=200, noise=NOISE)), "bayesian_ridge", state=STATE)


@pytest.fixture(scope="module")
def whole(stepper):
    return em.rolled_out(stepper, FORCING, INPUTS, STATE, [2005, 2020], initial=START)


def test_what_is_varied_needs_no_value(stepper, whole):
    own = em.rolled_out(stepper, FORCING.drop(columns="fertility"), INPUTS, STATE, [2005, 2020], initial={"Soil": 15})
    assert own.predict([[0.3, 8.0]]).mean.equals(whole.predict([[0.3, 8.0]]).mean)
    every = em.rolled_out(stepper, FORCING, ["fertility", "initial(*)"], STATE, [2005, 2020], initial={})
    np.testing.assert_allclose(every.predict([[0.3, 8, 15]]).to_frame(), whole.predict([[0.3, 8.0]]).to_frame())


def test_the_last_year_is_not_moved_before_a_gap(stepper):
    with pytest.raises(em.DataError, match="from 2001 to 2003 with no gap"):
        em.rolled_out(stepper, FORCING.query("year != 2004"), INPUTS, initial=START)


def simulate(x, random):
    """(runs, outputs) of the noisy model itself."""
    veg, soil, found = x[:, 1], START["Soil"], []
    for year, rain in zip(FORCING["year"], FORCING["rain"], strict=True):
        veg, soil, _ = step(veg, soil, rain, x[:, 0])
        veg = veg + NOISE * random.normal(size=len(x))
        found += [veg, soil] * (year in (2005, 2020))
    return np.column_stack(found)


def test_it_equals_the_rollout_and_has_the_exact_gradient(stepper, whole):
    assert whole.outputs == ["Veg_2005", "Soil_2005", "Veg_2020", "Soil_2020"]
    rolled = em.rollout(stepper, FORCING.assign(fertility=0.3), initial=START | {"Veg": 8.0})
    for found, expected in zip(whole.predict({"fertility": [0.3], "initial(Veg)": [8.0]}), rolled, strict=True):
        np.testing.assert_allclose(found.to_array()[:, 0], expected[STATE].to_array()[:, [4, 19]].values.T.ravel())
    x = torch.tensor([[0.3, 8.0]], dtype=torch.float64, requires_grad=True)
    gradient = torch.autograd.grad(whole.means(x)[0, 0], x)[0][0]
    np.testing.assert_allclose(gradient, [10 * (1 - 0.9**5), 0.9**5], rtol=0.03)


def test_sobol_indices_are_the_analytic_ones(whole):
    variances = (np.array([10 * (1 - 0.9**5), 0.9**5]) * (whole.space.upper - whole.space.lower)) ** 2
    first = em.sobol(whole, n=1024)["first"].sel(output="Veg_2005", input=INPUTS)
    np.testing.assert_allclose(first, variances / variances.sum(), atol=0.03)


def test_a_match_keeps_the_truth_and_rules_out_the_rest(whole):
    random = np.random.default_rng(0)
    truths = random.uniform([0.1, 2], [0.9, 10], (40, 2))
    kept = []
    for truth, values in zip(truths, simulate(truths, random), strict=True):
        observed = {"name": whole.outputs, "value": values + 0.02 * random.normal(size=4), "sd": [0.02] * 4}
        kept.append(em.history_match(whole, observed, np.array([truth, np.add(truth, [0.3, 0])]))["nroy"].values)
    assert np.mean(kept, axis=0)[0] >= 0.85
    assert np.mean(kept, axis=0)[1] == 0


def test_calibration_recovers_a_parameter_and_an_initial_pool(stepper):
    short, truth = em.rolled_out(stepper, FORCING, INPUTS, STATE, 2005, initial=START), np.array([0.4, 7.0])
    observed = {
        "name": short.outputs,
        "value": simulate(truth[None], np.random.default_rng(0))[0, :2],
        "sd": [0.02] * 2,
    }
    quantiles = em.calibrate(short, observed)["quantiles"].sel(input=INPUTS)
    assert (quantiles.min("level") < truth).all() and (truth < quantiles.max("level")).all()
    assert (quantiles.max("level") - quantiles.min("level") < [0.5, 2.5]).all()


def test_cells_and_scenarios_are_chosen_and_combined(stepper):
    grid = as_grid(pool_runs(cells=2, scenarios=("dry", "wet"), parting=5, seed=1))
    parts = [em.rolled_out(stepper, grid, cell=1, scenario=name, suffix=f"_{name}") for name in ("dry", "wet")]
    both, rolled = em.combine(parts), em.rollout(stepper, grid).mean.to_dataframe().query("cell == 1 and year == 2029")
    found = both.predict({"fertility": grid.x[grid.labels["cell"] == 1][:1, 1]}).mean
    np.testing.assert_allclose([found[f"Veg_2029_{name}"].item() for name in rolled["scenario"]], rolled["Veg"])
    for options, message in [
        ({}, "2 cells of the grid"),
        ({"cell": 1}, "Choose `scenario` from dry, wet"),
        ({"cell": 1, "scenario": "dry", "years": 2000}, "runs from 2001 to 2029"),
        ({"cell": 1, "scenario": "dry", "inputs": "Veg"}, "no input 'Veg'"),
    ]:
        with pytest.raises(em.DataError, match=message):
            em.rolled_out(stepper, grid, **options)


def test_it_says_which_emulator_to_save(whole, tmp_path):
    with pytest.raises(em.EmulatorError, match="Use the one with state"):
        whole.save(tmp_path / "whole.safetensors")

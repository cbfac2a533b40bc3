"""Seeded properties: units, order, chunk size, and a save and load change no result of any model or analysis."""

import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import fit_runs, inside, make_runs
from hypothesis import Phase, given, settings, strategies as st

import emulators as em
from emulators.core import devices
from emulators.models import MODELS
from emulators.models.base import Predictor

INPUTS, OUTPUTS = ["a", "b", "c"], ["y", "z"]
RUNS, ROWS = make_runs(30, noise=0.05), inside(12) * 0.75 + 0.125
OBSERVED = pd.DataFrame({"name": OUTPUTS, "value": [1.0, 1.3], "sd": [0.1, 0.08]})
SHARED_FITS = ("mlp", "deep_ensemble", "auto")
"""Each fit of these starts Lightning several times. test_models.py has their units and order, by fixed examples."""

unit = st.tuples(st.floats(-12, 12).map(lambda power: 10**power), st.floats(-1e4, 1e4)).filter(lambda u: u != (1, 0))
units = st.fixed_dictionaries(dict.fromkeys(INPUTS + OUTPUTS, unit))
"""Each column has a gain, and a shift in units of its spread."""
orders = st.tuples(st.permutations(INPUTS), st.permutations(OUTPUTS), st.integers(1, 999))


def few(examples):
    """Shrinking a failure would refit hundreds of times."""
    return settings(max_examples=examples, phases=[Phase.generate])


def converted(frame, units):
    return frame.apply(lambda column: (column + units[column.name][1]) * units[column.name][0])


def observed_in(units):
    gain, shift = np.array([units[name] for name in OUTPUTS]).T
    return OBSERVED.assign(value=(OBSERVED.value + shift) * gain, sd=OBSERVED.sd * gain)


def rearranged(units, order):
    inputs, outputs, seed = order
    return em.read(converted(RUNS, units).sample(frac=1, random_state=seed), inputs, outputs)


@cache
def plain(model):
    return fit_runs(RUNS, model)


def unitless(emulator, observed, rows):
    values = em.shapley(emulator, rows[:3], background=rows[3:]).sel(group=INPUTS, output=OUTPUTS)
    return {
        "implausibility": em.implausibility(emulator, observed, rows),
        "shapley": values / abs(values).max(["row", "group"]),
        **em.leave_one_out(emulator)[["pmae", "r2", "nrmse", "coverage"]].sel(output=OUTPUTS),
    }


@pytest.mark.parametrize("model", [name for name in MODELS if name not in SHARED_FITS])
@few(2)
@given(units, orders)
def test_a_fit_in_other_units_and_order_is_the_same(model, units, order):
    inputs, outputs, seed = order
    other = fit_runs(converted(RUNS, units).sample(frac=1, random_state=seed), model, outputs, inputs=inputs)
    found = unitless(other, observed_in(units)[::-1], converted(ROWS, units))
    for name, expected in unitless(plain(model), OBSERVED, ROWS).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-4, err_msg=name)


def ranked(data, _):
    result = em.importance(data, ["lasso", "cart", "bayesian_ridge"], workers=1)
    return result[OUTPUTS].sel(input=INPUTS).to_dataarray()


def screened(data, _):
    return em.screen(data)["score"].sel(input=INPUTS, output=OUTPUTS)


def permuted(data, _):
    held = data.columns(["a"])[:, 0].argsort().argsort() % 3 == 1
    result = em.permutation_importance(em.fit(data.take(~held), "lasso"), data.take(held))
    return result[OUTPUTS].sel(input=INPUTS).to_dataarray()


def calibrated(data, observed):
    result, low, span = em.calibrate(em.fit(data, "lasso"), observed, starts=2), data.x.min(0), np.ptp(data.x, axis=0)
    return xr.concat([(result["best"] - low) / span, result["hessian_sd"] / span], "kind").sel(input=INPUTS)


@cache
def plainly(analysis):
    return analysis(em.read(RUNS, INPUTS, OUTPUTS), OBSERVED)


@pytest.mark.filterwarnings("ignore:.*not identif", "ignore:The emulator extrapolates")
@pytest.mark.parametrize("analysis", [ranked, screened, permuted, calibrated])
@few(3)
@given(units, orders)
def test_an_analysis_of_runs_in_other_units_and_order_is_the_same(analysis, units, order):
    found = analysis(rearranged(units, order), observed_in(units)[::-1])
    np.testing.assert_allclose(found, plainly(analysis), rtol=1e-4, atol=1e-4)


@few(5)
@given(unit, unit, st.permutations(range(30)))
def test_an_emergent_constraint_follows_its_units(of_x, of_y, order):
    x, y = RUNS.b.to_numpy(), (RUNS.z + RUNS.c).to_numpy()
    expected = em.emergent_constraint(x, y, 0.5, 0.1)
    x, y, observed = ((value + shift) * gain for value, (gain, shift) in ((x, of_x), (y, of_y), (0.5, of_x)))
    found = em.emergent_constraint(x[order], y[order], observed, 0.1 * of_x[0])
    assert found["mean"].item() / of_y[0] - of_y[1] == pytest.approx(expected["mean"].item(), abs=1e-6)
    assert found["sd"].item() / of_y[0] == pytest.approx(expected["sd"].item(), rel=1e-6)


def answers(emulator, rows):
    return [
        emulator.predict(rows).to_frame(),
        em.history_match(emulator, OBSERVED, 150, cutoff=4)["nroy"],
        em.shapley(emulator, ROWS[:2], background=ROWS[2:5]),
        em.sobol(emulator, 64)["total"],
    ]


@pytest.mark.filterwarnings("ignore:.*converge")
@pytest.mark.parametrize("model", MODELS)
@few(2)
@given(st.integers(17, 99), st.integers(6, 14), st.integers(1, 40))
def test_chunk_size_and_a_save_and_load_change_nothing(model, chunk, halvings, count):
    rows = inside(count) * 0.75 + 0.125
    expected = answers(plain(model), rows)
    with tempfile.TemporaryDirectory() as folder:
        plain(model).save(Path(folder, "y.safetensors"))
        loaded = em.load(Path(folder, "y.safetensors"))
    with (
        patch.object(Predictor, "chunk_rows", lambda *_: chunk),
        patch.object(devices, "room", lambda _, wanted: wanted >> halvings),
    ):
        assert loaded.chunk_rows == chunk
        for found, wanted in zip(answers(loaded, rows), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)

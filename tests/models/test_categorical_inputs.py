"""Every model fits to unordered categories, whatever they are called and however they are listed."""

import numpy as np
import pytest
import torch
from helpers.schemes import SCHEMES, scheme_runs

import emulators as em
from emulators.models import MODELS

RUNS, TEST = scheme_runs(80), scheme_runs(40, seed=1)
SLOW = ("mlp", "deep_ensemble", "sparse_gp", "auto")


def fitted(model, names, runs=RUNS):
    return em.fit(em.read(runs, outputs=["y"], space={"a": (0, 1), "scheme": list(names), "b": (0, 1)}), model)


@pytest.mark.parametrize("model", [pytest.param(name, marks=[pytest.mark.long] * (name in SLOW)) for name in MODELS])
def test_a_model_fits_and_reloads_however_the_categories_are_listed(model, tmp_path):
    if model == "xgboost":
        pytest.importorskip("xgboost")
    emulator = fitted(model, SCHEMES)
    predicted = emulator.predict(TEST).to_frame()
    assert np.std(predicted["y_mean"] - TEST["y"]) < 0.2 * TEST["y"].std()
    fitted(model, reversed(SCHEMES)).save(tmp_path / "other.safetensors")
    other = em.load(tmp_path / "other.safetensors")
    assert other.space["scheme"].categories == tuple(reversed(SCHEMES))
    np.testing.assert_allclose(other.predict(TEST).to_frame(), predicted, rtol=1e-9)


@pytest.mark.parametrize("model", ["gp", "bayesian_ridge"])
def test_other_names_give_the_same_means(model):
    names = {"scheme": dict(zip(SCHEMES, ["a", "z", "b", "k"], strict=True))}
    renamed = fitted(model, names["scheme"].values(), RUNS.replace(names)).predict(TEST.replace(names))
    np.testing.assert_allclose(renamed.mean["y"], fitted(model, SCHEMES).predict(TEST).mean["y"], atol=1e-3)


def test_an_unseen_category_is_an_error():
    emulator = fitted("bayesian_ridge", SCHEMES)
    for rows in (TEST.assign(scheme="eller"), [[0.5, "eller", 0.5]], TEST.assign(scheme=1), [[0.5, 4, 0.5]]):
        with pytest.raises(em.DataError, match="no category"):
            emulator.predict(rows)
    assert emulator.means(torch.tensor([[0.5, 4, 0.5], [0.5, 0.5, 0.5]])).isnan().all()

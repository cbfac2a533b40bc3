"""The linear models, CART and XGBoost, against the libraries' own estimators."""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.common import fit_runs, inside, make_runs
from sklearn.linear_model import BayesianRidge, Lasso, LassoCV
from sklearn.model_selection import PredefinedSplit
from sklearn.svm import SVR

import emulators as em
from emulators.errors import check_number
from emulators.models import MODELS, make_model
from emulators.models.linear import LinearModel
from emulators.models.training_table import setting

SEPARATE = ["lasso", "svm", "bayesian_ridge", "cart", "xgboost"]


def sparse(runs, inputs, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(runs, inputs)).astype(np.float32)
    y = x[:, 0] - 0.5 * x[:, 1] + 0.3 * rng.normal(size=runs)
    return x, (x - x.mean(axis=0, dtype=float)) / x.std(axis=0, dtype=float), y / y.std()


@pytest.mark.parametrize(("runs", "inputs"), [(70, 6), (200, 30), (25, 60)])
def test_the_lasso_is_lasso_cv(runs, inputs):
    x, standard, y = sparse(runs, inputs)
    peer = LassoCV(cv=PredefinedSplit(np.arange(runs) % 5), tol=1e-10, max_iter=200_000).fit(standard, y)
    learned = make_model("lasso", {}).learn(x, y, 0)
    np.testing.assert_allclose(learned.importance, np.abs(peer.coef_), atol=1e-5)
    np.testing.assert_allclose(learned.predict(x), peer.predict(standard), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "peer", "tolerance"),
    [
        ("lasso", {"alpha": 0.1}, Lasso(0.1, tol=1e-10), 1e-6),
        ("bayesian_ridge", {}, BayesianRidge(), 1e-6),
        ("svm", {"epsilon": 0.1}, SVR(kernel="linear", epsilon=0.1), 0.03),
    ],
)
def test_planes_match_their_peers(name, settings, peer, tolerance):
    x, standard, y = sparse(150, 5)
    ours = make_model(name, settings).learn(x, y, 0)
    np.testing.assert_allclose(ours.predict(x), peer.fit(standard, y).predict(standard), atol=tolerance)


@pytest.mark.parametrize("model", SEPARATE[:3])
def test_a_plane_is_recovered_with_a_repeated_input(model):
    runs = make_runs().assign(c=lambda f: f.a, y=lambda f: 5 + 3 * f.a - 2 * f.b)
    rows = inside(20).assign(c=lambda f: f.a)
    np.testing.assert_allclose(fit_runs(runs, model).predict(rows).mean["y"], 5 + 3 * rows.a - 2 * rows.b, atol=0.02)


@pytest.mark.parametrize("runs", [300, 6000])
@pytest.mark.parametrize("model", ["cart", "xgboost"])
def test_frozen_trees_predict_as_their_library(model, runs, monkeypatch):
    """Inputs on a lattice put many rows exactly at a threshold."""
    kind, kept = type(make_model(model, {})), []
    freeze = kind.freeze
    monkeypatch.setattr(kind, "freeze", lambda self, *given: kept.append(given) or freeze(self, *given))
    frame = make_runs(runs, noise=0.1).round({"a": 1, "b": 1})
    inner = fit_runs(frame, model, "y", dict.fromkeys("abc", (0, 1))).predictor.inner
    ((learned, table, _),), x = kept, frame[list("abc")].to_numpy() - 0.5
    standard = learned.predict(np.ascontiguousarray(x[:, table.inputs.tolist()], np.float32))
    theirs = table.y_centre.item() + table.y_scale.item() * standard
    np.testing.assert_allclose(inner.mean(torch.tensor(x))[:, 0], theirs, atol=1e-5)


@pytest.mark.parametrize("model", SEPARATE)
def test_gaps_change_no_other_output(model, runs):
    missing = runs.a > 0.9
    with pytest.warns(em.EmulatorWarning, match="missing some outputs"):
        gappy = fit_runs(runs.assign(y=runs.y.mask(missing)), model).predict(inside(20)).to_frame()
    for name, rows in (("y", runs[~missing]), ("z", runs)):
        alone = fit_runs(rows, model, name).predict(inside(20)).to_frame()
        pd.testing.assert_frame_equal(gappy[alone.columns], alone, atol=1e-6)


@pytest.mark.parametrize("model", ["lasso", "cart"])
def test_a_run_that_lacks_an_output_is_predicted_by_the_final_fit(model, runs):
    missing = (runs.index % 10 == 3) & runs[list("abc")].sub(0.5).abs().lt(0.4).all(axis=1)
    with pytest.warns(em.EmulatorWarning, match="missing some outputs"):
        emulator = fit_runs(runs.assign(y=runs.y.mask(missing)), model)
    recorded = em.leave_one_out(emulator)["predicted"].sel(output="y")[missing.to_numpy()]
    assert missing.any()
    np.testing.assert_allclose(recorded, emulator.predict(runs[missing]).mean["y"])


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("model", SEPARATE)
def test_a_large_table_has_honest_intervals(model, given):
    train, more, test = (em.read(make_runs(n, seed, 0.3), "a:c", "y") for seed, n in enumerate([6000, 600, 2000]))
    emulator = em.fit(train, model, validation=more if given else None)
    test = test.take((np.abs(test.x - 0.5) < 0.49).all(axis=1))
    assert em.holdout(emulator, test)["standardised_rms"].item() == pytest.approx(1, abs=0.1)


@dataclass(frozen=True)
class Ridge(LinearModel):
    alpha: float = setting(100.0, check_number, 0, 1e3, tuned=[1e-6])

    def coefficients(self, x, y, seed):
        return np.linalg.solve(x.T @ x + self.alpha * np.eye(x.shape[1]), x.T @ y), 0.0


def test_a_new_model_needs_only_its_class_and_its_name(runs, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "ridge", Ridge)
    data = em.read(runs.assign(y=3 * runs.a - runs.b), "a:c", "y")
    em.fit(data, "ridge", tune=True).save(tmp_path / "y.safetensors")
    emulator = em.load(tmp_path / "y.safetensors")
    assert emulator.settings == {"alpha": 1e-6}
    assert emulator.predict([0.5, 0.5, 0.5]).mean["y"] == pytest.approx(1, abs=1e-4)
    assert em.importance(data, "ridge", workers=1)["y"].idxmax("input").item() == "a"
    with pytest.raises(em.EmulatorError, match="alpha must be a number from 0 to 1000"):
        em.fit(data, "ridge", alpha=None)


def test_xgboost_is_needed_only_to_fit(runs, tmp_path, monkeypatch):
    fit_runs(runs, "xgboost").save(tmp_path / "trees.safetensors")
    monkeypatch.setitem(sys.modules, "xgboost", None)
    assert em.load(tmp_path / "trees.safetensors").predict(inside(3)).mean["y"].notnull().all()
    with pytest.raises(em.EmulatorError, match=r"land-emulators\[xgboost\]"):
        fit_runs(runs, "xgboost")

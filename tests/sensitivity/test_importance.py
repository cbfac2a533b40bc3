"""Importance by several methods, against exact answers and scikit-learn."""

import json
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import fit_runs, make_runs
from scipy.stats import pearsonr, qmc
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import mean_absolute_error, r2_score

import emulators as em
from emulators.models import make_model
from emulators.models.base import Fit
from emulators.models.gp import GP
from emulators.sensitivity.estimators import PAPER, SETTINGS, scores, splits
from emulators.sensitivity.importance import consensus
from emulators.training.pipeline import NothingFitted

UNIT = dict.fromkeys("abc", (0, 1))
QUICK = ["lasso", "cart", "gp"]


def read(frame, outputs=("y", "z"), inputs="abc", space=UNIT):
    return em.read(frame, list(inputs), list(outputs), space)


def plane(n=150, noise=0.0):
    frame = make_runs(n)
    return frame.assign(y=3 * frame.a - frame.b + noise * np.random.default_rng(1).normal(size=n))


@pytest.fixture(scope="module")
def of_plane():
    return em.importance(read(plane(600), "y"), [*PAPER, "mars", "kriging"], permutation=True)


def test_each_method_gives_its_own_measure_of_a_plane(of_plane):
    assert of_plane["y"].dims == ("estimator", "input")
    np.testing.assert_allclose(of_plane["y"].sum("input"), 1)
    for method, shares in of_plane["y"].groupby("estimator"):
        expected = [0.75, 0.25, 0] if method in ("lasso", "svm") else [0.9, 0.1, 0]
        exact = method in ("gp", "kriging", "bayesian_ridge")
        np.testing.assert_allclose(shares[0], expected, atol=0.002 if exact else 0.04, err_msg=method)
    np.testing.assert_allclose(of_plane["y.consensus"], [0.9, 0.1, 0], atol=0.02)
    np.testing.assert_allclose(of_plane["y.permutation"], np.tile([0.9, 0.1, 0], (9, 1)), atol=0.05)
    assert of_plane["y.rank"].to_numpy().tolist() == [1, 2, 3]
    assert of_plane["y.r2"].min() > 0.9 and of_plane["y.p_value"].max() < 1e-20


def test_ishigami_has_its_indices_and_discounts_planes():
    x = qmc.Sobol(3, seed=0).random(1024) * 2 * np.pi - np.pi
    frame = pd.DataFrame(x, columns=list("abc")).eval("y = sin(a) + 7 * sin(b)**2 + 0.1 * c**4 * sin(a)")
    result = em.importance(read(frame, "y", space=dict.fromkeys("abc", (-np.pi, np.pi))), ["gp", "lasso", "svm"])
    np.testing.assert_allclose(result["y.first"], [0.314, 0.442, 0], atol=0.02)
    np.testing.assert_allclose(result["y.total"], [0.558, 0.442, 0.244], atol=0.02)
    assert result["y.second"].sel(input="c", other_input="a") == pytest.approx(0.244, abs=0.02)
    np.testing.assert_allclose(result["y.consensus"], result["y"].sel(estimator="gp"), atol=0.03)
    assert result["y.weight"].sel(estimator="gp") > 0.95 and result["y.disagreement"].max() > 0.02


def test_scores_match_other_libraries():
    truth, error = np.random.default_rng(0).normal(size=(2, 30, 2))
    truth[:4, 1] = np.nan
    found = scores(truth, truth + 2 * error)
    for i, rows in enumerate([slice(None), slice(4, None)]):
        pair = truth[rows, i], (truth + 2 * error)[rows, i]
        assert found["r2"][i] == pytest.approx(r2_score(*pair))
        assert found["mae"][i] == pytest.approx(mean_absolute_error(*pair))
        assert found["p_value"][i] == pytest.approx(pearsonr(*pair, alternative="greater").pvalue)


def test_the_forest_is_breimans():
    frame = make_runs(200, noise=0.2)
    x, y = frame[list("abc")].to_numpy(np.float32, copy=True), frame.y.to_numpy()
    ours = make_model("random_forest", SETTINGS["random_forest"]).learn(np.ascontiguousarray(x), y, 0)
    np.testing.assert_allclose(
        ours.importance, RandomForestRegressor(random_state=0).fit(x, y).feature_importances_, atol=0.01
    )


def test_units_order_and_other_outputs_change_nothing(runs):
    methods = [*QUICK, "xgboost", "random_forest", "mars"]
    plain = em.importance(read(runs, space=None), methods)
    other = runs.sample(frac=1, random_state=0).assign(a=lambda f: f.a + 1e6, y=lambda f: f.y * 1e-9)
    moved = em.importance(read(other, "y", "cab", None), methods).sel(input=list("abc"))
    for name in ("y", "y.r2", "y.consensus", "y.total"):
        np.testing.assert_allclose(moved[name], plain[name], atol=1e-4, err_msg=name)
    np.testing.assert_allclose(moved["y.mae"], 1e-9 * plain["y.mae"], rtol=1e-3)


def test_a_field_keeps_its_dimensions_through_constants_masks_and_gaps(tmp_path):
    frame = make_runs(40)
    cells = np.column_stack(
        [frame.a, frame.b, np.full(40, 7.0), np.full(40, np.nan), frame.c.mask(frame.a > 0.8), -frame.a]
    )
    runs = frame[list("abc")].to_xarray().assign(v=(("index", "place", "step"), cells.reshape(40, 2, 3)))
    with pytest.warns(em.EmulatorWarning):
        data = em.read(runs.assign_coords(place=["sea", "land"], step=[1, 2, 3]), list("abc"), ["v"])
    result = em.importance(data, QUICK)
    assert result["v"].dims == ("estimator", "input", "place", "step")
    leaders = result["v.consensus"].fillna(-1).idxmax("input").where(result["v.rank"].notnull().all("input"), "")
    assert leaders.to_numpy().tolist() == [["a", "b", ""], ["", "c", "a"]]
    flat = result.sel(place="sea", step=3)
    assert flat["v.constant"] and (flat["v"] == 0).all() and (flat["v.mse"] == 0).all()
    assert result["v"].sel(place="land", step=1).isnull().all()
    result.to_netcdf(tmp_path / "importance.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "importance.nc"), result)


def test_an_output_with_too_few_runs_is_named(runs):
    with pytest.warns(em.EmulatorWarning):
        data = read(runs.assign(z=runs.z.where(runs.index < 4)))
    with pytest.warns(em.EmulatorWarning, match="could not fit 1 output, such as z"):
        result = em.importance(data, ["gp", "svm"])
    assert result["z"].isnull().all() and result["y"].notnull().all()


def test_noise_has_no_consensus():
    shares = np.array([[[0.7], [0.3]], [[0.2], [0.8]]])
    assert np.isnan(consensus(["cart", "gp"], shares, np.array([[-0.2], [0.0]]))["consensus"]).all()
    np.testing.assert_allclose(consensus(["cart", "gp"], shares, np.array([[-0.2], [0.5]]))["consensus"], shares[1])


def test_repeats_stay_together_and_folds_cover_every_run(runs):
    data = read(runs).take(np.tile(np.arange(60), 2))
    ((train, test),) = splits(data, None, 0)
    assert (len(train), len(test)) == (84, 36) and not set(data.groups[train]) & set(data.groups[test])
    assert sorted(np.concatenate([part.test for part in splits(data, 4, 0)])) == list(range(120))
    assert em.importance(read(plane(), "y"), "lasso", folds=4).attrs["test_runs"] == 150


def test_pieces_and_processes_change_nothing(runs, monkeypatch):
    whole = em.importance(read(runs), ["lasso", "cart"])
    monkeypatch.setattr("emulators.sensitivity.estimators.COLUMNS_AT_ONCE", 1)
    xr.testing.assert_allclose(em.importance(read(runs), ["lasso", "cart"], workers=2), whole)


def test_tuning_prunes_a_tree_that_fits_noise():
    data = read(plane(400, noise=1.0), "y")
    plain, tuned = (em.importance(data, "cart", tune=budget) for budget in (0, 10))
    assert tuned["y.r2"] > plain["y.r2"] + 0.1 and json.loads(tuned.attrs["settings"])["cart"]
    assert em.importance(data, "cart", tune=True)["y.r2"] > plain["y.r2"] + 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["laso"]}, "Did you mean 'lasso'"),
        ({"methods": []}, "at least one"),
        ({"methods": ["svm"], "settings": {"svm": {"C": 2}}}, "Did you mean 'c'"),
        ({"methods": ["svm"], "settings": {"cart": {}}}, "no chosen method 'cart'"),
        ({"settings": {"random_forest": {"trend": "linear"}}}, "trend=constant"),
        ({"methods": 5}, "no method '5'"),
        ({"methods": [["gp", "svm"]]}, "no method"),
        ({"settings": ["svm"]}, "mapping by method"),
        ({"folds": 1}, "folds"),
        ({"folds": 3, "tune": 5}, "tuning would see them"),
    ],
)
def test_bad_options(runs, options, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.importance(read(runs), **options)


def test_bad_data(runs):
    with pytest.raises(em.DataError, match="at least 10 distinct runs"):
        em.importance(read(runs[:9]))
    with pytest.raises(em.DataError, match="needs the name 'estimator'"):
        em.importance(read(runs.rename(columns={"y": "estimator"}), ["estimator"]))
    with pytest.raises(em.DataError, match="not a DataFrame"):
        em.importance(runs)


def test_convergence_ends_at_the_importance_and_says_if_there_are_enough():
    data = read(plane(100, noise=0.05), "y")
    result = em.convergence(data, QUICK, [20])
    assert result["runs"].to_numpy().tolist() == [20, 50, 100] and result["y"].dims == ("runs", "estimator", "input")
    np.testing.assert_allclose(result["y"][-1], em.importance(data, QUICK, second_order=False)["y"])
    assert result["y.enough"] and result.attrs["verdict"].startswith("100 runs are enough")
    noisy = em.convergence(read(plane(40, noise=3), "y"), QUICK)
    assert not noisy["y.enough"] and "not enough" in noisy.attrs["verdict"] and "noise" in noisy.attrs["verdict"]
    assert "would settle" in em.convergence(data, "cart", tolerance=1e-4).attrs["verdict"]


def test_trees_that_lag_do_not_hide_that_the_best_method_has_settled():
    result = em.convergence(read(plane(20), "y"), ["bayesian_ridge", "cart"], tolerance=0.01)
    assert np.abs(result["y.change"][1]) > 0.01 and result["y.enough"]
    assert result.attrs["verdict"].startswith("20 runs are enough.") and "by cart were" in result.attrs["verdict"]


def test_noise_beside_a_settled_output_is_counted_apart():
    data = read(plane(100, noise=0.05).assign(z=np.random.default_rng(2).normal(size=100)))
    verdict = em.convergence(data, "lasso").attrs["verdict"]
    assert verdict.startswith("100 runs are enough only in part. For 1 of 2") and "For 1 output, no method" in verdict
    with pytest.raises(em.EmulatorError, match=r"not 400\."):
        em.convergence(data, "lasso", [400])


@pytest.mark.filterwarnings("ignore:Kept 150 runs outside")
@pytest.mark.parametrize("bounds", [(-5, 5), (0.5, 0.5), {"lower": 1e-9, "upper": 1e3}])
def test_every_method_answers_for_the_region_of_the_runs(bounds):
    result = em.importance(read(plane(), "y", space=UNIT | {"b": bounds}), ["gp", "bayesian_ridge"])
    np.testing.assert_allclose(result["y"], [[0.9, 0.1, 0]] * 2, atol=0.01)


def test_an_output_that_varies_only_among_the_training_runs_is_named(tmp_path):
    frame = plane(60)
    ((train, _),) = splits(read(frame), None, 0)
    data = read(frame.assign(z=frame.a.where(frame.index.isin(train[:8]), 0)))
    with pytest.warns(em.EmulatorWarning, match="no R² or consensus for 1 output, such as z"):
        result = em.importance(data, "lasso")
    assert em.write_report(tmp_path / "page.html", result)[-1].endswith("differ from the rest: 1 value.")
    assert np.isfinite(em.importance(data, "lasso", folds=5)["z.r2"]).all()


def test_permutation_rises_by_twice_the_total_index():
    exact = em.from_function(lambda x: 3 * x[:, :1] - x[:, 1:2], UNIT)
    result = em.permutation_importance(exact, read(plane(2000), "y"))
    np.testing.assert_allclose(result["y.rise"][0], [1.8, 0.2, 0], atol=0.06)
    np.testing.assert_allclose(result["y"][0], [0.9, 0.1, 0], atol=0.01)


def test_permutation_never_uses_the_runs_that_a_model_learned():
    frame = plane(120, noise=0.5).assign(z=1.0)
    tree = fit_runs(frame, "cart", min_samples_leaf=1)
    result = em.permutation_importance(tree)
    assert result["y.r2"] < 0.7 and result["y.rise"].sel(input="c") < 0.1 and (result["z"] == 0).all()
    with pytest.raises(em.DataError, match="trained on all"):
        em.permutation_importance(tree, tree.data)


def test_shuffled_copies_are_not_all_held_at_once():
    x = pd.DataFrame(np.random.default_rng(0).random((1000, 100))).add_prefix("x")
    data = em.read(x.assign(y=3 * x.x70 + x.x9), list(x), ["y"])
    em.importance(data, "bayesian_ridge", workers=1)  # So that imports are not counted.
    tracemalloc.start()
    found = em.importance(data, "bayesian_ridge", permutation=True, workers=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * data.x.nbytes  # All the copies would be 150 times the inputs.
    np.testing.assert_allclose(found["y.permutation"].sel(input=["x70", "x9"])[0], [0.9, 0.1], atol=0.02)


def test_the_reason_that_nothing_was_fitted_is_given_whole(runs, monkeypatch):
    reason = "it needs more runs (at least 70), or fewer inputs"
    monkeypatch.setattr(GP, "fit", lambda _, problem: Fit(None, dict.fromkeys(range(problem.y.shape[1]), reason)))
    with pytest.raises(NothingFitted, match="No output could be fitted") as raised:
        em.fit(read(runs), "gp")
    assert pickle.loads(pickle.dumps(raised.value)).failures == {"y": reason, "z": reason}
    with pytest.warns(em.EmulatorWarning) as caught:
        found = em.importance(read(runs), ["gp", "lasso"], permutation=True, workers=1)
    assert str(caught[0].message) == f"gp fitted nothing: {reason}"
    assert found["y.permutation"].isnull().all("input").to_numpy().tolist() == [True, False]

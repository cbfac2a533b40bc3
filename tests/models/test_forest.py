"""`random_forest`, and `auto`, which blends it with the others."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.common import QUICK, fit_runs, inside, make_runs
from sklearn.ensemble import RandomForestRegressor

import emulators as em
from emulators.models.auto import best_weights
from emulators.models.gp import GP
from emulators.models.trees import Cart, RandomForest
from emulators.models.trees.predictor import frozen_trees

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")


def test_frozen_trees_predict_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 4)).round(2)
    y = np.sin(x[:, :3] * 3) + rng.normal(size=(3000, 3))
    outputs = [np.array([2, 0]), np.array([1])]
    forests = [RandomForestRegressor(5, random_state=0).fit(x, y[:, own].squeeze()) for own in outputs]
    trees = frozen_trees([tree.tree_ for forest in forests for tree in forest], outputs, np.arange(4), np.zeros((5, 3)))
    rows = np.vstack([x[:300], (x[:300] + x[300:600]) / 2, 100 * x[:10]])
    mean, variance = trees(torch.tensor(rows))
    for forest, own in zip(forests, outputs, strict=True):
        each = np.array([tree.predict(rows).reshape(len(rows), -1) for tree in forest])
        np.testing.assert_allclose(mean[:, own], each.mean(axis=0), atol=1e-6)
        np.testing.assert_allclose(variance[:, own], each.var(axis=0, ddof=1), atol=1e-5)


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("rows", [400, 6000])
def test_intervals_hold_on_new_runs(joint, rows):
    runs = make_runs(rows, noise=0.1)
    with pytest.warns(em.EmulatorWarning, match="missing some outputs"):
        emulator = fit_runs(runs.assign(k=runs.a.mask(runs.index % 7 == 0)), "random_forest", "yzk", joint=joint)
    scores = em.holdout(emulator, em.read(make_runs(2000, seed=1, noise=0.1), "a:c", ["y", "z"]))
    assert scores["r2"].min() > 0.85
    assert 0.92 < scores["coverage"].min() <= scores["coverage"].max() < 0.98


def test_the_trend_carries_a_slope_beyond_the_runs(runs):
    runs = runs.assign(y=3 * runs.a - runs.c + 5)
    assert fit_runs(runs, "random_forest").predict([2, 0.5, -1]).mean["y"] == pytest.approx(12, abs=0.01)
    assert fit_runs(runs, "random_forest", trend="constant").predict([2, 0.5, -1]).mean["y"] <= runs.y.max()


def test_repeated_runs_do_not_flatter_the_scores():
    runs = make_runs(150).assign(y=np.random.default_rng(3).normal(size=150))
    with pytest.warns(em.EmulatorWarning):
        emulator = fit_runs(pd.concat([runs] * 4, ignore_index=True).assign(z=np.arange(600)), "random_forest")
    assert em.leave_one_out(emulator)["r2"].sel(output="y") < 0.05


@pytest.mark.parametrize(("rows", "outputs"), [(50_000, 1), (5_000, 8)])
def test_too_large_a_forest_is_refused(rows, outputs):
    runs = make_runs(rows).assign(**{f"y{i}": lambda f, i=i: f.y + i * f.z for i in range(outputs)})
    with pytest.raises(em.EmulatorError, match=r"GB.*fewer trees"):
        fit_runs(runs, "random_forest", ["y?"], trees=10_000, min_samples_split=2)


def test_blend_weights_have_the_known_optimum():
    errors = torch.randn(3, 50_000, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    errors *= torch.tensor([[1, 100], [2, 100], [100, 1]])[:, None]
    assert best_weights(errors).T.tolist() == [[0.8, 0.2, 0], [0, 0, 1]]


def test_auto_gives_each_output_the_model_that_suits_it():
    def draw(n, seed):
        runs = make_runs(n, seed)
        return runs.assign(z=(runs.a > 0.5) + 2.0 * (runs.b > 0.3))

    emulator = fit_runs(
        draw(200, 0), "auto", candidates={"gp": None, "random_forest": {"trees": 30, "trend": "constant"}}
    )
    blend = emulator.blend
    assert blend.loc["y", "gp"] == 1 and blend.loc["z", "random_forest"] >= 0.5
    assert em.holdout(emulator, em.read(draw(500, 1), "a:c", ["y", "z"]))["r2"].min() > 0.95


@pytest.mark.parametrize(
    ("size", "noise", "why"), [(30, 0.1, "30 runs are too few for a net"), (80, 0, "No net would do better")]
)
def test_the_default_is_the_gp_alone_where_no_net_could_win(size, noise, why, monkeypatch, tmp_path):
    monkeypatch.setattr("emulators.models.nets.MLP.fit_table", lambda *_: pytest.fail("A net was trained."))
    data = em.read(make_runs(size, noise=noise), "a:c", ["y", "z"])
    em.fit(data).save(tmp_path / "y.safetensors")
    emulator, gp = em.load(tmp_path / "y.safetensors"), em.fit(data, "gp")
    assert (emulator.model, emulator.choice.model, list(emulator.blend)) == ("auto", "gp", ["gp"])
    assert why in emulator.choice.reason and why in em.write_report(tmp_path / "y.html", em.leave_one_out(emulator))[0]
    pd.testing.assert_frame_equal(emulator.predict(inside(9)).to_frame(), gp.predict(inside(9)).to_frame())
    np.testing.assert_allclose(em.leave_one_out(emulator)["rmse"], em.leave_one_out(gp)["rmse"])


def test_the_default_is_a_net_where_outputs_share_what_a_gp_finds_hard():
    x = np.random.default_rng(0).random((120, 10))
    y = np.tanh(8 * (x[:, :5].sum(axis=1, keepdims=True) - np.linspace(2, 3, 12)))
    emulator = em.fit(em.read(pd.DataFrame(x).add_prefix("x").join(pd.DataFrame(y).add_prefix("y")), "x*", "y*"))
    assert emulator.choice.model == "deep_ensemble" and "gp had" in emulator.choice.reason
    assert emulator.validation["leave_one_out"] is em.leave_one_out(emulator)
    assert em.leave_one_out(emulator).attrs["label"].startswith("5-fold, within the fit")


def test_the_gp_is_fitted_to_many_outputs_only_once_its_promise_is_confirmed(monkeypatch):
    sizes, fit = [], GP.fit
    monkeypatch.setattr(GP, "fit", lambda self, problem: sizes.append(problem.y.shape[1]) or fit(self, problem))
    monkeypatch.setattr("emulators.models.auto.GP_TRIAL", 1)
    rng = np.random.default_rng(0)
    x = rng.random((60, 6))
    y = np.sin(5 * x[:, np.arange(12) % 6] + np.arange(12)) + 0.03 * rng.normal(size=(60, 12))
    emulator = em.fit(em.read(pd.DataFrame(x).add_prefix("x").join(pd.DataFrame(y).add_prefix("y")), "x*", "y*"))
    assert sizes == [2, 6, 12] and emulator.choice.model == "gp"


def test_a_setting_of_the_gp_chooses_the_gp(runs):
    emulator = em.fit(em.read(runs, "a:c", "y"), kernel="rbf")
    assert (emulator.model, emulator.settings["kernel"], emulator.choice) == ("gp", "rbf", None)


def test_a_blend_must_repay_its_cost(runs):
    emulator = fit_runs(runs, "auto", candidates=["gp", "kriging"])
    assert emulator.blend.shape[1] == 1 and "for a blend of gp, kriging" in emulator.choice.reason


def test_auto_finds_no_skill_in_noise():
    """Choosing the best of several models for each of many outputs would find some."""
    rng = np.random.default_rng(0)
    runs = make_runs(30).join(pd.DataFrame(rng.normal(size=(30, 60))).add_prefix("noise"))
    emulator = fit_runs(runs, "auto", ["noise*"], candidates={"gp": {}} | QUICK["auto"]["candidates"])
    assert em.leave_one_out(emulator)["r2"].mean() < -0.05


def test_auto_on_a_large_table():
    emulator = fit_runs(make_runs(6000, noise=0.05), "auto")
    scores = em.leave_one_out(emulator)
    assert (scores["runs"] == 600).all() and scores["rmse"].max() < 0.07
    assert np.isfinite(emulator.predict(inside(5)).to_frame()).all(axis=None)


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        *((one, "up to 5 other models") for one in ("gp", [], ["auto"])),
        (["gpp"], "Did you mean 'gp'"),
        ({"gp": {"kernal": "rbf"}}, "Did you mean 'kernel'"),
        ({"gp": 3}, "of type dict"),
    ],
)
def test_bad_candidates_are_refused(runs, candidates, message):
    with pytest.raises(em.EmulatorError, match=message):
        fit_runs(runs, "auto", candidates=candidates)


def test_auto_refuses_too_large_a_gp_before_any_candidate_trains(monkeypatch):
    monkeypatch.setattr(RandomForest, "fit_table", lambda *_: pytest.fail("A forest was grown."))
    monkeypatch.setattr(Cart, "fit_table", lambda *_: pytest.fail("A tree was grown."))
    with pytest.raises(em.EmulatorError, match="at most 5,000 runs, and this ensemble has 5,200"):
        fit_runs(make_runs(5200), "auto", candidates=["cart", "gp", "random_forest"])


def test_real_lpj_guess_cells_are_emulated_as_well_as_by_the_reference_forest(real_data):
    inputs = ["temp", "mtemp_min", "mtemp_max", "prec", "prec_driest", "sun", "cVeg_init", "cSoil_init"]
    reference = {"cVeg_final": 0.842, "cSoil_final": 0.998 - 0.005, "gpp_final": 0.888, "npp_final": 0.910}
    with pytest.warns(em.EmulatorWarning, match="Left out"):
        data = em.read_grid(real_data / "lpj_guess" / "forest_cells.csv", inputs, list(reference), split="split")
    train, _, test = em.split_cells(data)
    assert (em.holdout(em.fit(train, "auto"), test)["r2"] >= list(reference.values())).all()


def test_auto_keeps_an_output_that_is_too_sparse_for_its_gp(runs):
    candidates = {"kriging": {}, "random_forest": {"trees": 5}}
    with pytest.warns(em.EmulatorWarning, match="missing some outputs"):
        emulator = fit_runs(runs.assign(z=runs.z.where(runs.index < 5)), "auto", candidates=candidates)
    assert emulator.blend["kriging"].tolist() == [pytest.approx(1, abs=0.3), 0]
    assert 0.05 < emulator.predict(inside(9)).sd["z"].min() < 5


def test_a_few_cells_are_still_held_out_whole():
    runs = make_runs(120).assign(cell=np.arange(120) % 3, year=1900 + np.arange(120) // 3)
    data = em.read_grid(runs.assign(a=runs.cell, y=runs.cell**2 + runs.b / 10), ["a", "b"], ["y"])
    scores = em.leave_one_out(em.fit(data, "random_forest", trees=5))
    assert scores["r2"] < 0.2 and scores.attrs["label"].startswith("3-fold")


def test_a_few_held_out_values_do_not_make_a_narrow_variance():
    runs, test = make_runs(5100), em.read(make_runs(300, seed=1), "a:c", ["y", "z"])
    with pytest.warns(em.EmulatorWarning, match="missing some outputs"):
        emulator = fit_runs(runs.assign(z=runs.z.where(runs.index < 12)), "random_forest", validation=test.take([0, 1]))
    assert em.holdout(emulator, test)["coverage"].min() > 0.88


def test_the_order_of_a_factorial_design_does_not_matter():
    runs = pd.DataFrame(np.indices((3, 3, 3)).reshape(3, -1).T / 2, columns=list("abc"))
    runs["y"] = runs.a + runs.b * runs.c + runs.b
    one = fit_runs(runs, "random_forest", "y")
    other = fit_runs(runs.sample(frac=1, random_state=0), "random_forest", "y", inputs="cab")
    np.testing.assert_allclose(one.predict(inside(50)).to_frame(), other.predict(inside(50)).to_frame(), atol=1e-9)

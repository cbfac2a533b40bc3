import numpy as np
import pytest
from helpers.common import fit_runs, make_runs
from helpers.reference import dense_prediction
from scipy import integrate, stats
from sklearn import metrics

import emulators as em
from emulators.data.ensemble import first_with_same_inputs
from emulators.data.folds import assign_folds, check_folds
from emulators.validation.scores import crps, score


def score_one(true, mean, sd):
    columns = (np.array(values, dtype=float)[:, None] for values in (true, mean, sd))
    return score(*columns, list(map(str, range(len(true)))), ["y"], [""]).isel(output=0)


def test_scores_match_scikit_learn_and_their_definitions():
    true, mean, sd = [1, 2, 4, 9, np.nan], [2, 2, 3, 12, 5], [1, 1, 0.25, 2, 1]
    result = score_one(true, mean, sd)
    expected = {
        "runs": 4,
        "mae": metrics.mean_absolute_error(true[:4], mean[:4]),
        "rmse": metrics.root_mean_squared_error(true[:4], mean[:4]),
        "r2": metrics.r2_score(true[:4], mean[:4]),
        "pmae": 100 * 1.25 / 8,
        "nrmse": 2.75**0.5 / 8,
        "relative_bias": 100 * 3 / 16,
        "coverage": 0.75,
        "standardised_mean": (-1 + 0 + 4 - 1.5) / 4,
    }
    assert {name: result[name].item() for name in expected} == pytest.approx(expected)
    assert result["rank_histogram"].to_numpy().tolist() == [1, 1, 0, 0, 0, 1, 0, 0, 0, 1]


def test_crps_matches_its_integral():
    cdf = stats.norm(0, 2).cdf
    integral = (
        integrate.quad(lambda t: cdf(t) ** 2, -40, 1.3)[0] + integrate.quad(lambda t: (1 - cdf(t)) ** 2, 1.3, 40)[0]
    )
    np.testing.assert_allclose(crps(np.array([1.3, -0.7]), np.array([2.0, 0.0])), [integral, 0.7])


def test_honest_predictions_score_as_calibrated():
    true = 3 * np.random.default_rng(0).normal(size=40_000)
    result = score_one(true, 0 * true, 0 * true + 3)
    np.testing.assert_allclose(result["interval_coverage"], result["level"], atol=0.01)
    np.testing.assert_allclose(result["rank_histogram"], 4000, rtol=0.06)


@pytest.mark.parametrize("model", ["gp", "kriging"])
def test_leave_one_out_equals_dropping_each_run(runs, model):
    emulator = fit_runs(runs, model)
    result = emulator.validation["leave_one_out"]
    for run in range(0, 60, 7):
        mean, variance = dense_prediction(emulator, emulator.data.x[[run]], without=run)
        np.testing.assert_allclose(result["predicted"][run], mean[0], atol=1e-7)
        np.testing.assert_allclose(result["sd"][run] ** 2, variance[0], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_k_fold_equals_refitting_by_hand_and_is_labelled_apart(runs):
    emulator = fit_runs(runs, transforms={"z": "log"})
    result = em.k_fold(emulator, 3, shuffle=False)
    held = runs.index % 3 == 1
    by_hand = fit_runs(runs[~held], transforms={"z": "log"}).predict(runs[held])
    np.testing.assert_allclose(result["predicted"][held], by_hand.mean.to_dataarray().T, atol=1e-6)
    assert [one.attrs["method"] for one in emulator.validation.values()] == ["leave_one_out", "k_fold"]
    assert "refitted" in result.attrs["label"]


def test_shuffled_folds_owe_nothing_to_the_order_of_runs_or_inputs(runs):
    emulator = fit_runs(runs)
    turned = em.fit(em.read(runs[::-1], emulator.inputs[::-1], emulator.outputs, space=emulator.space), "gp")
    one, other = em.k_fold(emulator), em.k_fold(turned)
    np.testing.assert_array_equal(one["fold"], other["fold"][::-1])
    np.testing.assert_allclose(one["pmae"], other["pmae"], rtol=1e-5)


def test_repeats_share_a_fold():
    x = np.tile(np.arange(10.0), 2)[:, None]
    fold = assign_folds(first_with_same_inputs(x), 5, seed=3)
    assert (fold[:10] == fold[10:]).all() and (np.bincount(fold) == 4).all()
    with pytest.raises(em.EmulatorError, match="from 2 to 10"):
        check_folds(11, first_with_same_inputs(x))


def test_groups_are_dealt_by_label_or_as_they_come_in_an_order():
    groups = np.array([7, 2, 7, 5, 9])
    assert assign_folds(groups, 3).tolist() == [2, 0, 2, 1, 0]
    assert assign_folds(groups, 3, order=np.array([4, 2, 3, 0, 1])).tolist() == [1, 0, 1, 2, 0]
    assert assign_folds(groups, 10).tolist() == [2, 0, 2, 1, 3]


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_holdout_never_scores_training_runs(emulator):
    with pytest.warns(em.EmulatorWarning, match="Left 60 runs out"):
        assert em.holdout(emulator, em.read(make_runs(90), ["c", "b", "a"], "z"))["runs"].item() == 30
    with pytest.raises(em.DataError, match="trained on all"):
        em.holdout(emulator, em.read(make_runs().round(5), "a:c", "z"))
    one = em.holdout(emulator, em.read(make_runs(1, seed=8), "a:c", "z"))
    assert one["mae"] > 0 and one["pmae"].isnull() and not one["constant"]


@pytest.mark.parametrize("call", [em.k_fold, em.leave_one_out, lambda data: em.history_match(data, {})])
def test_runs_in_place_of_an_emulator_are_explained(emulator, call):
    with pytest.raises(em.EmulatorError, match="must be of type Emulator, not Ensemble"):
        call(emulator.data)

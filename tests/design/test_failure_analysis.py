import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from sklearn.metrics import brier_score_loss, roc_auc_score

import emulators as em
from emulators.design.failure_analysis import failure_analysis, failure_probability
from emulators.design.failure_model import FailureModel, find_rules, fit_failures
from emulators.report.page import write_report

SPACE = em.Space(dict.fromkeys("abcdef", (0, 1)))


def synthetic(n=300):
    """Crashes past one threshold, collapses in a corner, and blows up twice by chance."""
    frame = pd.DataFrame(np.random.default_rng(0).random((n, 6)), columns=SPACE.names)
    frame["npp"] = (50 + 10 * frame.d).mask((frame.b < 0.3) & (frame.c > 0.6), 0.01).mask(frame.a > 0.85)
    frame.loc[frame.index[frame.npp > 1][:3], "npp"] = np.inf, 1e12, -9999
    return frame


@pytest.fixture(scope="module")
def analysis():
    return failure_analysis(synthetic(), SPACE, "npp", collapsed="npp < 1")


def test_statuses_rules_and_counts(analysis):
    frame = synthetic()
    crashed, collapsed = frame.npp.isna().sum(), (frame.npp == 0.01).sum()
    assert analysis["count"].values.tolist() == [297 - crashed - collapsed, crashed + 1, 2, collapsed]
    limits = analysis[["above", "below"]].to_dataarray("side").max("rule").to_series().dropna().to_dict()
    assert limits == pytest.approx({("above", "a"): 0.85, ("above", "c"): 0.6, ("below", "b"): 0.3}, abs=0.04)
    assert analysis["adds"].sum() == crashed + collapsed
    for rule in analysis["rule"].values:
        inside = analysis["status"].values[frame.eval(rule)]
        assert analysis["covers"].sel(rule=rule) == len(inside)
        assert analysis["explains"].sel(rule=rule) == (inside != "sound").sum()


def test_scores_are_those_of_held_out_runs(analysis):
    bad, held_out = analysis["status"] != "sound", analysis["held_out_probability"]
    assert analysis["auc"] == pytest.approx(roc_auc_score(bad, held_out)) and analysis["auc"] > 0.95
    assert analysis["brier"] == pytest.approx(brier_score_loss(bad, held_out))
    assert analysis["brier"] > brier_score_loss(bad, analysis["probability"])


def test_units_and_column_order_do_not_matter(analysis):
    frame = synthetic().assign(a=lambda f: f.a * 1e-9, b=lambda f: f.b + 1e6)
    other = failure_analysis(frame, SPACE.names[::-1], "npp", collapsed="npp < 1")
    assert other["explains"].values.tolist() == analysis["explains"].values.tolist()
    np.testing.assert_allclose(other["probability"], analysis["probability"], atol=0.02)


def test_random_failures_get_no_rule():
    rng = np.random.default_rng(0)
    assert sum(bool(find_rules(rng.random((200, 10)), rng.random(200) < 0.15)) for _ in range(60)) <= 3
    x, failed = rng.random((200, 6)), np.arange(200) < 40
    assert fit_failures(SPACE, x, failed).probability(torch.tensor(x)).numpy() == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize(
    "fails",
    [
        lambda x: x[:, :4].sum(axis=1) > 2.6,
        lambda x: (x[:, 0] > 0.5) ^ (x[:, 1] > 0.5),
        lambda x: abs(x[:, 2] - 0.5) < 0.08,
        lambda x: (x[:, :3] > 0.5).all(axis=1),
    ],
    ids=["slope", "opposite corners", "band", "three at once"],
)
def test_the_model_learns_the_region(fails):
    x, new = np.split(np.random.default_rng(1).random((5400, 6)), [400])
    probability = fit_failures(SPACE, x, fails(x)).probability(torch.tensor(new)).numpy()
    assert np.mean((probability > 0.5) != fails(new)) < 0.03


def test_a_gradual_risk_on_a_log_scale_is_calibrated_and_survives_its_state():
    rng, space = np.random.default_rng(2), em.Space({"k": {"lower": 1e-4, "upper": 1e4, "scale": "log"}, "z": (3, 3)})
    x = np.column_stack([10 ** rng.uniform(-4, 4, 2000), np.full(2000, 3)])
    truth = 1 / (1 + x[:, 0] ** -0.5)
    model = fit_failures(space, x, failed := rng.random(2000) < truth)
    found = model.probability(torch.tensor(x))
    assert np.abs(found.numpy() - truth).mean() < 0.03
    runs = pd.DataFrame({"k": x[:, 0], "z": x[:, 1], "y": np.where(failed, np.nan, np.log(x[:, 0]))})
    restored = FailureModel.of(failure_analysis(runs, space, ["y"]), space)
    assert torch.equal(restored.probability(torch.tensor(x)), found)
    assert model.probability(torch.empty(5, 2, device="meta")).is_meta
    assert model.probability(torch.empty(0, 2)).shape == (0,)


def test_a_saved_result_predicts_and_is_reported(analysis, tmp_path):
    analysis.to_netcdf(tmp_path / "failures.nc")
    saved = xr.load_dataset(tmp_path / "failures.nc")
    np.testing.assert_allclose(failure_probability(saved, synthetic().iloc[:, ::-1]), analysis["probability"])
    summary = write_report(tmp_path / "page.html", saved)
    assert (
        "2 blew up" in summary[0]
        and f"{analysis['rule'][0].item()} (56 of the 56" in summary[1]
        and "AUC" in summary[2]
    )
    assert (tmp_path / "page.html").read_text("utf-8").count("<img") == 2


@pytest.mark.parametrize(
    ("bad", "words"), [(0, "None of the 12 runs"), (1, "No threshold"), (4, "no better"), (12, "no sound run")]
)
def test_few_failures_or_few_sound_runs(bad, words, tmp_path):
    name = "<b>$k$"
    frame = pd.DataFrame({name: np.random.default_rng(3).random(12), "y": [np.nan] * bad + [1.0] * (12 - bad)})
    failure_analysis(frame, [name], "y").to_netcdf(tmp_path / "failures.nc")
    result = xr.load_dataset(tmp_path / "failures.nc")
    assert result["probability"].values == pytest.approx((bad + 0.5) / 13, abs=0.01)
    assert words in " ".join(write_report(tmp_path / "page.html", result))
    assert name not in (tmp_path / "page.html").read_text("utf-8")


def test_runs_absent_from_the_results_failed_and_rows_that_are_not_runs_are_left_out():
    inputs = synthetic(40).drop(columns="npp").assign(member=[f"r{i}" for i in range(40)])
    inputs.loc[39, "a"] = np.nan
    maps = xr.Dataset({"t": (("member", "x"), 280 + inputs[["b", "c", "d"]][5:])}, {"member": list(inputs.member[5:])})
    with pytest.warns(em.EmulatorWarning, match="left out 1 row.*r39"):
        result = failure_analysis([inputs, maps], SPACE, "t")
    assert result["status"].values.tolist() == ["failed"] * 5 + ["sound"] * 34


def test_faults_are_named():
    with pytest.raises(em.EmulatorError, match="Did you mean 'npp'"):
        failure_analysis(synthetic(), SPACE, "npp", collapsed="nppp < 1")
    with pytest.raises(em.EmulatorError, match="already lost its failed runs"):
        failure_analysis(em.read(synthetic(), list("abc"), "d"), SPACE, "d")
    with pytest.raises(em.EmulatorError, match="up to 20,000 runs"):
        failure_analysis(synthetic(20_001), SPACE, "npp")


def test_jules_wave_0_singles_out_f0_and_b_wl(real_data):
    ensemble, space = real_data / "jules/ensemble.csv", real_data / "jules/parameters.csv"
    result = failure_analysis(ensemble, outputs="npp:c4PftFrac", space=space, collapsed="npp < 1", where="wave == 0")
    assert result["count"].values.tolist() == [406, 24, 0, 69]
    assert [rule.split()[:-1] for rule in result["rule"].values] == [["f0_io", ">"], ["b_wl_io", "<="]]
    f0 = result.sel(input="f0_io")
    assert (f0["above"][0] - f0["lower"]) / (f0["upper"] - f0["lower"]) == pytest.approx(0.9, abs=0.01)
    assert result["auc"] > 0.88 and result["skill"] > 0.6

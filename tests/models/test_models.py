"""What must hold for every registered model."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import QUICK, fit_runs, inside, make_runs

import emulators as em
from emulators.models import MODELS
from emulators.models.scaling import TRANSFORMS

ROWS = inside(40)
LEAST_R2 = {"random_forest": 0.85, "cart": 0.75, "xgboost": 0.9, "lasso": 0.45, "svm": 0.45, "bayesian_ridge": 0.45}
"""Steps and planes cannot follow a smooth curve. test_regressors.py checks them against their own libraries."""


@pytest.fixture(params=MODELS)
def model(request):
    return request.param


def assert_same(one, other, name, tolerance=1e-6):
    for ours, theirs in zip(one.predict(ROWS), other.predict(ROWS), strict=True):
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=tolerance)


def test_smooth_functions_are_learned(model):
    test = make_runs(200, seed=5).query("0.1 < a < 0.9 and 0.1 < b < 0.9 and 0.1 < c < 0.9")
    scores = em.holdout(em.fit(em.read(make_runs(80), "a:c", ["y", "z"]), model), em.read(test, "a:c", ["y", "z"]))
    assert scores["r2"].min() > LEAST_R2.get(model, 0.999)
    assert scores["coverage"].min() > 0.85


@pytest.mark.parametrize(("gain", "shift"), [(1e-9, 0), (1, 1e6), (1e12, 0)])
def test_units_do_not_matter(model, runs, observed, gain, shift):
    plain, converted = fit_runs(runs, model), fit_runs(runs * gain + shift, model)
    other = observed.assign(value=observed.value * gain + shift, sd=observed.sd * gain)
    np.testing.assert_allclose(
        em.implausibility(converted, other, ROWS * gain + shift),
        em.implausibility(plain, observed, ROWS),
        atol=1e-5,
    )
    for score in ("pmae", "r2", "coverage"):
        np.testing.assert_allclose(*(em.leave_one_out(one)[score] for one in (plain, converted)), rtol=1e-5)


def test_order_of_runs_and_columns_does_not_matter(model, runs):
    shuffled = fit_runs(runs.sample(frac=1, random_state=0), model, ["z", "y"], inputs=["c", "a", "b"])
    assert_same(fit_runs(runs, model), shuffled, "y")


def test_a_lone_outputs_missing_values_equal_a_fit_without_those_runs(model, runs):
    missing = runs.a > 0.93
    with pytest.warns(em.EmulatorWarning) as caught:
        gappy = fit_runs(runs.assign(y=runs.y.mask(missing), z=1.0), model)
    assert "missing some outputs" in str(caught[0].message)
    assert_same(gappy, fit_runs(runs[~missing], model, "y"), "y")


@pytest.mark.parametrize("model", ["gp", "kriging"])
def test_missing_values_change_no_other_output_of_a_gp(model, runs):
    missing = runs.a > 0.93
    with pytest.warns(em.EmulatorWarning, match="missing some outputs"):
        gappy = fit_runs(runs.assign(y=runs.y.mask(missing)), model)
    assert_same(gappy, fit_runs(runs[~missing], model), "y")
    assert_same(gappy, fit_runs(runs, model, outputs="z"), "z")
    assert em.leave_one_out(gappy)["runs"].to_numpy().tolist() == [60 - missing.sum(), 60]


def test_constant_output_and_input(model, runs):
    emulator = fit_runs(runs.assign(c=0.3, z=1e-20), model)
    prediction = emulator.predict(ROWS.assign(c=0.3))
    assert (prediction.mean["z"] == 1e-20).all() and (prediction.sd["z"] == 0).all()
    without = fit_runs(runs, model, "y", inputs=["a", "b"]).predict(ROWS)
    np.testing.assert_allclose(prediction.mean["y"], without.mean["y"], atol=1e-6)
    scores = em.k_fold(emulator).sel(output="z")
    assert [scores[name].item() for name in ("pmae", "r2", "coverage", "crps", "constant")] == [
        0,
        1,
        1,
        0,
        True,
    ]


@pytest.mark.parametrize("model", ["gp", "kriging"])
def test_conflicting_repeats_are_averaged_or_absorbed(model):
    runs = make_runs(50)
    runs = pd.concat([runs, runs[:1].assign(y=runs.y[0] + 0.02)], ignore_index=True)
    with pytest.warns(em.EmulatorWarning, match="conflicting"):
        emulator = fit_runs(runs, model)
    assert emulator.predict(runs[:1]).mean["y"].item() == pytest.approx(runs.y[0] + 0.01, abs=0.005)


@pytest.mark.parametrize("values", [0, 2])
def test_an_output_that_cannot_be_fitted_is_named_and_the_rest_kept(model, runs, observed, values):
    with pytest.warns(em.EmulatorWarning) as caught:
        emulator = fit_runs(runs.assign(y=runs.y.where(runs.index < values)), model)
    assert "Not fitted: y" in str(caught[-1].message)
    assert_same(emulator, fit_runs(runs, model, "z"), "z")
    with pytest.raises(em.DataError, match="'y' could not be fitted"):
        em.history_match(emulator, observed, 10)


def test_rows_in_any_form_and_any_company(model, runs):
    emulator = fit_runs(runs, model)
    many = inside(1300)
    expected = emulator.predict(many).to_frame()
    for rows in (
        many[["c", "b", "a"]].assign(other="text"),
        many.to_numpy(),
        torch.tensor(many.to_numpy()),
        many.to_xarray(),
    ):
        np.testing.assert_allclose(emulator.predict(rows).to_frame(), expected, atol=1e-9)
    pd.testing.assert_frame_equal(emulator.predict(many[::-1]).to_frame().sort_index(), expected, atol=1e-9)
    row = many.iloc[7]
    for one in (
        row,
        row.to_dict(),
        row.to_numpy(),
        [row.to_list()],
        xr.Dataset(row.to_dict()),
        row[::-1].to_xarray(),
    ):
        alone = emulator.predict(one)
        assert alone.mean["y"].dims == ("row",)
        np.testing.assert_allclose(alone.to_frame(), expected[7:8], atol=1e-9)
    assert emulator.predict(many[:0]).mean["y"].shape == (0,)


def test_only_constant_outputs(model, runs, tmp_path):
    fit_runs(runs.assign(y=2.5, z=0.0), model).save(tmp_path / "flat.safetensors")
    predicted = em.load(tmp_path / "flat.safetensors").predict(ROWS).to_frame()
    np.testing.assert_array_equal(predicted, np.tile([2.5, 0, 0, 0], (len(ROWS), 1)))


def test_every_analysis_agrees_with_the_predictions(model, runs, observed, monkeypatch):
    options = {"candidates": {"gp": {}} | QUICK["auto"]["candidates"]} if model == "auto" else {}
    if model == "auto":  # So that each output has a share of every model.
        monkeypatch.setattr("emulators.models.auto.best_weights", lambda e: e.new_full(e.shape[::2], 1 / len(e)))
    emulator, rows = fit_runs(runs, model, **options), inside(6000)
    mean, sd = (one.to_dataframe()[["y", "z"]].to_numpy() for one in emulator.predict(rows))
    assert sd.min() > 0
    exact = (np.abs(mean - observed.value.to_numpy()) / np.hypot(sd, observed.sd.to_numpy())).max(axis=1)
    np.testing.assert_allclose(em.implausibility(emulator, observed, rows), exact, atol=1e-3)
    np.testing.assert_array_equal(em.history_match(emulator, observed, rows, cutoff=3)["nroy"], exact <= 3)
    values = em.shapley(emulator, rows[:5], background=rows[5:25], groups={"ab": ["a", "b"]})
    np.testing.assert_allclose(values.sum("group"), mean[:5] - mean[5:25].mean(axis=0), atol=1e-5)


def test_gradients_match_differences(model, runs):
    emulator = fit_runs(runs, model)
    assert torch.autograd.gradcheck(emulator.moments, torch.tensor(ROWS[:3].to_numpy(), requires_grad=True), atol=1e-4)


def test_a_missing_input_gives_nan_in_its_row_alone(model, runs):
    with pytest.warns(em.EmulatorWarning, match="NaN in 1 row"):
        mean = fit_runs(runs, model).predict([[0.5, np.nan, 0.5], [0.5, 0.5, 0.5]]).mean["y"]
    assert mean.isnull().to_numpy().tolist() == [True, False]


def test_bad_rows_are_explained(emulator):
    with pytest.raises(em.DataError, match="Did you mean 'cc'"):
        emulator.predict(ROWS.rename(columns={"c": "cc"}))
    assert emulator.predict(ROWS.rename(columns={"c": "C"})).mean.equals(emulator.predict(ROWS).mean)
    with pytest.raises(em.DataError, match="one column for each"):
        emulator.predict(np.ones((4, 2)))
    with pytest.raises(em.DataError, match="shape"):
        emulator.moments(torch.ones(4, 1))
    with pytest.warns(em.EmulatorWarning, match="NaN in 1 row"):
        assert emulator.predict(np.ma.masked_equal([[0.5, 0.5, 0.2]], 0.2)).mean["y"].isnull()


def test_extrapolation_is_counted_in_one_warning(emulator):
    rows = inside(20_000)
    rows.loc[[0, 19_999], "a"], rows.loc[5, "c"] = 1.5, -1
    with pytest.warns(em.EmulatorWarning, match="3 rows: outside the training range of a, c") as caught:
        assert np.isfinite(emulator.predict(rows).mean["y"]).all()
    assert (len(caught), caught[0].filename) == (1, __file__)


@pytest.mark.parametrize("transform", [None, *TRANSFORMS])
def test_bounds_hold(model, transform):
    runs = make_runs().assign(y=lambda f: 1e-3 + 0.99 * np.clip(4 * f.a - 1.5, 0, 1))
    trained = {"steps": 200} if "steps" in QUICK.get(model, {}) else {}
    emulator = fit_runs(runs, model, bounds={"y": (0, 1)}, transforms={"y": transform}, **trained)
    with pytest.warns(em.EmulatorWarning, match="extrapolates"):
        mean = emulator.predict(inside(3000) * 2 - 0.5).mean["y"]
    assert mean.min() >= 0 and mean.max() <= 1
    assert em.leave_one_out(emulator)["r2"][0] > 0.7


@pytest.mark.parametrize(("name", "inverse"), [("log", torch.exp), ("sqrt", torch.square), ("logit", torch.sigmoid)])
def test_transforms_return_physical_moments(name, inverse):
    quantiles = (torch.arange(1_000_000, dtype=torch.float64) + 0.5) / 1e6
    draws = inverse(1.2 + 0.4 * torch.special.ndtri(quantiles))
    moments = TRANSFORMS[name].undo(draws.new_tensor([1.2]), draws.new_tensor([0.16]))
    np.testing.assert_allclose(torch.cat(moments), [draws.mean(), draws.var()], rtol=1e-3)


def test_log_scales_and_switches_are_emulated_as_such(model, runs):
    space = {
        "a": {"lower": 1, "upper": 1e4, "scale": "log"},
        "b": (0, 1),
        "c": {"lower": 0, "upper": 1, "scale": "switch"},
    }
    declared = fit_runs(runs.assign(a=1e4**runs.a), model, space=space)
    by_hand = fit_runs(runs.assign(c=runs.c.round()), model)
    np.testing.assert_allclose(
        declared.predict(ROWS.assign(a=1e4**ROWS.a)).mean["y"],
        by_hand.predict(ROWS.assign(c=ROWS.c.round())).mean["y"],
        atol=1e-6,
    )

"""Repeats, exact fits, constants, blow-ups and missing observations, through the models and analyses."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import fit_runs, inside, make_runs

import emulators as em
from emulators.models import MODELS

SEPARATE = ["random_forest", "cart", "xgboost", "lasso", "svm", "bayesian_ridge", "mars"]
"""The models with no variance of their own that fit each output apart."""
ROWS = inside(20) * 0.75 + 0.125


@pytest.fixture(scope="module")
def plane():
    return fit_runs(make_runs(40, noise=0.02), "lasso")


@pytest.mark.parametrize("model", [name for name in MODELS if not MODELS[name].closed_form and name != "auto"])
def test_repeated_runs_flatter_no_model_and_conflicts_are_named(model):
    noise = make_runs(30).assign(y=np.random.default_rng(1).normal(size=30))
    thrice = pd.concat([noise] * 3, ignore_index=True)
    thrice.loc[89, "y"] += 0.5
    with pytest.warns(em.EmulatorWarning, match="conflicting"):
        emulator = fit_runs(thrice, model, "y")
    assert em.leave_one_out(emulator)["r2"].item() < 0.3
    assert emulator.predict(ROWS).sd["y"].min() > 0.4


@pytest.mark.parametrize("model", SEPARATE)
def test_an_output_that_is_fitted_exactly_still_has_a_variance(model):
    runs = make_runs(40).assign(c=[0.0, 1.0] * 20, y=lambda f: 2 * f.a - f.b, z=lambda f: f.c)
    emulator, rows = fit_runs(runs, model), ROWS.assign(c=1.0)
    assert emulator.predict(rows).sd.to_dataarray().min() > 0


@pytest.mark.parametrize("model", ["random_forest", "mars"])
def test_a_gap_gives_the_fit_without_those_runs_and_changes_no_other_output(model, runs, tmp_path):
    """`twin` repeats an input, so that ties must be broken alike too. `k` is constant, and `few` cannot be fitted."""
    missing, inputs = runs.a > 0.8, ["a", "b", "c", "twin"]
    runs = runs.assign(twin=runs.b, z=runs.z + 5 * missing, k=2.0, few=runs.y[:3], v=runs.b * runs.y, w=runs.b**3)
    with pytest.warns(em.EmulatorWarning, match="missing some outputs|Not fitted: few"):
        gappy = fit_runs(runs.assign(y=runs.y.mask(missing)), model, ["k", "few", *"yzvw"], inputs=inputs)
    gappy.save(tmp_path / "gappy.safetensors")
    gappy, at = em.load(tmp_path / "gappy.safetensors"), ROWS.query("a < 0.7").assign(twin=0.5)
    assert (gappy.predict(at).mean["k"] == 2).all()
    for name in "yzvw":
        alone = fit_runs(runs[~missing] if name == "y" else runs, model, name, inputs=inputs)
        for ours, theirs in zip(gappy.predict(at), alone.predict(at), strict=True):
            np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=1e-7)
        ours, theirs = (em.leave_one_out(emulator).sel(output=name) for emulator in (gappy, alone))
        for score in ("runs", "rmse", "coverage"):
            np.testing.assert_allclose(ours[score], theirs[score], rtol=1e-6)
    unseen = em.leave_one_out(gappy)["predicted"].sel(output="y")[missing.to_numpy()]
    np.testing.assert_allclose(unseen, gappy.moments(gappy.tensor(runs[missing][inputs].to_numpy()))[0][:, 1])


@pytest.mark.parametrize(
    "analysis",
    [
        lambda data: em.importance(data, ["lasso"], workers=1)["y"],
        lambda data: em.screen(data)["score"].sel(output="y"),
        lambda data: em.permutation_importance(em.fit(data, "lasso"))["y"],
    ],
    ids=["importance", "screen", "permutation"],
)
def test_faulty_runs_and_constants_change_no_ranking(analysis, runs):
    faulty = make_runs(3, seed=7).assign(y=[np.nan, -9999, 1e7])
    with pytest.warns(em.EmulatorWarning):
        data = em.read(pd.concat([runs, faulty], ignore_index=True).assign(k=3.0), [*"abck"], ["y"])
    found = analysis(data)
    assert (found.sel(input="k") == 0).all()
    np.testing.assert_allclose(found.sel(input=[*"abc"]), analysis(em.read(runs, [*"abc"], ["y"])), atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*not identif")
def test_a_calibration_skips_a_missing_observation_and_survives_a_constant_output(plane, observed):
    expected = em.calibrate(plane, observed[:1], starts=2)[["best", "sd"]]
    with pytest.warns(em.EmulatorWarning, match="1 observation"):
        gappy = em.calibrate(plane, observed.assign(value=[1.0, np.nan]), starts=2)
    constant = em.calibrate(fit_runs(make_runs(40, noise=0.02).assign(z=1.3), "lasso"), observed, starts=2)
    for found in (gappy, constant):
        xr.testing.assert_allclose(found[["best", "sd"]], expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*(not identif|on a bound|on its bound)")
def test_a_calibration_beyond_the_training_range_says_so(plane, observed):
    with pytest.warns(em.EmulatorWarning, match="(?i)outside the training range|extrapolat"):
        em.calibrate(plane, observed.assign(value=[4.0, 4.0]), space=dict.fromkeys("abc", (-5, 5)), starts=2)


@pytest.mark.parametrize(
    "mistaken",
    [
        lambda emulator, observed: em.calibrate(emulator, observed.assign(name=["yy", "z"])),
        lambda emulator, observed: em.calibrate(emulator, observed, prior={"A": 0.5}),
        lambda emulator, observed: em.calibrate(emulator, observed, fixed={"A": 0.5}),
        lambda emulator, observed: em.next_wave(emulator, observed.assign(name=["yy", "z"])),
        lambda emulator, _: em.screen(emulator.data, ["Y"]),
        lambda emulator, _: em.reduced_space(emulator.space, ["A"]),
        lambda emulator, _: em.importance(emulator.data, ["laso"]),
        lambda emulator, _: em.sobol(emulator, outputs=["Y"]),
        lambda emulator, _: em.shapley(emulator, ROWS, groups={"g": ["A", "b"]}),
        lambda emulator, _: em.export_emulator(emulator, "export", "onx"),
    ],
)
def test_an_unknown_name_suggests_the_nearest(mistaken, plane, observed):
    with pytest.raises(em.EmulatorError, match="Did you mean"):
        mistaken(plane, observed)

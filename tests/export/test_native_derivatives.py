"""The native runtime's Jacobian-vector and vector-Jacobian products, beside autograd."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.budgets import BOUNDS, far_rows, fit_pools
from helpers.common import ROOT, fit_runs, inside, make_runs
from helpers.maps import fit_maps, make_maps
from helpers.pfts import fit_pfts, make_pfts
from helpers.runtime import call, jvp, vjp
from helpers.schemes import SCHEMES, scheme_runs

import emulators as em
from emulators.export import native
from emulators.export.checking import spreads
from emulators.models import MODELS
from emulators.models.auto import Blend

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
TREES = ("random_forest", "cart", "xgboost")
NOT_DIFFERENTIABLE = -10


def stored(name):
    return em.load(ROOT / f"tests/checkpoints/format-1-{name}.safetensors", "cpu")


def assert_matches_autograd(emulator, folder, x=None):
    """Inputs are measured by their ranges, and outputs by their spreads."""
    native.write(emulator, folder)
    rng, (low, high) = np.random.default_rng(5), emulator.typical_runs.extent
    x = rng.uniform(low, high, (61, len(low))) if x is None else np.ascontiguousarray(x, float)
    reach, spread = np.where(high > low, high - low, 1), np.where((spread := spreads(emulator)) > 0, spread, 1)
    dx, seeds = rng.normal(size=x.shape) * reach, rng.normal(size=(len(x), len(spread))) / spread

    def mean(rows):
        return emulator.moments(rows)[0]

    wanted_dx = torch.autograd.functional.vjp(mean, torch.tensor(x), torch.tensor(seeds))[1].numpy()
    wanted_dmean = torch.autograd.functional.jvp(mean, torch.tensor(x), torch.tensor(dx))[1].numpy()
    assert np.abs(wanted_dx * reach).max() > 0.1
    (first, dmean), (second, gradient) = jvp(folder, x, dx, len(spread)), vjp(folder, x, seeds)
    np.testing.assert_array_equal([first, second], [native.run(folder, x)[0]] * 2)
    np.testing.assert_allclose(dmean / spread, wanted_dmean / spread, rtol=0, atol=1e-8)
    np.testing.assert_allclose(gradient * reach, wanted_dx * reach, rtol=0, atol=1e-8)
    size = np.abs(dmean * seeds).sum(axis=1) + np.abs(gradient * dx).sum(axis=1)
    assert (np.abs((dmean * seeds).sum(axis=1) - (gradient * dx).sum(axis=1)) <= 1e-12 * size).all()
    np.testing.assert_array_equal(vjp(folder, x[7:8], seeds[7:8])[1], gradient[7:8])

    x, dx, seeds = (values.astype(np.float32) for values in (x, dx, seeds))
    for found, wanted, unit in (
        (jvp(folder, x, dx, len(spread))[1], dmean, spread),
        (vjp(folder, x, seeds)[1], gradient, 1 / reach),
    ):
        np.testing.assert_allclose(found / unit, wanted / unit, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", [*(name for name in MODELS if name not in (*TREES, "auto")), "field"])
def test_every_differentiable_model(name, tmp_path):
    assert_matches_autograd(stored(name), tmp_path)


@pytest.mark.parametrize("kernel", ["matern52", "matern32", "rbf"])
@pytest.mark.parametrize("model", ["gp", "kriging"])
def test_a_noiseless_gp_between_its_runs(model, kernel, tmp_path):
    assert_matches_autograd(fit_runs(make_runs(70), model, kernel=kernel), tmp_path)


def transformed(model, **settings):
    runs = make_runs(40, noise=0.05)
    runs = runs.assign(a=10 ** (3 * runs.a), c=(2 * runs.c).round(), d=0.25, flat=3.5)
    runs = runs.assign(root=runs.y**2, share=2 + 3 / (1 + np.exp(-runs.y)))
    space = {"a": {"lower": 1, "upper": 1e3, "scale": "log"}, "c": {"lower": 0, "upper": 2, "scale": "switch"}}
    space |= {"b": (0, 1), "d": (0, 1)}
    transforms = {"z": "log", "root": "sqrt", "share": "logit"}
    bounds = {"y": (runs.y.min(), runs.y.max()), "z": (0.1, runs.z.max()), "share": (2, 5)}
    outputs = ["y", "flat", "z", "root", "share"]
    return fit_runs(runs, model, outputs, space, "abcd", transforms=transforms, bounds=bounds, **settings)


BEYOND = np.random.default_rng(0).uniform([0.5, -0.3, 0, 0.25], [1500, 1.3, 2, 0.25], (200, 4))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("gp", {"kernel": "rbf"}),
        ("kriging", {"kernel": "matern32"}),
        ("mlp", {"activation": "tanh", "warp": False, "width": 150, "depth": 1, "steps": 5}),
        ("deep_ensemble", {"activation": "relu", "width": 7, "steps": 20}),
        ("deep_ensemble", {"width": 20, "depth": 3, "steps": 20}),
        ("mars", {}),
        ("bayesian_ridge", {}),
    ],
)
def test_scales_transforms_and_bounds(model, settings, tmp_path):
    """Once a transform is undone the mean depends on the variance, so this takes in each model's variance too."""
    assert_matches_autograd(transformed(model, **settings), tmp_path, BEYOND)


def test_a_blend(tmp_path):
    emulator, *others = transformed("gp"), transformed("mars"), transformed("mlp", width=8, steps=5)
    parts = {own.model: own.predictor.inner for own in (emulator, *others)}
    weights = torch.tensor([[0.5, 1, 0.2, 0, 0.3], [0.5, 0, 0.3, 0.6, 0.3], [0, 0, 0.5, 0.4, 0.4]], dtype=torch.float64)
    emulator.predictor.inner = Blend(parts, weights=weights, factor=1 + weights[0], probe=weights.new_zeros(1, 4))
    assert_matches_autograd(emulator, tmp_path, BEYOND)


@pytest.mark.parametrize("model", ["gp", "lasso"])
def test_fields_and_derived_outputs(model, tmp_path):
    maps = make_maps(20, noise=0.01)
    maps["rain"] = np.exp(maps.heat / 9) * maps.total.expand_dims(level=[1, 2, 3]).clip(0.1)
    maps["cold"] = -maps.heat
    options = {"components": 2, "transforms": {"rain": "log"}, "bounds": {"heat": (-3, 13)}}
    emulator = fit_maps(maps, ("rain", "total", "heat", "cold"), model=model, **options)
    sums = {name: {name[4:]: {"mean": "all"}} for name in ("all_rain", "all_heat", "all_cold")}
    sums["mixed"] = {"rain": {"sum": "all"}, "total": -2, "cold": {"mean": "all"}, "units": "1"}
    x = np.random.default_rng(0).uniform(-0.3, 1.3, (61, 3))
    assert_matches_autograd(em.derive(emulator, sums), tmp_path, x)


@pytest.mark.parametrize(("model", "settings"), [("gp", {}), ("mlp", {"width": 8, "steps": 20})])
def test_combined_and_freed_emulators(model, settings, tmp_path):
    tied = fit_pfts(make_pfts(40, noise=0.01), ["oak", "lai", "grass"], model, transforms={"grass": "log"}, **settings)
    freed = em.free(tied, ["sla", "root"], {"pft": {"oak": 7, "grass": 13}})
    other = em.derive(fit_runs(make_runs(40, noise=0.01), "mars"), {"both": {"y": 1, "z": 2, "units": "1"}})
    whole = em.combine([freed, other])
    assert_matches_autograd(em.derive(whole, {"all": {"oak": 1, "both": 1, "units": "1"}}), tmp_path)


def test_budgets_within_and_at_their_bounds(tmp_path):
    bounds = BOUNDS | {"LitterC": (0, 0.7), "NEE": (None, 50)}
    pools = fit_pools("mlp", bounds=bounds, transforms={"SoilC": "sqrt"})
    rows = far_rows().assign(**{"previous(Total)": lambda rows: rows["previous(Total)"].abs()})
    assert_matches_autograd(pools, tmp_path, rows[pools.inputs])
    assert_matches_autograd(pools, tmp_path)


@pytest.mark.parametrize("model", ["gp", "bayesian_ridge"])
def test_overlapping_budgets_of_fractions_beside_a_field(model, tmp_path):
    """The field's transform brings the variances into the pass, and most of these rows have several bounds active."""
    runs = make_pfts(30, noise=0.01)
    runs["tree"], runs["shrub"] = 0.6 * runs["sla"] ** 2, 0.4 * runs["root"] * runs["q10"]
    runs["woody"], runs["bare"] = runs["tree"] + runs["shrub"], 1 - runs["tree"] - runs["shrub"]
    names, budgets = ["tree", "shrub", "woody", "bare"], ["woody = tree + shrub", "tree + shrub + bare = 1"]
    options = {"budgets": budgets, "bounds": dict.fromkeys(names, (0, 1)), "transforms": {"lai": "log"}}
    emulator = em.derive(fit_pfts(runs, ["lai", *names], model, **options), {"open": {"bare": 1, "shrub": 1}})
    assert_matches_autograd(emulator, tmp_path, np.random.default_rng(0).uniform(-2, 3, (200, 3)))


@pytest.fixture(scope="module")
def with_categories():
    space = {"a": (0, 1), "scheme": list(SCHEMES), "b": (0, 1)}
    return em.fit(em.read(scheme_runs(60), outputs=["y"], space=space), "gp")


def test_categories_have_no_slope_and_spoil_no_other(with_categories, tmp_path):
    x = np.random.default_rng(0).uniform(0, 1, (20, 3))
    x[:, 1] = np.arange(20) % len(SCHEMES)
    assert_matches_autograd(with_categories, tmp_path, x)
    assert not vjp(tmp_path, x, np.ones((20, 1)))[1][:, 1].any()


@pytest.mark.parametrize("name", TREES)
def test_trees_are_refused_and_nothing_is_written(name, tmp_path):
    native.write(em.combine([stored(name), fit_pfts(make_pfts(20), ["oak"], "lasso")]), tmp_path)
    with native.loaded(tmp_path) as (runtime, model):
        inputs, columns = runtime.emulator_input_count(model), runtime.emulator_column_count(model)
        assert not runtime.emulator_is_differentiable(model)
        assert b"has trees" in runtime.emulator_message(NOT_DIFFERENTIABLE)
    x, dx, dmean = np.full((2, inputs), 0.5), np.ones((2, inputs)), np.ones((2, columns))
    for product in ("jvp", "vjp"):
        assert call(tmp_path, product, inputs, x, dx, columns, dmean, None, None) == NOT_DIFFERENTIABLE
    assert (dx == 1).all() and (dmean == 1).all()


@pytest.mark.parametrize("name", ["lasso", "gp", "mars", "mlp"])
def test_a_bad_row_has_no_derivative_and_spoils_no_other(name, tmp_path):
    native.write(emulator := stored(name), tmp_path)
    x, columns = np.array(inside(3), order="C"), emulator.layout.size
    seeds, found, flags = np.ones((3, columns)), np.empty((3, 3)), np.zeros(3, np.intc)
    wanted = vjp(tmp_path, x, seeds)[1]
    x[1, 2] = wanted[1] = np.nan
    assert call(tmp_path, "vjp", 3, x, found, columns, seeds, None, flags) & 2
    np.testing.assert_array_equal(found, wanted)
    assert (flags & 2).tolist() == [0, 2, 0] and np.isnan(jvp(tmp_path, x, np.ones((3, 3)), columns)[1][1]).all()


def test_the_inputs_at_fault_are_named(with_categories, tmp_path):
    runs = make_runs(20).rename(columns={"a": "rate", "b": "d"})
    space = {"rate": {"lower": 1e-6, "upper": 1, "scale": "log"}}
    rate = fit_runs(runs, "lasso", ["z"], space, ["rate"])
    native.write(whole := em.combine([with_categories, rate]), tmp_path)
    rows = pd.DataFrame({"a": 0.5, "scheme": 1.0, "b": 0.5, "rate": 0.5}, range(6))[whole.inputs]
    wanted = pd.DataFrame(0, rows.index, rows.columns)
    faults = [(1, "a", 9, 1), (1, "b", np.nan, 2), (2, "scheme", 0.5, 2), (3, "rate", 0, 3), (4, "rate", 2, 1)]
    for row, name, value, flags in faults:
        rows.loc[row, name], wanted.loc[row, name] = value, flags
    for dtype in (np.float64, np.float32):
        x, found = np.array(rows, dtype, order="C"), np.full(rows.shape, 7, np.intc)
        assert call(tmp_path, "check_inputs", 4, x, found) == 3
        np.testing.assert_array_equal(found, wanted)


def test_the_fingerprint_is_the_manifests_and_tells_emulators_apart(tmp_path):
    def fingerprint():
        with native.loaded(tmp_path) as (runtime, model):
            return runtime.emulator_fingerprint(model).decode()

    found = set()
    for name in ("lasso", "svm"):
        em.export_emulator(stored(name), tmp_path)
        assert fingerprint() == json.loads((tmp_path / "manifest.json").read_text())["fingerprint"]
        found.add(fingerprint())
    old = shutil.copy(ROOT / "tests/native/format-1.weights", tmp_path / native.WEIGHTS)
    assert len(found) == 2 and fingerprint() == f"crc32-{int.from_bytes(old.read_bytes()[12:16], 'little'):08x}"

"""The native runtime beside Python, and its weights file."""

import shutil
import struct
import zlib

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.common import ROOT, fit_runs, inside, make_runs
from helpers.maps import fit_maps, make_maps

import emulators as em
from emulators.export import native
from emulators.export.checking import TOLERANCES, CheckNotRun, expected, spreads
from emulators.export.native import header
from emulators.models import MODELS

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
HERE = ROOT / "tests"


def stored(name):
    return em.load(HERE / "checkpoints" / f"format-1-{name}.safetensors", "cpu")


def assert_agrees(emulator, folder, x=None):
    native.write(emulator, folder)
    low, high = emulator.data.extent
    x = np.random.default_rng(5).uniform(low, high, (1000, len(low))) if x is None else x
    for dtype, tolerance in TOLERANCES.items():
        for rows in (x.astype(dtype), x[:1].astype(dtype)):
            found, wanted = np.stack(native.run(folder, rows)), expected(emulator, rows)
            assert found.dtype == dtype and found.shape == wanted.shape
            assert (np.abs(found - wanted) <= tolerance * spreads(emulator)).all(), np.abs(found - wanted).max()


@pytest.mark.parametrize("name", [*MODELS, "field"])
def test_every_model_agrees_with_python(name, tmp_path):
    assert_agrees(stored(name), tmp_path)


@pytest.mark.parametrize(("model", "kernel"), [("gp", "matern52"), ("gp", "rbf"), ("kriging", "matern32")])
def test_a_noiseless_gp_of_inputs_with_large_offsets(model, kernel, tmp_path):
    runs = make_runs(70)
    runs.loc[:4, "z"] = np.nan
    runs["a"], runs["b"] = runs.a + 1e4, runs.b * 1e-9
    with pytest.warns(em.EmulatorWarning):
        emulator = fit_runs(runs, model, kernel=kernel)
    assert_agrees(emulator, tmp_path)


@pytest.mark.parametrize("runs", [40, 70, 200])
@pytest.mark.parametrize("kernel", ["matern52", "rbf"])
@pytest.mark.parametrize("model", ["gp", "kriging"])
def test_a_noiseless_gp_meets_the_plain_tolerance(model, kernel, runs, tmp_path):
    emulator = fit_runs(make_runs(runs), model, kernel=kernel)
    assert_agrees(emulator, tmp_path)
    assert em.export_emulator(emulator, tmp_path / "export").errors["float64"] < 1e-9


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("gp", {"kernel": "rbf"}),
        ("mlp", {"activation": "tanh", "warp": False, "width": 150, "depth": 1, "steps": 5}),
        ("deep_ensemble", {"activation": "relu", "width": 7, "steps": 5}),
        ("random_forest", {"joint": True, "trees": 3}),
    ],
)
def test_scales_transforms_bounds_and_constants_are_inside(model, settings, tmp_path):
    runs = make_runs(40, noise=0.05)
    runs = runs.assign(a=10 ** (3 * runs.a), c=(2 * runs.c).round(), d=0.25, flat=3.5)
    runs = runs.assign(root=runs.y**2, share=2 + 3 / (1 + np.exp(-runs.y)))
    space = {"a": {"lower": 1, "upper": 1e3, "scale": "log"}, "c": {"lower": 0, "upper": 2, "scale": "switch"}}
    space |= {"b": (0, 1), "d": (0, 1)}
    transforms = {"z": "log", "root": "sqrt", "share": "logit"}
    bounds = {"y": (runs.y.min(), runs.y.max()), "z": (0.1, None), "share": (2, 5)}
    outputs = ["y", "flat", "z", "root", "share"]
    emulator = fit_runs(runs, model, outputs, space, "abcd", transforms=transforms, bounds=bounds, **settings)
    x = np.random.default_rng(0).uniform([0.5, -0.2, 0, 0.25], [1500, 1.2, 2, 0.25], (1000, 4))
    x[1:3, 2] = 0.5, 1.5
    assert_agrees(emulator, tmp_path, x)


def test_fields_of_many_cells_among_scalars(tmp_path):
    maps = make_maps(20, noise=0.01)
    maps["rain"] = np.exp(maps.heat / 9) * maps.total.expand_dims(level=[1, 2, 3]).clip(0.1)
    options = {"components": 2, "transforms": {"rain": "log"}, "bounds": {"heat": (-3, 13)}}
    assert_agrees(fit_maps(maps, ("rain", "total", "heat"), model="lasso", **options), tmp_path)


def test_failed_outputs_are_left_out_and_constants_kept(tmp_path):
    runs = make_runs(20).assign(y=np.nan, z=0.5)
    runs.loc[:1, "y"] = 1, 2
    with pytest.warns(em.EmulatorWarning):
        emulator = fit_runs(runs, "mlp")
    native.write(emulator, tmp_path)
    mean, sd = native.run(tmp_path, np.array([[0.5, 0.5, 0.5], [0.5, np.nan, 0.5]]))
    np.testing.assert_array_equal([mean, sd], [[[0.5], [np.nan]], [[0], [np.nan]]])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_bound_is_never_crossed_in_either_precision(dtype, tmp_path):
    runs = make_runs(20)
    runs["y"] = (0.4 + runs.a).clip(0.7, 1.1)
    native.write(fit_runs(runs, "lasso", ["y"], bounds={"y": (0.7, 1.1)}), tmp_path)
    mean = native.run(tmp_path, np.array([[-9, 0.5, 0.5], [9, 0.5, 0.5]], dtype))[0].astype(float)
    assert 0.7 <= mean[0] < 0.7 + 1e-6 and 1.1 - 1e-6 < mean[1] <= 1.1


def test_the_stored_file_of_format_1_still_runs(tmp_path):
    """It blends every kind of predictor, and has a field and each transform."""
    native.write(stored("lasso"), tmp_path)
    shutil.copy(HERE / "native" / "format-1.weights", tmp_path / native.WEIGHTS)
    table = pd.read_csv(HERE / "native" / "format-1.csv")
    found = np.hstack(native.run(tmp_path, table.iloc[:, :3].to_numpy()))
    np.testing.assert_allclose(found, table.iloc[:, 3:], rtol=1e-8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda whole: b"", "damaged or incomplete"),
        (lambda whole: whole[:-1], "damaged or incomplete"),
        (lambda whole: whole + b"\n", "damaged or incomplete"),
        (lambda whole: whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], "damaged or incomplete"),
        (lambda whole: whole.replace(b"\n", b"\r\n"), "damaged or incomplete"),
        (lambda whole: header(zlib.crc32(whole[24:-8]), len(whole) - 32) + whole[24:-8], "damaged or incomplete"),
        (lambda whole: whole[:8] + struct.pack("<I", native.FORMAT + 1) + whole[12:], "another format"),
        (lambda whole: (HERE / "checkpoints" / "format-1-gp.safetensors").read_bytes(), "not a weights file"),
    ],
)
def test_a_damaged_file_is_refused(change, message, tmp_path):
    native.write(stored("gp"), tmp_path)
    path = tmp_path / native.WEIGHTS
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(em.EmulatorError, match=message):
        native.run(tmp_path, inside(1).to_numpy())


@pytest.mark.parametrize(
    ("model", "buffer", "value"),
    [
        ("random_forest", "trees.left", 0),
        ("random_forest", "trees.left", 10**6),
        ("random_forest", "trees.feature", 3),
        ("random_forest", "trees.roots", -1),
        ("random_forest", "trees.threshold", np.nan),
        ("mars", "inputs", 3),
        ("mlp", "weight1", np.inf),
        ("gp", "amplitude", -1),
    ],
)
def test_inconsistent_contents_under_a_valid_checksum_are_refused(model, buffer, value, tmp_path):
    emulator = stored(model)
    emulator.predictor.inner.get_buffer(buffer).view(-1)[0] = value
    native.write(emulator, tmp_path)
    with pytest.raises(em.EmulatorError, match="damaged"):
        native.run(tmp_path, inside(1).to_numpy())


def test_a_row_that_would_overflow_the_stack_is_refused(tmp_path):
    emulator = stored("mlp")
    net, width = emulator.predictor.inner, 70_000
    last = net.get_buffer(f"bias{net.depth - 1}")
    net.depth, net.weight0, net.bias0 = 2, torch.zeros(1, 3, width).double(), torch.zeros(1, 1, width).double()
    net.weight1, net.bias1 = torch.zeros(1, width, last.shape[2]).double(), last
    native.write(emulator, tmp_path)
    with pytest.raises(em.EmulatorError, match="more stack"):
        native.run(tmp_path, inside(1).to_numpy())


def test_the_wrong_number_of_inputs_is_refused(tmp_path):
    native.write(stored("gp"), tmp_path)
    with pytest.raises(em.EmulatorError, match="do not match"):
        native.run(tmp_path, np.zeros((2, 4)))


def test_a_runtime_built_with_reordered_sums_refuses_to_load(tmp_path, monkeypatch):
    """These flags are part of fast maths, and do not define its macro."""
    native.write(stored("gp"), tmp_path)
    monkeypatch.setenv("CC", "cc -fassociative-math -fno-signed-zeros -DEMULATOR_PLAIN_C")
    with pytest.raises(em.EmulatorError, match="compiled with fast maths"):
        native.run(tmp_path, inside(1).to_numpy())


def test_without_a_compiler_the_check_does_not_run(tmp_path, monkeypatch):
    native.write(stored("gp"), tmp_path)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(CheckNotRun, match="no C compiler called no-such-compiler"):
        native.run(tmp_path, inside(1).to_numpy())

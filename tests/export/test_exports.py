"""ONNX, TorchScript and pt2 artefacts against Python. All the data are synthetic."""

import json
import subprocess
import sys
import warnings
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import QUICK, ROOT, fit_runs, inside, make_runs

import emulators as em
from emulators.models import MODELS
from emulators.models.gp.predictor import GPPredictor

FORMATS = ("onnx", "torchscript", "pt2")
TOLERANCES = {"float64": 1e-9, "float32": 1e-3}
SPACE = {
    "a": (0, 1),
    "rate": {"lower": 1e-6, "upper": 1e-2, "scale": "log"},
    "scheme": {"lower": 0, "upper": 2, "scale": "switch"},
    "pressure": (1e6, 1e6 + 500),
}
TRANSFORMS = {"flux": "log", "area": "sqrt", "cover": "logit", "profile": "log"}
# In float32, the nearest value to 0.7 is below it and the nearest to 1.1 above it.
BOUNDS = {"stock": (0.7, 1.1), "cover": (0, 100), "soil": (0.7, None)}
# Recording a graph for ONNX or pt2 takes seconds, so most models are left to the long tests there.
BY_DEFAULT = [("gp", "onnx", "float64"), ("lasso", "onnx", "float32")]
BY_DEFAULT += [(model, "torchscript", "float64") for model in MODELS if model != "auto"]


def long_unless(quick, *values):
    return pytest.param(*values, marks=() if quick else pytest.mark.long)


def fresh(n, seed=1):
    t = np.random.default_rng(seed).random((n, 4))
    return np.column_stack([t[:, 0], 10 ** (4 * t[:, 1] - 6), 2 * t[:, 2], 1e6 + 500 * t[:, 3]])


@cache
def awkward(model):
    """Every kind of input and of output, with the scalars on both sides of a field."""
    x, rng = fresh(50, seed=0), np.random.default_rng(2)
    x[:, 2] = x[:, 2].round()
    a, b, c, d = x[:, 0], np.log10(x[:, 1]) / 4 + 1.5, x[:, 2] / 2, (x[:, 3] - 1e6) / 500
    u, v = np.array([np.sin(3 * a) * b + 0.3 * c, d * d - a]) + 0.02 * rng.normal(size=(2, 50))
    level = np.array([0.5, 1, np.nan, 2])
    outputs = {
        "stock": (0.9 + v).clip(0.7, 1.1),
        "profile": np.exp(np.outer(u, level)),
        "flux": 1e-9 * np.exp(2 * u),
        "area": (v + 1.2) ** 2,
        "soil": (0.7 + np.outer(v, level)).clip(0.7),
        "cover": 100 / (1 + np.exp(-3 * v)),
        "fixed": np.full(50, 3.3),
        "gappy": np.where(np.arange(50) % 7, u - v, np.nan),
    }
    columns = dict(zip(SPACE, x.T, strict=True)) | outputs
    runs = xr.Dataset({name: (("member", "level")[: one.ndim], one) for name, one in columns.items()})
    with warnings.catch_warnings(action="ignore", category=em.EmulatorWarning):
        data = em.read(runs.assign_coords(level=[1, 2, 4, 8]), list(SPACE), list(outputs), em.Space(SPACE))
        return em.fit(data, model, transforms=TRANSFORMS, bounds=BOUNDS, components=1, **QUICK.get(model, {}))


def opened(path):
    """As a host opens it."""
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        return lambda x: np.stack(session.run(["mean", "sd"], {"x": x}))
    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()

    def run(x):
        pair = module(torch.tensor(x))
        assert isinstance(pair, tuple) and all(part.is_contiguous() for part in pair)
        return np.stack(pair)

    return run


def python(emulator, x):
    with warnings.catch_warnings(action="ignore", category=em.EmulatorWarning):
        return np.stack(emulator.predict_columns(x.astype(float)))


def worst_error(emulator, run, x):
    """As a share of each column's standard deviation over the runs, or of its value if it is constant."""
    found, wanted = run(x), python(emulator, x)
    assert found.dtype == x.dtype and found.shape == wanted.shape
    y = emulator.data.columns(emulator.outputs)
    spread = np.where(np.nanmax(y, axis=0) > np.nanmin(y, axis=0), np.nanstd(y, axis=0), np.abs(y[-1]))
    return (np.abs(found - wanted) / spread).max()


def assert_agrees(emulator, run, rows, dtypes=TOLERANCES):
    for dtype in dtypes:
        for x in (rows[:1], rows):
            assert worst_error(emulator, run, x.astype(dtype)) < TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("model", "format", "dtype"),
    [
        long_unless((model, format, dtype) in BY_DEFAULT, model, format, dtype)
        for model in MODELS
        for format, dtype in [("onnx", "float32"), *((format, "float64") for format in FORMATS)]
    ],
)
def test_every_model_agrees_with_python_and_keeps_its_bounds(model, format, dtype, tmp_path):
    emulator = awkward(model)
    export = em.export_emulator(emulator, tmp_path, format, dtype=dtype)
    assert export.checked and len(export.files) == 2 and sorted(tmp_path.iterdir()) == export.files
    run, dtypes = opened(export.files[0]), [dtype] if format == "onnx" else TOLERANCES
    assert_agrees(emulator, run, fresh(1000), dtypes)
    for one in dtypes:
        x = fresh(1000).astype(one)
        x[:, 0] = 2 * x[:, 0] - 0.5
        mean = emulator.layout.fold(run(x)[0].astype(float), ["row"])
        assert 0.7 <= mean.stock.min() < 0.7 + 1e-6 and mean.stock.max() <= 1.1 and mean.soil.min() >= 0.7
        assert run(x[:0]).shape == (2, 0, emulator.layout.size)
        # A bound must not turn a missing input into a plausible number.
        x[1, 0] = np.nan
        np.testing.assert_array_equal(np.isnan(run(x[:3])), np.isnan(python(emulator, x[:3])))


@pytest.mark.parametrize(
    ("name", "format"),
    [
        long_unless((name, format) == ("random_forest", "onnx") or format == "torchscript", name, format)
        for name in ("auto", "kriging", "random_forest", "field")
        for format in FORMATS
    ],
)
def test_stored_checkpoints_export(name, format, tmp_path):
    emulator = em.load(ROOT / "tests" / "checkpoints" / f"format-1-{name}.safetensors", "cpu")
    run = opened(em.export_emulator(emulator, tmp_path, format).files[0])
    low, high = emulator.data.extent
    rows = low + (high - low) * np.random.default_rng(0).random((1000, len(low)))
    assert_agrees(emulator, run, rows, ["float64"])


@pytest.mark.parametrize(
    ("runs", "model", "kernel", "format"),
    [
        long_unless(format == "torchscript", runs, model, kernel, format)
        for runs, model, kernel in [
            (40, "kriging", "matern52"),
            (150, "kriging", "matern52"),
            (60, "gp", "matern32"),
            (100, "gp", "matern52"),
            (200, "gp", "rbf"),
        ]
        for format in FORMATS
    ],
)
def test_a_gp_of_noiseless_runs_agrees(runs, model, kernel, format, tmp_path):
    emulator = fit_runs(make_runs(runs), model, kernel=kernel)
    run = opened(em.export_emulator(emulator, tmp_path, format).files[0])
    assert_agrees(emulator, run, inside(1000).to_numpy(), ["float64"])


@pytest.mark.parametrize("format", [long_unless(format == "torchscript", format) for format in FORMATS])
def test_a_nearly_singular_gp_is_as_near_to_python_as_python_is_to_itself(format, tmp_path):
    """With no nugget at all, as an old checkpoint may have, Python's answer changes with the batch by over 1e-9."""
    emulator, rows = fit_runs(make_runs(40), "kriging"), inside(300).to_numpy()
    gp = emulator.predictor.inner
    emulator.predictor.inner = GPPredictor(
        "matern52", "linear", gp.x, gp.y, gp.relevance / 2, 0 * gp.nugget, 30 * gp.amplitude
    )
    with warnings.catch_warnings(record=True, action="always", category=em.EmulatorWarning) as said:
        export = em.export_emulator(emulator, tmp_path, format)
    assert any("misses the tolerance" in str(one.message) for one in said) == (export.errors["float64"] > 1e-9)
    run = opened(export.files[0])
    own = worst_error(emulator, lambda x: np.concatenate([python(emulator, row[None]) for row in x], axis=1), rows)
    assert worst_error(emulator, run, rows) < 5 * own < 1e-5


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        long_unless(model == "lasso", model, settings)
        for model, settings in [
            *((model, {}) for model in MODELS),
            ("mlp", {"activation": "relu"}),
            ("mlp", {"activation": "tanh"}),
            ("gp", {"kernel": "rbf"}),
        ]
    ],
)
def test_onnx_keeps_float64_where_one_input_and_one_output_make_every_constant_a_scalar(model, settings, tmp_path):
    """ONNX Runtime folds a scalar into a matrix product as float32, and drops one that is 0 or 1 in float32."""
    a = np.random.default_rng(0).random(40)
    frame = pd.DataFrame({"a": 0.3 * a, "y": 1e-50 * (np.sin(4 * a) + 0.1 * np.cos(99 * a) - a)})
    emulator = fit_runs(frame, model, ["y"], inputs=["a"], **settings)
    run = opened(em.export_emulator(emulator, tmp_path, "onnx").files[0])
    assert_agrees(emulator, run, np.linspace(0.02, 0.28, 1000)[:, None], ["float64"])


@pytest.fixture(scope="module")
def folder(emulator, tmp_path_factory):
    """One emulator in all three formats."""
    folder = tmp_path_factory.mktemp("export") / "modèle 1"
    for format in FORMATS:
        em.export_emulator(emulator, folder, format)
    return folder


def test_artefacts_run_without_this_package(emulator, folder):
    script = """
import json, sys
sys.modules["emulators"] = None
import onnxruntime, torch
x = torch.tensor(json.load(sys.stdin), dtype=torch.float64)
pairs = [
    onnxruntime.InferenceSession("emulator.onnx").run(None, {"x": x.numpy()}),
    torch.jit.load("emulator.pt")(x),
    torch.export.load("emulator.pt2").module()(x),
]
print(json.dumps([[part.tolist() for part in pair] for pair in pairs]))
"""
    x = inside(5).to_numpy()
    done = subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(x.tolist()), cwd=folder, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), [python(emulator, x)] * 3, atol=1e-10, rtol=0)


def test_formats_of_one_emulator_share_a_folder_and_each_carries_the_manifest(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    assert sorted(manifest["exports"]) == sorted(FORMATS) and len(list(folder.iterdir())) == 4
    model = onnx.load(folder / "emulator.onnx")
    assert [(one.key, one.value) for one in model.metadata_props[1:]] == [
        ("input_names", "a\nb\nc"),
        ("output_names", "y\nz"),
    ]
    onnx.checker.check_model(model, full_check=True)
    script, program = {"manifest.json": ""}, {"manifest.json": ""}
    with warnings.catch_warnings(action="ignore"):
        torch.jit.load(folder / "emulator.pt", _extra_files=script)
        torch.export.load(folder / "emulator.pt2", extra_files=program)
    for text in (model.metadata_props[0].value, script["manifest.json"], program["manifest.json"]):
        assert json.loads(text)["inputs"] == manifest["inputs"]


@pytest.mark.parametrize("name", ["emulator.onnx", "emulator.pt", "emulator.pt2"])
def test_any_number_of_rows_works_in_either_order_of_memory(emulator, folder, name):
    run = opened(folder / name)
    for count in (2, 3, 255, 256, 257, 513):
        assert worst_error(emulator, run, np.asfortranarray(inside(count))) < 1e-9


@pytest.mark.parametrize("name", ["emulator.onnx", "emulator.pt", "emulator.pt2"])
def test_rows_of_another_width_are_refused(folder, name):
    run = opened(folder / name)
    for shape in ((5, 1), (3, 5), (3,)):
        with pytest.raises(Exception, match=r"(?i)invalid|expected|guard|index"):
            run(np.ones(shape))


@pytest.mark.parametrize("name", ["emulator.onnx", "emulator.pt2"])
def test_an_artefact_holds_no_path_of_the_sources(folder, name):
    assert str(ROOT).encode() not in (folder / name).read_bytes()


def test_torchscript_gives_gradients(emulator, folder):
    x = torch.tensor(inside(300).to_numpy(), requires_grad=True)
    with warnings.catch_warnings(action="ignore"):
        mean = torch.jit.load(folder / "emulator.pt")(x)[0]
    torch.testing.assert_close(*(torch.autograd.grad(one.sum(), x)[0] for one in (mean, emulator.means(x))))

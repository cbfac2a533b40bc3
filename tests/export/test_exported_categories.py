"""Exports take a category as its code, which the manifest lists, and give NaN for any other value."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from helpers.schemes import SCHEMES, scheme_runs

import emulators as em
from emulators.export.exporting import FORMATS

RUNS = scheme_runs(80).assign(fire=lambda runs: np.where(runs["b"] > 0.6, "on", "off")).eval("y = y + (b > 0.6)")
SPACE = {"a": (0, 1), "scheme": list(SCHEMES), "fire": ["on", "off"], "b": (0, 1)}
HOST = """
program host
  use emulators
  implicit none
  type(emulator) :: model
  integer :: status
  real(8) :: mean(2)
  call model%load("emulator.weights", status)
  call model%predict([0.5d0, dble(model%category_code(2, "jarvis")), 1d0, 0.2d0], mean, status=status)
  print *, mean, status, model%category_code(2, "eller"), model%category_code(1, "jarvis")
end program
"""


def fitted(model, output="y"):
    return em.fit(em.read(RUNS.rename(columns={"y": output}), outputs=[output], space=SPACE), model)


@pytest.mark.parametrize(
    ("format", "model"),
    [(format, "bayesian_ridge") for format in FORMATS]
    + [("native", model) for model in ("gp", "mars", "cart")]
    + [pytest.param(format, model, marks=pytest.mark.long) for format in FORMATS for model in ("mlp", "auto")],
)
def test_an_export_takes_the_codes_of_its_manifest(format, model, tmp_path):
    if format == "onnx":
        pytest.importorskip("onnxruntime")
    emulator = fitted(model)
    if not em.export_emulator(emulator, tmp_path, format).checked:
        pytest.skip("needs a C compiler")
    inputs = json.loads((tmp_path / "manifest.json").read_text())["inputs"]
    codes = {own["name"]: {text: i for i, text in enumerate(own["categories"])} for own in inputs[1:3]}
    x = RUNS.assign(**{name: RUNS[name].map(own) for name, own in codes.items()})[list(SPACE)].to_numpy(float, True)
    run = FORMATS[format].load(tmp_path)
    np.testing.assert_allclose(run(x)[0][:, 0], emulator.predict(RUNS).mean["y"], atol=1e-7)
    x[:4, 1] = 4, -1, 0.5, np.nan
    assert np.isnan(run(x)[0][:5, 0]).tolist() == [True] * 4 + [False]


@pytest.mark.skipif(not shutil.which("gfortran"), reason="needs gfortran")
def test_fortran_finds_a_category_of_a_combined_emulator_by_name(tmp_path):
    emulator = em.combine([fitted("bayesian_ridge"), fitted("bayesian_ridge", "z")])
    em.export_emulator(emulator, tmp_path)
    (tmp_path / "host.f90").write_text(HOST)
    sources = [path.name for path in tmp_path.glob("*.c")]
    subprocess.run(["gfortran", *sources, "emulators.f90", "host.f90", "-o", "host"], cwd=tmp_path, check=True)
    printed = subprocess.run(["./host"], cwd=tmp_path, check=True, capture_output=True, text=True).stdout.split()
    wanted = emulator.predict({"a": [0.5], "scheme": ["jarvis"], "fire": ["off"], "b": [0.2]}).mean["y"].item()
    assert list(map(float, printed)) == pytest.approx([wanted, wanted, 0, -1, -1])

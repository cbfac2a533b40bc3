"""The export command, the manifest, the check, and what happens to the user's folder."""

import hashlib
import json
import sys
import warnings

import numpy as np
import pytest
import torch
from helpers.common import ROOT, contents, fit_runs, make_runs
from helpers.manual import blocks, commands
from helpers.maps import LAT, SEA, fit_maps, make_maps

import emulators as em
from emulators.checkpoint.file import read_checkpoint
from emulators.cli import main
from emulators.export import onnx
from emulators.export.checking import checked_rows
from emulators.export.exporting import FORMATS


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "export"


TORCHSCRIPT = FORMATS["torchscript"]


@pytest.fixture(scope="module")
def line():
    return fit_runs(make_runs(), "lasso")


def manifest_in(folder):
    return json.loads((folder / "manifest.json").read_text(), parse_constant=pytest.fail)


def test_the_manual_runs(line, capsys):
    line.save("y.safetensors")
    for words in commands("docs/exports.md"):
        main(words)
        assert "Checked on the probe rows" in capsys.readouterr().out
    names, found = {"em": em}, []
    for block in blocks("docs/exports.md", "python"):
        exec(block, names)
        found += [np.asarray(names.pop("mean"))] if "mean" in names else []
    np.testing.assert_allclose(found, [line.predict_columns(np.array([[0.2, 0.5, 0.7]]))[0]] * 2, rtol=1e-6)
    text = (ROOT / "docs/exports.md").read_text(encoding="utf-8")
    assert all(f"`{key}`" in text for key in manifest_in(names["export"].folder))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["format=torchscipt"], "Did you mean 'torchscript'"),
        (["format=onnx", "dtype=float16"], "no dtype 'float16'"),
        (["format=torchscript", "out=y.safetensors"], "Cannot write in y.safetensors"),
        (["checkpoint=absent.safetensors"], "no checkpoint file"),
    ],
)
def test_mistakes_are_named(line, folder, words, message):
    line.save("y.safetensors")
    with pytest.raises(SystemExit, match=message):
        main(["export", "checkpoint=y.safetensors", *words])
    assert not folder.exists()


def test_the_manifest_places_each_cell_of_a_field(folder):
    maps = make_maps()
    emulator = fit_maps(maps, ["heat", "total"], model="lasso", components=2, bounds={"heat": (0, np.inf)})
    em.export_emulator(emulator, folder, "torchscript")
    manifest = manifest_in(folder)
    heat, total = manifest["outputs"]
    assert [one["training_range"] for one in manifest["inputs"]] == [[maps[n].min(), maps[n].max()] for n in "abc"]
    assert (heat["units"], heat["lower"], heat["upper"], heat["columns"]) == ("W m-2", 0, None, (~SEA).sum())
    assert heat["field"]["coords"]["lat"] == {"dims": ["lat"], "units": "degrees_north", "values": LAT.tolist()}

    x = np.full((1, 3), 0.5)
    mean, wanted = TORCHSCRIPT.load(folder)(x)[0][0], emulator.predict(x).mean
    grid = np.full(heat["field"]["shape"], np.nan)
    grid.flat[heat["field"]["cells"]] = mean[heat["column"] :][: heat["columns"]]
    np.testing.assert_allclose(grid, wanted.heat[0].transpose(*heat["field"]["dims"]), rtol=1e-12)
    assert mean[total["column"]] == pytest.approx(wanted.total.item())


def test_the_check_begins_with_the_checkpoints_probe_rows(line):
    line.save("y.safetensors")
    assert checked_rows(em.load("y.safetensors"))[:3].tolist() == read_checkpoint("y.safetensors")[0]["probe"]["rows"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda mean, sd: (mean + 1e-8, sd), "as the mean of y"),
        (lambda mean, sd: (mean, sd * np.nan), "gives nan as the sd of y"),
        (lambda mean, sd: (mean[:1], sd[:1]), r"gives float64 \(1, 2\)"),
        (lambda mean, sd: (mean.astype(float), sd), "rows of float32 the export gives float64"),
    ],
)
def test_an_artefact_that_disagrees_is_not_written(line, emulator, folder, monkeypatch, spoil, message):
    em.export_emulator(emulator, folder, "torchscript")
    before, load = contents(folder), TORCHSCRIPT.load
    spoilt = TORCHSCRIPT._replace(load=lambda folder: lambda x: spoil(*load(folder)(x)))
    monkeypatch.setitem(FORMATS, "torchscript", spoilt)
    with pytest.raises(em.EmulatorError, match=message):
        em.export_emulator(line, folder, "torchscript")
    assert contents(folder) == before


def test_a_miss_that_rounding_could_explain_is_never_passed_in_silence(folder, monkeypatch):
    emulator, load = fit_runs(make_runs(40), "kriging", kernel="rbf"), TORCHSCRIPT.load
    shift = np.array([0, 1.1e-9 * np.std(emulator.data.columns(["z"]))])

    def shifted(folder):
        return lambda x: np.stack(load(folder)(x)) + shift.astype(x.dtype)

    monkeypatch.setitem(FORMATS, "torchscript", TORCHSCRIPT._replace(load=shifted))
    with pytest.warns(em.EmulatorWarning, match="misses the tolerance of 1e-09 of the spread for z,"):
        em.export_emulator(emulator, folder, "torchscript")
    assert "misses the tolerance" in manifest_in(folder)["exports"]["torchscript"]["verdict"]


def test_an_emulator_whose_own_variance_overflows_is_refused(folder):
    runs = make_runs().assign(y=np.exp(30 * np.random.default_rng(0).normal(size=len(make_runs()))))
    with warnings.catch_warnings(action="ignore"):
        emulator = em.fit(em.read(runs, list("abc"), ["y", "z"], keep_extremes=True), "lasso", transforms={"y": "log"})
    with pytest.raises(em.EmulatorError, match="Python's own mean or variance of y is not finite"):
        em.export_emulator(emulator, folder, "torchscript")
    assert not folder.exists()


def test_without_a_runtime_it_says_that_the_check_did_not_run(line, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setenv("CC", "no-such-compiler")
    for format, reason in (("onnx", "ONNX Runtime is not installed"), ("native", "there is no C compiler")):
        with pytest.warns(em.EmulatorWarning, match=f"The check did not run: {reason}"):
            export = em.export_emulator(line, folder, format)
        assert not export.checked and export.errors == {}
        digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in export.files[:-1]}
        assert manifest_in(folder)["exports"][format]["files"] == digests
        assert manifest_in(folder)["exports"][format]["checked"] is False


def test_what_cannot_work_is_refused_with_the_reason(line, folder, monkeypatch):
    with pytest.raises(em.EmulatorError, match="wraps a Python function"):
        em.export_emulator(em.from_function(torch.sin, {"a": (0, 1)}), folder, "pt2")
    monkeypatch.setattr(onnx, "MOST_BYTES", 10)
    with pytest.raises(em.EmulatorError, match="one ONNX file holds 2 GB"):
        em.export_emulator(line, folder, "onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(em.EmulatorError, match=r"land-emulators\[onnx\]"):
        em.export_emulator(line, folder, "onnx")
    assert not folder.exists()


def test_values_that_float32_cannot_hold_are_named(folder):
    runs = make_runs()
    emulator = fit_runs(runs.assign(a=runs.a + 1e6, z=runs.z * 1e-50), "lasso")
    with pytest.raises(em.EmulatorError, match=r"Float32 cannot hold a, z .* dtype=float64"):
        em.export_emulator(emulator, folder, "onnx", dtype="float32")
    with pytest.warns(em.EmulatorWarning, match="Call this export in float64"):
        assert list(em.export_emulator(emulator, folder, "torchscript").errors) == ["float64"]


def test_a_retrained_emulator_sets_the_earlier_export_aside_and_leaves_other_files(line, emulator, folder):
    for format in ("torchscript", "pt2"):
        em.export_emulator(line, folder, format)
    before = contents(folder)
    (folder / "notes.txt").write_text("mine")
    em.export_emulator(emulator, folder, "torchscript")
    assert contents(folder / "earlier" / "1") == before
    assert sorted(path.name for path in folder.iterdir()) == ["earlier", "emulator.pt", "manifest.json", "notes.txt"]
    assert list(manifest_in(folder)["exports"]) == ["torchscript"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("emulator.pt", "mine"),
        ("manifest.json", '{"name": "another program"}'),
        ("manifest.json", "[1, 2"),
        ("manifest.json", '{"format": 2}'),
        ("manifest.json", '{"format": 1, "fingerprint": "", "exports": {"pt2": {"files": {"../runs.csv": ""}}}}'),
    ],
)
def test_a_file_that_no_export_made_is_never_replaced(line, folder, name, text):
    folder.mkdir()
    (folder / name).write_text(text)
    with pytest.raises(em.EmulatorError, match="Export to another folder"):
        em.export_emulator(line, folder, "torchscript")
    assert contents(folder) == {name: text.encode()}


def test_a_stored_manifest_of_format_1_is_still_known(line, folder):
    folder.mkdir()
    (folder / "manifest.json").write_bytes((ROOT / "tests/exports/format-1-manifest.json").read_bytes())
    (folder / "emulator.pt").write_text("an earlier export")
    em.export_emulator(line, folder, "torchscript")
    assert (folder / "earlier/1/emulator.pt").read_text() == "an earlier export"


def test_exporting_leaves_the_emulator_as_it_was(folder):
    emulator = fit_runs(make_runs(), "mlp")
    x = emulator.data.x[:5]
    before = emulator.predict_columns(x)
    em.export_emulator(emulator, folder, "pt2")
    np.testing.assert_array_equal(emulator.predict_columns(x), before)

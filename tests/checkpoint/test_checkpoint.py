import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import ROOT, fit_runs, inside
from safetensors.numpy import save_file

import emulators as em
from emulators.checkpoint.file import read_checkpoint, write_checkpoint
from emulators.models import MODELS
from emulators.validation.cross_validation import held_out_errors

STORED = ROOT / "tests" / "checkpoints"


@pytest.fixture
def saved(emulator, tmp_path):
    emulator.save(tmp_path / "y.safetensors")
    return tmp_path / "y.safetensors"


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
@pytest.mark.parametrize("model", MODELS)
def test_everything_survives_a_save_and_load(runs, observed, tmp_path, model):
    runs.loc[3, "y"], runs.loc[4, "z"], runs["k"], runs["none"] = np.nan, np.inf, 0.0, np.nan
    with pytest.warns(em.EmulatorWarning):
        before = fit_runs(runs, model, ["y", "z", "k", "none"], transforms={"z": "log"}, bounds={"y": (-5, None)})
    em.k_fold(before, 3)
    before.save(tmp_path / "new folder" / "é.safetensors")
    after = em.load(tmp_path / "new folder" / "é.safetensors")
    pd.testing.assert_frame_equal(after.predict(inside(9)).to_frame(), before.predict(inside(9)).to_frame(), atol=1e-12)
    for name in ("space", "specs", "model", "settings", "failures"):
        assert getattr(after, name) == getattr(before, name)
    assert (after.data.hash, after.data.findings) == (before.data.hash, before.data.findings)
    assert len(after.validation) == 2
    for method in before.validation:
        xr.testing.assert_identical(after.validation[method], before.validation[method])
    xr.testing.assert_equal(*(em.history_match(one, observed, inside(99)) for one in (before, after)))


@pytest.mark.parametrize("model", ["gp", "auto"])
def test_new_process_predicts_the_same_without_training_libraries(runs, tmp_path, model):
    emulator, saved = fit_runs(runs, model), tmp_path / "y.safetensors"
    emulator.save(saved)
    script = (
        "import json, sys, emulators as em; e = em.load(sys.argv[1]); p = e.predict([0.3, 0.4, 0.5]);"
        "em.history_match(e, {'name': ['y'], 'value': [1], 'sd': [1]}, 9000);"
        "heavy = {'lightning', 'gpytorch', 'hydra', 'sklearn', 'matplotlib'} & set(sys.modules);"
        "print(json.dumps([p.to_frame().values.tolist(), list(heavy)]))"
    )
    output = subprocess.run([sys.executable, "-c", script, saved], capture_output=True, check=True, cwd=saved.parent)
    values, heavy = json.loads(output.stdout)
    np.testing.assert_allclose(values, emulator.predict([0.3, 0.4, 0.5]).to_frame(), rtol=1e-12)
    assert heavy == []


@pytest.mark.parametrize("model", MODELS)
def test_format_1_still_opens(model):
    """These files and their predictions are a promise to users: never make them again."""
    emulator = em.load(STORED / f"format-1-{model}.safetensors")
    expected = pd.read_csv(STORED / f"format-1-{model}.csv")
    predicted = emulator.predict(expected).to_frame()
    np.testing.assert_allclose(predicted, expected[predicted.columns], rtol=1e-6)
    methods = ["leave_one_out" if MODELS[model].closed_form else "held_back", "k_fold"]
    assert (list(emulator.validation), len(emulator.data.left_out)) == (methods, 1)


@pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")
@pytest.mark.parametrize("name", [*MODELS, "field"])
def test_format_1_gets_its_held_out_errors_from_its_runs(name, tmp_path):
    emulator = em.load(STORED / f"format-1-{name}.safetensors")
    data, variables = emulator.data, emulator.layout.fold(emulator.data.columns(emulator.outputs)[0])
    observed = em.Observations.read(variables, sd=0.05)
    match = em.history_match(emulator, observed, data.x)
    assert match["nroy"][0] and match["truth_kept"] >= 0.95
    assert not match["nroy"].all() or name in ("lasso", "svm", "bayesian_ridge")  # Planes fit these runs too poorly.
    assert emulator.held_out.members == data.members
    emulator.save(tmp_path / "again.safetensors")
    xr.testing.assert_identical(em.history_match(em.load(tmp_path / "again.safetensors"), observed, data.x), match)


def test_a_gp_of_format_1_is_refitted_if_it_has_only_leave_one_out_scores():
    emulator = em.load(STORED / "format-1-gp.safetensors")
    del emulator.validation["k_fold"]
    errors = held_out_errors(emulator)
    assert errors.label == "5-fold, refitted for each fold"
    assert (np.nanstd(errors.at([0])[0]) > emulator.validation["leave_one_out"]["rmse"][0]).all()


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_format_2_still_opens():
    """This file and its predictions are a promise to users: never make them again."""
    emulator, expected = em.load(STORED / "format-2-auto.safetensors"), pd.read_csv(STORED / "format-2-auto.csv")
    predicted = emulator.predict(expected).to_frame()[expected.columns[3:]]
    np.testing.assert_allclose(predicted, expected[predicted.columns], rtol=1e-6)
    assert emulator.choice.model == "gp" and emulator.held_out.scaled.shape == (2, 16, 43)
    assert sorted(emulator.data.others.status) == ["collapsed"] * 4 + ["failed"] * 4
    match = em.history_match(emulator, {"name": ["total"], "value": [0.7], "sd": [0.05]}, expected)
    assert match["nroy"].to_numpy().tolist() == [True, True, False, False]


def test_a_field_of_format_1_still_opens():
    expected = pd.read_csv(STORED / "format-1-field.csv")
    prediction = em.load(STORED / "format-1-field.safetensors").predict(expected)
    pd.testing.assert_frame_equal(prediction.to_frame(), expected.drop(columns=list("abc")), check_names=False)
    assert prediction.mean["profile"].sel(level=4).isnull().all()


@pytest.mark.parametrize("share", [0, 0.0001, 0.1, 0.999])
def test_truncated_file(saved, share):
    content = saved.read_bytes()
    saved.write_bytes(content[: int(share * len(content))])
    with pytest.raises(em.CheckpointError, match="cut short"):
        em.load(saved)


def test_changed_bytes(saved):
    content = saved.read_bytes()
    for damaged in (content[:-3] + b"\1\2\3", content.replace(b"matern52", b"matern32")):
        saved.write_bytes(damaged)
        with pytest.raises(em.CheckpointError, match="damaged"):
            em.load(saved)


def test_foreign_files(tmp_path):
    save_file({"weight": np.ones(2)}, tmp_path / "other.safetensors")
    torch.save({"weight": torch.ones(2)}, tmp_path / "pickle.ckpt")
    for name, message in [
        ("other.safetensors", "another program"),
        ("pickle.ckpt", "not an emulator"),
        ("absent", "no checkpoint"),
    ]:
        with pytest.raises(em.CheckpointError, match=message):
            em.load(tmp_path / name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "Upgrade"),
        ({"model": "os.system"}, "no model 'os.system'"),
        ({"settings": {"kernel": "matern32"}}, "does not give the predictions recorded"),
    ],
)
def test_sound_file_that_this_version_cannot_honour(saved, change, message):
    manifest, arrays = read_checkpoint(saved)
    write_checkpoint(saved, manifest | change, arrays)
    with pytest.raises(em.CheckpointError, match=message):
        em.load(saved)


def test_full_disk_leaves_the_earlier_file_whole(emulator, saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    content = saved.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(em.EmulatorError, match="No space left"):
        emulator.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (content, [saved])


def test_a_function_cannot_be_saved(tmp_path):
    with pytest.raises(em.EmulatorError, match="wraps a function"):
        em.from_function(lambda x: x, {"a": (0, 1)}).save(tmp_path / "f.safetensors")

import json
import os
import pty
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import yaml
from helpers.common import ROOT, inside, make_runs

import emulators as em
from emulators.cli import main
from emulators.models import MODELS

TRAIN = [
    "train",
    "data.path=runs.csv",
    "data.inputs=[a,b,c]",
    "data.outputs=[y,z]",
    "checkpoint=y.safetensors",
]
EVALUATE = ["evaluate", "checkpoint=y.safetensors", "observations=obs.csv", "analysis.candidates=5000"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, runs, observed, emulator):
    monkeypatch.chdir(tmp_path)
    runs.to_csv("runs.csv", index=False)
    observed.to_csv("obs.csv", index=False)
    return tmp_path


def test_root_scripts_do_the_main_job_with_the_data_gone(emulator, observed):
    subprocess.run([sys.executable, ROOT / "train.py", *TRAIN[1:], "model=gp"], check=True)
    Path("runs.csv").unlink()
    subprocess.run([sys.executable, ROOT / "evaluate.py", *EVALUATE[1:], "out=out"], check=True)
    match = xr.load_dataset("out/history_match.nc")
    np.testing.assert_array_equal(match["nroy"], em.history_match(emulator, observed, 5000)["nroy"])
    np.testing.assert_allclose(pd.read_csv("out/nroy_sample.csv"), match["points"])
    assert set(pd.read_csv("out/scores.csv")["method"]) == {"leave_one_out", "k_fold"}
    assert "not ruled out yet" in Path("out/report.html").read_text(encoding="utf-8")
    assert np.isfinite(pd.read_csv("logs/y/version_0/metrics.csv")["loss"].iloc[-1])
    assert sorted(path.name for path in Path().iterdir()) == ["logs", "obs.csv", "out", "y.safetensors"]


def test_the_keys_of_the_rule_reach_the_match(emulator, observed):
    emulator.save("y.safetensors")
    pd.DataFrame([[0.01, 0.007], [0.007, 0.0064]], ["y", "z"], ["y", "z"]).to_csv("errors.csv", index_label="name")
    for i, (words, options) in enumerate(
        [
            (["analysis.cutoff=3"], {"cutoff": 3}),
            (["analysis.confidence=0.7"], {"confidence": 0.7}),
            (["observation_covariance=errors.csv"], {"observation_covariance": "errors.csv"}),
        ]
    ):
        main([*EVALUATE, *words, "learn.projected=0", f"out=out{i}"])
        expected = em.history_match(emulator, observed, 5000, **options)
        np.testing.assert_array_equal(xr.load_dataset(f"out{i}/history_match.nc")["nroy"], expected["nroy"])
    assert pd.read_csv("out0/conflicts.csv")["compatible"].all()
    with pytest.raises(SystemExit, match="not both"):
        main([*TRAIN, "observations=obs.csv", "analysis.cutoff=3", "analysis.confidence=0.9"])


def test_train_says_what_it_chose_and_keeps_collapsed_runs_apart(capsys):
    runs = make_runs(45)
    runs.assign(y=runs["y"].mask(runs["a"] > 0.8, -9)).to_csv("runs.csv", index=False)
    main([*TRAIN, "failures.collapsed='y < -5'", "observations=obs.csv", "analysis.candidates=5000"])
    assert capsys.readouterr().out.count("Chose gp, as") == 1 and em.load("y.safetensors").data.y.min() > -5
    assert xr.load_dataset("results/history_match.nc")["collapsed_fraction"] == pytest.approx(0.2, abs=0.06)
    main([*TRAIN, "model.kernel=rbf", "validation.folds=0"])
    assert (em.load("y.safetensors").model, em.load("y.safetensors").settings["kernel"]) == ("gp", "rbf")
    main(["calibrate", *TRAIN[1:], "observations=obs.csv", "model=kriging", "model.kernel=matern32"])
    assert (em.load("y.safetensors").model, em.load("y.safetensors").settings["kernel"]) == ("kriging", "matern32")


@pytest.mark.parametrize("ending", ["csv", "nc", "parquet"])
def test_predict(emulator, ending):
    emulator.save("y.safetensors")
    rows = inside(5).assign(member=["=1+1", "NA", "007", "d", "e"])
    rows.to_csv("rows.csv", index=False)
    main(["predict", "y.safetensors", "data.path=rows.csv", f"out=p.{ending}"])
    if ending == "nc":
        values = xr.load_dataset("p.nc")["mean"].sel(output="y")
    else:
        table = pd.read_csv("p.csv", keep_default_na=False) if ending == "csv" else pd.read_parquet("p.parquet")
        assert table["row"].tolist() == ["'=1+1" if ending == "csv" else "=1+1", "NA", "007", "d", "e"]
        values = table["y_mean"]
    np.testing.assert_allclose(values, emulator.predict(rows).mean["y"])


def test_evaluate_on_test_runs_and_a_table_of_candidates(emulator):
    emulator.save("y.safetensors")
    make_runs(30, seed=9).drop(columns="z").to_csv("test.csv", index=False)
    pd.DataFrame({"name": ["y"], "lower": [0.5], "upper": [1.5]}).to_csv("obs.csv", index=False)
    main([*EVALUATE[:3], "data.path=test.csv", "analysis.candidates=test.csv"])
    assert xr.load_dataset("results/holdout.nc")["runs"].to_series().to_dict() == {"y": 30}
    assert len(pd.read_csv("results/verdicts.csv")) == xr.load_dataset("results/within_limits.nc").sizes["row"] == 30


def test_inspect_needs_no_torch(emulator):
    emulator.save("y.safetensors")
    script = "import sys; from emulators.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    text, manifest, usage = (
        subprocess.run([sys.executable, "-c", script, *words], check=True, capture_output=True, text=True).stdout
        for words in (
            ["inspect", "y.safetensors"],
            ["inspect", "checkpoint=y.safetensors", "json=true"],
            ["--help"],
        )
    )
    assert "60 runs" in text and "leave-one-out" in text and "evaluate" in usage
    assert json.loads(manifest)["data"]["hash"] == emulator.data.hash


def test_values_that_hydra_would_reject_are_quoted(runs):
    runs.rename(columns={"y": "é (m)"}).assign(wave=[0, 1] * 30).to_csv("données (1).csv", index=False)
    main(
        [
            *(
                "train",
                "data.path=données (1).csv",
                "data.inputs=a:c",
                "data.outputs=[é (m), z]",
                "data.where=wave==1",
            ),
            *("transforms={z:log}", "bounds={z:[0,null]}", "model.kernel=rbf"),
        ]
    )
    emulator = em.load("checkpoints/données (1)-gp.safetensors")
    assert (emulator.outputs, len(emulator.data), emulator.specs[1].transform) == (["é (m)", "z"], 30, "log")
    assert emulator.config["model"]["kernel"] == emulator.settings["kernel"] == "rbf"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train"], "data.path=FILE"),
        ([*TRAIN, "data.ouputs=y"], "Did you mean 'data.outputs'"),
        ([*TRAIN, "+data.sapce=x"], "Did you mean 'data.space'"),
        ([*TRAIN, "+model.kernal=rbf"], "Did you mean 'kernel'"),
        ([*TRAIN, "model.kernal=rbf"], "no setting 'model.kernal'"),
        ([*TRAIN, "model=krigging"], "Did you mean 'kriging'"),
        ([*TRAIN, "seed=x"], "Bad value for seed"),
        ([*TRAIN, "transforms={w:log}"], "In transforms or bounds: There is no output 'w'"),
        ([*TRAIN, "transforms.z=log"], "transforms={z:VALUE}"),
        ([*TRAIN, "units={é:1"], "Cannot read"),
        ([*TRAIN, "data.outputs=[y]", "observations=obs.csv"], "no emulated output 'z'"),
        ([*TRAIN, "checkpoint=runs.csv/x"], "Cannot write in runs.csv"),
        ([*TRAIN, "data.inputs=a,b"], "'data.inputs=[a,b]'"),
        ([*TRAIN, "observations=obs.csv", "analysis.nth=3"], "from 1 to 2"),
        ([*TRAIN, "model=gp", "model.name=kriging"], "conflicts"),
        ([*EVALUATE, "data.space=x.csv"], "analysis.space"),
        (["evaluate"], "checkpoint=PATH"),
        (["evaluate", "study=sea_breeze"], "emulators importance study=sea_breeze"),
        (["calibrate", "study=demo"], "emulators train study=demo"),
        ([*TRAIN, "-m", "study=demo,emergent"], "emulators constrain study=emergent"),
        ([*TRAIN, "shapley.groups=null", "shapley.method=sums"], "shapley.method does nothing by itself"),
        (["evaluate", "checkpoint=runs.csv"], "not an emulator checkpoint"),
        ([*EVALUATE, "model=kriging"], "applies to training"),
        (["predict", "checkpoint=x"], "data.path"),
    ],
)
def test_faults_exit_with_their_message_alone(words, message, capfd):
    with pytest.raises(SystemExit) as stopped:
        main(words)
    assert message in stopped.value.code
    assert capfd.readouterr().err == ""
    assert not Path("y.safetensors").exists()


def test_names_that_read_as_numbers_stay_names(runs):
    runs.rename(columns={"a": "1", "y": "2020"}).to_parquet("years.parquet")
    words = ["data.path=years.parquet", "data.inputs=[1,b]", "emulators={2:{outputs:2020}}", "bounds={2020:[-9,null]}"]
    main(["train", *words, "model=lasso", "checkpoint=y.safetensors"])
    emulator = em.load("y-2.safetensors")
    assert (emulator.inputs, emulator.outputs, emulator.specs[0].lower) == (["1", "b"], ["2020"], -9)


def test_shapley_values_can_be_switched_off():
    main([*TRAIN, "model=lasso", "shapley.groups=null", "shapley.rows=null"])
    assert em.load("y.safetensors").model == "lasso" and not Path("results").exists()


def test_a_rerun_keeps_what_it_would_change():
    main([*TRAIN, *EVALUATE[2:]])
    first = Path("y.safetensors").read_bytes(), Path("results/history_match.nc").read_bytes()
    main([*TRAIN, *EVALUATE[2:]])
    assert not Path("earlier").exists() and not Path("results/earlier").exists()
    main([*TRAIN, "model=kriging", "out=results"])
    assert (
        Path("earlier/1/y.safetensors").read_bytes(),
        Path("results/earlier/1/history_match.nc").read_bytes(),
    ) == first
    assert not Path("results/history_match.nc").exists()


def test_each_job_of_a_sweep_has_its_own_checkpoint():
    main([*TRAIN, "-m", "model=gp,kriging", "validation.folds=0"])
    assert [em.load(f"y-{job}.safetensors").model for job in (0, 1)] == ["gp", "kriging"]


def test_a_failed_job_does_not_stop_a_sweep():
    with pytest.raises(SystemExit, match="no kernel 'none'"):
        main([*TRAIN, "-m", "model.kernel=none,rbf", "validation.folds=0"])
    assert em.load("y-1.safetensors").settings["kernel"] == "rbf"


def test_own_configs():
    Path("mine/study").mkdir(parents=True)
    study = {
        "data": {"path": "runs.csv", "inputs": "a:c", "outputs": ["z"]},
        "checkpoint": "z.safetensors",
        "model": "kriging",
    }
    Path("mine/study/own.yaml").write_text("# @package _global_\n" + yaml.dump(study))
    main(["train", "--config-dir", "mine", "study=own"])
    assert (em.load("z.safetensors").outputs, em.load("z.safetensors").settings["nugget"]) == (["z"], "zero")
    Path("mine/study/bare.yaml").write_text(yaml.dump(study))
    with pytest.raises(SystemExit, match="@package _global_"):
        main(["train", "--config-dir", "mine", "study=bare"])
    Path("mine/study/typo.yaml").write_text("# @package _global_\n" + yaml.dump(study | {"sed": 1}))
    with pytest.raises(SystemExit, match="Did you mean 'seed'"):
        main(["train", "--config-dir", "mine", "study=typo"])
    shutil.copy("mine/study/own.yaml", "mine/study/demo.yaml")
    with pytest.raises(SystemExit, match="would be ignored"):
        main(["train", "--config-dir=mine", "study=demo"])


@pytest.mark.parametrize("name", MODELS)
def test_model_configs_list_every_setting(name, capsys):
    main(["train", f"model={name}", "--cfg=job", "--package=model"])
    assert yaml.safe_load(capsys.readouterr().out) == {"name": name, **dict.fromkeys(asdict(MODELS[name]()))}


def test_demo_keeps_the_true_parameters():
    from emulators.simulators.demo import TRUTH

    main(["demo", "analysis.candidates=50000", "validation.folds=0"])
    emulator = em.load("checkpoints/demo.safetensors")
    truth = {parameter.name: TRUTH.get(parameter.name, parameter.default) for parameter in emulator.space}
    assert em.implausibility(emulator, "results/demo/synthetic/observations.csv", truth).item() < 2
    assert emulator.validation["leave_one_out"]["r2"].min() > 0.85
    assert 0 < xr.load_dataset("results/demo/history_match.nc")["nroy_fraction"] < 0.3


def test_jules_study(real_data, monkeypatch):
    monkeypatch.setenv("EMULATORS_DATA", str(real_data))
    quick = ["validation.folds=0", "analysis.candidates=20000", "data.outputs=[npp,nbp,cSoil,cVeg,rh,cVeg_anom]"]
    main(["train", "study=jules", *quick, "data.units=null", "sensitivity.outputs=null", "learn.candidates=null"])
    assert len(pd.read_csv("results/jules/scores.csv")) == 6
    stages = pd.read_csv("results/jules/stages.csv")
    assert (stages["runs"].tolist(), stages["within_limits"][3:].tolist()) == ([499, 475, 425, 361, 400], [38, 128])
    design = pd.read_csv("results/jules/next_wave.csv")
    assert design.shape == (500, 33) and (design["f0_io"] > 1.08).mean() < 0.01
    assert pd.read_csv("results/jules/sensitivity_ranks.csv")["input"][0] == "alpha_io"
    assert pd.read_csv("results/jules/induced_constraints.csv")["range_share"][4] == pytest.approx(0.26, abs=0.005)
    assert 0.09 <= xr.load_dataset("results/jules/within_limits.nc")["within_fraction"] <= 0.15
    points = xr.load_dataset("results/jules/history_match.nc")["points"].to_pandas()
    assert (em.failure_probability(xr.load_dataset("results/jules/failures.nc"), points) > 0.5).mean() < 0.03


def test_jules_study_says_where_its_data_come_from(monkeypatch):
    monkeypatch.setenv("EMULATORS_DATA", "nowhere")
    with pytest.raises(SystemExit, match="Point EMULATORS_DATA"):
        main(["train", "study=jules"])


def test_progress_shows_on_a_terminal_only():
    script = (
        "from emulators.core import progress as p; p.PATIENCE_SECONDS = 0\n"
        "with p.progress('Working', 2) as update: update(1)"
    )
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", script], stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"Working" in os.read(ours, 10_000)
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""


def test_train_counts_the_stages_once(monkeypatch):
    from emulators.workflows import analyses

    count, calls = analyses.count_runs, []
    monkeypatch.setattr(analyses, "count_runs", lambda *given: calls.append(given) or count(*given))
    main([*TRAIN, "validation.folds=0", "learn.stages={low:'a < 0.5'}"])
    assert len(calls) == 1 and "low" in pd.read_csv("results/stages.csv")["stage"].tolist()


def test_a_space_on_the_command_line_keeps_its_numbers():
    space = "space={a:{default:2,percent:50}}"
    main(["wave", "step=start", "folder=study", space, "observations=obs.csv"])
    main(["design", space, "n=5"])
    assert em.Study("study").space == em.Space({"a": {"default": 2, "percent": 50}})
    assert pd.read_csv("design/design.csv")["a"].between(1, 3).all()


def test_a_packaged_study_finds_its_data_under_the_home_folder(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("EMULATORS_DATA", "~")
    Path("emergent").mkdir()
    pd.DataFrame({"x": [30, 33, 36, 39], "y": [1, 2.1, 2.9, 4]}).to_csv("emergent/booth_2012.csv", index=False)
    main(["constrain", "study=emergent"])
    assert xr.load_dataset("results/emergent/constraint.nc")["member_x"].to_numpy().tolist() == [30, 33, 36, 39]


def test_a_file_that_the_users_module_leaves_open_is_flushed_at_exit(emulator):
    emulator.save("y.safetensors")
    Path("own.py").write_text("log = open('own.log', 'w')\n\ndef run():\n    log.write('kept')\n")
    script = (
        "from emulators.cli import main; from emulators.workflows.config import imported\n"
        "main(['inspect', 'y.safetensors']); imported('own.py:run')()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert Path("own.log").read_text() == "kept"

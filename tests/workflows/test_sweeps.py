import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers.common import ROOT, fit_runs, make_runs
from helpers.manual import commands
from hydra.core.config_store import ConfigStore

import emulators as em
from emulators.cli import main
from emulators.workflows import launch, sweeps
from emulators.workflows.compare import mean_score

TRAIN = ["train", "data.path=runs.csv", "data.inputs=a:c", "data.outputs=[y,z]", "checkpoint=y.safetensors"]
FORESTS = [*TRAIN, "-m", "model=random_forest"]
HOOK = """
import os, signal, sys

def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith("killed.csv"):
        os.kill(os.getpid(), signal.SIGKILL)
    if event == "open" and str(arguments[0]).endswith("bug.csv"):
        raise ZeroDivisionError("a bug")

sys.addaudithook(hook)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, runs):
    """A job that reads killed.csv kills its own process, as if it had run out of memory. One on bug.csv crashes."""
    monkeypatch.chdir(tmp_path)
    for name in ("runs", "killed", "bug"):
        runs.to_csv(f"{name}.csv", index=False)
    runs.assign(y=1.0, z=2.0).to_csv("flat.csv", index=False)
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(HOOK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


@pytest.fixture
def in_this_process(monkeypatch):
    """Spares a sweep the start of its jobs' own process."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(launch, "_worker", lambda: pool)
        patch.setattr(launch, "_stop_worker", lambda: None)
        yield


def recorded():
    return sweeps.read_jobs(max(Path("multirun").glob("*/*")))


def pmae(path):
    return em.load(path).strictest_validation()["pmae"].mean().item()


@pytest.mark.parametrize("launcher", [pytest.param("basic", marks=pytest.mark.long), "cores", "submitit_local"])
def test_a_sweep_outlives_a_job_that_is_killed(launcher):
    words = [*FORESTS, "model.trees=5", f"hydra/launcher={launcher}", "data.path=killed.csv,runs.csv"]
    done = subprocess.run([sys.executable, "-m", "emulators", *words], capture_output=True, text=True, timeout=400)
    assert done.returncode == 1 and "Job 0 (data.path=killed.csv): Its process was killed" in done.stderr
    assert "1 of 2 jobs finished" in done.stdout
    assert recorded()[1].score == pytest.approx(pmae("y-1.safetensors"))
    assert not Path("y-0.safetensors").exists()


def test_optuna_goes_on_past_faults_nans_and_crashes():
    search = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"]
    with pytest.raises(SystemExit, match="4 of 5 jobs failed") as stopped:
        main(
            ["train", *FORESTS[2:], "model.trees=5", *search, "data.path=runs.csv,flat.csv,bug.csv,lost.csv,killed.csv"]
        )
    assert "killed.csv): Its process was killed" in stopped.value.code
    for fault in (
        r"flat.csv\): Its validation score is nan",
        r"bug.csv\): It crashed with ZeroD",
        r"lost.csv\): .*lost",
    ):
        assert re.search(fault, stopped.value.code)
    (good,) = (job for job in recorded() if not job.fault)
    best = yaml.safe_load(next(Path("multirun").glob("*/*/optimization_results.yaml")).read_text())
    assert best["best_params"] == {"data.path": "runs.csv"}
    assert best["best_value"] == good.score == pytest.approx(pmae(f"y-{good.number}.safetensors"))


def test_compare_finds_a_sweeps_checkpoints_after_another_has_replaced_them(in_this_process, capsys, monkeypatch):
    main([*TRAIN, "-m", "model=random_forest,gp", "hydra.sweep.dir=first"])
    scores = [pmae(f"y-{job}.safetensors") for job in (1, 0)]
    main([*FORESTS, "model.trees=2,20"])
    capsys.readouterr()
    main(["compare"])
    assert "Best checkpoint: y-1.safetensors" in capsys.readouterr().out
    monkeypatch.chdir(Path.cwd().rename(f"{Path.cwd()}-moved"))
    main(["compare", "first"])
    said, table = capsys.readouterr().out, pd.read_csv("first/comparison.csv")
    assert table["model"].tolist() == ["gp", "random_forest"] and "are those within the fit" in said
    np.testing.assert_allclose([table["pmae"], [pmae(path) for path in table["checkpoint"]]], [scores, scores])
    assert f"Best checkpoint: {table['checkpoint'][0]}" in said


def test_jobs_share_no_path_and_a_folder_that_is_used_again_keeps_its_records(in_this_process):
    words = [*TRAIN, "-m", "validation.folds=0", "hydra.sweep.dir=sweep", "checkpoint=a.safetensors,b.safetensors"]
    main([*words, "model.kernel=rbf,matern32", "trainer.log_dir=logs"])
    assert sorted(path.stem for path in Path().glob("*.safetensors")) == ["a-0", "a-1", "b-2", "b-3"]
    assert sorted(path.name for path in Path("logs").iterdir()) == list("0123")
    main(words)
    assert Path("a.safetensors").exists() and Path("b.safetensors").exists()
    assert [len(sweeps.read_jobs(Path(folder))) for folder in ("sweep", "sweep/earlier/1")] == [2, 4]
    main(["predict", "-m", "checkpoint=a.safetensors,b.safetensors", "data.path=runs.csv", "out=p.csv"])
    assert len(pd.read_csv("p-0.csv")) == len(pd.read_csv("p-1.csv")) == 60


def test_settings_go_with_a_sweep_over_models(in_this_process):
    with pytest.raises(SystemExit, match=r"Job 1 \(model=gp\): There is no gp setting 'trees'"):
        main([*TRAIN, "-m", "model=random_forest,gp", "model.trees=3"])
    assert em.load("y-0.safetensors").settings["trees"] == 3


def test_a_tuned_job_is_scored_by_its_nested_folds(in_this_process, capsys):
    main([*TRAIN, "-m", "tune={kernel:[rbf,matern32],trials:2}", "data.outputs=[y]", "validation.folds=5"])
    assert "Tuning chose" in capsys.readouterr().out
    assert "tuned again" in em.load("y-0.safetensors").validation["k_fold"].attrs["label"]
    assert recorded()[0].score == pytest.approx(pmae("y-0.safetensors"))


DOCUMENTED = [words for words in commands("docs/sweeps.md") if words[0] == "train"]


@pytest.mark.parametrize("command", DOCUMENTED, ids=" ".join)
def test_documented_sweeps_give_every_job_a_valid_model(command, monkeypatch):
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.plugins import Plugins
    from omegaconf import OmegaConf

    from emulators.models import make_model
    from emulators.workflows.config import typed
    from emulators.workflows.study import StudyKeys, each_emulator
    from emulators.workflows.train import _chosen_model

    checked = []

    class Ends:
        """In place of the sweeper: compose the first and the last job, and run neither."""

        def __init__(self, config, hydra_context, **_):
            self.config, self.loader = config, hydra_context.config_loader

        def sweep(self, arguments):
            words = [f"{key}={value}" for key, value in (self.config.hydra.sweeper.params or {}).items()]
            for end in (0, -1):
                own = [one_value(word, end) for word in OverridesParser.create().parse_overrides(words + arguments)]
                job = self.loader.load_sweep_config(self.config, own)
                job = OmegaConf.masked_copy(job, [key for key in job if key != "hydra"])
                studies = each_emulator(typed(job, StudyKeys)).values()
                checked.extend(make_model(*_chosen_model(study)) for study in studies)

    def one_value(override, end):
        if override.is_interval_sweep():
            return f"{override.get_key_element()}={(override.value().start, override.value().end)[end]}"
        if override.is_sweep_override():
            return f"{override.get_key_element()}={list(override.sweep_string_iterator())[end]}"
        return override.input_line

    monkeypatch.setattr(Plugins, "instantiate_sweeper", lambda _, **given: Ends(**given))
    monkeypatch.setattr("emulators.workflows.study.overridden", lambda *_: None)
    main(command)
    assert len(checked) >= 2


def test_every_sweep_config_is_documented():
    assert {f"sweep={path.stem}" for path in (ROOT / "conf/sweep").iterdir()} <= set().union(*DOCUMENTED)


@pytest.mark.parametrize(
    ("word", "group", "name", "extra"),
    [
        ("hydra/launcher=joblib", "launcher", "joblib", "joblib"),
        ("hydra/launcher=cores", "launcher", "joblib", "joblib"),
        ("hydra/launcher=slurm_gpu", "launcher", "submitit_slurm", "slurm"),
        ("sweep=optuna_net", "sweeper", "optuna", "optuna"),
    ],
)
def test_a_missing_extra_is_named(word, group, name, extra, monkeypatch):
    from hydra.core.plugins import Plugins

    Plugins.instance()
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"][group], f"{name}.yaml")
    with pytest.raises(SystemExit, match=rf"pip install 'land-emulators\[{extra}\]'"):
        main([*TRAIN, "-m", word])


def test_tensorboard_gets_what_the_csv_log_gets(monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    main([*TRAIN, "trainer=tensorboard", "validation.folds=0"])
    logged = [event.value for event in EventAccumulator("logs/y/version_0").Reload().Scalars("loss")]
    np.testing.assert_allclose(logged, pd.read_csv("logs/y/version_0/metrics.csv")["loss"], rtol=1e-6)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(SystemExit, match=r"land-emulators\[tensorboard\]"):
        main([*TRAIN, "trainer.tensorboard=true"])


def compared(*words):
    main(["compare", *words, "out=ranked"])
    table = pd.read_csv("ranked/comparison.csv")
    return [[Path(path).stem for path in group["checkpoint"]] for _, group in table.groupby("group")]


def test_compare_ranks_only_like_with_like(runs, capsys):
    for name, emulator in {
        "few_trees": fit_runs(runs, "random_forest", trees=2),
        "reordered": fit_runs(runs[::-1], "random_forest", outputs=["z", "y"], trees=30),
        "flattered": fit_runs(runs),
        "other_runs": fit_runs(make_runs(seed=5), "random_forest"),
        "one_output": fit_runs(runs, "random_forest", outputs=["z"], inputs=["a"]),
    }.items():
        emulator.save(f"all/{name}.safetensors")
    Path("all/cut.safetensors").write_bytes(Path("all/flattered.safetensors").read_bytes()[:999])
    groups = compared("all")
    assert groups[0] == ["reordered", "few_trees"] and sorted(groups[1:]) == [
        ["flattered"],
        ["one_output"],
        ["other_runs"],
    ]
    assert re.search("form 4 groups.*Not ranked:.*cut short", capsys.readouterr().out, re.DOTALL)
    for score in ("r2", "rmse"):
        assert compared("all/*.safetensors", "outputs=z", f"score={score}")[0] == [
            "reordered",
            "few_trees",
            "one_output",
        ]
    with pytest.raises(SystemExit, match="Add outputs=NAME"):
        compared("all", "score=rmse")


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_compare_chooses_by_validation_rows_and_never_by_test_rows(runs):
    rows = [em.read(make_runs(30, seed), "a:c", ["y", "z"]) for seed in (1, 2)]
    gp, forest = (fit_runs(runs, model, validation=rows[0]) for model in ("gp", "random_forest"))
    forest.validation["holdout"] = em.holdout(gp, rows[1])
    gp.validation["holdout"] = em.holdout(forest, rows[1])
    gp.save("=é, 1.safetensors")
    forest.save("forest.safetensors")
    assert compared("forest.safetensors", "=é, 1.safetensors") == [["'=é, 1", "forest"]]
    assert pd.read_csv("ranked/comparison.csv")["pmae"][0] == pytest.approx(mean_score(gp.validation["held_back"]))


def test_a_sweep_that_was_refused_is_not_the_latest(in_this_process, capsys):
    main([*TRAIN, "-m", "model=lasso", "seed=0,1"])
    with pytest.raises(SystemExit, match=r"no setting 'model\.depth'"):
        main([*TRAIN, "-m", "model=cart", "model.depth=2,3"])
    main(["compare"])
    assert "Best checkpoint: y-" in capsys.readouterr().out


def test_a_stored_sweep_opens(capsys):
    shutil.copytree(ROOT / "tests/sweeps/format-1", "sweep")
    shutil.copytree(ROOT / "tests/checkpoints", "checkpoints")
    assert compared("sweep") == [["format-1-mlp"]]
    assert "Job 1 (model=gp): It has not finished" in capsys.readouterr().out
    for text, message in (
        (json.dumps({"format": 2}), "has format 2"),
        ("{", "cut short"),
        ('{"format": 1}', "not the"),
    ):
        Path("sweep/job-1.json").write_text(text)
        with pytest.raises(SystemExit, match=message):
            compared("sweep")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compare"], "no sweep under multirun/"),
        (["compare", "nowhere"], "no sweep folder or checkpoint at nowhere"),
        (["compare", "runs.csv"], "not an emulator checkpoint"),
        (["compare", "site"], "nothing to rank in site"),
        (["compare", "score=pame"], "Did you mean 'pmae'"),
        ([*TRAIN, "hydra/launcher=submitit_local"], "submitit_local does nothing outside a sweep. Add -m"),
        ([*TRAIN, "hydra/sweeper=optuna"], "Add -m"),
        ([*TRAIN, "sweep=model"], "Did you mean 'models'"),
        ([*TRAIN, "-m", "seed=interval(0,9)"], "add hydra/sweeper=optuna"),
        ([*TRAIN, "-m", "seed=0,1", "hydra.sweep.dir=runs.csv/x"], "Cannot write in"),
        ([*TRAIN, "trainer=tensorboard", "trainer.log=false"], "cannot go with"),
    ],
)
def test_faults(words, message):
    with pytest.raises(SystemExit, match=message):
        main(words)

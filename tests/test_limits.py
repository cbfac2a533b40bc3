"""Past a limit that the manual states, the refusal comes before any fit or run, and names the way out."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.common import fit_runs, inside, make_runs
from helpers.maps import fit_maps, make_maps

import emulators as em
from emulators.cli import main

WIDE = [f"x{i}" for i in range(13)]
DATA = ["data.path=runs.csv", "data.inputs=[a,b,c]", "data.outputs=[y,z]"]
TRAIN = ["train", *DATA, "observations=observed.csv"]
CALIBRATE = ["calibrate", *DATA, "observations=observed.csv"]
OPTIMISE = ["optimise", "space=space.csv", "simulator=model.py:run", "screen=true"]
SPACE = dict.fromkeys("abc", (0, 1))


def too_late(*_, **__):
    pytest.fail("The long work began.")


@pytest.fixture
def folder(tmp_path, monkeypatch, runs, observed):
    monkeypatch.chdir(tmp_path)
    runs.assign(**dict(zip(WIDE, np.random.default_rng(1).random((13, 60)), strict=True))).to_csv("runs.csv")
    observed.to_csv("observed.csv", index=False)
    Path("space.csv").write_text("name,lower,upper,default\na,0,1,0.5\nb,0,1,0.5\n")
    Path("model.py").write_text("def run(x):\n    open('ran', 'w').close()\n    return x.sum()\n")
    for work in ("training.pipeline.Pipeline.fit_scalars", "sensitivity.estimators.Method.__call__"):
        monkeypatch.setattr(f"emulators.{work}", too_late)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*TRAIN, "analysis.candidates=3e9"], "analysis.candidates .* to 2,000,000,000"),
        ([*TRAIN, "analysis.keep=-1"], "analysis.keep .* at least 0"),
        ([*TRAIN, "analysis.next_wave=10001"], "to 10,000"),
        ([*TRAIN, "data.inputs=['x*']", "learn.inputs=['x*']"], "at most 12"),
        ([*TRAIN, "shapley.rows=5", "shapley.background=10001"], "shapley.background .* to 10,000"),
        ([*TRAIN, "shapley.rows=5", "shapley.exact_up_to=25"], "to 24"),
        ([*TRAIN, "sensitivity.methods=fast", "sensitivity.fast_samples=50"], "at least 432"),
        ([*TRAIN, "tune=1001"], "to 1,000"),
        ([*TRAIN, "model=auto", "model.candidates=[gp,mlp,mars,cart,svm,lasso]"], "up to 5"),
        ([*TRAIN, "model=deep_ensemble", "model.width=4096"], "Lower width or members"),
        ([*CALIBRATE, "starts=257"], "starts .* to 256"),
        ([*CALIBRATE, "mcmc.steps=1e8"], "mcmc.steps .* to 3,125,000"),
        (["importance", *DATA, "convergence.check=true", "tune=1001"], "to 1,000"),
        (["importance", *DATA, "convergence.check=true", "tune=3", "folds=5"], "Leave out one of the two"),
        ([*OPTIMISE, "budget=5001"], "budget .* to 5,000"),
        (["design", "space=space.csv", "n=5001"], "maximin design .* to 5,000"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
@pytest.mark.usefixtures("folder")
def test_commands(words, message):
    with pytest.raises(SystemExit) as stopped:
        main(words)
    assert re.search(message, stopped.value.code)
    assert not Path("ran").exists()


@pytest.mark.usefixtures("folder")
def test_too_large_an_importance_is_refused_before_its_convergence(monkeypatch):
    monkeypatch.setattr("emulators.sensitivity.importance.MOST_VALUES", 80)
    with pytest.raises(SystemExit, match="second_order=False"):
        main(["importance", *DATA, "convergence.outputs=[y]"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda one, seen: em.history_match(one, seen, 3e9), "to 2,000,000,000"),
        (lambda one, seen: em.sample_nroy(one, seen, 200_001), "to 200,000"),
        (lambda one, seen: em.next_wave(one, seen, 10_001), "to 10,000"),
        (lambda one, seen: em.calibrate(one, seen, starts=257), "to 256"),
        (lambda one, seen: em.mcmc(one, seen, steps=2_000_000), "fewer steps or walkers"),
        (lambda one, seen: em.monte_carlo_filter(one, seen, 10**8), "fewer samples"),
        (lambda one, _: em.sobol(one, 2**24), "fewer samples"),
        (lambda one, _: em.fast(one, 10**8), "fewer samples"),
        (lambda one, _: em.shapley(one, inside(2), inside(10_001)), "Pass a sample"),
        (lambda one, _: em.shapley(one, inside(200_000), inside(10_000)), "Use fewer of either"),
        (lambda *_: em.optimise(too_late, SPACE, 5001), "to 5,000"),
        (lambda *_: em.optimise(too_late, SPACE, observed=dict.fromkeys("pqrstuvwx", np.ones(2))), "1 to 8 objectives"),
        (lambda *_: em.failure_analysis(make_runs(20_001), [*"abc"], ["y"]), "Choose some by where="),
        (lambda *_: em.importance(em.read(make_runs(5001), [*"abc"], ["y"])), "Choose other methods"),
        (lambda *_: fit_runs(make_runs(5001), tune=True), "Use model=mlp"),
        (lambda *_: fit_maps(make_maps(5001)), "Use model=mlp"),
        (
            lambda *_: fit_runs(
                make_runs(5000).join(pd.DataFrame(np.random.default_rng(1).random((5000, 81))).add_prefix("y")),
                outputs=["y*"],
            ),
            "at most 80 outputs at a time",
        ),
    ],
)
def test_functions(call, message, emulator, observed):
    with pytest.raises(em.EmulatorError, match=message):
        call(emulator, observed)

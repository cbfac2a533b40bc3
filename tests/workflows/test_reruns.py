"""No command loses what an earlier one wrote: not by a rerun, a full disk, being killed, or running beside it."""

import io
import itertools
import json
import os
import pkgutil
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
from helpers.common import Killed, fit_runs, make_runs

import emulators as em
from emulators.cli import COMMANDS, main
from emulators.core.locks import locked
from emulators.export.checking import CheckNotRun
from emulators.report import page
from emulators.workflows.sweeps import MARKS

DATA = "data.path=runs{n}.csv data.inputs=a:c data.outputs=[y,z]"
LINES = {
    "train": f"{DATA} model=lasso checkpoint=y.safetensors",
    "evaluate": "checkpoint=y{n}.safetensors",
    "predict": "checkpoint=y{n}.safetensors data.path=runs{n}.csv",
    "collect": "files=run-{{member}}.nc design=runs{n}.csv variables=t inputs=a:c",
    "importance": f"{DATA} methods=[lasso] workers=1",
    "screen": DATA,
    "rank": "data.path=apart{n}.csv data.inputs=a:c data.outputs=y",
    "calibrate": "checkpoint=y{n}.safetensors observations=obs.csv starts=1",
    "project": "checkpoint=y{n}.safetensors observations=obs.csv starts=1",
    "constrain": "table=runs{n}.csv x=b y=z observed=0.5 observed_sd=0.1",
    "optimise": "simulator=y0.safetensors observations=obs.csv budget={budget}",
    "export": "checkpoint=y{n}.safetensors format=native",
    "compare": "runs=y{n}.safetensors out=.",
}
"""Each command, in two versions that give different results."""
WAVE = ["wave", "folder=study"]


def not_checked(*_):
    """Spares each export the compiler."""
    raise CheckNotRun("it is not the point here")


@pytest.fixture(scope="module")
def fitted():
    return [fit_runs(make_runs(20, seed, 0.02), "lasso") for seed in (0, 1)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, fitted, observed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "_picture", lambda *_: {"data": "", "width": 1})  # Drawing takes most of the time.
    monkeypatch.setattr("emulators.export.native.run", not_checked)
    observed.to_csv("obs.csv", index=False)
    fitted[0].space.to_frame().to_csv("space.csv", index=False)
    for n, emulator in enumerate(fitted):
        make_runs(20, n, 0.02).to_csv(f"runs{n}.csv", index=False)
        emulator.save(f"y{n}.safetensors")
    return tmp_path


def words(command, n):
    if command == "collect" and not Path("run-1.nc").exists():
        for member in range(1, 21):
            pd.Series([member, 2.0 * member], name="t").rename_axis("x").to_xarray().to_netcdf(f"run-{member}.nc")
    if command == "rank" and not Path("apart0.csv").exists():
        apart = pd.DataFrame([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]], columns=["a", "b", "c"])
        for version in (0, 1):
            apart.eval(f"y = a + {version} * b").to_csv(f"apart{version}.csv", index=False)
    return [command, *LINES[command].format(n=n, budget=4 + n).split()]


def files():
    """Scratch files and locks are hidden, and a log only grows."""
    found = (path for path in Path().rglob("*") if path.is_file() and path.suffix != ".log")
    return {path: path.read_bytes() for path in found if not any(part[0] == "." for part in path.parts)}


def lost(before):
    after = {(path.name, content) for path, content in files().items()}
    return [str(path) for path, content in before.items() if (path.name, content) not in after]


@contextmanager
def full_disk(room):
    """No file can grow past `room` bytes. That holds for pytest's files of captured text too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def test_every_command_is_tried_here():
    assert set(COMMANDS) == {*LINES, "demo", "inspect", "design", "wave"}


@pytest.mark.parametrize(
    "command", [pytest.param(name, marks=pytest.mark.long) if name == "optimise" else name for name in LINES]
)
def test_a_full_disk_changes_nothing_and_a_rerun_keeps_the_earlier_results(command, capsys):
    given = files()
    main(words(command, 0))
    before = files()
    assert {path.name for path in before.keys() - given.keys()} & set(MARKS.values()) <= {MARKS.get(command)}
    assert command not in MARKS or MARKS[command] in {path.name for path in before}
    with pytest.raises(SystemExit, match=r"^Cannot write"), full_disk(60):
        main(words(command, 1))
    assert files() == before and not [*Path().rglob(".unfinished-*"), *Path().rglob("*.part")]
    main(words(command, 1))
    assert "Moved the earlier" in capsys.readouterr().out
    assert lost(before) == []


@pytest.mark.parametrize(
    "format", ["torchscript", *(pytest.param(name, marks=pytest.mark.long) for name in ("pt2", "onnx"))]
)
def test_a_full_disk_stops_any_export_with_a_message(format):
    with pytest.raises(SystemExit, match=r"^Cannot write"), full_disk(2000):
        main(["export", "y0.safetensors", f"format={format}"])
    assert not Path("export").exists()


@pytest.mark.long
@pytest.mark.parametrize("room", [300, 3000, 12_000])
@pytest.mark.parametrize(
    "line",
    [
        "evaluate checkpoint=y1.safetensors",
        "predict y1.safetensors data.path=runs1.csv out=p.nc",
        f"train {DATA.format(n=1)} model=gp validation.folds=0 checkpoint=y0.safetensors out=results",
        f"train {DATA.format(n=1)} model=mlp model.steps=60 checkpoint=y0.safetensors",
        "wave folder=study step=propose n=500",
        "design space=space.csv n=500",
    ],
    ids=["evaluate", "predict", "gp", "net", "wave", "design"],
)
def test_a_disk_that_fills_part_way_gives_a_message_and_loses_nothing(line, room):
    main([*WAVE, "step=start", "space=space.csv", "observations=obs.csv"])
    before = files()
    with pytest.raises(SystemExit, match=r"^Cannot write"), full_disk(room // 2 if "p.nc" in line else room):
        main(line.split())
    assert lost(before) == []


def test_commands_in_turn_leave_each_others_default_folders_alone():
    for command in MARKS:
        before = files()
        main(words(command, 0))
        assert before.items() <= files().items(), command
    assert len(list(Path().rglob("report.html"))) == len(MARKS)


@pytest.mark.parametrize("command", [*MARKS, "train"])
def test_a_folder_with_another_commands_results_is_refused_before_any_work(command):
    other = "calibrate" if command == "constrain" else "constrain"
    Path("shared").mkdir()
    Path("shared", MARKS[other]).write_text("earlier")
    before = files()
    with pytest.raises(SystemExit, match=f"shared holds the results of {other}"):
        main([*words(command, 0), "out=shared"])
    assert files() == before


def copy(source, target):
    shutil.copytree(source, target, dirs_exist_ok=True)


def meanwhile(monkeypatch, step, other):
    """Run `other` to its end when `step`, given by its full name, is next reached."""
    usual = pkgutil.resolve_name(step)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(step, usual)
        other()
        return usual(*arguments, **options)

    monkeypatch.setattr(step, interrupted)


def test_the_results_of_another_command_that_came_meanwhile_are_set_aside_whole(monkeypatch):
    for command in ("constrain", "screen"):
        main([*words(command, 0), f"out={command}"])
    meanwhile(monkeypatch, "emulators.workflows.screen.write_results", lambda: copy("constrain", "o"))
    main([*words("screen", 0), "out=o"])
    for alone, together in (("screen", "o"), ("constrain", "o/earlier/1")):
        assert {path.name for path in Path(together).glob("*.*")} == {path.name for path in Path(alone).iterdir()}
    assert all(mark in import_module(f"emulators.workflows.{name}").FILES for name, mark in MARKS.items())


@pytest.mark.parametrize(("other", "formats"), [(0, ["native", "torchscript"]), (1, ["native"])])
def test_an_export_allows_for_one_that_came_meanwhile(other, formats, fitted, monkeypatch):
    meanwhile(
        monkeypatch, "emulators.export.checking.check", lambda: em.export_emulator(fitted[other], "o", "torchscript")
    )
    main([*words("export", 0), "out=o"])
    assert list(json.loads(Path("o/manifest.json").read_text())["exports"]) == formats
    assert Path("o/earlier/1/emulator.pt" if other else "o/emulator.pt").exists()


def test_a_design_that_came_meanwhile_is_kept(monkeypatch):
    Path("model.in").write_text("{{ a }} {{ b }} {{ c }}")
    main(["design", "space=space.csv", "n=7", "out=other"])
    meanwhile(monkeypatch, "emulators.design.run_folders.RunFolders.plan", lambda: copy("other", "o"))
    with pytest.raises(SystemExit, match="holds another design"):
        main(["design", "space=space.csv", "n=5", "template=model.in", "out=o"])
    assert len(pd.read_csv("o/design.csv")) == 7 and not Path("o/runs").exists()


def test_a_sweep_holds_its_folder_until_it_ends(monkeypatch):
    def another_sweep():
        with pytest.raises(em.EmulatorError, match="Another process"), locked(Path("o"), False, name=".sweep.lock"):
            pass
        tried.append(True)

    tried = []
    meanwhile(monkeypatch, "emulators.workflows.launch.conclude", another_sweep)
    main(["design", "-m", "space=space.csv", "n=5,6", "hydra.sweep.dir=o"])
    assert tried and not list(Path("o").glob("*.lock"))


def test_a_second_design_is_refused():
    main(["design", "space=space.csv", "n=5"])
    before = files()
    with pytest.raises(SystemExit, match="holds another design"):
        main(["design", "space=space.csv", "n=5", "seed=1"])
    assert files() == before


def test_a_study_sets_aside_tables_that_are_not_its_own_copies():
    main([*WAVE, "step=start", "space=space.csv", "observations=obs.csv"])
    main([*WAVE, "step=propose", "n=6"])
    design = pd.read_csv("study/wave-0/design.csv").assign(y=range(6), z=1.0, remark="by hand")
    design.to_csv("study/wave-0/design.csv", index=False)
    design[:2].to_csv("study/runs.csv", index=False)
    Path("report.html").write_text("Another report")
    before = {path: content for path, content in files().items() if path.suffix != ".nc"}
    main([*WAVE, "step=propose"])
    main([*WAVE, "step=record", "results=study/runs.csv"])
    main([*WAVE, "step=report", "out=report.html"])
    assert lost(before) == []
    design[2:4].to_csv("more.csv", index=False)
    main([*WAVE, "step=record", "results=more.csv"])
    assert len(pd.read_csv("study/runs.csv")) == 4 and not Path("study/earlier/2").exists()


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(lambda n: em.export_emulator(em.load(f"y{n}.safetensors"), "export", "torchscript"), id="export"),
        pytest.param(lambda n: main(words("train", n)), id="train", marks=pytest.mark.long),
        pytest.param(lambda n: main(words("constrain", n)), id="results", marks=pytest.mark.long),
    ],
)
def test_a_stop_at_any_move_loses_nothing_and_the_job_can_be_run_again(write, folder, monkeypatch):
    """Files change their names only by these two calls, so these are all the states that a kill can leave."""

    def stopping(move, left):
        def moved(source, target, **options):
            if folder in Path(target).absolute().parents and ".unfinished-" not in str(target) and next(left) == 0:
                raise Killed
            return move(source, target, **options)

        return moved

    for moves in itertools.count():
        write(0)
        before, left = files(), itertools.count(moves, -1)
        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(os, name, stopping(getattr(os, name), left))
            try:
                write(1)
                break
            except Killed:
                assert lost(before) == []
    assert moves >= 2 and lost(before) == []


KILLED_AS_IT_WRITES = """
import os, signal, sys
from emulators.cli import main

def killed(descriptor):
    os.ftruncate(descriptor, 50)
    os.kill(os.getpid(), signal.SIGKILL)

os.fsync = killed
main(sys.argv[1:])
"""


@pytest.mark.long
def test_a_training_that_is_killed_as_it_writes_leaves_the_earlier_checkpoint(fitted):
    main(words("train", 0))
    before = files()
    killed = subprocess.run([sys.executable, "-c", KILLED_AS_IT_WRITES, *words("train", 1)], check=False)
    assert killed.returncode == -signal.SIGKILL and files() == before
    main(words("train", 1))
    assert [em.load(f"{folder}/y.safetensors").data.hash for folder in ("earlier/1", ".")] == [
        emulator.data.hash for emulator in fitted
    ]

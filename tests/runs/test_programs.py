"""Simulators that are programs: their files, time limits, kills and Slurm jobs."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers.batches import SPACE, batches, rows

import emulators as em
from emulators.runs import executors
from emulators.runs.batches import Runner
from emulators.runs.program import Program
from emulators.runs.records import Records


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("It never happened.")


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(") ")[2][0] != "Z"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_time_limit_kills_all_that_a_run_started(tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "GRACE_SECONDS", 0.2)
    model = script(tmp_path / "model", "trap '' TERM; sleep 600 & echo $! $$ > pids; echo spinning up >&2; wait")
    records = Records(tmp_path)
    launcher = Program([model, "{{a}}", "{{n}}"]).prepared(SPACE, tmp_path)
    executors.Attempts(launcher, records, 2).make("run0001", rows(1)[0])
    assert records.run("run0001", None).failure == "It was stopped at the time limit of 2 s."
    assert "spinning up" in records.log("run0001").read_text()
    pids = (records.workplace("run0001") / "pids").read_text().split()
    until(lambda: not any(map(is_running, pids)))


def test_a_program_gets_its_values_in_files_and_arguments_and_no_shell_sees_them(tmp_path):
    space = em.Space({"a": (0, 10), "$(touch x)": (0, 3), "k": (0, 5)})
    template = tmp_path / "my model"
    body = 'read a; [ $a = 2.5 ] && { echo "bad luck" >&2; exit 3; }; [ $a = 3.5 ] && exit\n'
    script(template / "model", body + 'echo "$2" > seen; printf "a,b,env\\n$a,$1,$EXTRA\\n" > out.csv')
    (template / "input").write_text("{{ a }}\n")
    (template / "p.nml").write_text("&p k = 1.0 /\n")
    program = Program(
        "./model '{{ $(touch x) }}' '$HOME; *'",
        template=template,
        namelist=template / "p.nml",
        stdin="input",
        output="*.csv",
        env={"EXTRA": 7},
    )
    x = np.array([[0.1 + 0.2, 1e-7, 4], [2.5, 1, 1], [3.5, 1, 1]])
    good, crashed, silent = batches(program, x, space=space, folder=tmp_path / "study")
    assert {name: float(one) for name, one in good.output.items()} == pytest.approx({"a": 0.3, "b": 1e-7, "env": 7})
    own = tmp_path / "study" / "runs" / "run0001"
    assert (own / "seen").read_text() == "$HOME; *\n" and (own / "p.nml").read_text() == "&p k = 4.0 /\n"
    assert not list(tmp_path.rglob("x"))
    assert crashed.failure == "It exited with status 3. Its log ends: bad luck"
    assert silent.failure == "It wrote no *.csv."
    (template / "input").write_text("{{ a * 2 }}\n")
    with pytest.raises(em.EmulatorError, match="differs: the file input"):
        batches(program, space=space, folder=tmp_path / "study")


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        (["sh", "-c", "echo {{a}} {{n}}"], {}, "text for a shell"),
        (["env", "bash", "-lc", "echo {{a}} {{n}}"], {}, "text for a shell"),
        ("echo {{ a }} {{ n }} > out", {}, "no shell reads it"),
        (["echo", "{{a}}"], {}, "no place for n"),
        (["echo", "{{aa}}", "{{n}}"], {}, "Did you mean 'a'"),
        (["echo", "{{a:zz}}", "{{n}}"], {}, "not a format"),
        (["no-such-model", "{{a}}", "{{n}}"], {}, "no program no-such-model"),
        (["echo", "{{a}}", "{{n}}"], {"output": "../out.csv"}, "own folder"),
        (["echo", "{{a}}", "{{n}}"], {"output": "."}, "names no file"),
        (["echo", "{{a}}", "{{n}}"], {"template": __file__ + "x"}, "no template"),
        ([], {}, "empty"),
    ],
)
def test_a_faulty_program_is_refused_before_any_run(tmp_path, command, options, words):
    with pytest.raises(em.EmulatorError, match=words):
        batches(Program(command, **options), rows(1), folder=tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_an_old_output_in_the_template_is_refused(tmp_path):
    (tmp_path / "out.csv").write_text("y\n1\n")
    with pytest.raises(em.EmulatorError, match="could pass for a run's output"):
        batches(Program(["echo", "{{a}}", "{{n}}"], template=tmp_path / "out.csv", output="out.csv"), rows(1))


STUDY = """
import sys, numpy as np, emulators as em
from emulators.runs.batches import Runner
space = em.Space({"a": (0, 10), "n": {"lower": 0, "upper": 3, "scale": "switch"}})
with Runner(em.Program([sys.argv[1], "{{a:d}}", "{{n}}"]), space, folder=sys.argv[2], workers=2) as runner:
    runner.run(lambda: np.array([[a, 1] for a in range(1, 6)]))
"""


def test_a_killed_study_resumes_and_repeats_only_the_run_that_died_with_it(tmp_path):
    started, gate = tmp_path / "started", tmp_path / "gate"
    waits = f"[ $1 -gt 1 ] && until [ -e '{gate}' ]; do sleep 0.05; done"
    model = script(tmp_path / "model", f"echo $1 $$ $PPID >> '{started}'; touch half; {waits}; echo y = $1")
    study = subprocess.Popen([sys.executable, "-c", STUDY, model, tmp_path / "study"])
    try:
        until(lambda: started.exists() and len(started.read_text().splitlines()) == 3)
        study.kill()
        study.wait()
        # Run 2 lives on. Run 3 is lost with its worker, as in a reboot.
        group = next(int(line.split()[2]) for line in started.read_text().splitlines() if line.startswith("3"))
        os.kill(os.getsid(group), signal.SIGKILL)
        os.killpg(group, signal.SIGKILL)
        with Runner(Program([model, "{{a:d}}", "{{n}}"]), SPACE, folder=tmp_path / "study", workers=2) as runner:
            # The gate opens only once the new study is at work, with run 2 still in flight.
            opener = f"until [ $(wc -l < '{started}') -gt 3 ]; do sleep 0.05; done; touch '{gate}'"
            with subprocess.Popen(["sh", "-c", opener]):
                runs = runner.run(None)
    finally:
        gate.touch()
        study.kill()
    assert [float(run.output["y"]) for run in runs] == [1, 2, 3, 4, 5]
    assert sorted(line[0] for line in started.read_text().splitlines()) == list("123345")
    assert (tmp_path / "study" / "earlier" / "run0003-1" / "run0003" / "half").exists()


def test_submitit_makes_each_run_a_job(tmp_path):
    model = script(tmp_path / "model", '[ "$1" = 2 ] && exit 1; echo "$1" "$SUBMITIT_LOCAL_JOB_ID"')
    program = Program([model, "{{a}}", "{{n}}"], variables=["y", "job"])
    good, bad = batches(program, rows(1, 2), folder=tmp_path / "study", slurm={"cluster": "local"}, time_limit=60)
    assert float(good.output["y"]) == 1 and float(good.output["job"]) > 0
    assert bad.failure == "It exited with status 1."


def test_a_resumed_study_waits_for_its_slurm_jobs(tmp_path, monkeypatch):
    """Slurm is a mock, which takes three jobs and then refuses one. No job ever starts."""
    submitit = pytest.importorskip("submitit")
    tools, sent = tmp_path / "bin", tmp_path / "sent"
    count = f"n=$(cat '{sent}' 2>/dev/null | wc -l)"
    script(tools / "srun", "exit 1")
    script(tools / "sbatch", f"{count}; echo $1 >> '{sent}'; [ $n = 3 ] && exit 1; echo Submitted batch job 10$n")
    states = ["100|TIMEOUT|n", "101|OUT_OF_MEMORY|n", "102|NODE_FAIL|n", "104|CANCELLED by 1|n", "105|FAILED|n"]
    script(tools / "sacct", "\n".join(f"echo '{line}'" for line in ["JobID|State|NodeList", *states]))
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(submitit.SlurmJob, "watcher", type(submitit.SlurmJob.watcher)(delay_s=0))
    options = {"folder": tmp_path / "study", "slurm": {"partition": "short", "mem_gb": 4}, "time_limit": 600}
    with pytest.raises(em.EmulatorError, match="Slurm did not take the job for run0004"):
        batches(np.sum, rows(1, 2, 3, 4), **options)
    with pytest.raises(em.EmulatorError, match=r"lost with its job: run000[34], run000[34]"):
        batches(np.sum, None, **options)
    assert len(sent.read_text().splitlines()) == 6
    header = next((tmp_path / "study" / "jobs").glob("100_submission.sh")).read_text()
    assert all(line in header for line in ("--partition=short", "--mem=4GB", "--time=15"))
    failures = [Records(tmp_path / "study").run(f"run000{i}", None) for i in (1, 2, 3)]
    assert [run and run.failure for run in failures] == ["Its job ran out of time.", "Its job ran out of memory.", None]

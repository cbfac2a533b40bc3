"""Running functions and programs: in parallel, with limits, on Slurm, and after a kill."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import emulators as em
from emulators.running import attempts
from emulators.running.program import Program
from emulators.running.recording import record_runs
from emulators.running.records import Records
from emulators.running.runs import Runner, Waiting

SPACE = em.Space({"a": (0, 10), "n": {"lower": 0, "upper": 3, "scale": "switch"}})


def rows(*values):
    return np.array([[a, 1] for a in values], dtype=float)


def batches(simulator, *each, space=SPACE, **options):
    with Runner(simulator, space, **options) as runner:
        return [run for x in each for run in runner.run(lambda x=x: x)]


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


def fragile(x):
    if x[0] == 1:
        raise ZeroDivisionError("no soil")
    if x[0] == 5:
        sys.exit(2)
    return {2: np.nan, 3: np.inf, 4: None, 6: "high"}.get(x[0], x.sum())


def test_each_kind_of_failure_is_recorded_with_its_reason(tmp_path):
    runs = batches(fragile, rows(*range(7)), folder=tmp_path)
    reasons = ["", "ZeroDivisionError", "only missing", "infinite", "nothing", "SystemExit", "not numbers"]
    assert all(reason in run.failure for reason, run in zip(reasons, runs, strict=True))
    assert [run.output is None for run in runs] == [False] + 6 * [True]
    assert "Traceback" in (tmp_path / "logs" / "run0002.log").read_text()
    assert [run.failure for run in batches(fragile, None, folder=tmp_path)] == [run.failure for run in runs]


def test_a_function_that_reuses_its_arrays_spoils_no_run():
    buffer = np.zeros(2)

    def careless(x):
        buffer[:], x[:] = x, -1
        return buffer

    runs = batches(careless, np.array([[1, 0.6], [2, 2.4]]))
    assert (
        [run.x.tolist() for run in runs] == [run.output["output"].values.tolist() for run in runs] == [[1, 1], [2, 2]]
    )


def test_a_vectorised_function_is_called_once_and_blames_only_the_guilty_row():
    calls = []

    def many(x):
        calls.append(len(x))
        assert (x[:, 0] != 7).all()
        return {"y": 2 * x[:, 0], "series": x}

    runs = batches(many, rows(1, 2, 3), rows(7, 8), vectorised=True)
    assert calls == [3, 2, 1, 1]
    assert [run.output and float(run.output["y"]) for run in runs] == [2, 4, 6, None, 16]


def test_labelled_outputs_come_back_from_a_folder_as_they_went_in(tmp_path):
    times = xr.date_range("2001-02-30", periods=3, freq="30D", calendar="360_day", use_cftime=True)

    def field(x):
        onset = xr.DataArray(x[0], attrs={"units": "days since 2000-01-01", "odd": {"a": None}})
        values = xr.DataArray(np.full((3, 2), x[0]), {"time": times, "site": ["NA", "é"]}, attrs={"units": "mm"})
        return xr.Dataset({"et": values, "onset": onset})

    (first,), (again,) = (batches(field, rows(2), folder=tmp_path) for _ in range(2))
    xr.testing.assert_equal(first.output, again.output)
    assert again.output["et"].attrs["units"] == "mm" and float(again.output["onset"]) == 2


def test_a_folder_replays_without_running_or_proposing(tmp_path):
    calls = []

    def counted(x):
        calls.append(x[0])
        if calls == [1, 2, 3]:
            raise KeyboardInterrupt
        return x[0]

    with pytest.raises(KeyboardInterrupt):
        batches(counted, rows(1), rows(2, 3, 4), folder=tmp_path)
    runs = batches(counted, None, None, rows(5), folder=tmp_path)
    assert calls == [1, 2, 3, 3, 4, 5] and [float(run.output["output"]) for run in runs] == [1, 2, 3, 4, 5]


def test_other_settings_are_refused_by_name(tmp_path):
    settings = {"seed": 0, "observed": xr.DataArray([1.0, np.nan])}
    batches(fragile, rows(0), rows(7), folder=tmp_path, settings=settings)
    before = (tmp_path / "settings.json").read_bytes()
    for change, words in (
        ({"settings": settings | {"seed": 1}}, "seed was 0, and is now 1"),
        ({"settings": settings | {"observed": xr.DataArray([1.0, 2])}}, "settings: observed"),
        ({"space": em.Space({"a": (0, 9), "n": (0, 3)})}, "space.a.upper was 10.0, and is now 9.0"),
        ({"space": SPACE.select(["n", "a"])}, "the order of space"),
    ):
        with pytest.raises(em.EmulatorError, match=words):
            batches(fragile, **{"folder": tmp_path, "settings": settings} | change)
    with pytest.raises(em.EmulatorError, match="simulator was fragile"):
        batches(np.sum, folder=tmp_path, settings=settings)
    assert (tmp_path / "settings.json").read_bytes() == before


def test_an_edited_function_is_refused_until_the_user_vouches_for_it(tmp_path):
    batches(lambda x: x[0], rows(1), folder=tmp_path)
    assert len(batches(lambda x: x[0], None, folder=tmp_path)) == 1
    edited, path = partial(batches, lambda x: x[0] + 0, None, folder=tmp_path), tmp_path / "settings.json"
    with pytest.raises(em.EmulatorError, match='delete the line "code of the simulator"'):
        edited()
    path.write_text("".join(line for line in path.open() if "code of the" not in line))
    assert float(edited()[0].output["output"]) == 1


def test_observations_may_be_mended_after_the_first_design(tmp_path):
    batches(fragile, rows(0), folder=tmp_path, settings={"observed": [1]})
    assert len(batches(fragile, None, rows(7), folder=tmp_path, settings={"observed": [2]})) == 2
    with pytest.raises(em.EmulatorError, match="observed"):
        batches(fragile, folder=tmp_path, settings={"observed": [1]})


def test_when_every_run_fails_the_study_stops_and_may_start_afresh(tmp_path):
    with pytest.raises(em.EmulatorError, match=r"All 5 runs have failed.*no soil.*run0001.log"):
        batches(fragile, rows(1, 1, 1, 1, 1), folder=tmp_path)
    assert float(batches(np.sum, rows(1), folder=tmp_path)[0].output["output"]) == 2
    assert (tmp_path / "earlier" / "failed-1" / "logs" / "run0001.log").exists()


def test_failed_runs_are_made_again_only_when_asked(tmp_path):
    broken = [True]

    def flaky(x):
        return None if broken and x[0] else 1.0

    batches(flaky, rows(0, 1), folder=tmp_path)
    broken.clear()
    assert batches(flaky, None, folder=tmp_path)[1].failure
    assert not batches(flaky, None, folder=tmp_path, retry=True)[1].failure


def test_a_second_study_in_one_folder_is_refused(tmp_path):
    with Runner(np.sum, SPACE, folder=tmp_path), pytest.raises(em.EmulatorError, match="Another process"):
        batches(np.sum, rows(1), folder=tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workers": 0}, "workers must be"),
        ({"time_limit": "1h"}, "in seconds"),
        ({"worker": 2}, "Did you mean 'workers'"),
        ({"slurm": {}, "folder": None}, "needs a folder"),
        ({"slurm": {"cluster": "local"}}, "needs a length"),
        ({"slurm": {"cluster": "local", "timeout_min": 1, "partitio": "x"}}, "partitio"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, words):
    with pytest.raises(em.EmulatorError, match=words):
        batches(np.sum, rows(1), **{"folder": tmp_path} | options)


def test_functions_run_side_by_side_and_survive_a_crash(tmp_path):
    def meeting(x):
        """Neither of the first two can end unless the other has begun."""
        print("hello from", x[0])
        if x[0] == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        (tmp_path / f"began-{x[0]}").touch()
        while len(list(tmp_path.glob("began-*"))) < 2:
            time.sleep(0.01)
        return x[0]

    runs = batches(meeting, rows(1, 2, 3), rows(4), workers=2, time_limit=120, folder=tmp_path / "study")
    assert [run.output and float(run.output["output"]) for run in runs] == [1, 2, None, 4]
    assert "signal 9" in runs[2].failure
    assert (tmp_path / "study" / "logs" / "run0002.log").read_text() == "hello from 2.0\n"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_time_limit_kills_all_that_a_run_started(tmp_path, monkeypatch):
    monkeypatch.setattr(attempts, "GRACE_SECONDS", 0.2)
    model = script(tmp_path / "model", "trap '' TERM; sleep 600 & echo $! $$ > pids; echo spinning up >&2; wait")
    records = Records(tmp_path)
    launcher = Program([model, "{{a}}", "{{n}}"]).prepared(SPACE, tmp_path)
    attempts.Attempts(launcher, records, 2).make("run0001", rows(1)[0])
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
    with pytest.raises(em.EmulatorError, match="code of the simulator"):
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
from emulators.running.runs import Runner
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


def proposed(folder, *each):
    with pytest.raises(Waiting) as waiting:
        batches(None, *each, folder=folder)
    return waiting.value.table


def test_runs_by_files_wait_for_their_results(tmp_path):
    table = proposed(tmp_path, rows(1, 2, 3, 4))
    results = table.assign(y=[10, 20, np.nan, 40])
    with pytest.raises(em.EmulatorError, match="Name the folder"):
        record_runs([], results)
    assert record_runs(tmp_path, results[2::-1]) == (3, 0, 0, 1, 1)
    assert proposed(tmp_path, None)["member"].tolist() == ["run0004"]
    for faulty, words in (
        (results.assign(y=[11, 20, np.nan, 40]), "conflict.*run0001"),
        (results.assign(a=[2, 1, 3, 4]), "not those of the design"),
        (results.assign(member=["run0001", "run0002", "run0003", "run004"]), "Did you mean 'run0004'"),
        (results.drop(columns="member"), "names each run"),
        (pd.concat([results, results[3:].assign(y=41)]), "run0004.*more than one|more than one.*run0004"),
    ):
        with pytest.raises(em.EmulatorError, match=words):
            record_runs(tmp_path, faulty)
    assert record_runs(tmp_path, results.assign(y=[10.000001, np.nan, 30, 40])) == (2, 2, 0, 0, 0)
    assert record_runs(tmp_path, results[:1].assign(y=11), replace=True).replaced == 1
    assert [float(run.output["y"]) for run in batches(None, None, folder=tmp_path)] == [11, 20, 30, 40]


def test_series_are_recorded_from_long_tables_netcdf_or_a_file_for_each_run(tmp_path):
    folder = tmp_path / "study"
    proposed(folder, rows(1, 2, 3, 4))
    long = pd.DataFrame({"member": "run0001", "year": [2002, 2001], "et": [2.0, 1.0]})
    cube = xr.Dataset({"et": (("year", "member"), [[3.0], [4.0]])}, {"year": [2001, 2002], "member": ["run0002"]})
    cube.to_netcdf(tmp_path / "all.nc")
    (tmp_path / "run0003").mkdir()
    (tmp_path / "run0003" / "out.csv").write_text("year,et\n2001,5\n2002,6\n")
    record_runs(folder, [long, tmp_path / "all.nc", tmp_path / "run0003" / "out.csv"], failed=["run0004"])
    runs = batches(None, None, folder=folder)
    assert [run.output and run.output["et"].values.tolist() for run in runs] == [[1, 2], [3, 4], [5, 6], None]
    assert all(run.output["year"].values.tolist() == [2001, 2002] for run in runs[:3])


def test_a_table_of_results_may_be_named_after_a_run(tmp_path):
    table = proposed(tmp_path / "study", rows(1, 2, 3)).assign(loss=[4, 5, 6])
    table[:2].to_csv(tmp_path / "from run0001.csv", index=False)
    table[2:].to_csv(tmp_path / "run0003-run0003.csv", index=False)
    record_runs(tmp_path / "study", list(tmp_path.glob("*.csv")))
    runs = batches(None, None, folder=tmp_path / "study")
    assert [run.output.to_dataarray().item() for run in runs] == [4, 5, 6]


def test_a_stored_folder_of_format_1_opens_unchanged(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "optimisations" / "format-1", tmp_path / "study")
    first, failed, later = batches(None, None, None, folder=folder, settings={"observed": xr.DataArray([1.0, np.nan])})
    assert first.output["et"].sel(time="2001-02").item() == 2 and later.x.tolist() == [3, 1]
    assert failed.failure == "It was reported as failed."
    (folder / "settings.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(em.EmulatorError, match="has format 2"):
        batches(None, folder=folder)


def test_names_that_netcdf_refuses_are_recorded_and_read_back(tmp_path):
    def simulate(x):
        return {"ET (mm/day)": [x[0], 2], "% cover ": pd.Series([3.0], pd.Index([1.5], name="z/m"))}

    made, replayed = (batches(simulate, rows(1), folder=tmp_path)[0] for _ in range(2))
    assert replayed.output["ET (mm/day)"].values.tolist() == [1, 2]
    xr.testing.assert_equal(made.output, replayed.output)


@pytest.mark.parametrize("make", [lambda c: lambda x: x[0] - c, lambda c: lambda x, site=c: x[0] - site])
def test_a_function_made_for_another_constant_cannot_take_over_a_folder(tmp_path, make):
    for _ in range(2):
        assert batches(make(2), rows(5), folder=tmp_path)[0].output["output"] == 3
    with pytest.raises(em.EmulatorError, match="code of the simulator"):
        batches(make(3), rows(5), folder=tmp_path)


def test_a_function_that_counts_its_calls_resumes(tmp_path):
    calls = 0

    def simulate(x):
        nonlocal calls
        calls += 1
        return x[0]

    batches(simulate, rows(1), folder=tmp_path)
    batches(simulate, rows(1), rows(2), folder=tmp_path)
    assert calls == 2


def test_a_function_with_an_argument_for_each_parameter_is_told_to_take_an_array():
    with pytest.raises(em.EmulatorError, match="must take one array"):
        batches(lambda a, n: a + n, rows(*range(5)))


def test_earlier_attempts_each_get_a_folder_of_their_own(tmp_path):
    records = Records(tmp_path)
    for text in ("first", "second"):
        records.note("run0001", text)
        records.withdraw("run0001")
    assert [(tmp_path / f"earlier/run0001-{i}/run0001.log").read_text() for i in (1, 2)] == ["first", "second"]

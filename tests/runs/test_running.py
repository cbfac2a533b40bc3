"""Running functions, alone, in parallel or by hand, and the folder that records their runs."""

import json
import os
import shutil
import signal
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.batches import SPACE, batches, rows
from helpers.common import ROOT

import emulators as em
from emulators.runs.batches import Runner, Waiting
from emulators.runs.by_hand import record_runs
from emulators.runs.records import Records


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
    edited = partial(batches, lambda x: x[0] + 0, None, folder=tmp_path)
    with pytest.raises(em.EmulatorError, match=r"code of the simulator.*another folder.*accept_changes=True"):
        edited()
    with pytest.warns(em.EmulatorWarning, match="are kept, although the simulator has changed"):
        edited(accept_changes=True)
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
    assert "run0001 failed." in (tmp_path / "earlier" / "failed-1" / "logs" / "run0001.log").read_text()


def test_failed_runs_are_made_again_only_when_asked(tmp_path):
    broken = tmp_path / "the disk is full"
    broken.touch()

    def flaky(x):
        return None if broken.exists() and x[0] else 1.0

    batches(flaky, rows(0, 1), folder=tmp_path)
    broken.unlink()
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
    folder = shutil.copytree(ROOT / "tests" / "optimisations" / "format-1", tmp_path / "study")
    first, failed, later = batches(None, None, None, folder=folder, settings={"observed": xr.DataArray([1.0, np.nan])})
    assert first.output["et"].sel(time="2001-02").item() == 2 and later.x.tolist() == [3, 1]
    assert failed.failure == "It was reported as failed."
    (folder / "settings.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(em.EmulatorError, match="has format 3"):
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

"""A study folder survives the mistakes that people make, and does not make its own."""

import numpy as np
import pandas as pd
import pytest
from helpers.common import fit_runs, make_runs

import emulators as em
from emulators.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")

SPACE = {"a": (0, 1), "k": {"lower": 1e-2, "upper": 1e2, "scale": "log"}}


def start(folder, name="y", **options):
    return em.Study.start(folder, SPACE, {"name": [name], "value": [0.1], "sd": [0.001]}, **options)


def simulate(design):
    return design.assign(y=design.k * (1 + design.a))


def old_runs(n=20):
    return simulate(em.make_design(SPACE, n)).assign(member=[f"old{i}" for i in range(n)])


def test_later_waves_do_not_make_earlier_runs_look_blown_up(tmp_path):
    study = start(tmp_path, transforms={"y": "log"})
    for n in (20, 40, 40):
        results = simulate(study.propose(n))
        results.loc[0, "y"] = 1e12
        study.record(results)
        status = study.match()
    assert status["failed"].to_numpy().tolist() == [1, 1, 1] and len(study.emulator().data) == 97


def test_a_bad_import_is_refused_or_can_be_corrected(tmp_path):
    study, runs = start(tmp_path), old_runs()
    with pytest.raises(em.DataError, match="log scale"):
        study.import_runs(runs.assign(k=0.0))
    study.import_runs(runs.assign(k=runs.k * 1e7))
    study.import_runs(runs, replace=True)
    np.testing.assert_array_equal(study.runs()["k"], runs.k)


def test_a_design_is_imported_with_its_results_even_after_a_proposal(tmp_path):
    study, runs = start(tmp_path), old_runs()
    study.propose(5)
    assert study.import_runs([runs[["member", "a", "k"]], runs[["member", "y"]][:15]]).new == 15
    assert study.match()["recorded"].to_numpy().tolist() == [15]


def test_the_runs_move_to_another_folder(tmp_path):
    study = start(tmp_path / "one")
    simulate(study.propose(12))[:10].to_csv(tmp_path / "results.csv", index=False)
    main(["wave", "step=record", f"folder={tmp_path / 'one'}", f"results={tmp_path / 'results.csv'}"])
    assert start(tmp_path / "two").import_runs(tmp_path / "one" / "runs.csv").new == 10


def test_a_rerun_replaces_a_fill_value(tmp_path):
    study = start(tmp_path)
    results = simulate(study.propose(12))
    assert study.record(results.assign(y=results.y.mask(results.index == 0, -9999))).without_output == 1
    assert study.record(results).without_output == 0


def test_a_mistyped_observation_is_named_and_can_be_mended(tmp_path):
    results = simulate(start(tmp_path, "Npp", outputs=["other"]).propose(12)).assign(other=1.0)
    with pytest.raises(em.DataError, match=r"has '(npp|NPP)'"):
        em.Study(tmp_path).record(results.assign(npp=1.0, NPP=2.0))
    study = start(tmp_path, replace=True)
    study.record(results)
    assert list(study.runs()) == ["member", "a", "k", "y"]


def test_results_in_another_case_keep_the_studys_names(tmp_path):
    study = start(tmp_path, "Y")
    study.record(simulate(study.propose(12)))
    assert list(study.runs()) == ["member", "a", "k", "Y"]


def test_a_discarded_designs_folders_are_moved_aside(tmp_path):
    (tmp_path / "case.txt").write_text("{{ a }} {{ k }}")
    study = start(tmp_path / "study")
    old = study.propose(6)
    study.write_runs(tmp_path / "case.txt")
    study.propose(4, replace=True)
    study.write_runs(tmp_path / "case.txt")
    assert [len(list(study.folder.glob(f"wave-0/{name}/w0*"))) for name in ("runs", "discarded-*")] == [4, 6]
    with pytest.raises(em.DataError, match="was replaced"):
        study.record(simulate(old))


def test_the_next_wave_takes_a_failure_analysis_in_any_order(observed):
    runs = make_runs(200)
    runs.loc[runs.b > 0.7, ["y", "z"]] = np.nan
    analysis = em.failure_analysis(runs, ["c", "a", "b"], ["y", "z"])
    loose = pd.DataFrame(observed).assign(sd=10)
    assert 0.6 < em.next_wave(fit_runs(runs), loose, 30, failures=analysis)["b"].max() < 0.73


@pytest.mark.parametrize("content", ["", "\r\n", "member,y\n"])
def test_an_empty_result_file_is_a_failed_run(tmp_path, content):
    study = start(tmp_path / "study")
    results = simulate(study.propose(4))
    paths = [tmp_path / f"{member}_out.csv" for member in results.member]
    for row, path in enumerate(paths):
        results[row : row + 1].to_csv(path, index=False)
    paths[1].write_text(content)
    with pytest.warns(em.EmulatorWarning, match=f"empty file for {results.member[1]},"):
        assert study.record(paths) == (4, 0, 0, 0, 1)
    assert study.record(results).without_output == 0
    assert study.record(paths).without_output == 0
    (stray := tmp_path / "out.csv").write_text(content)
    with pytest.warns(em.EmulatorWarning, match=r"Passed over 1 empty file .*out\.csv"):
        assert study.record([stray, paths[0]]).unchanged == 1
    with pytest.raises(em.DataError, match="is empty"):
        study.record(stray)

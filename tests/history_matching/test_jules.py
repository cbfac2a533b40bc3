"""The main job on McNeall, Robertson and Wiltshire's JULES ensemble, against their published figures."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers.common import ROOT
from helpers.reference import dense_implausibility

import emulators as em

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")

FOUR = ["npp", "nbp", "cSoil", "cVeg"]
PUBLISHED_PMAE = {
    "npp": 3.84, "nbp": 4.93, "cSoil": 3.61, "cVeg": 4.45, "lai": 5.88, "rh": 3.91, "fLuc": 3.05, "fHarvest": 3.88,
    "treeFrac": 6.10, "baresoilFrac": 6.46, "shrubFrac": 8.25, "c3PftFrac": 6.60, "c4PftFrac": 6.59,
}  # fmt: skip


@pytest.fixture(scope="module")
def folder(real_data):
    return real_data / "jules"


def read(folder, outputs, where="level1a == 1"):
    return em.read(folder / "ensemble.csv", outputs=outputs, space=folder / "parameters.csv", where=where)


@pytest.fixture(scope="module")
def jules(folder):
    return em.fit(read(folder, FOUR), "gp")


def test_five_fold_accuracy_and_coverage(jules):
    scores = em.k_fold(jules, 5, shuffle=False)
    assert (scores["runs"] == 751).all()
    assert scores["pmae"].mean() <= 4.2
    assert ((scores["coverage"] >= 0.91) & (scores["coverage"] <= 0.98)).all()


@pytest.mark.parametrize("model", ["gp", "kriging"])
def test_leave_one_out_and_limits_against_the_paper(folder, model):
    emulator = em.fit(read(folder, list(PUBLISHED_PMAE)), model)
    assert (emulator.validation["leave_one_out"]["pmae"] <= np.array(list(PUBLISHED_PMAE.values())) + 0.3).all()
    assert 0.09 <= em.within_limits(emulator, folder / "limits.csv", 100_000)["within_fraction"] <= 0.15


def test_implausibility_and_verdicts_match_the_dense_reference(jules, folder):
    observations = em.Observations.read(folder / "observations.csv")
    rows = np.random.default_rng(0).uniform(jules.space.lower, jules.space.upper, (60_000, 32))
    exact = np.concatenate([dense_implausibility(jules, observations, part) for part in np.split(rows, 6)]).max(axis=1)
    np.testing.assert_allclose(em.implausibility(jules, observations, rows), exact, rtol=0, atol=1e-3)
    np.testing.assert_array_equal(em.history_match(jules, observations, rows, cutoff=3)["nroy"], exact <= 3)


def test_checks_drop_the_failed_and_blown_up_runs_and_no_good_one(folder):
    with pytest.warns(em.EmulatorWarning):
        left_out = read(folder, "npp:c4PftFrac_anom", where=None).left_out.groupby("reason")["member"].agg(set)
    assert len(left_out["failed, with no output"]) == 24
    assert left_out["blown up"] == {"P0529", "P0576", "P0638", "P0730", "P0747", "P0798"}
    assert not read(folder, "npp:c4PftFrac_anom").findings


def test_unfiltered_file_gives_good_emulators(folder):
    with pytest.warns(em.EmulatorWarning, match="P0576"):
        data = em.read(folder / "ensemble.csv", "alpha_io:l_vg_soil", FOUR)
    scores = em.fit(data).validation["leave_one_out"]
    assert len(data) == 874
    assert (scores["pmae"] < 5.2).all() and (scores["r2"] > 0.7).all() and (scores["coverage"] > 0.91).all()


def test_example_builds_the_tables_from_the_authors_files(folder, tmp_path):
    if not (folder / "raw").is_dir():
        pytest.skip("the authors' own files are absent from jules/raw")
    subprocess.run([sys.executable, ROOT / "examples/jules/build.py", folder / "raw", tmp_path], check=True)
    for name in ("ensemble.csv", "parameters.csv", "limits.csv", "observations.csv"):
        pd.testing.assert_frame_equal(
            pd.read_csv(tmp_path / "jules" / name), pd.read_csv(folder / name), check_dtype=False, rtol=1e-7
        )


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's record of peak memory")
def test_a_million_candidates_stay_under_the_memory_limit(jules, folder, tmp_path):
    jules.save(tmp_path / "jules.safetensors")
    script = (
        "import sys, emulators as em; em.history_match(em.load(sys.argv[1], 'cpu'), sys.argv[2], 1_000_000);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    command = [sys.executable, "-c", script, tmp_path / "jules.safetensors", folder / "observations.csv"]
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) * 1024 < 1.5e9

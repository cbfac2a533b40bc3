"""A study folder's rule, and the fields that it takes. All data here are synthetic."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import ROOT, contents
from helpers.maps import LAT, LON, SEA, observed_map, true_maps

import emulators as em
from emulators.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Another wave", "ignore:The emulator extrapolates")

SPACE, TRUTH = dict.fromkeys("abc", (0, 1)), torch.tensor([[0.4, 0.6, 0.5]], dtype=torch.float64)
TOTAL = {"name": ["total"], "value": [1.0], "sd": [0.1]}


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr("emulators.history_matching.waves.wave.POINTS", 600)
    monkeypatch.setattr("emulators.history_matching.nroy_sampling.LEAST_POPULATION", 1000)


def simulate(design):
    heat = xr.DataArray(true_maps(design[list("abc")].to_numpy()), {"lat": LAT, "lon": LON}, ("member", "lat", "lon"))
    runs = xr.Dataset({"heat": heat.where(~SEA), "total": ("member", (design["a"] + design["b"]).to_numpy())})
    return runs.assign_coords(member=design["member"].to_numpy(str))


def observed(sd=0.3):
    return em.Observations.read([observed_map(), TOTAL], sd=sd)


def test_148_honest_observations_keep_the_truth_over_three_waves(tmp_path):
    names, random = [f"y{i}" for i in range(148)], np.random.default_rng(0)
    study = em.Study.start(
        tmp_path, {"a": (0, 1)}, {"name": names, "value": random.normal(0.5, 0.1, 148), "sd": [0.1] * 148}
    )
    for _ in range(3):
        design = study.propose(12)
        study.record(pd.DataFrame(dict.fromkeys(names, design["a"])).assign(member=design["member"]))
        status = study.match()
    assert study.region().contains(torch.tensor([[0.5], [0.4]], dtype=torch.float64)).tolist() == [True, False]
    assert (status["truth_kept"].diff("wave") < 0).all() and 0.95 < status["truth_kept"][-1] < 0.99
    assert status.attrs["confidence"] == 0.95 and "widening" not in status


def test_a_fixed_cutoff_is_the_papers_rule_and_a_study_keeps_its_rule(tmp_path):
    study = em.Study.start(tmp_path, SPACE, TOTAL, cutoff=2.5, model="kriging")
    study.record(simulate(study.propose(20))[["total"]])
    study.match()
    rows = np.random.default_rng(0).random((2000, 3))
    expected = em.implausibility(study.emulator(), TOTAL, rows, cutoff=2.5) <= 2.5
    np.testing.assert_array_equal(study.region().contains(torch.tensor(rows)), expected)
    status = em.Study.start(tmp_path, SPACE, TOTAL).status()
    assert status["matched"].all() and status.attrs["cutoff"] == 2.5
    assert status["truth_kept"].item() == pytest.approx(0.9876, abs=0.003)
    with pytest.raises(em.EmulatorError, match=r"other cutoff.*replace=true"):
        em.Study.start(tmp_path, SPACE, TOTAL, confidence=0.9)
    assert not em.Study.start(tmp_path, SPACE, TOTAL, confidence=0.9, replace=True).status()["matched"].any()


def test_a_study_of_fields(tmp_path):
    study = em.Study.start(tmp_path / "study", SPACE, observed())
    for _ in range(2):
        results = simulate(study.propose(24)).copy(deep=True)
        results["heat"][0], results["total"][0] = np.nan, np.nan
        turned = results.sortby("lat", ascending=False).transpose("lon", "member", "lat")
        assert study.record([turned.isel(member=slice(10)), results.isel(member=slice(10, None))]).new == 24
        assert study.record(results).unchanged == 24
        with pytest.warns(em.EmulatorWarning, match="Left out"):
            status = em.Study.start(study.folder, SPACE, observed()).match()
    assert status["failed"].to_numpy().tolist() == [1, 1] and 0 < status["nroy_fraction"][1] < 0.02
    assert study.region().contains(TRUTH) and study.emulator().predict(TRUTH).mean["heat"].dims == ("row", "lat", "lon")
    assert "After 2 waves" in " ".join(em.write_report(tmp_path / "report.html", *study.results()))

    other = em.Study.start(tmp_path / "other", SPACE, observed())
    assert other.import_runs(study.runs()).new == 48
    np.testing.assert_array_equal(other.runs().iloc[:, 1:], study.runs().iloc[:, 1:])
    before = contents(study.folder)
    for call, message in [
        (lambda: study.record(results.assign(heat=results["heat"] + 1)), r"heat\[lat=.*then"),
        (lambda: study.record(results.assign(heat=results["total"])), "is one number"),
        (lambda: study.record(results.assign_coords(lon=LON + 10)), "Regrid"),
        (lambda: em.Study.start(study.folder, SPACE, observed(0.5)), "other observations"),
        (lambda: em.Study.start(study.folder, SPACE, TOTAL, replace=True), r"has results for heat\["),
    ]:
        with pytest.raises(em.EmulatorError, match=message):
            call()
    assert contents(study.folder) == before
    assert not em.Study.start(study.folder, SPACE, observed(0.5), replace=True).status()["matched"].any()


def test_the_command_takes_a_field_and_a_covariance(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    em.Space(SPACE).to_frame().to_csv("space.csv", index=False)
    (observed_map() + 0.5).to_netcdf("heat.nc")
    labels = [f"heat[lat={LAT[i]:g},lon={LON[j]:g}]" for i, j in zip(*np.nonzero(~SEA), strict=True)]
    pd.DataFrame(0.3**2 + 0.1**2 * np.eye(len(labels)), labels, labels).to_csv("errors.csv", index_label="name")
    given = "observations=heat.nc", "observed.sd=0.3", "observation_covariance=errors.csv", "confidence=0.9"
    given += ("model=kriging",)
    main(["wave", "folder=s", "step=start", "space=space.csv", *given])
    design = em.latin_hypercube(SPACE, 30).assign(member=[f"r{i}" for i in range(30)])
    design.to_csv("design.csv", index=False), simulate(design).to_netcdf("runs.nc")
    main(["wave", "folder=s", "step=import", "results=[design.csv,runs.nc]"])
    main(["wave", "folder=s", "step=match"])
    assert "the chance that the true parameters are kept is 9" in capsys.readouterr().out
    assert em.Study("s").emulator().model == "kriging"
    assert em.Study("s").region().contains(TRUTH) and em.Study("s").status()["nroy_fraction"] < 0.05


def test_a_study_of_format_1_keeps_its_rule_when_it_is_started_again(tmp_path):
    study = em.Study(shutil.copytree(ROOT / "tests/studies/format-1", tmp_path / "stored"))
    before = study.status()
    for rule in ({}, {"cutoff": 3, "model": "gp"}):
        xr.testing.assert_identical(
            em.Study.start(study.folder, study.space, study.observations, **rule).status(), before
        )
    assert "widening" in before
    changed = em.Study.start(study.folder, study.space, study.observations, confidence=0.95, replace=True)
    assert "widening" not in changed.match()


def test_a_study_of_format_2_opens_and_goes_on(tmp_path):
    """This folder is a promise to users: never make it again."""
    study = em.Study(shutil.copytree(ROOT / "tests/studies/format-2", tmp_path / "stored"))
    before = study.status()
    assert [before[key].to_numpy().tolist() for key in ("matched", "recorded", "failed")] == [[1, 0], [14, 5], [1, 0]]
    assert before.attrs["confidence"] == 0.9 and study.observations.names == ["total", "heat"]
    assert study.region().contains(torch.tensor(before["points"].to_numpy())).all()
    assert study.sample(100)["nroy_fraction"].item() == pytest.approx(0.003578, rel=0.15)
    study.record(simulate(study.runs()[14:]))
    with pytest.warns(em.EmulatorWarning, match="Left out 1 run"):
        after = study.match()
    assert after["nroy_fraction"][0] == before["nroy_fraction"][0] > after["nroy_fraction"][1]
    assert study.region().contains(TRUTH)

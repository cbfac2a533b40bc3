"""A study folder: its steps, repeated, killed, out of order and from two processes."""

import json
import multiprocessing
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import ROOT, Killed, contents
from scipy.spatial.distance import cdist

import emulators as em
from emulators.cli import main
from emulators.history_matching.waves.study import Study
from emulators.history_matching.waves.wave import chance_of_ruling_out, check_outputs, outlook

SPACE = {"a": (0, 1), "b": (0, 1), "rate": {"lower": 0.01, "upper": 1, "scale": "log", "default": 0.1}}
INPUTS = list(SPACE)
OBSERVED = pd.DataFrame({"name": ["y", "z"], "value": [1.0, 1.3], "sd": [0.03, 0.05], "units": ["kg", ""]})
STORED = ROOT / "tests" / "studies" / "format-1"


def simulate(design):
    c = 1 + np.log10(design["rate"]) / 2
    y, z = np.sin(4 * design["a"]) + design["b"] ** 2, np.exp(design["b"] - c) + design["a"] * c
    return pd.DataFrame({"member": design["member"], "y": y, "z": z})


def start(folder, **options):
    return Study.start(folder, SPACE, options.pop("observations", OBSERVED), device="cpu", **options)


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr("emulators.history_matching.waves.wave.POINTS", 600)
    monkeypatch.setattr("emulators.history_matching.waves.wave.FOLDS", 3)
    monkeypatch.setattr("emulators.history_matching.nroy_sampling.LEAST_POPULATION", 1000)


@pytest.fixture
def study(tmp_path):
    return start(tmp_path / "study")


@pytest.fixture
def stored(tmp_path):
    """Wave 0 is matched, and wave 1 is half recorded."""
    return Study(shutil.copytree(STORED, tmp_path / "stored"), "cpu")


def test_a_folder_of_format_1_opens_and_goes_on(stored):
    before = stored.status()
    assert before["matched"].to_numpy().tolist() == [True, False]
    assert (before["runs"].to_numpy().tolist(), before["recorded"].to_numpy().tolist()) == ([20, 16], [20, 8])
    assert float(stored.sample(100)["nroy_fraction"]) == pytest.approx(float(before["nroy_fraction"][0]), abs=0.005)
    runs = stored.runs()
    assert stored.record(simulate(runs)) == (8, 28, 0, 0, 0)
    after = stored.match()
    assert after["nroy_fraction"][0] == before["nroy_fraction"][0] > after["nroy_fraction"][1] > 0
    assert len(stored.emulator().data) == 36
    points = after["points"].to_pandas()
    for wave in (0, 1):
        mean, sd = stored.emulator(wave).predict_columns(points.to_numpy())
        total = np.hypot(sd * after["widening"][wave].to_numpy(), OBSERVED["sd"].to_numpy())
        assert (np.abs(mean - OBSERVED["value"].to_numpy()) / total).max() <= 3
    assert not after["another_wave_helps"]
    with pytest.warns(em.EmulatorWarning, match="Another wave will not help much"):
        design = stored.propose(10)
    assert design["member"][0] == "w2-0001"
    assert stored.region().contains(torch.tensor(design[INPUTS].to_numpy())).all()
    assert cdist(design[INPUTS], runs[INPUTS]).min() > 0.01


def test_a_folder_from_a_later_release_or_a_damaged_one_is_refused(stored, tmp_path):
    with pytest.raises(em.EmulatorError, match="not a study folder"):
        Study(tmp_path)
    (stored.folder / "runs.nc").write_bytes(b"CDF")
    with pytest.raises(em.EmulatorError, match=r"runs\.nc: it is damaged"):
        stored.status()
    (stored.folder / "runs.nc").unlink()
    with pytest.raises(em.EmulatorError, match=r"runs\.nc is missing"):
        stored.propose()
    path = stored.folder / "study.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(em.EmulatorError, match="has format 3"):
        Study(stored.folder)
    path.write_text("{")
    with pytest.raises(em.EmulatorError, match="damaged"):
        Study(stored.folder)


def test_results_come_in_parts_in_any_order_and_count_once(study, tmp_path):
    design = study.propose(12)
    results = simulate(design)
    assert study.record(results[8:][::-1]) == (4, 0, 0, 8, 0)
    results[6:].to_csv(tmp_path / "rounded.csv", float_format="%.7g", index=False)
    assert study.record(tmp_path / "rounded.csv") == (2, 4, 0, 6, 0)
    assert study.record(results.assign(y=np.nan, z=np.nan)) == (6, 6, 0, 0, 6)
    assert study.status()["failed"].item() == 6
    assert study.record([results[["z", "member"]], results[["member", "y"]], results[:2]]) == (6, 6, 0, 0, 0)
    pd.testing.assert_frame_equal(study.runs().reset_index(drop=True), design.merge(results), check_dtype=False)


def test_conflicts_are_named_and_change_nothing(study):
    design = study.propose(12)
    results = simulate(design)
    study.record(results[:6])
    before, other = contents(study.folder), results.assign(z=results["z"].mask(results.index == 2, 9.0))
    in_grams = results.set_index("member").to_xarray()
    in_grams["y"].attrs["units"] = "g"
    for source, message in [
        (other, r"already recorded.*w0-0003 \(z = .*, then 9\)"),
        ([results, other], "disagree with each other.*w0-0003"),
        (results.replace("w0-0008", "w0-008"), "in no wave.*Did you mean 'w0-0008'"),
        (results.assign(a=design["a"][::-1].to_numpy()), r"not those of the design.*w0-0001 \(a = "),
        (results.drop(columns="member"), "names each run"),
        (design, "none of the outputs"),
        (in_grams, "'y' is in 'g'"),
    ]:
        with pytest.raises(em.DataError, match=message):
            study.record(source)
    assert contents(study.folder) == before
    assert study.record(other, replace=True) == (6, 5, 1, 0, 0)
    assert study.runs()["z"].iloc[2] == 9


def test_a_proposal_stands_until_it_is_replaced(study):
    first = study.propose(12)
    pd.testing.assert_frame_equal(study.propose(12, replace=True), first)
    with pytest.warns(em.EmulatorWarning, match="already proposed, with 12 runs"):
        pd.testing.assert_frame_equal(study.propose(20), first)
    second = study.propose(20, replace=True)
    with pytest.raises(em.DataError, match="in no wave"):
        study.record(simulate(first))
    study.record(simulate(second)[:5])
    with pytest.raises(em.EmulatorError, match="Wave 0 has results"):
        study.propose(replace=True)
    with pytest.raises(em.EmulatorError, match="at least 10 sound runs"):
        study.match()


@pytest.mark.filterwarnings("ignore:Another wave")
def test_a_study_killed_at_every_write_ends_as_one_that_was_not(tmp_path, monkeypatch):
    def carry_out(folder):
        steps = [
            lambda: start(folder),
            lambda: Study(folder).propose(20),
            lambda: Study(folder).record(simulate(Study(folder).runs())),
            lambda: Study(folder).match(),
            lambda: Study(folder).propose(16),
        ]
        for step in steps:
            while True:
                try:
                    step()
                    break
                except Killed:
                    continue
        return Study(folder)

    def dying(scratch, target):
        """Each write dies once before it lands, and once after."""
        write = target, len(list(target.parent.glob("wave-*"))), scratch.stat().st_size
        deaths.append(write)
        if deaths.count(write) > 1:
            replace(scratch, target)
        if deaths.count(write) < 3:
            raise Killed

    calm, replace, deaths = carry_out(tmp_path / "calm"), Path.replace, []
    monkeypatch.setattr(Path, "replace", dying)
    killed = carry_out(tmp_path / "killed")
    assert len(deaths) >= 10
    pd.testing.assert_frame_equal(killed.runs(), calm.runs())
    xr.testing.assert_identical(killed.status(), calm.status())
    before = contents(killed.folder)
    killed.match(), killed.propose(16), killed.record(simulate(killed.runs()[:20]))
    assert contents(killed.folder) == before


def record_singly(folder, results):
    for i in range(len(results)):
        Study(folder, "cpu").record(results[i : i + 1])


def test_only_our_own_unfinished_files_are_cleared(tmp_path):
    ours, theirs = tmp_path / f".{'3f' * 16}.part", tmp_path / ".forcing.nc.part"
    for path in (ours, theirs):
        path.write_text("half")
    Study.start(tmp_path, SPACE, OBSERVED)
    assert theirs.exists() and not ours.exists()


@pytest.mark.filterwarnings("ignore:Waiting for another process")
def test_two_processes_record_at_once(study):
    results = simulate(study.propose(24))
    other = multiprocessing.get_context("fork").Process(target=record_singly, args=(study.folder, results[::2]))
    other.start()
    record_singly(study.folder, results[1::2])
    other.join()
    assert other.exitcode == 0
    assert study.runs()["y"].tolist() == results["y"].tolist()


def test_imported_runs_are_a_first_wave_and_failures_are_avoided(tmp_path):
    runs = em.latin_hypercube(SPACE, 90).assign(member=[f"old{i}" for i in range(90)])
    runs = runs.merge(simulate(runs))
    runs.loc[runs["a"] < 0.3, ["y", "z"]] = np.nan
    runs.loc[runs["b"] > 0.85, "z"] = -5
    study = start(tmp_path, collapsed="z < 0")
    with pytest.raises(em.EmulatorError, match="import them"):
        study.record(runs)
    assert (study.import_runs(runs[:50]).new, study.import_runs(runs).new) == (50, 40)
    with pytest.warns(em.EmulatorWarning, match="Left out"):
        status = study.match()
    assert status["failed"].item() == ((runs["a"] < 0.3) | (runs["b"] > 0.85)).sum()
    assert study.import_runs(runs).unchanged == 90
    assert (status["points"].sel(input="a") < 0.25).mean() > 0.1
    with warnings.catch_warnings(action="ignore"):
        design = study.propose(30)
    assert design["a"].min() > 0.27 and design["b"].max() < 0.88


def test_an_output_that_cannot_be_emulated_is_held_back(tmp_path):
    study = start(tmp_path, observations=OBSERVED.assign(value=[1, 50]))
    study.record(simulate(study.propose(40)).assign(z=np.random.default_rng(0).normal(size=40)))
    with pytest.warns(em.EmulatorWarning, match="Held back z in wave 0"):
        status = study.match()
    mean, sd = (one[:, 0] for one in study.emulator().predict_columns(em.latin_hypercube(SPACE, 20_000).to_numpy()))
    by_y_alone = np.abs(mean - 1) <= 3 * np.hypot(sd, 0.03)
    assert status["nroy_fraction"].item() == pytest.approx(by_y_alone.mean(), abs=0.01)


def test_the_check_finds_an_emulator_that_is_too_sure():
    rng = np.random.default_rng(0)
    error = rng.normal(size=20_000)
    simulated = np.mean(np.abs(2 * error + rng.normal(size=20_000)) > 3 * 1.25**0.5)
    assert chance_of_ruling_out(2 * error, np.full(20_000, 0.25), 1) == pytest.approx(simulated, abs=0.01)
    both = ("member", "output")
    held_out = xr.Dataset(
        {"true": (both, np.zeros((200, 2))), "predicted": (both, error[:400].reshape(200, 2))}, {"output": ["y", "z"]}
    ).assign(sd=(both, np.tile([1, 0.3], (200, 1))), r2=("output", [0.9, 0.9]), constant=("output", [False, False]))
    observed = em.Observations.read(pd.concat([OBSERVED, OBSERVED[1:].assign(name="w")]))
    checks = check_outputs(held_out, np.ones(200, dtype=bool), observed, widened=True)
    assert checks["widening"][:2].to_numpy() == pytest.approx([1, 1 / 0.3], rel=0.25)
    reasons = checks["held_back"].to_numpy()
    assert [reason[:18] for reason in reasons] == ["", "it is too sure of ", "it could not be fi"]


def test_a_wave_that_changed_nothing_says_so():
    verdict = xr.Dataset(
        {"points": ("point", [0.0]), "removable": 0.6, "nroy_fraction": 0.3}, {"observation": ["y"]}
    ).assign(rmse=("observation", [1.0]), held_back=("observation", [""]))
    assert not outlook([verdict, verdict])[0]
    assert outlook([verdict, verdict.assign(nroy_fraction=0.2)])[0]
    assert outlook([verdict, verdict.assign(rmse=("observation", [0.5]))])[0]


def test_new_observations_redo_the_waves_and_an_empty_region_is_explained(stored):
    with pytest.raises(em.EmulatorError, match=r"other observations.*replace=true"):
        start(stored.folder, observations=OBSERVED.assign(value=[9, 1.3]))
    with pytest.raises(em.EmulatorError, match=r"other parameters\. Choose another folder\.$"):
        Study.start(stored.folder, SPACE | {"a": (0, 2)}, OBSERVED, replace=True)
    assert start(stored.folder, observations=OBSERVED[::-1]).status()["matched"][0]
    start(stored.folder, observations=OBSERVED.assign(value=[90, 1.3]), replace=True)
    assert not stored.status()["matched"].any()
    assert stored.match()["nroy_fraction"].to_numpy().tolist() == [0, 0]
    with pytest.raises(em.EmulatorError, match=r"will not help. No parameter set is plausible.*'y'"):
        stored.propose()
    assert "No parameter set" in " ".join(em.write_report(stored.folder / "report.html", *stored.results()))


def test_a_corrected_result_outdates_its_wave(stored):
    stored.record(simulate(stored.runs()[:1]).assign(y=0.5), replace=True)
    assert stored.status().attrs["next"] == "Next, match wave 0."


def test_the_command_carries_a_study_to_its_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = "<b>z</b>"
    em.Space(SPACE).to_frame().to_csv("space.csv", index=False)
    OBSERVED.replace("z", name).to_csv("obs.csv", index=False)
    Path("run.txt").write_text("{{ a }} {{ b }} {{ rate }}")

    def wave(*words):
        main(["wave", "folder=s", *words])
        return capsys.readouterr().out

    wave("step=start", "space=space.csv", "observations=obs.csv", "outputs=[twice]")
    assert "No wave is matched" in wave("step=report")
    wave("step=propose", "n=20", "template=run.txt")
    design = pd.read_csv("s/wave-0/design.csv")
    assert [float(word) for word in Path("s/wave-0/runs/w0-0003/run.txt").read_text().split()] == pytest.approx(
        design.loc[2, INPUTS].tolist()
    )
    for member, row in simulate(design[1:]).eval("twice = 2 * y").rename(columns={"z": name}).groupby("member"):
        row.to_csv(f"s/wave-0/runs/{member}/out.csv", index=False)
    assert "Recorded 19 runs; 1 still awaited" in wave("step=record", "results=s/wave-*/runs/*/out.csv")
    assert "Awaited: w0-0001" in wave("step=match")
    wave("step=report")
    page = Path("s/report.html").read_text(encoding="utf-8")
    assert "Pair plot of the present NROY region" in page and name not in page and "&lt;b&gt;z" in page
    assert [one.attrs.get("section") for one in Study("s").results()].count("learned") == 1
    Study("s").status().to_netcdf("status.nc")
    assert em.write_report("again.html", xr.load_dataset("status.nc"))[0].startswith("After 1 wave")
    for words, message in [
        (["step=mach"], "Did you mean 'match'"),
        (["step=match", "cutoff=2"], "cutoff is for step=start"),
        (["step=record"], "needs results"),
        (["step=record", "results=none/*.csv"], "Cannot read"),
    ]:
        with pytest.raises(SystemExit, match=message):
            wave(*words)


@pytest.mark.parametrize("where", ["wave == 0 and level1a == 1", "wave == 0"])
@pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")
def test_wave_0_of_jules_keeps_the_good_runs_of_wave_1(real_data, where):
    folder = real_data / "jules"
    runs, limits = pd.read_csv(folder / "ensemble.csv"), pd.read_csv(folder / "limits.csv", index_col="name")
    within = (runs[limits.index] > limits["lower"]) & (runs[limits.index] < limits["upper"])
    good = runs[within.all(axis=1) & (runs["wave"] == 1)]
    emulator = em.fit(em.read(runs, outputs=list(limits.index), space=folder / "parameters.csv", where=where))
    assert len(good) == 128
    assert em.history_match(emulator, folder / "observations.csv", good)["nroy_fraction"] >= 0.97

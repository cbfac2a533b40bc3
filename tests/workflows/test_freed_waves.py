"""From a base parameter file to the next wave's: the manual's page on a synthetic model, and the CLM5 study."""

from contextlib import chdir
from pathlib import Path

import f90nml
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import yaml
from helpers.common import DATA, ROOT
from helpers.manual import blocks, commands

import emulators as em
from emulators.cli import main

PAGE = "docs/clm.md"
BASE = xr.Dataset(
    {"fff": 0.5, "slatop": ("pft", [0.01, 0.02, 0.03]), "medlynslope": ("pft", [2.0, 4, 5]), "dleaf": 0.04}
)
STUDY = ["--config-dir", "mine", "study=lai"]
QUICK = ["model=gp", "validation.folds=0", "analysis.candidates=2000", "learn.projected=0", "learn.bands=false"]
pytestmark = pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")


def leaf_area(folder):
    """A synthetic model, which knows a run only by its files."""
    own = xr.load_dataset(folder / "params.nc")
    jmaxb1 = f90nml.reads(f"&clm\n{(folder / 'user_nl_clm').read_text()}\n/")["clm"]["jmaxb1"]
    lai = 3 * (own["slatop"] / BASE["slatop"]) ** 2 + 0.05 * own["medlynslope"] + 0.02 * own["fff"] + jmaxb1
    return lai.assign_coords(pft=[0, 1, 2]).rename("TLAI")


@pytest.fixture(scope="module")
def first_wave(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("clm")):
        BASE.to_netcdf("params.nc")
        Path("user_nl_clm").write_text("hist_nhtfrq = 0\n")
        Path("mine/study").mkdir(parents=True)
        texts = [*blocks(PAGE, "csv"), *blocks(PAGE, "yaml")]
        for name, text in zip(("ranges.csv", "targets.csv", "mine/study/lai.yaml"), texts, strict=True):
            Path(name).write_text(text)
        design, collect = commands(PAGE)[:2]
        main(design)
        for run in Path("wave1/runs").glob("run*"):
            leaf_area(run).to_netcdf(run / "lai.nc")
        main(collect)
    return folder


@pytest.fixture(autouse=True)
def in_the_study(first_wave, monkeypatch):
    monkeypatch.chdir(first_wave)


def assert_meets_the_targets(folder):
    found = np.array([leaf_area(run) for run in Path(folder).iterdir() if run.is_dir()])
    assert len(np.unique(found, axis=0)) == 20
    assert np.abs(found - pd.read_csv("targets.csv")["value"].to_numpy()).max() < 4 * 0.05


def test_tied_pfts_conflict_and_the_freed_wave_meets_the_targets():
    train, predict = commands(PAGE)[2:]
    main([*train, *QUICK])
    assert pd.read_csv("results/conflicts.csv")["conflicts"].any() and not Path("results/next_wave.csv").exists()
    assert_meets_the_targets("wave2")
    main(predict)
    expected = pd.read_csv("expected.csv").filter(like="_mean")
    np.testing.assert_allclose(expected, [leaf_area(run) for run in sorted(Path("wave2").glob("next*"))], atol=0.02)

    fewer = em.free(em.load("checkpoints/ensemble-gp.safetensors"), "slatop", "pft", labels=[0, 1])
    with pytest.warns(em.EmulatorWarning, match="leave out 1 observed cell of TLAI"):
        em.history_match(fewer, em.Observations.read("targets.csv", output="TLAI", along="pft"), 1000)

    again = ["evaluate", *STUDY, *QUICK[2:], "checkpoint=checkpoints/ensemble-gp.safetensors", "data.path=null"]
    with pytest.raises(SystemExit, match=r"results are saved.*other settings"):
        main([*again, "seed=1"])
    assert_meets_the_targets("wave2")


@pytest.mark.long
def test_the_page_in_python():
    exec(blocks(PAGE, "python")[0], {})
    assert_meets_the_targets("python_wave2")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("free.inputs=[slatp]", "slatop"),
        ("free.by=null", "free.by"),
        ("analysis.next_wave=0", "analysis.next_wave"),
        ("runs.namelist=null", "jmaxb1"),
    ],
)
def test_faults_are_refused_before_the_fit(key, message):
    with pytest.raises(SystemExit, match=message):
        main(["train", *STUDY, key, "checkpoint=never.safetensors"])
    assert not Path("never.safetensors").exists()


@pytest.mark.long
@pytest.mark.skipif(not (DATA / "clm5_ppe").exists(), reason="needs the CLM5 ensemble")
def test_the_clm5_study_writes_plausible_files_that_hold_its_design(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMULATORS_DATA", str(DATA))
    main(["train", "study=clm5_ppe"])
    text = (ROOT / "conf/study/clm5_ppe.yaml").read_text().replace("${oc.env:EMULATORS_DATA,../shared/data}", str(DATA))
    study, out = yaml.safe_load(text), Path("results/clm5_ppe")
    assert xr.load_dataset(out / "history_match.nc")["nroy_fraction"] < 1e-5
    wave = pd.read_csv(out / "freed/next_wave.csv", index_col="member")
    assert wave.shape == (100, 188)
    observations = em.Observations.read(study["observations"], **study["observed"])
    match = em.history_match(em.load(out / "freed/freed.safetensors"), observations, wave)
    assert match["nroy"].all() and match["cells"].item() == 55

    back = em.read_design(out / "runs", list(wave), **study["runs"])
    stemless = [f"stem_leaf[pft={pft}]" for pft in (12, 13, 14, 15)]
    pd.testing.assert_frame_equal(back.drop(columns=stemless), wave.drop(columns=stemless), atol=1e-9)
    base = Path(study["runs"]["netcdf"])
    old, new = (xr.load_dataset(path, decode_cf=False) for path in (base, out / "runs/next0100" / base.name))
    moved = {name.partition("[")[0] for name in wave} - {"KCN", "jmaxb1"} | {
        *study["runs"]["ranges"]["variables"]["KCN"]
    }
    xr.testing.assert_identical(old.drop_vars(moved), new.drop_vars(moved))

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import emulators as em

X = np.random.default_rng(0).uniform([0.5, -3], [1.5, -1], (8, 2)).round(4)
CONFIG = {
    "totalsim": 7,
    "parameter_names": ["NO", "höhe"],
    "MATRIX": [[1.0, 50], [-2, 50]],
    "data_pathname": "study\\data\\",
    "totaltimesteps": 10,
    "variables": ["V", "V_MEAN"],
    "is_3d": [1, 0],
    "regions": ["open_sea", "land"],
    "verticalmax": 2,
}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """A synthetic study, with more runs, levels and steps than its config asks for."""
    monkeypatch.chdir(tmp_path)
    folder = Path("study/data")
    folder.mkdir(parents=True)
    np.savetxt(folder / "X.txt", X, fmt="%.4f")
    for variable, region, level, step in np.ndindex(2, 2, 3, 11):
        name = f"{CONFIG['variables'][variable]}_{CONFIG['regions'][region]}_lev{level + 1}_{step + 1}.txt"
        (folder / name).write_text(",".join(map(str, X[:, variable] * (step + 1) + 100 * level + 1000 * region)))
    configure()
    return folder


def configure(**changes):
    Path("configAMPSIT.json").write_text(json.dumps(CONFIG | changes))


def test_the_config_chooses_names_ranges_and_extent(data):
    runs = em.read_ampsit("configAMPSIT.json")
    found = runs.layout.fold(runs.y, ["member"])
    assert runs.inputs == ["NO", "höhe"] and runs.members == list("1234567")
    assert (runs.space.lower.tolist(), runs.space.defaults.tolist()) == ([0.5, -3], [1, -2])
    assert found["V"].shape == (7, 2, 2, 10) and found["V_MEAN"].dims == ("member", "region", "step")
    np.testing.assert_allclose(found["V"].sel(region="land", level=2, step=10), 10 * X[:7, 0] + 1100)
    np.testing.assert_allclose(found["V_MEAN"].sel(region="open_sea", step=2), 2 * X[:7, 1])

    assert em.read_ampsit(".").hash == em.read_ampsit(data, CONFIG).hash == runs.hash
    shutil.make_archive("study/data", "zip", "study", "data")
    shutil.rmtree(data)
    Path("study/case.json").write_text('{"base_config": "../configAMPSIT.json"}', encoding="utf-8-sig")
    assert em.read_ampsit("study/case.json").hash == runs.hash


@pytest.mark.parametrize(
    "spell",
    [
        lambda text: text.replace(" ", ","),
        lambda text: text.replace(" ", ", ").replace("\n", "\r\n") + "\r\n",
        lambda text: text.replace(".", ","),
        lambda text: text.replace(".", ",").replace(" ", ";"),
        lambda text: "\ufeff# runs\n" + text.replace(" ", "D0\t"),
        lambda text: "höhe NO\n" + "\n".join(" ".join(line.split()[::-1]) for line in text.splitlines()),
    ],
)
def test_the_design_as_people_save_it(data, spell):
    (data / "X.txt").write_text(spell((data / "X.txt").read_text()), encoding="utf-8")
    np.testing.assert_array_equal(em.read_ampsit("configAMPSIT.json").x, X[:7])


def test_missing_files_and_failed_runs_are_named(data):
    (data / "V_land_lev1_3.txt").unlink()
    for path in data.glob("V*"):
        path.write_text("--," + path.read_text().partition(",")[2])
    with pytest.warns(em.EmulatorWarning) as caught:
        runs = em.read_ampsit("configAMPSIT.json")
    assert "Masked 1 output with no file: V_land_lev1_3.txt" in str(caught[0].message)
    assert runs.left_out["member"].tolist() == ["1"] and runs.layout.size == 59
    (data / "V_land_lev1_3.txt").write_text("1,2,3")
    with pytest.raises(em.DataError, match=r"V_land_lev1_3.txt has 3 values in 1 line, and X.txt has 8 runs"):
        em.read_ampsit("configAMPSIT.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"totalsim": 9}, "totalsim must be a whole number from 1 to 8"),
        ({"totaltimesteps": 10**12}, "totaltimesteps must be a whole number from 1 to 11"),
        ({"MATRIX": [[1, 50]]}, "MATRIX needs a row"),
        ({"parameter_names": ["a", "b", "c"]}, "Row 1 of X.txt has 2 values"),
        ({"regions": ["Land"]}, "no file for V_Land"),
        ({"variables": "V"}, "must be a list"),
        ({"data_pathname": "C:/elsewhere"}, "Correct its data_pathname"),
        ({"base_config": "configAMPSIT.json"}, "in a circle"),
    ],
)
def test_mistakes_are_named(changes, message):
    configure(**changes)
    with pytest.raises(em.EmulatorError, match=message):
        em.read_ampsit("configAMPSIT.json")


def test_a_config_of_the_wrong_kind_is_refused(data):
    with pytest.raises(em.DataError, match="config must be"):
        em.read_ampsit(data, ["NO", "höhe"])


def test_the_published_zip_is_the_sea_breeze_ensemble(real_data):
    runs = em.read_ampsit(real_data / "sea_breeze/raw/data.zip")
    wanted = xr.load_dataset(real_data / "sea_breeze/ensemble.nc")
    found = runs.layout.fold(runs.y, ["member"]).rename(V_MEAN="v", TH_MEAN="theta")
    xr.testing.assert_equal(found.astype("f4"), wanted[["v", "theta"]].drop_vars("member"))
    np.testing.assert_array_equal(runs.x, wanted.drop_vars(["v", "theta"]).to_dataarray().T)

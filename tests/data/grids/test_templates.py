"""Paths with fields, which name their own scenarios."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import emulators as em

RUNS, CLIMATE = "runs/{management}_rcp{rcp}/*.csv", "climate/{rcp}.csv"
GAINS = {"no_thinning": 1, "coppice": 5}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = pd.DataFrame({"cell": [1, 1, 2, 2], "year": [2000, 2001] * 2})
    Path("climate").mkdir()
    for rcp in (26, 85):
        rows.assign(temp=rcp + rows.index).to_csv(f"climate/{rcp}.csv", index=False)
        for management, gain in GAINS.items():
            (folder := Path(f"runs/{management}_rcp{rcp}")).mkdir(parents=True)
            rows.assign(C=gain * (rcp + rows.index)).to_csv(folder / "cpool.csv", index=False)


def test_fields_give_scenarios_categories_and_numbers_and_a_shorter_path_is_shared():
    data = em.read_grid([CLIMATE, Path(RUNS)], ["temp", "management", "rcp"], ["C"])
    assert set(data.labels["scenario"]) == {f"{name}_{rcp}" for name in GAINS for rcp in (26, 85)}
    table = data.to_frame()
    assert len(table) == 16
    assert set(table["temp"] - table["rcp"]) == {0, 1, 2, 3}
    np.testing.assert_array_equal(table["C"], table["management"].map(GAINS).astype(float) * table["temp"])


def test_the_field_scenario_is_only_a_name_and_a_condition_can_use_any_other():
    data = em.read_grid("runs/{scenario}/cpool.cs?", ["year"], ["C"])
    assert set(data.labels["scenario"]) == {path.name for path in Path("runs").iterdir()}
    data = em.read_grid(RUNS, ["year"], ["C"], where="management == 'coppice' and rcp > 50")
    assert set(data.labels["scenario"]) == {"coppice_85"}


def test_a_file_with_braces_in_its_name_is_a_file():
    Path("runs/coppice_rcp26/cpool.csv").rename("{old}.csv")
    assert "scenario" not in em.read_grid("{old}.csv", ["year"], ["C"]).labels


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nowhere/{run}/*.csv", "No file matches"),
        ([RUNS, "climate/{name}.csv"], "must have every field"),
        ([RUNS, "climate/{rcp}.cs[v]", "runs/coppice_rcp26/{rcp}.csv"], "coppice_26 has no file"),
        ("climate/{year}.csv", r"cannot be \{year\}"),
        ({"future": RUNS}, "names its own scenarios"),
    ],
)
def test_paths_that_do_not_make_scenarios_are_refused(source, message):
    with pytest.raises(em.DataError, match=message):
        em.read_grid(source, ["year"], ["C"])

"""Columns of text as unordered categories: reading them, from tables and from grids."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.manual import blocks
from helpers.schemes import SCHEMES, scheme_runs

import emulators as em


def test_a_text_column_is_read_as_categories(tmp_path):
    runs = scheme_runs()
    runs.to_csv(tmp_path / "runs.csv", index=False)
    runs.to_xarray().to_netcdf(tmp_path / "runs.nc")
    for source in (runs, runs.astype({"scheme": "category"}), tmp_path / "runs.csv", tmp_path / "runs.nc"):
        data = em.read(source, ["a", "scheme"], ["y"])
        assert data.space.categories == {"scheme": tuple(sorted(SCHEMES))}
        assert data.to_frame()["scheme"].tolist() == runs["scheme"].tolist()


@pytest.mark.parametrize("typo", ["0.3x", "O.3", "oops", "1,5.2"])
def test_numbers_with_one_typo_are_refused(typo):
    runs = scheme_runs().round(1).astype({"a": str})
    runs.loc[7, "a"] = typo
    with pytest.raises(em.DataError, match=typo):
        em.read(runs, ["a", "scheme"], ["y"])


@pytest.mark.parametrize("cells", [["1 mm", "2 mm"], ["10%", "20%"], ["Medlyn", "medlyn"]])
def test_quantities_and_misspelt_words_are_not_categories(cells):
    with pytest.raises(em.DataError, match="scheme"):
        em.read(scheme_runs().assign(scheme=cells * 30), ["a", "scheme"], ["y"])


def test_text_is_no_output():
    with pytest.raises(em.DataError, match="scheme"):
        em.read(scheme_runs(), ["a"], ["scheme"])


def test_a_space_refuses_a_word_that_it_does_not_list():
    with pytest.raises(em.DataError, match="no category 'leuning'"):
        em.read(scheme_runs(), outputs=["y"], space={"a": (0, 1), "scheme": ["medlyn", "ball_berry"]})


def test_a_category_whose_runs_all_failed_is_not_predicted():
    runs = scheme_runs()
    runs.loc[runs["scheme"] == "leuning", "y"] = np.nan
    with pytest.warns(em.EmulatorWarning) as caught:
        data = em.read(runs, ["a", "scheme"], ["y"])
    assert any("Left leuning out" in str(warning.message) for warning in caught)
    assert data.to_frame()["scheme"].tolist() == runs.dropna()["scheme"].tolist()
    with pytest.raises(em.DataError, match="no category 'leuning'"):
        em.fit(data, "bayesian_ridge").predict(runs)


def test_collecting_keeps_the_words_of_a_design(tmp_path):
    runs = scheme_runs(8).assign(member=[f"r{i}" for i in range(8)])
    for run in runs.itertuples():
        xr.Dataset({"y": run.y}).to_netcdf(tmp_path / f"{run.member}.nc")
    data = em.collect(str(tmp_path / "*.nc"), runs.drop(columns="y"), "y")
    assert data.to_frame()["scheme"].tolist() == runs["scheme"].tolist()


def test_the_manuals_example(capsys):
    exec("\n".join(blocks("docs/categories.md", "python")), {})
    assert capsys.readouterr().out == "125\n"


def managed(name, gain):
    rows = pd.MultiIndex.from_product([np.arange(30) + 0.25, range(2000, 2004)], names=["lon", "year"]).to_frame(False)
    soil = np.where(rows["lon"] % 2 < 1, "peat", "clay")
    return rows.assign(lat=50.25, management=name, soil=soil, C=gain + (soil == "peat") + rows["lon"] / 30)


@pytest.mark.parametrize("reader", [em.read_grid, em.stream])
@pytest.mark.parametrize("name", ["management", "scenario"])
def test_a_grid_takes_text_and_its_scenario_as_inputs(reader, name, tmp_path):
    runs = {text: managed(text, gain) for text, gain in (("thin", 4), ("base", 1), ("coppice", 9))}
    data = reader(runs, ["lon", "soil", name], ["C"])
    assert data.space.categories == {"soil": ("clay", "peat"), name: ("base", "coppice", "thin")}
    table = data.to_frame()
    gain = table[name].map({"thin": 4, "base": 1, "coppice": 9})
    np.testing.assert_allclose(table["C"], gain + (table["soil"] == "peat") + table["lon"] / 30, rtol=1e-6)


def test_a_grid_is_predicted_by_the_names_of_its_categories(tmp_path):
    runs = {text: managed(text, gain) for text, gain in (("thin", 4), ("base", 1), ("coppice", 9))}
    train, _, test = em.split_cells(em.read_grid(runs, ["lon", "soil", "management"], ["C"]))
    emulator = em.fit(train, "bayesian_ridge")
    np.testing.assert_allclose(emulator.predict(test).mean["C"], test.y[:, 0], atol=0.01)
    em.predict_grid(emulator, runs["thin"], tmp_path / "thin.nc")
    with xr.open_dataset(tmp_path / "thin.nc") as written:
        assert float(written["C_mean"].mean()) == pytest.approx(runs["thin"]["C"].mean(), abs=0.01)
    with pytest.raises(em.DataError, match="no category 'burn'"):
        em.predict_grid(emulator, managed("burn", 0), tmp_path / "burn.nc")


def test_a_table_of_one_row_describes_a_whole_scenario(real_data):
    names = ["base", "tobd", "unmanaged"]
    sources = {
        name: [real_data / "lpj_management" / f"{name}_rcp45" / "cpool.out.gz", pd.DataFrame({"management": [name]})]
        for name in names
    }
    data = em.read_grid(sources, ["management", "lat", "year"], ["VegC"])
    assert data.to_frame()["management"].value_counts().to_dict() == dict.fromkeys(names, 4 * 151)

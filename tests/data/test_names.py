"""A name that differs from a heading only in case finds it, and results keep the name that was asked for."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import emulators as em
from emulators.data.uncertainties import read_covariance

RUNS = {"Case": ["007", "008", "009"], "Wave": [0, 0, 1], "A": [1, 2, 3], "B": [5, 3, 4], "NPP": [10, 20, 30]}


@pytest.fixture(params=["table", "csv", "nc"])
def source(request, tmp_path):
    table, path = pd.DataFrame(RUNS), tmp_path / f"runs.{request.param}"
    if request.param == "nc":
        table.set_index("Case").to_xarray().to_netcdf(path)
    elif request.param == "csv":
        table.to_csv(path, index=False)
    return table if request.param == "table" else path


def test_inputs_outputs_key_and_condition(source):
    data = em.read(source, "a:b", "npp", key="case", where="wave == 0 and Npp > 5", units={"npp": "GtC/yr"})
    assert (data.inputs, data.outputs, data.members) == (["a", "b"], ["npp"], ["007", "008"])
    assert (data.x.tolist(), data.y.tolist(), data.units) == ([[1, 5], [2, 3]], [[10], [20]], {"npp": "GtC/yr"})


def test_a_space_in_either_case(source):
    assert em.read(source, outputs="npp", space={"a": (0, 9)}).inputs == ["a"]
    assert em.read(source, "A", "npp", space={"a": (0, 9)}).space == em.Space({"A": (0, 9)})


def test_case_still_tells_two_columns_apart():
    table = {"T": [1, 2], "t": [3, 4], "npp": [5, 6], "NPP": [7, 8]}
    data = em.read(table, ["t", "T"], "NPP")
    assert (data.x.tolist(), data.y.tolist()) == ([[3, 1], [4, 2]], [[7], [8]])
    with pytest.raises(em.DataError, match="no column 'Npp'"):
        em.read(table, "t", "Npp")
    with pytest.raises(em.DataError, match="no column 'T'"):
        em.read({"t": [1, 2], "y": [3, 4]}, ["t", "T"], "y")


def test_a_joined_file_adds_runs_in_another_case_but_replaces_no_column():
    first = {"member": ["p", "q"], "a": [1, 2], "y": [3, 4]}
    assert em.read([first, {"Member": ["r"], "A": [5], "Y": [6]}], "a", "y").y.ravel().tolist() == [3, 4, 6]
    assert em.read([first, {"member": ["p", "q"], "Y": [8, 9]}], "a", "y").y.ravel().tolist() == [3, 4]


def test_a_field_and_its_periods(tmp_path):
    runs = {"A": ("run", [1.0, 2]), "NPP": (("run", "year"), [[1.0, 3], [5, 9]], {"units": "g"})}
    xr.Dataset(runs, {"year": [2000, 2001]}).to_netcdf(path := tmp_path / "runs.nc")
    data = em.read(path, "a", "npp")
    assert (list(data.fields), data.units, data.y.tolist()) == (["npp"], {"npp": "g"}, [[1, 3], [5, 9]])
    assert em.read(path, "a", "npp_all", periods={"all": "2000-2001"}).y.tolist() == [[2], [7]]


def test_rows_observations_limits_and_bounds_meet_an_emulator():
    a = np.linspace(0, 1, 12)
    emulator = em.fit(em.read({"a": a, "npp": 100 * a}, "a", "npp", units={"npp": "W m-2"}), "gp")
    assert emulator.predict({"A": [0.5]}).mean["npp"].item() == pytest.approx(50, abs=0.1)
    observed = {"name": ["NPP"], "value": [50], "sd": [2], "units": ["W/m²"]}
    np.testing.assert_allclose(em.implausibility(emulator, observed, {"A": [0.5, 0.6]}), [0, 5], atol=0.1)
    assert em.within_limits(emulator, observed, {"A": [0.5, 0.6]})["within"].values.tolist() == [True, False]
    assert emulator.space.updated(em.Space({"A": (0.2, 0.4)}))["a"].upper == 0.4
    with pytest.raises(em.DataError, match="given in 'kW/m2' but emulated in 'W m-2'"):
        em.implausibility(emulator, observed | {"units": ["kW/m2"]}, {"a": [0.5]})


def test_a_covariance():
    matrix = pd.DataFrame([[4, 1], [1, 9]], ["NPP", "Lai"], ["NPP", "Lai"])
    assert read_covariance(matrix, ["lai", "npp"], "it").tolist() == [[9, 1], [1, 4]]


def test_a_grid():
    table = pd.DataFrame({"LON": 1.25, "LAT": 2.25, "YEAR": [2000, 2001], "PREC": [1, 2], "VEGC": [3, 4]})
    data = em.read_grid(table, ["prec"], ["*"])
    assert (data.inputs, data.outputs, data.x.ravel().tolist()) == (["prec"], ["VEGC"], [1, 2])
    assert em.read_grid(table, ["year"], ["VegC"], where="Prec > 1").y.tolist() == [[4]]

"""Reading what a program wrote."""

import gzip

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import emulators as em
from emulators.runs.outputs import read_output


def read(tmp_path, text, variables=None, encoding="utf-8"):
    (tmp_path / "out.txt").write_text(text, encoding=encoding, newline="")
    return read_output([tmp_path / "out.txt"], variables)


@pytest.mark.parametrize(
    ("text", "variables", "expected"),
    [
        ("  0.15D+01\n", None, {"output": 1.5}),
        ("# a comment\n1\n2\n-9999\n", "et", {"et": [1, 2, np.nan]}),
        ("1 2\n3 ******\n", None, {"output": [[1, 2], [3, np.nan]]}),
        ("2002 5\n2001 4\n", ["year", "et"], {"et": [4, 5]}),
        ("# a b\n1 2\n", None, {"a": 1, "b": 2}),
        ("Starting\nrmse = 9\nstep: 2\nrmse = 1.0-100 mm\nDone\n", "rmse", {"rmse": 1e-100}),
        ("a = 1\nb: -99\n", None, {"a": 1, "b": -99}),
        ("year,depth\n2002,0.3\n2001,0.5\n", "depth", {"depth": [0.5, 0.3]}),
        ("RMSE = 1,5\nbias = −2\n", ["rmse", "bias"], {"rmse": 1.5, "bias": -2}),
        ("grid = 10,20\nrmse = 1.5\n", None, {"rmse": 1.5}),
        ("1,5;2,25\n", ["npp", "et"], {"npp": 1.5, "et": 2.25}),
        ("NPP,ET\n1,2\n", "et", {"et": 2}),
        ("npp,et\n1,2\n", None, {"npp": 1, "et": 2}),
        ("et\n1\nNA\n", None, {"et": [1, np.nan]}),
        ("npp;et\r\n1,5;2,5\r\n", "et", {"et": 2.5}),
        ("dt = 3600\nyear et\n2001 4\n2002 5\n", None, {"et": [4, 5]}),
        ("dt = 3600\ndate et\n2001-01-01 4\n2002-01-01 5\n", None, {"et": [4, 5]}),
    ],
)
def test_text_as_programs_write_it(tmp_path, text, variables, expected):
    np.testing.assert_equal({name: array.values for name, array in read(tmp_path, text, variables).items()}, expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_long_table_becomes_a_field_with_labels(tmp_path, encoding):
    lines = ["Site,lat,biome,Year,Month,et,split", "NA,5,é,2001,2,2,a", "007,6,b,2001,1,3,a", "NA,5,é,2001,1,1,b"]
    found = read(tmp_path, "\n".join(lines), encoding=encoding)
    assert list(found) == ["et"] and found["et"].dims == ("time", "site")
    np.testing.assert_equal(found["et"].sel(site=["NA", "007"]).values, [[1, 3], [2, np.nan]])
    assert found["biome"].sel(site="NA") == "é" and found["lat"].sel(site="007") == 6
    assert found["time"].dt.month.values.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ("year,et\n", "no rows"),
        ("1 2\n3\n", "do not all have 2"),
        ("year,npp,et\n2001,1,2\n2002,1", "too few cells"),
        ("year,et\n2001,1\n2001,2\n", "more than one row for year = 2001"),
        ("year,et\n2001,1\n2002,oops\n", "'oops'"),
        ("date,et\n01.02.2001,1\n", "Write it as 2009-01-31"),
        ("site,year,et\nwet,2001,1\nWet,2002,1\n", "'wet', 'Wet'"),
        ("date,et\n01/02/2001,1\n", "Write it as 2009-01-31"),
    ],
)
def test_faulty_text_is_refused(tmp_path, text, words):
    with pytest.raises(em.DataError, match=words):
        read(tmp_path, text)


def test_history_files_are_joined_in_time(tmp_path):
    for name, day in (("b", 15), ("a", 45)):
        time = xr.Variable("time", [day], {"units": "days since 2001-01-01", "calendar": "noleap", "bounds": "edges"})
        et = (("time", "lat"), [[day, 1e36]], {"units": "mm"})
        variables = {"et": et, "edges": (("time", "nv"), [[day - 15, day + 15]]), "area": ("lat", [1, 2])}
        xr.Dataset(variables, {"time": time, "lat": [0, 10]}).to_netcdf(tmp_path / f"{name}.nc")
    found = read_output(sorted(tmp_path.glob("*.nc")))
    assert set(found) == {"et", "area"} and found["et"].attrs["units"] == "mm"
    np.testing.assert_equal(found["et"].values, [[15, np.nan], [45, np.nan]])
    assert found["time"].dt.month.values.tolist() == [1, 2]
    with pytest.raises(em.DataError, match="Did you mean 'et'"):
        read_output(sorted(tmp_path.glob("*.nc")), "ett")
    assert list(read_output(sorted(tmp_path.glob("*.nc")), "ET")) == ["ET"]


def test_a_table_of_cells_becomes_a_map(tmp_path):
    cells = pd.DataFrame({"lon": [1, 2, 1], "lat": [5, 5, 6], "region": ["a", "b", "a"], "et": [1, 2, 3]})
    found = read(tmp_path, cells.to_csv())
    np.testing.assert_equal(found["et"].values, [[1, 2], [3, np.nan]])
    assert found["et"].dims == ("lat", "lon") and found["region"].values.tolist() == [["a", "b"], ["a", ""]]


@pytest.mark.parametrize(
    "keys",
    [
        ["2001-01-15", "2001-02-15", "2001-04-15"],
        ["2001-01-31", "2001-02-28", "2001-04-30"],
        ["2001-01-30", "2001-01-31", "2001-02-02"],
        ["2001-01-01 00:00", "2001-01-01 00:30", "2001-01-01 01:30"],
        [0.1, 0.2, 0.4],
    ],
)
def test_a_row_that_is_left_out_is_a_gap(tmp_path, keys):
    found = read(tmp_path, pd.DataFrame({"time": keys, "et": [1, 2, 4]}).to_csv(index=False))
    np.testing.assert_equal(found["et"].values, [1, 2, np.nan, 4])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(("name", "packed"), [("out.txt", bytes), ("out.txt.gz", gzip.compress)])
def test_a_result_file_in_any_encoding(tmp_path, encoding, name, packed):
    (tmp_path / name).write_bytes(packed("rmse = 1.5\r\ndurée = 2.0-100\r\n".encode(encoding)))
    assert read_output([tmp_path / name]).to_pandas().to_dict() == {"rmse": 1.5, "durée": 2e-100}


def test_results_from_a_spreadsheet_in_capitals_with_a_total(tmp_path):
    with pytest.raises(em.Waiting) as waiting:
        em.optimise(None, {"a": (0, 1)}, budget=12, folder=tmp_path / "study")
    first, second = waiting.value.table.reset_index()["member"][:2]
    (tmp_path / "results.csv").write_text(f"MEMBER,RMSE\n{first},1.5\n{second},2\nTotal,3.5\n")
    with pytest.warns(em.EmulatorWarning, match="Left out the foot"):
        assert em.record_runs(tmp_path / "study", tmp_path / "results.csv", variables="rmse").new == 2
    assert xr.load_dataset(tmp_path / "study/records" / f"{first}.nc")["rmse"] == 1.5

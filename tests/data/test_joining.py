"""Joining files whose runs go by different names, and bare matrices of yearly series."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import emulators as em

DESIGN = pd.DataFrame({"member": [1, 2, 3], "a": [0.1, 0.2, 0.4]})
SERIES = np.array([[1.0, 2, 6], [3, 4, 11], [5, 9, 20]])
YEARS = [2000, 2001, 2002]


def results(dim, order=(2, 0, 1), **more):
    coords = {dim: [i + 1 for i in order], "year": YEARS}
    return xr.Dataset({"y": ((dim, "year"), SERIES[list(order)]), **more}, coords)


@pytest.mark.parametrize("dim", ["run", "ens", "Realisation", "trial"])
@pytest.mark.parametrize("key", [None, "member", "own"])
@pytest.mark.parametrize("as_file", [False, True])
def test_run_dimensions_of_different_names(tmp_path, dim, key, as_file):
    design, found = DESIGN.set_index("member").to_xarray(), results(dim)
    if as_file:
        DESIGN.to_csv(design := tmp_path / "design.csv", index=False)
        results(dim).to_netcdf(found := tmp_path / "results.nc")
    data = em.read([design, found], "a", "y", key=dim if key == "own" else key)
    assert (data.members, data.y.tolist()) == (["1", "2", "3"], SERIES.tolist())


def test_parts_of_one_field_under_two_names():
    parts = [results("ens", [0], weight=("year", [1, 1, 1])), results("number", [2, 1]).transpose()]
    assert em.read([DESIGN, *parts], "a", "y").y.tolist() == SERIES.tolist()


def test_what_could_pair_the_wrong_runs_is_refused():
    with pytest.raises(em.DataError, match="no column that names each run"):
        em.read([DESIGN, results("ens").drop_vars("ens")], "a", "y")
    with pytest.raises(em.DataError, match="no column 'case'"):
        em.read([DESIGN.rename(columns={"member": "case"}), {"id": [1, 2, 3], "y": [4, 5, 6]}], "a", "y", key="case")
    with pytest.raises(em.DataError, match="no column 'membr'"):
        em.read([DESIGN.set_index("member").to_xarray(), results("ens")], "a", "y", key="membr")


def test_parts_must_be_in_the_same_units():
    def part(order, units):
        return results("run", order).assign(y=lambda own: own["y"].assign_attrs(units=units))

    assert em.read([DESIGN, part([0], "kg m-2"), part([1, 2], "kg/m2")], "a", "y").units == {"y": "kg m-2"}
    with pytest.raises(em.DataError, match=r"'y' is in 'kg m-2' .* but in 'g/m2'"):
        em.read([DESIGN, part([0], "kg m-2"), part([1, 2], "g/m2")], "a", "y")


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DESIGN[["a"]].to_csv("design.txt", index=False)
    np.savetxt("Annual.cv.sum.txt.gz", [YEARS, *SERIES])
    np.savetxt("Annual.cs_gb.sum.txt", [YEARS, *2 * SERIES], "%g", ",", header="soil carbon")
    return ["design.txt", "Annual.cv.sum.txt.gz", "Annual.cs_gb.sum.txt"]


def test_matrices_beside_their_design(study):
    data = em.read(study, "a", ["cs_gb", "cv"], where="member < 2")
    assert data.y.tolist() == np.hstack([2 * SERIES, SERIES])[:2].tolist()
    assert data.fields["cv"].grid["year"].values.tolist() == YEARS
    changes = em.read(study, "a", ["cv_change", "cs_gb"], periods={"change": "2002 minus 2000-2001"})
    assert (changes.outputs, changes.y[:, 0].tolist()) == (["cv_change", "cs_gb_change"], [4.5, 7.5, 13])
    assert em.read(study[:2], "a", "vegetation").outputs == ["vegetation"]
    assert em.read(study, "a", "Annual.*").outputs == ["Annual.cv.sum", "Annual.cs_gb.sum"]


@pytest.mark.parametrize("form", ["comment", "index", "names", "decimal commas"])
def test_other_ways_to_save_a_matrix(tmp_path, form):
    path, table = tmp_path / "y.txt", pd.DataFrame(SERIES, columns=YEARS)
    if form == "comment":
        np.savetxt(path, SERIES, header="2000 2001 2002")
    elif form == "decimal commas":
        table.to_csv(path, sep=";", decimal=",", index=False)
    else:
        (table.set_axis(list("pqr"))[::-1] if form == "names" else table).to_csv(path)
    data = em.read([path, DESIGN.assign(member=list("pqr"))], "a", "y")
    assert (data.members, data.y.tolist()) == (list("pqr"), SERIES.tolist())


def test_a_matrix_that_cannot_be_paired_is_refused(study):
    with pytest.raises(em.DataError, match=r"3 rows below its years, and .* has 2 runs"):
        em.read([DESIGN[:2], study[1]], "a", "cv")
    with pytest.raises(em.DataError, match="one order of runs"):
        em.read([DESIGN, DESIGN[::-1], study[1]], "a", "cv")
    with pytest.raises(em.DataError, match="list the design beside it"):
        em.read(study[1], "a", "cv")
    np.savetxt("cv.txt", SERIES)
    with pytest.raises(em.DataError, match="no row of column names"):
        em.read([DESIGN, "cv.txt"], "a", "cv")


def test_the_published_jules_series(real_data):
    folder = real_data / "jules_series"
    files = [folder / "lhs_u-ao732.txt", folder / "Annual.cs_gb.global_sum.txt.gz"]
    periods = {"change": "1995-2014 minus 1861-1880"}
    data = em.read(files, "alpha_io:l_vg_soil", "cs_gb", periods=periods, keep_extremes=True)
    carbon = np.loadtxt(files[1])[1:]
    np.testing.assert_array_equal(data.x, np.loadtxt(files[0], skiprows=1))
    np.testing.assert_allclose(data.y[:, 0], carbon[:, -20:].mean(axis=1) - carbon[:, :20].mean(axis=1), atol=10)


def test_nameless_runs_follow_the_design_from_a_given_position(tmp_path):
    design = pd.DataFrame({"member": ["LHC3", "LHC1", "LHC2"], "a": [0.3, 0.1, 0.2]})
    lai = xr.DataArray(np.outer([1, 2], [9, 3, 1, 2]), {"pxb": [12, 15]}, ("pxb", "ens"), "lai")
    lai.to_dataset().assign(total=lai.sum("pxb")).to_netcdf(tmp_path / "lai.nc")
    sources = [design, tmp_path / "lai.nc"]
    data = em.read(sources, "a", ["total", "lai"], first_run=1)
    assert data.members == design.member.tolist()
    np.testing.assert_allclose(data.y, 10 * data.x * [3, 1, 2])
    with pytest.raises(em.DataError, match="give first_run=0"):
        em.read(sources, "a", "lai")
    with pytest.raises(em.DataError, match=r"4 rows from position 0, and .* 3 runs"):
        em.read(sources, "a", "lai", first_run=0)
    with pytest.raises(em.DataError, match="there is none"):
        em.read(design.assign(y=1), "a", "y", first_run=1)

"""Ranges by PFT, on a synthetic base file and on the files of the CLM5 ensemble."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import DATA
from helpers.manual import blocks, commands

import emulators as em
from emulators.cli import main

CLM = DATA / "clm5_ppe"
BASE = CLM / "ctsm51_params.c210217_kwo.c210222.nc"
KCN = ["kc_nonmyc", "kn_nonmyc", "akc_active", "akn_active", "ekc_active", "ekn_active"]
real = pytest.mark.skipif(not CLM.exists(), reason="needs the CLM5 ensemble")


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    xr.Dataset(
        {
            "sla": ("pft", [0.0, 10.0, 20.0]),
            "psi": (("segment", "pft"), [[-1.0, -2.0, -4.0]] * 2),
            "kc": ("pft", [1.0, 2.0, 3.0]),
            "kn": 5.0,
            "flat": ("pft", [7.0] * 3),
            "pftname": ("pft", ["bare", "tree", "grass"]),
        }
    ).to_netcdf("base.nc")


def ranges_of(rows, **more):
    return em.Ranges.read(pd.DataFrame(rows, columns=["name", "min", "max"]), "base.nc", **more)


def stored(path):
    with netCDF4.Dataset(path) as dataset:
        dataset.set_auto_mask(False)
        return {name: variable[...] for name, variable in dataset.variables.items()}


def test_each_kind_of_bound_and_back():
    rows = [
        ("sla", "0,8,10", "0,12,50"),
        ("psi", "50percent", "100%"),
        ("flat", 9, 1),
        ("K", "90percent", "900percent"),
    ]
    ranges = ranges_of(rows, variables={"K": ["kc", "kn"]})
    design = pd.DataFrame({"member": ["a", "b"], "sla": [0.25, 1], "psi": [0.0, 1], "flat": [0.25, 0], "K": [0.0, 1]})
    table = ranges.to_physical(design)
    assert table["sla[pft=2]"].tolist() == [20, 50] and table["psi[pft=1]"].tolist() == [-1, -4]
    assert table["flat"].tolist() == [7, 9] and table["kn"].tolist() == [0.5, 50]
    assert table["kc[pft=2]"].tolist() == [0.3, 30]
    pd.testing.assert_frame_equal(ranges.to_unit(table), design)
    np.testing.assert_allclose(ranges.space.defaults, [np.nan, 1 / 3, 0.25, 1 / 11])


def test_a_freed_pft_overrides_the_tied_column_and_the_others_keep_the_base():
    ranges = ranges_of([("sla", 0, 100)])
    em.write_runs({"sla[pft=grass]": [0.5]}, "freed", ranges=ranges)
    em.write_runs({"sla[pft=2]": [0.5], "sla": [0.25]}, "both", ranges=ranges)
    assert stored("freed/run0001/base.nc")["sla"].tolist() == [0, 10, 50]
    assert stored("both/run0001/base.nc")["sla"].tolist() == [25, 25, 50]
    assert em.read_design("both", ["sla", "sla[pft=2]"], ranges=ranges).to_numpy().tolist() == [[0.25, 0.5]]
    assert ranges.to_unit({"sla[pft=2]": [50]}).to_dict("list") == {"sla[pft=2]": [0.5]}
    with pytest.raises(em.DataError, match="sla are not at one point"):
        em.read_design("both", ["sla"], ranges=ranges)


def test_a_log_scale():
    ranges = em.Ranges.read({"name": ["kn"], "lower": [0.1], "upper": [1000], "scale": ["log"]}, "base.nc")
    assert ranges.to_physical({"kn": [0.5]})["kn"].item() == pytest.approx(10)
    assert ranges.to_unit({"kn": [1.0]})["kn"].item() == pytest.approx(0.25)


def test_tables_by_pft_keep_the_direction_of_the_first_table():
    lower, upper = (pd.DataFrame({"tree": [end]}, index=["psi"]) for end in (-3.0, -1.0))
    with pytest.warns(em.EmulatorWarning, match="psi they run the other way"):
        ranges = ranges_of([("psi", "50percent", "50percent")], lower=lower, upper=upper)
    assert ranges.to_physical({"psi": [0.0]}).iloc[0].tolist() == [-0.5, -1, -2]
    alone = em.Ranges.read(netcdf="base.nc", lower=lower, upper=upper)
    assert alone.to_physical({"psi": [0.0]}).to_dict("list") == {"psi[pft=1]": [-3]}
    with pytest.raises(em.DataError, match=r"Only one of the tables .* for psi under grass"):
        em.Ranges.read(netcdf="base.nc", lower=lower.assign(grass=-5.0), upper=upper)


@pytest.mark.parametrize(
    ("row", "design", "message"),
    [
        (("sla", "1,2,3,4", 5), {}, "list of 4 bounds"),
        (("sla", "low", 5), {}, "min of sla is 'low'"),
        (("sla", 0, "1e999"), {}, "infinite bound"),
        (("sla", "pft", "pft"), {}, "sla has no bounds"),
        (("sla", 0, 1), {"sla": [1.5]}, "from 0 to 1, but sla has 1.5"),
        (("sla", 0, 1), {"slat": [0.5]}, "no ranges for slat.*Did you mean 'sla'"),
        (("sla", 0, 1), {"sla[pft=3]": [0.5]}, "pft runs from 0 to 2"),
        (("sla", 0, 1), {"sla[pft=1]": [0.5], "sla[pft=tree]": [0.5]}, "set the same value"),
    ],
)
def test_faults_are_named(row, design, message):
    with pytest.raises(em.DataError, match=message):
        ranges_of([row]).to_physical(design)


def test_all_that_the_base_file_lacks_is_listed_and_can_be_left_out(tmp_path):
    names = [f"new{i}" for i in range(10)]
    with pytest.warns(em.EmulatorWarning, match=", ".join(names)):
        ranges = ranges_of([("kn", 0, 2), *((name, "5%", "5%") for name in names)])
    design = em.make_design(ranges.space, 3, "latin_hypercube")
    with pytest.raises(em.DataError, match=f"lacks {', '.join(names)}.*leave_out"):
        em.write_runs(design, "runs", ranges=ranges)
    assert ranges.lacking == names and not (tmp_path / "runs").exists()
    first = em.write_runs(design, "runs", ranges=ranges, leave_out="new*")[0]
    assert stored(first / "base.nc")["kn"] == 2 * design["kn"].iloc[0]


@real
def test_the_clm5_ensemble_has_its_authors_values():
    with pytest.warns(em.EmulatorWarning, match="lacks KCN,"):
        em.Ranges.read(CLM / "lhc_220926.csv", BASE)
    ranges = em.Ranges.read(CLM / "lhc_220926.csv", BASE, variables={"KCN": KCN})
    design = pd.read_csv(CLM / "lhc220926.txt").head(2)
    folder = em.write_runs(design, "runs", namelist=CLM / "user_nl_clm", ranges=ranges)[0]
    old, new, u = stored(BASE), stored(folder / BASE.name), design.iloc[0]
    np.testing.assert_allclose(new["psi50"], old["psi50"] * (0.7 + 0.6 * u["psi50"]))
    np.testing.assert_allclose(new["akn_active"], old["akn_active"] * (0.1 + 9.9 * u["KCN"]))
    np.testing.assert_allclose(new["soilpsi_off"], -0.64 - 0.32 * u["soilpsi_off"])
    np.testing.assert_allclose(new["kmax"][:, 1], 3e-9 + 3.5e-8 * u["kmax"])
    np.testing.assert_allclose(new["FUN_fracfixers"], u["FUN_fracfixers"])
    pd.testing.assert_frame_equal(ranges.to_unit(ranges.to_physical(design)), design)


@real
def test_a_freed_clm5_design_is_read_back_and_nothing_else_changes():
    tables = {"lower": CLM / "PFTparameters-min.csv", "upper": CLM / "PFTparameters-max.csv"}
    with pytest.warns(em.EmulatorWarning, match="For psi50 they run the other way"):
        ranges = em.Ranges.read(CLM / "lhc_220926.csv", BASE, variables={"KCN": KCN}, **tables)
    freed = pd.read_csv(tables["lower"], index_col=0).index
    shared = [name for name in ranges.space.names if name not in freed]
    names = [*shared, *(f"{name}[pft={pft}]" for name in freed for pft in range(1, 15))]
    design = pd.DataFrame(np.random.default_rng(0).random((100, 188)), columns=names)
    folders = em.write_runs(design, "runs", namelist=CLM / "user_nl_clm", ranges=ranges)
    back = em.read_design("runs", names, CLM / "user_nl_clm", ranges=ranges)
    design[[f"stem_leaf[pft={pft}]" for pft in (12, 13, 14)]] = np.nan  # Grasses have no stems.
    np.testing.assert_allclose(back, design, atol=1e-12)
    old, new = stored(BASE), stored(folders[-1] / BASE.name)
    with netCDF4.Dataset(BASE) as base, netCDF4.Dataset(folders[-1] / BASE.name) as copy:
        assert repr(base) == repr(copy)
        assert [repr(own) for own in base.variables.values()] == [repr(own) for own in copy.variables.values()]
    assert {name for name in old if not np.array_equal(old[name], new[name], old[name].dtype.kind == "f")} == (
        {*ranges.space.names, *KCN} - {"KCN", "jmaxb1"}
    )
    assert all((old[name][..., [0, *range(15, 79)]] == new[name][..., [0, *range(15, 79)]]).all() for name in freed)
    assert f"paramfile = '{folders[-1].resolve() / BASE.name}'" in (folders[-1] / "user_nl_clm").read_text()


def test_one_at_a_time_runs_leave_the_rest_as_in_the_base_files(tmp_path):
    """No coordinate gives the base file's `sla`, its `kn` is out of range, and `user_nl_clm` has no `new`."""
    rows = [("sla", 5, 30), ("kn", 1, 2), ("psi", "10%", "30%"), ("old", 2, 3), ("new", 2, 3)]
    files = {"namelist": "user_nl_clm", "ranges": ranges_of(rows), "append": "new"}
    (tmp_path / "user_nl_clm").write_text("old = 1d0\n")
    (tmp_path / "note").write_text("{{ kn }}")
    design = em.make_design(files["ranges"].space, method="one_at_a_time")
    old, changes = stored("base.nc"), {}
    for folder in em.write_runs(design.round(12), "runs", "note", **files):
        new, lines = stored(folder / "base.nc"), (folder / "user_nl_clm").read_text().splitlines()
        changes[folder.name] = [name for name in old if not np.array_equal(old[name], new[name])]
        changes[folder.name] += [line[:3] for line in lines[:-1] if line != "old = 1d0"]
        assert float((folder / "note").read_text()) == new["kn"]
    assert changes == {"default": []} | {f"{row[0]}_{end}": [row[0]] for row in rows for end in ("min", "max")}
    assert stored("runs/sla_max/base.nc")["sla"].tolist() == [30] * 3
    pd.testing.assert_frame_equal(em.read_design("runs", list(design), **files), design.sort_index())
    alone, renamed = em.write_runs(design.loc[["kn_max", "kn_min"]].rename({"kn_min": "other"}), "some", **files)
    assert stored(alone / "base.nc")["sla"].tolist() == [0, 10, 20]
    assert stored(renamed / "base.nc")["sla"].tolist() == [17.5] * 3


@real
def test_the_page_on_parameter_files(tmp_path):
    page = "docs/parameter-files.md"
    (tmp_path / "params.nc").symlink_to(BASE)
    (tmp_path / "user_nl_clm").touch()
    (tmp_path / "ranges.csv").write_text(*blocks(page, "csv"))
    exec("\n".join(blocks(page, "python")), names := {"em": em})
    assert names["back"].to_dict("list") == names["table"]
    pd.testing.assert_frame_equal(names["unit"], names["design"])
    main(*commands(page))
    for folder in ("wave0/run0020", "design/runs/run0020"):
        assert stored(f"{folder}/params.nc")["leafcn"][1] == names["physical"]["leafcn[pft=1]"].iloc[-1]

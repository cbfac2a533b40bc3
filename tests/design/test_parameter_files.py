"""NetCDF and JSON parameter files, `user_nl_clm` and `rose-app.conf`. All the files are synthetic."""

import json
import sys
from pathlib import Path

import netCDF4
import numpy as np
import pandas as pd
import pytest
from helpers.common import contents

import emulators as em
from emulators.cli import main

FATES = """{
  "attributes": {"history": "made up, 1.5 \\"null\\""},
  "dimensions": {"fates_pft": 3, "fates_plant_organs": 2},
  "parameters": {
    "fates_pftname": {"dtype": "string", "dims": ["fates_pft"], "data": ["tree", "shrub", "c4_grass"]},
    "fates_q10": {"dtype": "float", "dims": ["scalar"], "units": "1", "data": [1.50]},
    "fates_agb": {"dtype": "float", "dims": ["fates_pft"], "data": [1.0e-1, null, -999.9]},
    "fates_mode": {"dtype": "integer", "dims": ["fates_pft"], "data": [3, 3, 5]},
    "fates_nitr": {"dtype": "float", "dims": ["fates_plant_organs", "fates_pft"],
      "data": [[1.0, 2.0, 3.0],[4.0, 5.0, 6.0]]}
  }
}"""
ROSE = """\
meta=jules-standalone/vn7.4

[env]
kaps=1

[file:pft_params.nml]
source=namelist:jules_pftparm (namelist:jules_cropparm)

[!!namelist:jules_cropparm]
knl_io=1.0
t_bse_io=2*273.15

[namelist:jules_drive]
data_start='2000-01-01 00:00:00'
file=$DRIVE/${SITE}.nc
nvars=$N

[namelist:jules_output_profile(1)]
output_period=1800

[namelist:jules_output_profile(2)]
output_period=86400

[namelist:jules_pftparm]
# alpha_io=9.0 was tried
alpha_io=2*0.08,0.04,
        =0.06,
# the shrubs
        =2*0.05
!!can_struct_a_io=1.0,1.0,
                 =1.0
!f0_io=0.875
knl_io=6*0.2
l_spec=.false.
scheme='jacobs'
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_base()
    Path("user_nl_clm").write_text("! common settings\nhist_fincl1 = 'GPP', 'TLAI'\nbaseflow_scalar = 0.001d0 ! tuned")
    Path("fates.json").write_text(FATES)
    Path("rose-app.conf").write_text(ROSE)


def make_base(kind="NETCDF3_CLASSIC"):
    with netCDF4.Dataset("params.nc", "w", format=kind) as file:
        file.history = "made up"
        for dim, size in {"pft": 3, "segment": 2, "depth": 2, "length": 5}.items():
            file.createDimension(dim, size)
        for name, (dtype, dims, values, fill) in {
            "fff": ("f8", (), 0.5, None),
            "slatop": ("f4", ("pft",), [0.0, 0.25, 0.5], None),
            "kmax": ("f8", ("segment", "pft"), [[1, 2, 3], [4, 5, 6]], None),
            "laimx": ("f8", ("pft",), [-1, 5, 5], -1),
            "mxmat": ("i2", ("pft",), [100, 150, 150], None),
            "depth": ("f4", ("depth",), [0.1, 2], None),
            "porosity": ("f8", ("depth",), [0.4, 0.3], None),
            "packed": ("i2", (), 3, None),
            "pftname": ("S1", ("pft", "length"), [list("bare "), list("tree "), list("grass")], None),
        }.items():
            file.createVariable(name, dtype, dims, fill_value=fill, zlib=True)[...] = np.array(values, dtype)
            file[name].units = "made up"
        file["porosity"].valid_range = [0.0, 1.0]
        file["packed"].scale_factor = 0.5
    Path("params.nc").chmod(0o444)


def described(path):
    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        layout = [(name, v.dtype, v.dimensions, str(vars(v)), v.filters()) for name, v in file.variables.items()]
        return (file.data_model, vars(file), layout), {name: v[...].tolist() for name, v in file.variables.items()}


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF4_CLASSIC", "NETCDF4"])
def test_only_the_named_elements_change(kind):
    Path("params.nc").unlink()
    make_base(kind)
    run = {"fff": 2.5, "slatop": 2, "kmax[pft=grass]": 9, "kmax[pft=0, segment=1]": 8, "laimx": 7, "mxmat[pft=1]": 90}
    run["porosity[depth=0.1]"] = 0.5
    options = {"netcdf": "params.nc", "multipliers": "slatop"}
    (folder,) = em.write_runs(run, "runs", **options)
    (layout, old), (new_layout, new) = described("params.nc"), described(folder / "params.nc")
    changes = {"fff": 2.5, "slatop": [0, 0.5, 1], "kmax": [[1, 2, 9], [8, 5, 9]], "laimx": [-1, 7, 7]}
    assert new == old | changes | {"mxmat": [100, 90, 150], "porosity": [0.5, 0.3]} and new_layout == layout
    assert em.read_design("runs", list(run), **options).to_dict("records") == [run]
    assert em.write_runs(run, "runs", **options) == [folder]
    with pytest.raises(em.EmulatorError, match="other settings"):
        em.write_runs(run | {"fff": 2.6}, "runs", **options)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"mxmat[pft=1]": [2, 2.5]}, "run0002 gives mxmat the value 2.5, which its type, int16, cannot hold"),
        ({"mxmat[pft=1]": [2, 40000]}, "int16, cannot hold"),
        ({"slatop[pft=1]": [1, 1e40]}, "float32, cannot hold"),
        ({"slatop[pft=1]": [1, 1e-60]}, "float32, cannot hold"),
        ({"laimx": [1, -1]}, "marks a missing value"),
        ({"mxmat[:]": [1, -32767]}, "marks a missing value"),
        ({"porosity[:]": [1, 1.5]}, "outside its valid range"),
        ({"fff": ["high"]}, "the word 'high'"),
        ({"slatop": [0.1]}, r"several values.*slatop\[:\]"),
        ({"slatop[pft=3]": [0.1]}, "pft runs from 0 to 2"),
        ({"slatop[pft=gras]": [0.1]}, "Did you mean 'grass'"),
        ({"slatop[layer=1]": [0.1]}, r"has the dimensions \(pft\)"),
        ({"kmax[pft=1]": [1], "kmax[segment=0]": [1]}, "set the same value"),
        ({"packed": [1]}, "text or packed"),
        ({f"{name}[pft=1]": [1] for name in "abcdefghij"}, "no place for a, b, c, d, e, f, g, h, i, j, which"),
        ({"slatpo[pft=1]": [1]}, "Did you mean 'slatop'.*append.*leave_out"),
    ],
)
def test_a_fault_is_refused_before_any_folder_is_written(table, message):
    with pytest.raises(em.DataError, match=message):
        em.write_runs(table, "runs", netcdf="params.nc", namelist="user_nl_clm")
    assert not Path("runs").exists()


def test_json_changes_only_in_its_numbers():
    run = {"fates_q10": 2, "fates_agb": 2, "fates_mode[fates_pft=shrub]": 1, "fates_nitr[fates_pft=3]": 1e-7}
    (folder,) = em.write_runs(run, "runs", json="fates.json", multipliers="fates_agb")
    wanted = FATES.replace("1.50", "2.0").replace("1.0e-1", "0.2").replace("3, 3, 5", "3, 1, 5")
    assert (folder / "fates.json").read_text() == wanted.replace("3.0]", "1e-07]").replace("6.0]", "1e-07]")
    assert em.read_design("runs", list(run), json="fates.json", multipliers="fates_agb").to_dict("records") == [run]
    with pytest.raises(em.DataError, match="int32, cannot hold"):
        em.write_runs({"fates_mode[:]": [1.5]}, "other", json="fates.json")
    with pytest.raises(em.DataError, match="fates_pft runs from 1 to 3"):
        em.write_runs({"fates_agb[fates_pft=0]": [1.5]}, "other", json="fates.json")
    Path("plain.json").write_text(json.dumps({"k": 1}))
    with pytest.raises(em.DataError, match="takes a template"):
        em.write_runs({"k": [1.5]}, "other", json="plain.json")


def test_user_nl_clm_gains_the_variables_that_it_lacks():
    run = {"baseflow_scalar": 0.5, "jmaxb1": 0.17, "method": "Medlyn2011", "n": 3}
    (folder,) = em.write_runs(run, "runs", namelist="user_nl_clm")
    assert (folder / "user_nl_clm").read_text().splitlines()[2:] == [
        "baseflow_scalar = 0.5d0 ! tuned",
        "jmaxb1 = 0.17",
        "method = 'Medlyn2011'",
        "n = 3",
    ]
    assert em.read_design("runs", list(run), "user_nl_clm").to_dict("records") == [run]
    with pytest.raises(em.DataError, match="jmaxb1 is a multiplier"):
        em.write_runs(run, "other", namelist="user_nl_clm", multipliers="jmaxb1")


def test_each_run_is_pointed_at_its_own_parameter_files():
    run, files = {"fff": 1, "fates_q10": 2, "jmaxb1": 0.1}, {"netcdf": "params.nc", "json": "fates.json"}
    Path("user_nl_clm").write_text('paramfile = "/data/old.nc"\r\n', newline="")
    (folder,) = em.write_runs(run, "runs", namelist="user_nl_clm", append="jmaxb1", **files)
    assert (folder / "user_nl_clm").read_bytes().decode().split("\r\n") == [
        f"paramfile = '{folder.resolve()}/params.nc'",
        "jmaxb1 = 0.1",
        f"fates_paramfile = '{folder.resolve()}/fates.json'",
        "",
    ]
    Path("user_nl_clm").write_text("paramfile = '/cluster/{{ member }}/params.nc'\n")
    (folder,) = em.write_runs({"fff": 1}, "moved", namelist="user_nl_clm", netcdf="params.nc")
    assert (folder / "user_nl_clm").read_text() == "paramfile = '/cluster/run0001/params.nc'\n"


def test_rose_settings_change_where_they_stand():
    run = {"alpha_io": 2, "knl_io(2)": 0.5, "l_spec": 1, "jules_output_profile(2).output_period": 60, "scheme": "it's"}
    (folder,) = em.write_runs(run, "runs", namelist="rose-app.conf", multipliers="alpha_io")
    wanted = ROSE.replace("2*0.08,0.04", "2*0.16,0.08").replace("0.06", "0.12").replace("2*0.05", "2*0.1")
    wanted = wanted.replace("6*0.2", "0.2, 0.5, 4*0.2").replace(".false.", ".true.").replace("86400", "60")
    assert (folder / "rose-app.conf").read_text() == wanted.replace("jacobs", "it''s")
    assert em.read_design("runs", list(run), "rose-app.conf", multipliers="alpha_io").to_dict("records") == [run]
    (folder,) = em.write_runs({"alpha_io(6)": 0.5}, "last", namelist="rose-app.conf")
    assert (folder / "rose-app.conf").read_text() == ROSE.replace("2*0.05", "0.05, 0.5")


@pytest.mark.parametrize("name", ["t_bse_io", "can_struct_a_io", "f0_io", "kaps"])
def test_what_rose_does_not_write_is_no_place(name):
    with pytest.raises(em.DataError, match=f"no place for {name}.*Rose ignores"):
        em.write_runs({name: [1]}, "runs", namelist="rose-app.conf")


def test_categories_are_written_as_words_by_the_command():
    Path("run.sh").write_text("model --scheme {{ scheme }}")
    command = ["design", "space={scheme:[medlyn,none]}", "n=2", "namelist=rose-app.conf", "template=run.sh"]
    main(command)
    before = contents("design")
    main(command)
    design = pd.read_csv("design/design.csv", index_col=0)["scheme"]
    assert contents("design") == before and {*design} == {"medlyn", "none"}
    assert Path("design/runs/run0001/run.sh").read_text() == f"model --scheme {design.iloc[0]}"
    assert em.read_design("design/runs", "scheme", "rose-app.conf")["scheme"].equals(design)
    with pytest.raises(em.DataError, match="cannot take the word 'medlyn'"):
        em.write_runs({"knl_io": ["medlyn"]}, "runs", namelist="rose-app.conf")


def test_a_study_writes_categories_as_words():
    Path("observed.csv").write_text("name,value,sd\ny,1,1\n")
    main(["wave", "step=start", "folder=study", "space={fff:[1,2],scheme:[medlyn,none]}", "observations=observed.csv"])
    main(["wave", "step=propose", "folder=study", "n=4", "netcdf=params.nc", "namelist=rose-app.conf"])
    back = em.read_design("study/wave-0/runs", ["fff", "scheme"], "rose-app.conf", netcdf="params.nc")
    pd.testing.assert_frame_equal(back, pd.read_csv("study/wave-0/design.csv", index_col="member")[["fff", "scheme"]])
    assert {*back["scheme"]} == {"medlyn", "none"}
    study = em.Study("study")
    assert study.record(back.assign(y=back["fff"])).new == 4
    with pytest.raises(em.DataError, match="not those of the design"):
        study.record(back.assign(y=back["fff"], scheme="none"))


def test_the_commands_take_ranges():
    Path("ranges.csv").write_text("param,loc,min,max\nK,P,50%,50%\njmaxb1,N,0.1,0.2\n")
    files = ["ranges={table:ranges.csv,variables:{K:[slatop,kmax]}}", "netcdf=params.nc", "namelist=user_nl_clm"]
    main(["design", "n=4", *files])
    Path("observed.csv").write_text("name,value,sd\ny,1,1\n")
    main(["wave", "step=start", "folder=study", "space={K:[0,1],jmaxb1:[0,1]}", "observations=observed.csv"])
    main(["wave", "step=propose", "folder=study", "n=4", *files])
    ranges = em.Ranges.read("ranges.csv", "params.nc", variables={"K": ["slatop", "kmax"]})
    for folder in ("design", "study/wave-0"):
        back = em.read_design(f"{folder}/runs", ranges.space, "user_nl_clm", ranges=ranges)
        np.testing.assert_allclose(back, pd.read_csv(f"{folder}/design.csv")[["K", "jmaxb1"]], atol=1e-6)


def test_a_program_reads_its_own_file_and_is_known_by_its_ranges():
    Path("model.py").write_text(
        "import netCDF4\nprint(netCDF4.Dataset(open('user_nl_clm').read().split(\"'\")[-2])['fff'][...])"
    )

    def search(upper):
        ranges = {"table": {"name": ["fff"], "min": [10], "max": [upper]}}
        program = em.Program([sys.executable, "model.py"], netcdf="params.nc", namelist="user_nl_clm", ranges=ranges)
        return em.optimise(program, {"fff": (0, 1)}, budget=4, folder="search")

    result = search(20)
    assert result["best_value"].item() == pytest.approx(10 + 10 * result["best_x"].item())
    with pytest.raises(em.EmulatorError, match="its ranges"):
        search(30)
    with pytest.raises(em.DataError, match="int16, cannot hold"):
        em.optimise(em.Program("true", netcdf="params.nc"), {"mxmat[pft=1]": (100, 200)}, budget=4)


def test_freed_inputs_reach_every_kind_of_file():
    rows = {"kmax[segment=1]": (10, 20), "fates_nitr": ("50%", "50%"), "knl_io": (1, 2), "fff": (3, 4)}
    files = {"netcdf": "params.nc", "json": "fates.json", "namelist": "rose-app.conf"}
    files["ranges"] = {"table": pd.DataFrame(rows, ["min", "max"]).T.reset_index(names="name")}
    tied = em.from_function(lambda x: x[:, :2], dict.fromkeys(rows, (0, 1)), ["tree", "grass"])
    freed = em.free(tied, list(rows)[:3], {"pft": {"tree": 1, "grass": 2}})
    run = {name: 1.0 if "pft=2" in name else 0.0 for name in freed.inputs}
    (folder,) = em.write_runs(run, "runs", **files)
    assert described(folder / "params.nc")[1]["kmax"] == [[1, 2, 3], [4, 10, 20]]
    assert json.loads((folder / "fates.json").read_text())["parameters"]["fates_nitr"]["data"][1] == [2, 7.5, 6]
    assert "knl_io=1.0, 2.0, 4*0.2\n" in (folder / "rose-app.conf").read_text()
    assert em.read_design("runs", freed.inputs, **files).to_dict("records") == [run]


def test_categories_stand_beside_ranges():
    ranges = em.Ranges.read({"name": ["fff"], "min": [1], "max": [3]}, "params.nc")
    space = em.Space({"fff": (0, 1), "scheme": ["medlyn", "none"], "mxmat[pft=0]": {"categories": [60, 90]}})
    design = em.make_design(space, method="one_at_a_time")
    em.write_runs(design, "runs", namelist="rose-app.conf", ranges=ranges, space=space)
    assert "scheme='none'" in Path("runs/scheme_none/rose-app.conf").read_text()
    new = described("runs/mxmat_pft_0_90/params.nc")[1]
    assert (new["mxmat"], new["fff"]) == ([90, 150, 150], 0.5)
    back = em.read_design("runs", space, "rose-app.conf", ranges=ranges)
    pd.testing.assert_frame_equal(back, design.sort_index(), check_dtype=False)


def test_a_program_is_given_its_category_as_a_word():
    Path("model.py").write_text("import sys\nprint(len(sys.argv[1]) + open('user_nl_clm').read().count('\\'long\\''))")
    program = em.Program([sys.executable, "model.py", "{{ a }}"], namelist="user_nl_clm")
    result = em.optimise(program, {"a": ["four", "to"], "b": ["long", "short"]}, budget=4)
    assert result["best_value"].item() == 2

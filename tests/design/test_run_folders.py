import os
import shutil
from pathlib import Path

import f90nml
import numpy as np
import pandas as pd
import pytest
from helpers.common import contents

import emulators as em
from emulators.cli import main
from emulators.design.run_folders import RunFolders, write_runs
from emulators.design.space_filling import make_design

NAMELIST = """\
Made-up settings in the style of JULES. It's free text up here, with alpha_io = 9.
&jules_pftparm
  ! alpha_io = 1, 2 was the old value / in £
  ALPHA_IO = 3*0.08, 0.04,   ! trees, then C3
             4.0D-2,
  kaps = 3.22d-7, 9.65d-9
  lai_max_io = 9, 7,
  knl_io=5*0.2, tlow_io(1) = -10.0, tlow_io(2) = 5.0,
  name_io = 'it''s ! a/b, f0_io = 3', "x",
  grid(1,2) = 2.5, off = 2*0.0, gap = 1.0, , 3.0, shared = 1
/
&jules_soil l_vg_soil=.false., layers = 4, shared = 2, soil%depth = 1.5 /
"""
SPACE = "name,lower,upper,scale,kind,default\nalpha_io,0.5,2,log,multiplier,\nl_vg_soil,0,1,switch,,0\n"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pft.nml").write_text(NAMELIST, encoding="utf-8")
    Path("space.csv").write_text(SPACE)
    return tmp_path


def patched(values, **options):
    return write_runs(values, "runs", namelist="pft.nml", **options)[0] / "pft.nml"


def test_a_fortran_reader_sees_the_new_values_and_nothing_else_changed(here):
    factors = {"alpha_io": 1 / 3, "kaps": 1e-9, "lai_max_io": 1.5, "tlow_io": 2.0}
    values = {"knl_io(2:3)": 0.7, "l_vg_soil": 0.8, "layers": 6, "jules_soil.shared": 5, "gap(3)": 1e22}
    path = patched(factors | values | {"grid(1, 2)": 4.25, "soil%depth": 0.1}, multipliers=list(factors))
    expected, found = (f90nml.reads(text[text.index("&") :]) for text in (NAMELIST, path.read_text("utf-8")))
    pft, soil = expected["jules_pftparm"], expected["jules_soil"]
    for name, factor in factors.items():
        pft[name] = [factor * value for value in pft[name]]
    pft["knl_io"][1:3], pft["gap"][2], pft["grid"][0][0] = [0.7, 0.7], 1e22, 4.25
    soil["l_vg_soil"], soil["layers"], soil["shared"], soil["soil"]["depth"] = True, 6, 5, 0.1
    assert found.todict() == expected.todict() and isinstance(found["jules_soil"]["layers"], int)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("cp1252", "\r\n"), ("utf-8-sig", "\r")])
def test_every_other_byte_is_kept(here, encoding, newline):
    text = NAMELIST[NAMELIST.index("&") :].replace("\n", newline)
    Path("pft.nml").write_bytes(text.encode(encoding))
    path = patched({"alpha_io": 2, "kaps": 1, "l_vg_soil": 0, "knl_io(1)": 0.5}, multipliers=["alpha_io", "kaps"])
    for old, new in {"3*0.08, 0.04": "3*0.16, 0.08", "4.0D-2": "0.08D0", "5*0.2": "0.5, 4*0.2"}.items():
        text = text.replace(old, new)
    assert path.read_bytes() == text.encode(encoding)


def test_multipliers_of_an_array_and_of_one_element_combine(here):
    text = patched({"knl_io": 2, "knl_io(5)": 4}, multipliers="knl*").read_text("utf-8")
    assert "knl_io=4*0.4, 1.6," in text


@pytest.mark.parametrize(
    ("values", "multipliers", "message"),
    [
        ({"alpha": 1}, None, "no place for alpha.*Did you mean 'alpha_io'"),
        ({"f0_io": 1}, None, "no place for f0_io"),
        ({"alpha_io": 1}, None, "Make it a multiplier"),
        ({"alpha_io(6)": 1}, None, "5 values"),
        ({"gap(2)": 1}, None, "not among them"),
        ({"shared": 1}, None, "jules_pftparm.shared"),
        ({"name_io": 1}, None, "not a number"),
        ({"off": 2}, "off", "would not change it"),
        ({"l_vg_soil": 2}, None, "from 0 to 1"),
        ({"knl_io": 1, "knl_io(1)": 2}, None, "set the same value"),
        ({"layers": np.nan}, None, "no finite value"),
        ({"member": "../up", "layers": 1}, None, "names its folder"),
        ({"member": ["a", "A"], "layers": [1, 2]}, None, "repeat"),
    ],
)
def test_what_cannot_be_set_is_refused_before_anything_is_written(here, values, multipliers, message):
    with pytest.raises(em.EmulatorError, match=message):
        patched(values, multipliers=multipliers)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("&a k = 1\n&b j = 2 /", "does not end with /"), ("&a\nk = 1,\nj = 'open /", "line 3"), ("k = 1", "No &group")],
)
def test_a_broken_namelist_is_named(here, text, message):
    Path("pft.nml").write_text(text)
    with pytest.raises(em.EmulatorError, match=message):
        patched({"k": 2})


def test_a_forgotten_multiplier_is_pointed_out(here):
    with pytest.warns(em.EmulatorWarning, match="mark them as multipliers"):
        patched({"knl_io": 1.5}, space={"knl_io": {"lower": 0.5, "upper": 2, "default": 1}})


def test_a_design_remembers_its_multipliers_until_they_are_turned_into_values(here):
    design = make_design({"shared": {"lower": 3, "upper": 4, "kind": "multiplier", "default": 3}}, 2)
    Path("own.nml").write_text("&own shared = 2.0 /\n")
    for folder, table in {"factors": design, "values": 2 * design}.items():
        first, _ = write_runs(table, folder, namelist="own.nml")
        assert f90nml.read(first / "own.nml")["own"]["shared"] == pytest.approx(2 * design["shared"].iloc[0])


def test_a_wrong_placeholder_is_found_on_its_own_line(here):
    Path("input.txt").write_text("{{ k }} {{ k }}\n\n{{ k }}\n" * 3 + "{{ q }}\n")
    with pytest.raises(em.EmulatorError, match=r"Line 10 of input\.txt"):
        write_runs({"k": [1.0]}, "runs", "input.txt")


def test_a_template_folder_with_namelists_links_and_binaries(here):
    Path("case/input").mkdir(parents=True)
    Path("case/output").mkdir()
    Path("case/input/soil.nml").write_text("&soil id = '{{ member }}', k = {{ k }}, depth = 2*1.5 /")
    Path("case/job.sh").write_text("${#a[@]} {{k:.2e}} {{ m * 0.5, 2d0 }} {{ on:logical }} {{on:bool}} {{ SITE }}")
    Path("case/job.sh").chmod(0o755)
    Path("case/model.exe").write_bytes(b"\0{{ k }}")
    Path("case/forcing").symlink_to("../pft.nml")
    table = pd.DataFrame({"k": 0.1 + 0.2, "m": 3, "on": 1, "depth": 2.5}, pd.Index(["007"], name="member"))
    with pytest.raises(em.EmulatorError, match=r"Line 1 of job\.sh has \{\{ SITE"):
        write_runs(table, "runs", "case", "case/input/soil.nml")
    with pytest.raises(em.EmulatorError, match="no place for depth"):
        write_runs(table, "runs", "case", ignore="SITE")
    with pytest.raises(em.EmulatorError, match="inside the template"):
        write_runs(table, "case/runs", "case")
    (run,) = write_runs(table, "runs", "case", "case/input/soil.nml", ignore="SITE")
    assert sorted(path.name for path in run.iterdir()) == ["forcing", "input", "job.sh", "model.exe", "output"]
    assert (run / "input/soil.nml").read_text() == "&soil id = '007', k = 0.30000000000000004, depth = 2*2.5 /"
    assert (run / "job.sh").read_text() == "${#a[@]} 3.00e-01 1.5, 6.0d0 .true. true {{ SITE }}"
    assert os.access(run / "job.sh", os.X_OK) and (run / "model.exe").read_bytes() == b"\0{{ k }}"
    assert (run / "forcing").readlink() == here / "pft.nml"
    (run / "model.exe").write_bytes(b"\0rebuilt")
    with pytest.warns(em.EmulatorWarning, match="left as they are"):
        write_runs(table, "runs", "case", "case/input/soil.nml", ignore="SITE")
    assert (run / "model.exe").read_bytes() == b"\0rebuilt"


COMMAND = ["design", "space=space.csv", "n=6", "method=sobol", "namelist=pft.nml", "default_run=true"]


def test_the_command_writes_the_table_in_full_and_a_folder_for_each_member(here):
    main(COMMAND)
    table = pd.read_csv("design/design.csv", index_col="member")
    assert list(table.index) == ["default", *(f"run000{i}" for i in range(1, 7))]
    assert np.array_equal(table, make_design("space.csv", 6, "sobol", default_run=True))
    assert Path("design/runs/default/pft.nml").read_text("utf-8") == NAMELIST
    for member, row in table.iterrows():
        found = f90nml.read(f"design/runs/{member}/pft.nml")
        assert found["jules_pftparm"]["alpha_io"] == [row.alpha_io * value for value in [0.08] * 3 + [0.04] * 2]
        assert found["jules_soil"]["l_vg_soil"] == row.l_vg_soil
    before = contents("design")
    main(["design", "table=design/design.csv", "multipliers=alpha_io", "namelist=pft.nml"])
    assert contents("design") == before


def test_a_killed_command_is_finished_by_a_repeat(here, monkeypatch, capsys):
    main([*COMMAND, "out=whole"])
    build = RunFolders.build

    def dying(self, run, folder):
        build(self, run, folder)
        if run["member"] == "run0003":
            (folder / "pft.nml").write_text("&half")
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RunFolders, "build", dying)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        main(COMMAND)
    main(COMMAND)
    assert "Wrote 4 run folders in design/runs, and kept 3." in capsys.readouterr().out
    assert contents("design") == contents("whole")


def test_results_are_never_touched(here):
    main(COMMAND)
    Path("design/runs/run0002/result.txt").write_text("a week of computing")
    pd.read_csv("design/design.csv").assign(npp=60)[::-1].to_csv("design/design.csv", index=False)
    before = contents("design")
    main(COMMAND)
    with pytest.raises(SystemExit, match="holds another design"):
        main([*COMMAND, "seed=1"])
    Path("pft.nml").write_text(NAMELIST.replace("layers = 4", "layers = 5"), encoding="utf-8")
    with pytest.raises(SystemExit, match="7 run folders with other settings"):
        main(COMMAND)
    assert contents("design") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "space=parameters.csv"),
        (["space=space.csv", "n=2", "namelist=absent.nml"], "no namelist absent.nml"),
        (["space={k:[0,1]}", "namelist=pft.nml"], "no place for k"),
        (["space=space.csv", "n=2", "multipliers=alpha_io"], "Give a template, a namelist or"),
        (["table=space.csv", "n=4"], "n is for a new design"),
        (["space=space.csv", "n=2", "prefix=a/b"], "names its folder"),
    ],
)
def test_the_command_names_a_fault_and_writes_nothing(here, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["design", *arguments])
    assert not Path("design").exists()

"""The manual's commands run, its links lead somewhere, and its reference is whole.

Pages that need files of their own kind are run by the tests of their feature.
"""

import re
from pathlib import Path

import f90nml
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import ROOT, make_runs
from helpers.manual import blocks, commands
from helpers.page import Page

import emulators as em
from emulators.cli import COMMANDS, HELP, main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
pytestmark = pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")


def simulate(design):
    return design.eval("npp = 40 + 30 * sin(2 * a) + 5 * b\ncVeg = 400 * exp(b - c) + 100 * a")


@pytest.fixture
def files(tmp_path, monkeypatch):
    """What the pages take a user to have: synthetic runs, one of which failed, their ranges and observations."""
    monkeypatch.chdir(tmp_path)
    runs = simulate(make_runs(40)[["a", "b", "c"]])
    runs.loc[1, ["npp", "cVeg"]] = None
    runs.to_csv("runs.csv", index_label="member")
    Path("obs.csv").write_text("name,value,sd,discrepancy\nnpp,60,3,2\ncVeg,500,25,20\n")
    Path("limits.csv").write_text("name,lower,upper\nnpp,50,70\ncVeg,400,600\n")
    Path("parameters.csv").write_text("name,lower,upper,default\na,0,1,0.5\nb,0,1,0.5\nc,0,1,0.5\n")
    for folder in ("jules", "namelists"):
        Path(folder).mkdir()
        Path(folder, "land.nml").write_text("&land a = 0.5, b = 0.5, c = 0.5 /\n")


def visit(page):
    for words in commands(page):
        main(words)
    for text in blocks(page, "python"):
        exec(text, {})


def assert_near_the_observations(design):
    """The simulator itself, at every one of these parameter sets, is within four sd of obs.csv."""
    runs = simulate(design)
    assert (runs["npp"] - 60).abs().max() < 4 * np.hypot(3, 2)
    assert (runs["cVeg"] - 500).abs().max() < 4 * np.hypot(25, 20)


def assert_reports_a_match(path):
    page = Page(Path(path))
    assert "are not ruled out yet (NROY)" in page.text
    assert {"Predicted against true values", "NROY pair plot"} <= set(page.images)


def test_the_first_visit_of_the_readme(files):
    visit("README.md")
    assert_reports_a_match("results/report.html")
    assert "learned from 39 runs of 3 inputs" in Page(Path("results/report.html")).text
    wave = pd.read_csv("wave1.csv")
    assert len(wave.drop_duplicates(["a", "b", "c"])) == 200
    assert_near_the_observations(wave)


def test_the_tutorial(files):
    visit("docs/tutorial.md")
    wave = pd.read_csv("results/next_wave.csv")
    assert wave.shape == (50, 4)
    assert_near_the_observations(wave)
    best, predicted = pd.read_csv("calibration/best.csv"), pd.read_csv("best.csv")
    assert_near_the_observations(best)
    np.testing.assert_allclose(predicted[["npp_mean", "cVeg_mean"]], simulate(best)[["npp", "cVeg"]], rtol=0.01)
    sources = re.findall(r"\w+\.(?:c|f90)\b", Path("export/CMakeLists.txt").read_text())
    assert sources and [name for name in sources if not Path("export", name).is_file()] == []
    assert_reports_a_match("report.html")
    assert "The leading Sobol indices of each output" in Page(Path("report.html")).images


def test_the_pages_on_designs_sensitivity_and_shapley_values(files):
    runs = pd.read_csv("runs.csv")
    em.fit(em.read(runs, "a:c", ["npp", "cVeg"])).save("y.safetensors")
    soil = runs.rename(columns={"a": "clay", "b": "silt", "c": "sand"})
    em.fit(em.read(soil, "clay:sand", "npp")).save("npp.safetensors")
    soil[2:6].to_csv("rows.csv", index=False)

    for words in commands("docs/designs.md"):
        main(words)
    design = pd.read_csv("wave0/design.csv", index_col="member")
    assert len(design) == len(list(Path("wave0/runs").iterdir())) == 501
    for member in ("default", design.index[-1]):
        (namelist,) = Path("wave0/runs", member).rglob("land.nml")
        assert dict(f90nml.read(namelist)["land"]) == pytest.approx(design.loc[member].to_dict())

    for words in commands("docs/sensitivity.md"):
        main(words)
    total = pd.read_csv("results/sensitivity_sobol.csv", index_col=["output", "input"])["total"]
    # Of npp's variance, 30 sin(2a) gives 76.3 and 5b gives 2.08.
    assert total["npp"].to_dict() == pytest.approx({"a": 0.973, "b": 0.027, "c": 0}, abs=0.01)

    for words in commands("docs/shapley.md"):
        main(words)
    values = xr.load_dataarray("results/shapley.nc").sel(output="npp")
    np.testing.assert_allclose(values.sum("group") + values["base_value"], runs["npp"][2:6], rtol=0.01)


@pytest.mark.long
def test_the_pages_on_budgets_and_combining(capsys):
    for page in ("docs/budgets.md", "docs/combining.md"):
        exec("\n".join(blocks(page, "python")), {})
    closed, *inputs = capsys.readouterr().out.splitlines()
    assert float(closed) == pytest.approx(1.5, abs=1e-12)
    assert inputs == ["['q10', 'height', 'sla']", "['q10', 'sla[pft=7]', 'sla[pft=13]']"]


@pytest.mark.long
def test_the_page_on_state(capsys):
    exec("\n".join(blocks("docs/state.md", "python")), {})
    (last,) = re.findall(r"^\d+\.\d+$", capsys.readouterr().out, re.MULTILINE)
    assert float(last) == pytest.approx(10 * (1 - np.exp(-2.5)), rel=0.02)


def test_the_page_on_waves(files):
    for words in commands("docs/waves.md"):
        if "step=record" in words:
            simulate(pd.read_csv("study/wave-0/design.csv")).to_csv("results.csv", index=False)
        main(words)
    wave = pd.read_csv("study/wave-1/design.csv")
    assert len(wave) == 300
    assert_near_the_observations(wave)
    page = Page(Path("study/report.html"))
    assert "After 1 wave" in page.text and "NROY volume after each wave" in page.images


@pytest.mark.long
def test_the_page_on_fields(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source in (real_data / "clm5_fields").glob("*.nc"):
        Path(source.name).symlink_to(source)
    em.read("test.nc", "medlynslope:baseflow_scalar", "latent_heat").to_frame().iloc[:3, :6].to_csv("rows.csv")
    for words in commands("docs/fields.md"):
        main(words)
    predicted, true = xr.load_dataset("maps.nc")["latent_heat_mean"], xr.load_dataset("test.nc")["latent_heat"][:3]
    assert predicted.shape == true.shape and predicted.attrs["units"] == true.attrs["units"]
    assert np.nanmean(abs(predicted.to_numpy() - true.to_numpy())) < 0.05 * true.mean()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_single_command_has_only_keys_that_exist(page, monkeypatch, tmp_path):
    from emulators.workflows.config import schema_of, typed

    monkeypatch.chdir(tmp_path)
    # A folder of the user's own settings is made by the test that follows its page.
    others = ("-m", "sweep=", "--config-dir")
    single = [words for words in commands(page) if not any(word.startswith(others) for word in words)]
    checked = []
    monkeypatch.setattr(
        "emulators.workflows.launch._run", lambda name, config: checked.append(typed(config, schema_of(name)))
    )
    for words in single:
        main(words)
    assert len(checked) == len(single)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, target


def test_nothing_is_left_out_of_the_references():
    readme, api, keys = (
        (ROOT / name).read_text("utf-8") for name in ("README.md", "docs/api.md", "docs/configuration.md")
    )
    assert [name for name in em.__all__ if f"`{name}`" not in api] == []
    assert [name for name in COMMANDS if f"`emulators {name}`" not in keys or f"\n  {name} " not in HELP] == []
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_the_page_on_projections(files):
    runs = pd.read_csv("runs.csv").eval("z = npp + cVeg / 10")
    em.fit(em.read(runs, "a:c", ["npp", "cVeg", "z"])).save("y.safetensors")
    exec("\n".join(blocks("docs/projection.md", "python")), names := {})
    for words in commands("docs/projection.md"):
        main(words)
    band = pd.read_csv("results/projection/bands.csv").set_index("stage")["q50"]
    assert band["constrained"] == pytest.approx(names["bands"]["z"].sel(stage="constrained", level=0.5).item())
    assert names["posterior"].shape == names["prior"].shape == (100, 3)

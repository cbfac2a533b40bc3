"""The manual's commands run, its links lead somewhere, and its reference is whole.

Pages that need files of their own kind are run by the tests of their feature.
"""

import re
from pathlib import Path

import pandas as pd
import pytest
from helpers.common import ROOT, make_runs
from helpers.manual import blocks, commands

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


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("README.md", ["results/report.html", "wave1.csv"]),
        ("docs/tutorial.md", ["results/next_wave.csv", "best.csv", "export/CMakeLists.txt", "report.html"]),
    ],
)
def test_a_first_visit(page, made, files):
    for words in commands(page):
        main(words)
    for text in blocks(page, "python"):
        exec(text, {})
    assert all(Path(name).stat().st_size for name in made)


def test_the_pages_on_designs_sensitivity_and_shapley_values(files):
    runs = pd.read_csv("runs.csv")
    em.fit(em.read(runs, "a:c", ["npp", "cVeg"])).save("y.safetensors")
    soil = runs.rename(columns={"a": "clay", "b": "silt", "c": "sand"})
    em.fit(em.read(soil, "clay:sand", "npp")).save("npp.safetensors")
    soil[2:6].to_csv("rows.csv", index=False)
    for page, made in [
        ("designs", "wave0/runs/**/land.nml"),
        ("sensitivity", "results/*sobol*"),
        ("shapley", "results/shap*"),
    ]:
        for words in commands(f"docs/{page}.md"):
            main(words)
        assert any(Path().glob(made))


@pytest.mark.long
def test_the_page_on_waves(files):
    for words in commands("docs/waves.md"):
        if "step=record" in words:
            simulate(pd.read_csv("study/wave-0/design.csv")).to_csv("results.csv", index=False)
        main(words)
    assert Path("study/report.html").exists() and len(pd.read_csv("study/wave-1/design.csv")) == 300


@pytest.mark.long
def test_the_page_on_fields(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source in (real_data / "clm5_fields").glob("*.nc"):
        Path(source.name).symlink_to(source)
    em.read("test.nc", "medlynslope:baseflow_scalar", "latent_heat").to_frame().iloc[:3, :6].to_csv("rows.csv")
    for words in commands("docs/fields.md"):
        main(words)
    assert Path("maps.nc").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_single_command_has_only_keys_that_exist(page, monkeypatch, tmp_path):
    from emulators.workflows.config import schema_of, typed

    monkeypatch.chdir(tmp_path)
    single = [words for words in commands(page) if not any(word.startswith(("-m", "sweep=")) for word in words)]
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
            assert anchor in [re.sub(r"[^\w\- ]", "", one.lower()).replace(" ", "-") for one in headings], target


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

"""`emulators optimise`, on synthetic problems whose answers are known, and the commands that its pages show."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import ROOT
from helpers.manual import blocks, commands
from omegaconf import OmegaConf

import emulators as em
from emulators.cli import main
from emulators.report import optimisation as section, page as page_module
from emulators.workflows import optimise
from emulators.workflows.config import typed

MODEL = """
import numpy as np, pandas as pd, xarray as xr

calls = []

def run(x, years=("2011", "2016")):
    calls.append(x)
    time = pd.date_range(*years, freq="MS", inclusive="left")
    grid = xr.Dataset(coords={"time": time, "lat": [0.0, 30, 60], "lon": [10.0, 350]})
    season = np.cos(2 * np.pi * (grid.time.dt.month - 7) / 12)
    et = x[0] * (2 + season) + x[2] * grid.lat / 30 + 1e-4 * x[1] * grid.lon / 350
    return xr.Dataset({"et": et.assign_attrs(units="mm/day"), "gpp": et * 0 + x[0] + season})

def early(x):
    return run(x, ("2011", "2014"))

def late(x):
    return run(x, ("2014", "2016"))

def skill(x):
    return 1 - (x[0] - 1.4) ** 2 - (x[2] - 0.3) ** 2

def worst(simulated, observed, weights):
    return abs(simulated - observed).max()
"""
TRUTH = np.array([1.4, 0.5, 0.3])
BASE = ["optimise", "space=parameters.csv", "budget=10"]
FIT = [*BASE, "simulator=model.py:run", "observations=et.nc"]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("model.py").write_text(MODEL)
    Path("parameters.csv").write_text("name,lower,upper,default\nscale,0.5,2,1\nidle,0,1,0.5\nslope,0,1,0.8\n")
    module = __import__("model")
    observed = module.run(TRUTH)[["et"]]
    observed["et"][3, 0, 0] = np.nan
    observed.to_netcdf("et.nc")
    module.calls.clear()
    yield module
    del sys.modules["model"]


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of a command's time, and the first tests see to it."""
    monkeypatch.setattr(page_module, "_picture", lambda *_: {"data": "", "width": 1})


def whole(out="optimisation"):
    return pd.read_csv(f"{out}/gain.csv").set_index(["period", "region", "season"])


def test_from_screening_to_held_out_years(model, request):
    # Held-out years that no parameters could fit must not sway the search.
    observed = xr.load_dataset("et.nc")
    observed = observed.where(observed["time"].dt.year < 2014, observed + 5)
    observed.to_netcdf("et.nc")
    words = [*commands("docs/optimise-command.md")[0], "regions={north:[30,90,-180,180],west:[-90,90,340,0]}"]
    main(words)
    best = pd.read_csv("optimisation/best.csv").set_index("name")
    np.testing.assert_allclose(best["optimal"], TRUTH, atol=0.02)
    assert best.loc["idle", "note"] == "held" and len(model.calls) == 31 + 20

    gains = whole()
    for column, x in (("default_score", best["default"]), ("optimal_score", best["optimal"])):
        error = (model.run(x.to_numpy())["et"] - observed["et"]) ** 2
        summer = error.sel(time=error["time"].dt.season == "JJA")
        for key, part in {
            ("fitted", "all", "all"): error.sel(time=slice("2013")),
            ("held out", "north", "JJA"): summer.sel(time=slice("2014", None), lat=[30, 60]),
            ("fitted", "west", "JJA"): summer.sel(time=slice("2013"), lon=350),
        }.items():
            assert gains.loc[key, column] == pytest.approx(part.weighted(np.cos(np.deg2rad(part["lat"]))).mean() ** 0.5)
    np.testing.assert_allclose(gains["gain"], 100 * (1 - gains["optimal_score"] / gains["default_score"]))
    page = Path("optimisation/report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("held-out years (2014–2015)", "Maps of the mean error", "Convergence curve"))

    request.getfixturevalue("undrawn")
    model.calls.clear()
    main([*words, "budget=22"])
    assert len(model.calls) == 2 and len(pd.read_csv("optimisation/earlier/1/runs.csv")) == 20
    with pytest.raises(SystemExit, match="other settings: observed"):
        main([*words, "held_out=2015"])


def test_held_out_years_may_have_runs_of_their_own(model, undrawn):
    words = [*BASE, "simulator=model:early", "observations=et.nc", "held_out=[2014,2015]", "objective=nse"]
    with pytest.raises(SystemExit, match="give another run for them under `check`"):
        main(words)
    main([*words, "check.simulator=model:late"])
    assert len(model.calls) == 10 + 2
    row = whole().loc["held out", "all", "all"]
    assert row["gain"] == pytest.approx(100 * (1 - (1 - row["optimal_score"]) / (1 - row["default_score"])))
    assert row["gain"] > 50


def test_several_objectives_give_a_pareto_set(model):
    xr.merge([model.run(TRUTH)["et"], model.run(np.array([0.8, 0, 0]))["gpp"]]).to_netcdf("both.nc")
    main([*FIT, "observations=both.nc", "objective=model:worst", "budget=14", "title='<b>'"])
    runs, front = (pd.read_csv(f"optimisation/{name}.csv").set_index("member") for name in ("runs", "pareto"))
    scores = runs[["et worst", "gpp worst"]]
    beaten = [((scores <= row).all(axis=1) & (scores < row).any(axis=1)).any() for _, row in scores.iterrows()]
    assert front.index.tolist() == runs.index[~np.array(beaten)].tolist() and len(front) > 1
    page = Path("optimisation/report.html").read_text(encoding="utf-8")
    assert 'alt="Pareto set"' in page and "<b>" not in page


def test_a_checkpoint_is_a_simulator_and_its_gain_is_called_a_prediction(emulator, capsys, undrawn):
    emulator.save("y.safetensors")
    wanted = emulator.predict(np.array([[0.3, 0.6, 0.4]])).mean
    Path("wanted.csv").write_text(f"name,value,sd\nz,{wanted['z'].item()},0.1\ny,{wanted['y'].item()},0.2\n")
    main(["optimise", "simulator=y.safetensors", "observations=wanted.csv", "budget=16"])
    assert "every score is its prediction" in capsys.readouterr().out
    result = xr.load_dataset("optimisation/optimisation.nc")
    error = emulator.predict(result["best_x"].to_numpy()[None]).mean - wanted
    assert 0.05 > float(result["best_value"]) == pytest.approx(np.hypot(error["y"], 2 * error["z"]).item() / 5**0.5)


def test_by_files_gives_what_running_it_directly_does(model, capsys, undrawn):
    propose, record = commands("docs/optimise-command.md")[1:]
    Path("done").mkdir()
    Path("input.txt").write_text("{{ scale }} {{ idle }} {{ slope }}")
    for _ in range(6):
        main([*propose, "budget=12", "program.template=input.txt"])
        if "runs to make" not in capsys.readouterr().out:
            break
        for folder in Path("by_hand/runs").iterdir():
            model.run(np.loadtxt(folder / "input.txt")).to_netcdf(f"done/{folder.name}.nc")
        main(record)
    main([*FIT, "budget=12", "batch=5"])
    pd.testing.assert_frame_equal(pd.read_csv("by_hand/runs.csv"), pd.read_csv("optimisation/runs.csv"))


@pytest.mark.long
def test_the_example_program(tmp_path, monkeypatch, undrawn):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "program", tmp_path / "example"))
    main(*commands("examples/program/README.md"))
    np.testing.assert_allclose(pd.read_csv("results/best.csv")["optimal"], [260, 1.05, 0.12], rtol=0.1)
    runs = pd.read_csv("results/runs.csv")
    assert runs["failure"].str.contains("unstable", na=False).equals(runs["drainage"] > 0.55)
    assert whole("results").loc[("held out", "dry", "all"), "gain"] > 70


def test_the_python_on_the_page_about_simulators(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "program", tmp_path / "example"))
    names = {}
    for block, most in zip(blocks("docs/simulators.md", "python"), (0.3, 0.1), strict=True):
        exec(block, names)
        assert names["result"]["best_value"] < most
    assert "Optimised 2 parameters in 14 runs" in em.write_report("plain.html", names["result"])[0]


def test_neither_failures_nor_a_dreadful_run_hide_the_course_of_a_score_that_is_maximised():
    scores = iter([0.2, -4000, np.nan, 0.9])
    result = em.optimise(lambda x: next(scores), {"a": (0, 1)}, budget=4, initial=4, maximise=True)
    (axes,) = section.convergence(result).axes
    low, high = (axes.transScale + axes.transLimits).transform([(1, 0.2), (1, 0.9)])[:, 1]
    (crosses,) = (line for line in axes.lines if line.get_label() == "failed")
    assert high - low > 0.1 and crosses.get_ydata()[0] < 0.1


@pytest.mark.parametrize(("lon", "edges"), [([0, 10, 350], (-15, 15)), ([-180, -170, 170], (165, 195))])
def test_a_region_across_the_edge_of_its_longitudes_is_mapped_in_one_piece(lon, edges):
    coords = {"source": ["default", "optimal"], "lat": [0, 10], "lon": lon}
    bias = xr.DataArray(np.ones((2, 2, 3)), coords, attrs={"output": "et", "units": ""})
    assert section.bias_maps(xr.Dataset({"bias": bias})).axes[0].get_xlim() == edges


def test_observations_that_are_never_simulated_are_counted(capsys, undrawn):
    main([*FIT, "simulator=model:early", "budget=5"])
    assert "144 of the 359 observed values of 'et' have no simulated one" in capsys.readouterr().err
    assert "144 of the 359 observed values" in Path("optimisation/report.html").read_text(encoding="utf-8")


def test_an_empty_list_of_observations_is_none():
    with pytest.raises(SystemExit, match="held_out needs observations"):
        main([*FIT, "observations=[]", "held_out=2014"])


@pytest.mark.long
def test_the_papers_own_steps():
    main([*FIT, "screen=40", "screen_by=rmse", "method=asmo", "weights=equal", "budget=30"])
    screening = xr.load_dataset("optimisation/screening.nc")
    assert screening["selected"].values.tolist() == [1, 0, 1] and screening.attrs["reference"] == "screen0001"
    assert whole().loc[("fitted", "all", "all"), "gain"] > 50


def test_a_score_of_the_simulators_own_is_screened_and_maximised(undrawn):
    main([*BASE, "simulator=model:skill", "maximise=true", "screen=true", "keep=2", "budget=16"])
    np.testing.assert_allclose(pd.read_csv("optimisation/best.csv")["optimal"], TRUTH, atol=0.05)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["simulator=null"], "Give the simulator"),
        (["program.command=[true]"], "not both"),
        (["program.output=x"], "needs program.command"),
        (["simulator=model:rnu"], "Did you mean 'run'"),
        (["simulator=absent:run"], "Cannot import absent"),
        (["simulator=model"], "not module:function"),
        (["space=null"], "space=parameters.csv"),
        (["observations=absent.csv"], "Cannot read absent.csv"),
        (["observations=null", "held_out=2014"], "needs observations"),
        (["outputs=ET"], "Did you mean 'et'"),
        (["objective=rsme"], "Did you mean 'rmse'"),
        (["held_out=2020"], "nothing to check"),
        (["held_out=2000:2020"], "nothing to fit"),
        (["held_out=last"], "written as"),
        (["regions=basin"], "no label"),
        (["regions={a: [60,30,0,10]}"], "south below north"),
        (["weights=aera"], "Did you mean 'area'"),
        (["keep=2"], "screen=true"),
        (["screen=true", "keep=4"], "keep must be"),
        (["screen=true", "method=asmoo"], "Did you mean 'asmo'"),
        (["screen=true", "initial=0"], "initial"),
        (["results=x.csv"], "step=record"),
        (["step=record", "results=x.csv"], "No runs have been proposed"),
    ],
)
def test_faults_are_found_before_any_run(model, words, message):
    config = OmegaConf.load(ROOT / "conf" / "optimise.yaml")
    del config["defaults"]
    config.merge_with_dotlist([*FIT[1:], *words])
    with pytest.raises(em.EmulatorError, match=message):
        optimise.run(typed(config, optimise.OptimiseKeys))
    assert not model.calls


@pytest.mark.long
def test_the_study_of_real_evapotranspiration(real_data, monkeypatch):
    monkeypatch.setenv("EMULATORS_DATA", str(real_data))
    main(["optimise", "study=asmo_et"])
    assert (pd.read_csv("results/asmo_et/best.csv")["note"] != "held").sum() == 7
    gains = whole("results/asmo_et")["gain"]
    assert gains["fitted", "all", "all"] > 10 and gains["held out", "all", "all"] > 5

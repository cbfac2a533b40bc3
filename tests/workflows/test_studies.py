"""The commands on fields, grids and streams, with Shapley values and several emulators."""

import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import inside, make_runs
from helpers.maps import make_maps, observed_map
from helpers.page import Page

import emulators as em
from emulators.cli import main
from emulators.data.fields import field_results
from emulators.data.grids.sources import has_cell_years
from emulators.models import make_model

RUNS = ["train", "data.path=runs.csv", "data.inputs=[a,b,c]", "data.outputs=[y,z]", "checkpoint=y.safetensors"]
MAPS = [*RUNS, "data.path=maps.nc", "data.outputs=[heat,total]", "validation.folds=0"]
SCENARIOS = "data.path={low:low.nc,mid:mid.nc,high:high.nc}"
GRID = ["train", SCENARIOS, "data.inputs=[temp,co2]", "data.outputs=[npp]", "checkpoint=y.safetensors"]
EVALUATE = ["evaluate", "checkpoint=y.safetensors"]


def make_grid(warming, west=10.25):
    """A synthetic map of 20 cells in 4 years, whose npp is a plane in the drivers."""
    coords = {"year": np.arange(2001, 2005), "lat": 50.25 + np.arange(4) / 2, "lon": west + np.arange(5) / 2}
    weather = np.random.default_rng([warming, int(west)]).uniform(0, 10, (4, 4, 5))
    grid = xr.Dataset({"temp": (list(coords), weather + warming, {"units": "degC"})}, coords)
    grid["co2"] = 400.0 + 10 * warming + grid["year"] % 100
    return grid.assign(npp=(0.1 * grid["temp"] + 0.01 * grid["co2"]).assign_attrs(units="kgC/m2/yr"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, runs):
    monkeypatch.chdir(tmp_path)
    runs.to_csv("runs.csv", index=False)
    make_maps().to_netcdf("maps.nc")
    observed_map().to_netcdf("observed.nc")
    for warming, name in enumerate(("low", "mid", "high")):
        make_grid(warming).to_netcdf(f"{name}.nc")


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_a_field_goes_through_every_command(capsys):
    make_maps(10, seed=5).drop_vars("total").to_netcdf("test.nc")
    Path("total.csv").write_text("name,value,sd\ntotal,0.7,0.1\n")
    main([*MAPS, "data.weights=area", "components=2"])
    matching = ["observations=[observed.nc,total.csv]", "observed.sd=0.1", "observed.discrepancy={heat:0.2}"]
    main([*EVALUATE, "data.path=test.nc", *matching, "analysis.candidates=2000", "shapley.rows=5"])
    main(["predict", "y.safetensors", "data.path=test.nc", "out=maps/predicted.nc"])
    main(["inspect", "y.safetensors"])

    emulator = em.load("y.safetensors")
    assert ["heat", "lat", "6,", "lon", "8", "42", "yes", "2"] in map(str.split, capsys.readouterr().out.splitlines())
    observed = em.Observations.read(["observed.nc", "total.csv"], sd=0.1, discrepancy=0.2)
    match = xr.load_dataset("results/history_match.nc")
    np.testing.assert_array_equal(match["nroy"], em.history_match(emulator, observed, 2000)["nroy"])
    predicted, (mean, sd) = xr.load_dataset("maps/predicted.nc"), emulator.predict("test.nc")
    xr.testing.assert_equal(predicted["heat_mean"], mean["heat"])
    xr.testing.assert_equal(predicted["heat_sd"], sd["heat"])
    np.testing.assert_array_equal(predicted["mean"].sel(output="total"), mean["total"])
    assert predicted["heat_sd"].attrs["units"] == "W m-2"
    bias = (mean["heat"] - make_maps(10, seed=5)["heat"].to_numpy()).mean("row")
    xr.testing.assert_allclose(field_results(xr.load_dataset("results/holdout.nc"))["heat"]["bias"], bias, atol=1e-12)
    page = Page(Path("results/report.html"))
    assert "Spread, error and coverage of heat" in page.images
    assert "errors in 42 cells" in page.text and "Of a field (heat)" in page.text


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (["shapley.groups={both:[a,b]}"], {"groups": {"both": ["a", "b"]}}),
        (
            ["shapley.groups=correlated", "shapley.correlation=0.01", "shapley.method=sums", "shapley.outputs=[z]"],
            {"groups": "correlated", "correlation": 0.01, "method": "sums", "outputs": ["z"]},
        ),
    ],
)
def test_shapley_values_are_written_and_drawn(emulator, words, options):
    emulator.save("y.safetensors")
    inside(7).to_csv("rows.csv", index=False)
    main([*EVALUATE, *words, "shapley.rows=rows.csv", "shapley.background=9"])
    expected = em.shapley(emulator, inside(7), 9, **options)
    assert expected.sizes["group"] < 3
    np.testing.assert_allclose(xr.load_dataarray("results/shapley.nc"), expected)
    sizes = pd.read_csv("results/shapley.csv")["mean_absolute_value"]
    np.testing.assert_allclose(sizes, abs(expected).mean("row").T.to_numpy().ravel())
    assert Page(Path("results/report.html")).images[-1] == "Shapley values of each row"


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
@pytest.mark.parametrize("words", [["split.test=0", "model=lasso"], ["data.where=lat < 50.5", "model=lasso"]])
def test_a_scenario_alone_is_the_test_if_asked_for_or_if_cells_are_few(words, capsys):
    weighted = ["analysis.weights=area", "analysis.resolution=0.5"]
    main([*GRID, "split.held_out_scenarios=[mid]", *words, *weighted, "out=first"])
    emulator, first = em.load("y.safetensors"), xr.load_dataset("first/grid_scores.nc")
    few = "split.test=0" not in words
    assert (len(set(emulator.data.labels["cell"])), first.sizes["cell"]) == ((5, 5) if few else (18, 20))
    assert first["scenario"].values.tolist() == ["all", "mid"] and first["total_true"].min() > 1e8
    assert not re.search(r"\bruns?\b", capsys.readouterr().out + Page(Path("first/report.html")).text, re.IGNORECASE)
    main([*EVALUATE, SCENARIOS, *words[:few], *weighted, "out=again"])
    xr.testing.assert_allclose(xr.load_dataset("again/grid_scores.nc"), first)


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_a_grid_goes_through_every_command():
    main([*GRID, "split.held_out_scenarios=[mid]", "split.test=0.2", "split.seed=3", "out=first"])
    emulator, first = em.load("y.safetensors"), xr.load_dataset("first/grid_scores.nc")
    assert set(emulator.validation) == {"leave_one_out", "held_back", "holdout"}
    assert (len(emulator.data), set(emulator.data.labels["scenario"])) == (14 * 4 * 2, {"low", "high"})
    assert not set(first["cell"].to_numpy()) & set(emulator.data.labels["cell"])
    scores = pd.read_csv("first/grid_scores.csv").set_index("scenario")
    assert scores["runs"].to_dict() == {"all": 48, "low": 16, "mid": 16, "high": 16}
    assert scores.index[scores["held_out"]].tolist() == ["mid"] and scores["nrmse"].max() < 0.01
    assert "In the scenarios held out (mid)" in Page(Path("first/report.html")).text

    main([*EVALUATE, SCENARIOS, "out=again"])
    xr.testing.assert_allclose(xr.load_dataset("again/grid_scores.nc"), first)
    main([*EVALUATE, "data.path=mid.nc", "out=alone"])
    alone = xr.load_dataset("alone/grid_scores.nc")["map_bias"].squeeze()
    np.testing.assert_allclose(alone, first["map_bias"].sel(scenario="mid").squeeze(), atol=1e-9)
    make_grid(1, west=30.25).to_netcdf("elsewhere.nc")
    main([*EVALUATE, "data.path=elsewhere.nc", "out=elsewhere"])
    assert xr.load_dataset("elsewhere/grid_scores.nc").sizes["cell"] == 20

    make_grid(1).drop_vars("npp").rename(temp="tas").to_netcdf("drivers.nc")
    main(["predict", "y.safetensors", "data.path=drivers.nc", "data.rename={tas:temp}", "out=npp.nc"])
    predicted = xr.load_dataset("npp.nc")["npp_mean"]
    assert (predicted.dims, predicted.attrs["units"]) == (("time", "lat", "lon"), "kgC/m2/yr")
    np.testing.assert_allclose(predicted, make_grid(1)["npp"], atol=0.01)


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_the_commands_keep_the_initial_year():
    main([*GRID, "data.inputs=[temp,npp_init]", "model=random_forest", "model.trees=2"])
    make_grid(1, west=30.25).sel(year=[2003, 2004]).to_netcdf("late.nc")
    for words in (EVALUATE, ["predict", "y.safetensors", "out=p.nc"]):
        with pytest.raises(SystemExit, match="initial npp is that of 2001"):
            main([*words, "data.path=late.nc"])
    main(["predict", "y.safetensors", "out=p.nc", "data.path=late.nc", "data.initial_year=2003"])
    assert xr.load_dataset("p.nc").sizes["time"] == 2


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_places_that_repeat_over_time_are_taken_for_a_grid(capsys):
    table = make_grid(0).to_dataframe().reset_index()
    table[["lon", "lat", "year", "npp"]].to_csv("npp.out", sep=" ", index=False)
    table.assign(member=table.index).to_csv("members.csv", index=False)
    make_grid(0).drop_vars("npp").to_netcdf("drivers.nc")

    def has_cells(*words):
        main([*GRID[:1], *GRID[3:], "model=random_forest", "model.trees=2", "data.inputs=[lon,lat,year]", *words])
        found = "cell" in em.load("y.safetensors").data.labels
        assert ("data.grid=false reads it as runs" in capsys.readouterr().out) == found
        return found

    assert not has_cells("data.path=npp.out", "data.grid=false") and not has_cells("data.path=members.csv")
    assert has_cells("data.path=npp.out") and has_cells("data.path=low.nc")
    assert has_cells("data.path=[npp.out,drivers.nc]", "data.inputs=[temp,co2]")
    with pytest.raises(SystemExit, match=r"ends in \.nc, not p\.csv"):
        main(["predict", "y.safetensors", "data.path=drivers.nc", "out=p.csv"])
    main(["predict", "y.safetensors", "data.path=members.csv", "out=p.csv"])
    assert len(pd.read_csv("p.csv")) == 80


def test_an_ensemble_of_maps_over_time_is_no_grid():
    grid = make_grid(0)
    grid.assign(npp=grid.npp.expand_dims(ens=3), k=("ens", [1.0, 2, 3])).to_netcdf("ens.nc")
    grid.expand_dims(member=3).to_netcdf("members.nc")
    assert has_cell_years(["low.nc"]) and not has_cell_years(["ens.nc", "members.nc", "maps.nc", "runs.csv", "no.csv"])


def test_several_emulators_share_a_study():
    several = "emulators={one:{outputs:[y]},two:{model:{name:kriging,kernel:rbf},bounds:{z:[0,null]}},gone:null}"
    main([*RUNS, "model=gp", several, "validation.folds=0", "out=results"])
    first, second = (em.load(f"y-{name}.safetensors") for name in ("one", "two"))
    assert (first.model, first.outputs, second.settings["kernel"], second.specs[1].lower) == ("gp", ["y"], "rbf", 0)
    scores = pd.read_csv("results/scores.csv")
    assert list(zip(scores["emulator"], scores["output"], strict=True)) == [("one", "y"), ("two", "y"), ("two", "z")]
    np.testing.assert_allclose(scores["rmse"][1:], second.validation["leave_one_out"]["rmse"])
    main([*EVALUATE, several, "out=again"])
    pd.testing.assert_frame_equal(pd.read_csv("again/scores.csv"), scores)
    assert "Emulator of y, z" in Page(Path("again/two/report.html")).text


SETTINGS = {
    "mlp": {"depth": 1, "width": 8, "activation": "tanh", "dropout": 0.1, "steps": 40, "penalty": 0.5, "warp": False},
    "deep_ensemble": {"members": 2, "steps": 40, "batch_size": 16, "learning_rate": 0.01, "patience": 3, "penalty": 1},
    "random_forest": {"trees": 5, "max_samples": 0.5, "max_features": 1.0, "min_samples_split": 4, "joint": True},
    "auto": {"candidates": ["gp"]},
}


def with_model(name):
    return [f"model={name}", *(f"model.{key}={value}" for key, value in SETTINGS[name].items())]


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_reach_the_model_and_it_is_not_refitted_unasked(name):
    main([*RUNS, *with_model(name)])
    emulator = em.load("y.safetensors")
    assert emulator.model == name and emulator.settings == asdict(make_model(name, SETTINGS[name]))
    assert list(emulator.validation) == ["held_back"] + ["leave_one_out"] * (emulator.chosen_model == "gp")


@pytest.mark.parametrize(
    ("text", "model"),
    [
        ("model: {kernel: rbf}", "gp"),
        ("model: {name: auto, kernel: rbf}", "auto"),
        ("defaults: [{override /model: auto}]\nmodel: {kernel: rbf}", "auto"),
    ],
)
def test_a_setting_of_the_gp_chooses_it_only_where_a_file_names_no_model(text, model):
    Path("mine/study").mkdir(parents=True)
    Path("mine/study/site.yaml").write_text(f"# @package _global_\n{text}\n")
    main([*RUNS, "validation.folds=0", "study=site", "--config-dir", "mine"])
    emulator = em.load("y.safetensors")
    assert (emulator.model, emulator.settings["kernel"]) == (model, "rbf")


def test_refits_can_be_asked_for_or_turned_off():
    main([*RUNS, *with_model("random_forest"), "validation.folds=2"])
    assert set(em.load("y.safetensors").validation["k_fold"]["fold"].to_numpy()) == {0, 1}
    main([*RUNS, "model=gp", "validation.folds=0"])
    assert list(em.load("y.safetensors").validation) == ["leave_one_out"]


def test_the_same_command_resumes_an_interrupted_net(monkeypatch):
    from emulators.models.nets.training import NetModule

    step, rounds, stop = NetModule.training_step, [], None

    def counted(self, number):
        if len(rounds) == stop:
            raise KeyboardInterrupt
        rounds.append(number)
        step(self, number)

    monkeypatch.setattr("emulators.models.nets.training.SAVE_SECONDS", 0)
    monkeypatch.setattr(NetModule, "training_step", counted)
    words = [*RUNS, *with_model("mlp"), "model.steps=200"]
    main([*words, "checkpoint=whole.safetensors"])
    unbroken, rounds[:], stop = rounds.copy(), [], 2
    with pytest.raises(SystemExit, match="130"):
        main(words)
    assert list(Path("y.resume").iterdir()) and not Path("y.safetensors").exists()
    stop = None
    main(words)
    assert rounds == unbroken and not Path("y.resume").exists()
    resumed, whole = (em.load(f"{name}.safetensors").predict(inside(5)).to_frame() for name in ("y", "whole"))
    np.testing.assert_allclose(resumed, whole, rtol=1e-4)


def test_a_stream_is_tested_on_rows_that_it_never_saw():
    make_runs(3000).to_parquet("long.parquet")
    streamed = ["data.path=long.parquet", "data.stream=true"]
    main([*RUNS, *streamed, "model=mlp", "model.steps=300", "model.width=16"])
    emulator = em.load("y.safetensors")
    scores = emulator.validation["holdout"]
    assert 240 < scores.sizes["member"] < 360 and (scores["r2"] > 0.95).all()
    assert not set(scores["member"].to_numpy()) & set(emulator.data.members)
    main([*EVALUATE, *streamed])
    np.testing.assert_allclose(xr.load_dataset("results/holdout.nc")["rmse"], scores["rmse"])


def test_forest_carbon_study(capsys):
    nets = [f"+emulators.{name}_net.model.steps=200" for name in ("stock", "flux")] + ["emulators.stock_forest=null"]
    main(["train", "study=forest_carbon", "data.synthetic_cells=24", "model.trees=3", "shapley.rows=5", *nets])
    out = Path("results/forest_carbon")
    stock, flux, forest = (
        em.load(f"checkpoints/synthetic_forest-{name}.safetensors") for name in ("stock_net", "flux_net", "flux_forest")
    )
    shapes = [[net.settings[key] for key in ("depth", "width", "activation")] for net in (stock, flux)]
    assert shapes == [[2, 64, "tanh"], [2, 128, "relu"]] and {spec.lower for spec in stock.specs} == {0}
    assert (forest.settings["min_samples_split"], len(forest.inputs), forest.outputs) == (250, 15, ["GPP", "NPP", "Rh"])
    assert set(stock.data.labels["scenario"]) == {"historical", "rcp26", "rcp85"}
    scores = pd.read_csv(out / "grid_scores.csv")
    assert scores["emulator"].nunique() == 3 and set(scores["scenario"][scores["held_out"]]) == {"rcp45", "rcp70"}
    assert xr.load_dataarray(out / "flux_forest/shapley.nc").sizes == {"row": 5, "group": 5, "output": 3}
    page = Page(out / "stock_net/report.html")
    assert {"Mean of the cells in each year", "Maps of the mean error", "Shapley values of each row"} < set(page.images)

    capsys.readouterr()
    main(["inspect", "checkpoints/synthetic_forest-flux_net.safetensors"])
    main(["predict", f"checkpoint={flux.config['checkpoint']}", f"data.path={out}/synthetic/rcp45.nc", "out=gpp.nc"])
    titles = (xr.load_dataset(path).attrs["title"] for path in ("gpp.nc", out / "flux_net/grid_scores.nc"))
    assert all("Synthetic" in text for text in (page.text, capsys.readouterr().out, *titles))


def test_lpj_guess_study_keeps_the_published_split(real_data, monkeypatch):
    monkeypatch.setenv("EMULATORS_DATA", str(real_data))
    main(["train", "study=lpj_guess", "model=random_forest", "model.trees=20", "shapley.rows=0"])
    cells = pd.read_csv(real_data / "lpj_guess/forest_cells.csv").dropna(subset=["temp", "prec"])
    scores = xr.load_dataset("results/lpj_guess/grid_scores.nc")
    tested = cells[cells["split"] == "test"]
    assert set(zip(scores["lon"].values, scores["lat"].values, strict=True)) == set(
        zip(tested.Lon, tested.Lat, strict=True)
    )
    assert len(em.load("checkpoints/lpj_guess.safetensors").data) == (cells["split"] == "training").sum()
    assert scores.sizes["biome"] == 9 and (scores["r2"].sel(biome="all") > 0.8).all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*RUNS, "shapley.groups={soil:[a,cc]}"], "Did you mean 'c'"),
        ([*RUNS, "shapley.rows=9", "shapley.method=sum"], "Did you mean 'sums'"),
        ([*RUNS, "shapley.rows=-1"], "at least 1"),
        ([*RUNS, "shapley.method=sums"], "Add shapley.rows"),
        ([*RUNS, "observed.sd=1"], "needs a field"),
        ([*RUNS, "split.test=0.2"], "divides cells"),
        ([*RUNS, "data.disturbed=1850"], "Add data.grid=true"),
        ([*RUNS, "+model.seed=1"], "no gp setting 'seed'"),
        ([*RUNS, "emulators={one:{output:[y]}}"], "Did you mean 'outputs'"),
        ([*RUNS, "emulators={one:{model:gp},two:{model:krigging}}"], "Did you mean 'kriging'"),
        ([*RUNS, "emulators={one:{outputs:[y]}}"], "data.outputs would be ignored"),
        ([*MAPS, "observations=observed.nc"], "no standard deviation"),
        ([*MAPS, "observations=low.nc", "observed.sd=1"], "no emulated output"),
        ([*GRID, "split.held_out_scenarios=[mud]"], "Did you mean 'mid'"),
        ([*GRID, "data.weights=area"], "not for a grid"),
        ([*GRID, "data.grid=false"], "only a grid has"),
        ([*GRID, "split.test=0", "analysis.weights=area"], "test rows, and there are none"),
        ([*GRID, "analysis.weights=low.nc"], "one variable over cells"),
        ([*GRID, "data.stream=true", "model=gp"], "needs all its rows in memory"),
        (["train", "study=forest_carbon", "model.trees=1"], "trees must be"),
        (["train", "study=forest_carbon", "emulators.flux_net.model.steps=9"], "add it with +"),
        ([*EVALUATE, "split.test=0.5"], "applies to training"),
        (["predict", "y.safetensors", "data.path=low.nc", "out=low.nc"], "another file"),
    ],
)
def test_faults_stop_the_command_before_it_fits(words, message):
    with pytest.raises(SystemExit) as stopped:
        main(words)
    assert message in stopped.value.code
    assert not list(Path().glob("*.safetensors"))

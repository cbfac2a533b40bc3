"""The commands on fields, grids and streams, with Shapley values and several emulators."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from conftest import inside
from maps import make_maps, observed_map
from test_report import Page

import emulators as em
from emulators.cli import main
from emulators.data.fields import field_results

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
    make_grid(1, west=30.25).to_netcdf("elsewhere.nc")
    main([*EVALUATE, "data.path=elsewhere.nc", "out=elsewhere"])
    assert xr.load_dataset("elsewhere/grid_scores.nc").sizes["cell"] == 20

    make_grid(1).drop_vars("npp").rename(temp="tas").to_netcdf("drivers.nc")
    main(["predict", "y.safetensors", "data.path=drivers.nc", "data.rename={tas:temp}", "out=npp.nc"])
    predicted = xr.load_dataset("npp.nc")["npp_mean"]
    assert (predicted.dims, predicted.attrs["units"]) == (("time", "lat", "lon"), "kgC/m2/yr")
    np.testing.assert_allclose(predicted, make_grid(1)["npp"], atol=0.01)


def test_several_emulators_share_a_study():
    several = "emulators={one:{outputs:[y]},two:{model:{name:kriging,kernel:rbf},bounds:{z:[0,null]}},gone:null}"
    main([*RUNS, several, "validation.folds=0", "out=results"])
    one, two = (em.load(f"y-{name}.safetensors") for name in ("one", "two"))
    assert (one.model, one.outputs, two.settings["kernel"], two.specs[1].lower) == ("gp", ["y"], "rbf", 0)
    scores = pd.read_csv("results/scores.csv")
    assert list(zip(scores["emulator"], scores["output"], strict=True)) == [("one", "y"), ("two", "y"), ("two", "z")]
    np.testing.assert_allclose(scores["rmse"][1:], two.validation["leave_one_out"]["rmse"])
    main([*EVALUATE, several, "out=again"])
    pd.testing.assert_frame_equal(pd.read_csv("again/scores.csv"), scores)
    assert Path("again/two/report.html").is_file()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*RUNS, "shapley.groups={soil:[a,cc]}"], "Did you mean 'c'"),
        ([*RUNS, "shapley.rows=9", "shapley.method=sum"], "Did you mean 'sums'"),
        ([*RUNS, "shapley.rows=-1"], "at least 1"),
        ([*RUNS, "shapley.method=sums"], "Add shapley.rows"),
        ([*RUNS, "observed.sd=1"], "need a field"),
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
        ([*GRID, "data.stream=true"], "needs all its rows in memory"),
        ([*EVALUATE, "split.test=0.5"], "applies to training"),
        (["predict", "y.safetensors", "data.path=low.nc", "out=low.nc"], "another file"),
    ],
)
def test_faults_stop_the_command_before_it_fits(words, message):
    with pytest.raises(SystemExit) as stopped:
        main(words)
    assert message in stopped.value.code
    assert not list(Path().glob("*.safetensors"))

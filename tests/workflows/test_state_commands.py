"""An emulator with state through the commands, on a synthetic model whose steps are known exactly."""

import contextlib
import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.page import Page
from helpers.pools import OUTPUTS, STATE, as_grid, pool_runs, step

import emulators as em
from emulators.cli import main
from emulators.data.grids import forcing
from emulators.validation import rollout

BUDGET = "change(Veg) + change(Soil) = -NEE"
RUNS = pool_runs(12, 21, ("low", "mid", "high"), parting=5, noise=0.01)
TRAIN = ["train", "data.inputs=[rain,fertility]", "data.outputs=[Veg,Soil,NEE]", "model=bayesian_ridge"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    RUNS.to_csv(folder / "runs.csv", index=False)
    keys = ["data.path=runs.csv", "state=[Veg,Soil]", f'budgets=["{BUDGET}"]', "running_means={rain:3}"]
    keys += ["split.test=0", "split.held_out_scenarios=mid", "checkpoint=pools.safetensors", "out=trained"]
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        main([*TRAIN, *keys])
    return folder, printed.getvalue()


@pytest.fixture(autouse=True)
def in_its_folder(trained, monkeypatch):
    monkeypatch.chdir(trained[0])


def command(name, *keys):
    main([name, "checkpoint=pools.safetensors", *keys])


def test_train_shows_and_stores_the_test_rollouts_beside_persistence(trained):
    assert "Scores by lead time (separate test rollouts)" in trained[1] and "R²" not in trained[1]
    assert "rain_mean3" in em.load("pools.safetensors").inputs
    scores = pd.read_csv("trained/rollout_scores.csv").query("method == 'test_rollout' and output == 'Veg'")
    veg = RUNS.query("scenario == 'mid'").pivot_table("Veg", "year", "cell").loc[2005:]
    np.testing.assert_allclose(scores["persistence_rmse"], ((veg - veg.iloc[0]) ** 2).mean(axis=1)[1:] ** 0.5)
    assert (scores["rmse"] < 0.1 * scores["persistence_rmse"]).all()
    np.testing.assert_allclose(xr.load_dataset("trained/test_rollout.nc")["rmse"].sel(output="Veg"), scores["rmse"])
    assert pd.read_csv("trained/budgets.csv")["emulator"].item() < 1e-12

    page = Page(Path("trained/report.html"))
    assert (
        page.images[0] == "Error, bias and band coverage by lead time" and "Trajectories of some cells" in page.images
    )
    assert page.text.index("After 15 years in 12 rollouts") < page.text.index(BUDGET) < page.text.index("R²")


def test_inspect_and_evaluate_show_the_same_rollouts(trained, capsys):
    table = trained[1][trained[1].index("Scores by lead") : trained[1].index("Saved")]
    command("inspect")
    assert table in (printed := capsys.readouterr().out) and "State: Veg, Soil" in printed and "R²" not in printed
    command("evaluate", "data.path=runs.csv", "out=again")
    assert table in capsys.readouterr().out


def test_the_report_tells_of_drift_narrow_bands_and_a_state_out_of_range(tmp_path):
    def other(veg, soil, rain, fertility):
        return step(veg, soil, rain, fertility)[0] + 3, soil, 0 * soil

    with pytest.warns(em.EmulatorWarning):
        scores = em.rollout_scores(em.load("pools.safetensors"), as_grid(pool_runs(6, 10, step=other).eval("rain = 9")))
    summary = " ".join(em.write_report(tmp_path / "report.html", scores))
    first = int(scores["years"][scores["outside"].sel(output="Veg") > 0][0])
    assert f"leaves the training range: Veg first after {first} year" in summary
    assert "Take care with Soil:" in summary and "too narrow for Veg, Soil" in summary


@pytest.mark.parametrize("ending", ["csv", "parquet", "nc"])
def test_predict_rolls_out_some_cells_at_a_time_as_rollout_does_at_once(ending, monkeypatch, capsys):
    runs = pool_runs(9, 12, ("historical", "=wet"), seed=3).eval("rain = 4 * rain")
    runs = runs[(runs["scenario"] == "historical") == (runs["year"] < 2004)].sample(frac=1, random_state=0)
    runs.to_parquet("other.parquet")
    with warnings.catch_warnings(record=True) as whole:
        warnings.simplefilter("always")
        expected = em.rollout(em.load("pools.safetensors"), runs)
    monkeypatch.setattr(forcing, "CELLS_A_BUCKET", 2)
    monkeypatch.setitem(rollout.BLOCK_ROWS, "cpu", 30)
    command("predict", "data.path=other.parquet", f"out=rolled.{ending}")
    assert capsys.readouterr().err == "".join(f"Warning: {warning.message}\n" for warning in whole) != ""

    if ending == "nc":
        table = xr.load_dataset("rolled.nc").drop_dims("bnds").to_dataframe().dropna(subset="lead")
        table = table.assign(cell=table["cell_name"]).reset_index(drop=True)
    else:
        table = pd.read_csv("rolled.csv") if ending == "csv" else pd.read_parquet("rolled.parquet")
        assert set(table["scenario"]) == {"historical", "'=wet" if ending == "csv" else "=wet"}
    table = table.astype({"cell": int}).set_index(["cell", "year"])
    assert len(table) == len(runs)
    table = table.loc[list(zip(expected.mean["cell"].values, expected.mean["year"].values, strict=True))]
    for name in OUTPUTS:
        np.testing.assert_allclose(table[f"{name}_mean"], expected.mean[name], rtol=1e-12, atol=1e-12)
        np.testing.assert_allclose(table[f"{name}_sd"], expected.sd[name], rtol=1e-9)
    for name in ("lead", "outside"):
        np.testing.assert_array_equal(table[name], expected.mean[name])


@pytest.mark.parametrize("initial", ["{Veg:4,Soil:20}", "initial.csv"])
def test_predict_runs_from_a_given_state_with_forcing_alone(initial):
    pd.DataFrame({"cell": 7, "year": range(2100, 2115), "rain": 0.5, "fertility": 0.3}).to_csv(
        "forcing.csv", index=False
    )
    pd.DataFrame({"cell": [3, 7], "Veg": [1, 4], "Soil": [2, 20]}).to_csv("initial.csv", index=False)
    command("predict", "data.path=forcing.csv", f"initial={initial}", "out=forced.csv")
    table, true = pd.read_csv("forced.csv"), [(4, 20)]
    for _ in range(15):
        true.append(step(*true[-1], 0.5, 0.3)[:2])
    np.testing.assert_allclose(table[[f"{name}_mean" for name in STATE]], true[1:], atol=0.02)
    assert table["lead"].tolist() == list(range(1, 16)) and table["Veg_sd"].iloc[-1] > table["Veg_sd"].iloc[0] > 0


def test_predict_starts_from_a_later_year_or_takes_single_steps():
    command("predict", "data.path=runs.csv", "start=2010", "out=later.csv")
    table = pd.read_csv("later.csv")
    assert len(table) == 3 * 12 * 11 and (table["lead"] == table["year"] - 2010).all()
    Path("steps.csv").write_text("rain,fertility,rain_mean3,previous(Veg),previous(Soil)\n0.5,0.3,0.5,4,20\n")
    command("predict", "data.path=steps.csv", "data.grid=false", "out=stepped.csv")
    assert pd.read_csv("stepped.csv")["Veg_mean"].item() == pytest.approx(step(4, 20, 0.5, 0.3)[0], abs=0.01)


@pytest.fixture
def observed():
    """Keys for one cell's forcing, in which only Veg in 2012 is observed; and that cell's true fertility."""
    run = RUNS.query("cell == 0 and scenario == 'mid'").set_index("year")
    Path("obs.csv").write_text(f"name,value,sd\nVeg_2012,{run['Veg'][2012]},0.1\n")
    return ["observations=obs.csv", "rollout.cell=0", "rollout.scenario=mid"], run["fertility"].iloc[0]


def test_evaluate_matches_and_explains_a_rolled_out_output(observed):
    keys = [*observed[0], "analysis.candidates=2000", "sensitivity.methods=sobol", "sensitivity.samples=256"]
    command("evaluate", "rollout.path=runs.csv", *keys, "analysis.next_wave=5", "out=matched")
    nroy = pd.read_csv("matched/nroy_sample.csv")["fertility"]
    assert nroy.min() < observed[1] < nroy.max() < nroy.min() + 0.1
    assert pd.read_csv("matched/sensitivity_sobol.csv")["output"].tolist() == ["Veg_2012"]
    assert "a rollout with the forcing of cell 0 in scenario mid" in Page(Path("matched/report.html")).text


def test_calibrate_recovers_a_parameter_through_the_rollout(observed):
    command("calibrate", "rollout.path=runs.csv", *observed[0], "out=calibrated")
    posterior = pd.read_csv("calibrated/posterior.csv").iloc[0]
    assert posterior["q05"] < observed[1] < posterior["q95"] < posterior["q05"] + 0.1


def test_project_rolls_out_to_a_year_that_is_not_observed(observed):
    command("project", "rollout.path=runs.csv", *observed[0], "outputs=Soil_2020", "out=projected")
    median = xr.load_dataset("projected/bands.nc")["Soil_2020"].sel(stage="constrained", level=0.5)
    true = RUNS.query("cell == 0 and scenario == 'mid' and year == 2020")["Soil"]
    np.testing.assert_allclose(median, true.item(), rtol=0.02)


def test_the_training_rows_are_no_test(capsys):
    RUNS.query("scenario == 'low'").to_csv("low.csv", index=False)
    main(
        [
            *TRAIN,
            "data.path=low.csv",
            "state=[Veg,Soil]",
            "split.test=0",
            "split.validation=0",
            "checkpoint=low.safetensors",
        ]
    )
    main(["evaluate", "checkpoint=low.safetensors", "data.path=low.csv", "out=low"])
    assert "keeps the scores it was saved with" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["evaluate", "state=Veg"], "state applies to training"),
        (["evaluate", "sensitivity.methods=sobol"], "forcing as rollout.path"),
        (["evaluate", "sensitivity.methods=sobol", "rollout.path=runs.csv"], "Choose one with rollout.cell"),
        (["evaluate", "rollout.cell=1"], "rollout.cell does nothing by itself"),
        (["predict", "data.path=runs.csv", "initial={Veg:1}"], "needs a number for Soil"),
        (["predict", "data.path=runs.csv", "start=2050"], "Nothing can be rolled out"),
        (["predict", "data.path=runs.csv", "initial=predictions.csv"], "is in initial"),
        ([*TRAIN, "data.path=runs.csv", "state=Veg", "validation.folds=3"], "Leave validation.folds out"),
        ([*TRAIN, "data.path=runs.csv", "state=Veg", "data.stream=true"], "Leave data.stream"),
        ([*TRAIN, "data.path=runs.csv", "data.grid=true", "rollout.cell=1"], "is for an emulator with state"),
    ],
)
def test_keys_that_do_not_suit_state_are_refused(keys, message):
    with pytest.raises(SystemExit, match=message):
        command(*keys)
    assert not Path("predictions.csv").exists()


@pytest.mark.long
def test_the_lpj_management_study_beats_persistence_and_closes_its_budget(real_data, monkeypatch):
    monkeypatch.setenv("EMULATORS_DATA", str(real_data))
    main(["train", "study=lpj_management"])
    last = xr.load_dataset("results/lpj_management/test_rollout.nc").sel(output="VegC", lead=100)
    assert last["runs"] == 24 and last["rmse"] <= 0.22 < 0.9 < last["persistence_rmse"]
    assert pd.read_csv("results/lpj_management/budgets.csv")["emulator"].item() < 1e-9

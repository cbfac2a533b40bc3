"""`fit(budgets=...)`: the grammar, the check of the data, predictions, sds, analyses, checkpoints and the command."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.budgets import BUDGETS, INPUTS, OUTPUTS, POOLS, assert_closed, far_rows, fit_pools, make_pools
from helpers.common import DATA, fit_runs
from helpers.pfts import fit_pfts, make_pfts

import emulators as em
from emulators.cli import main
from emulators.data.budgets import Budget, read_budgets
from emulators.models import MODELS

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")
QUICKEST = ("gp", "bayesian_ridge", "mlp", "random_forest")


@pytest.fixture(scope="module")
def gp():
    return fit_pools("gp")


def checked(runs, budgets=BUDGETS):
    return read_budgets(budgets, em.read(runs, INPUTS, OUTPUTS))


@pytest.mark.parametrize(
    ("text", "weights", "limit"),
    [
        ("a = 2 * b - c / 4 + 3", {"a": 1, "b": -2, "c": 0.25}, 3),
        ("change(a) == \N{MINUS SIGN}0.5 * (+b + 2) within 1e-3", {"a": 1, "previous(a)": -1, "b": 0.5}, -1),
        ("previous(`net = up`) = lai[pft=3]", {"previous(net = up)": 1, "lai[pft=3]": -1}, 0),
    ],
)
def test_the_grammar(text, weights, limit):
    assert Budget.parse(text).equations == [(weights, "==", limit)]


@pytest.mark.parametrize(
    ("budgets", "message"),
    [
        *(
            (text, "Cannot understand")
            for text in ("Total", "Total = VegC * a", "Total >= VegC", "a = a", "NEE = a / 0")
        ),
        ("NEE = log(a)", "Cannot understand"),
        ("Total = vegc", "VegC"),
        ("change(VegC) = NEE", r"no input previous\(VegC\)"),
        ("a + b = 1", "names no output"),
        ({"Total": "VegC"}, "list of text"),
        (3, "list of text"),
        (
            "Total = VegC + SoilC",
            r"in 52 of 80 runs\. The residual, left side less right, reaches 0\.593",
        ),
    ],
)
def test_bad_budgets_are_refused(budgets, message):
    with pytest.raises(em.DataError, match=message):
        fit_pools(budgets=budgets)


@pytest.mark.parametrize("form", ["%.3f", "%.5g", "%.4e", "%.17g"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_data_may_miss_by_their_printed_digits_and_no_more(form, dtype):
    def printed(runs):
        return runs.map(lambda value: float(form % value)).astype(dtype)

    runs = make_pools(200)
    assert len(checked(printed(runs))) == 2
    runs.loc[7, "SoilC"] += 0.005
    with pytest.raises(em.DataError, match="in 1 of 200 runs"):
        checked(printed(runs))
    assert checked(printed(runs), f"{BUDGETS[0]} within 0.01; {BUDGETS[1]}")


def test_a_column_of_zeros_or_an_offset_hides_no_residual():
    runs = make_pools().assign(LitterC=0.0).eval("Total = VegC + SoilC + 0.1")
    for offset in (0, 1e6):
        with pytest.raises(em.DataError, match=r"reaches 0\.101"):
            checked(runs.assign(SoilC=runs.SoilC + offset, Total=runs.Total + offset).round(3), BUDGETS[0])


@pytest.mark.parametrize("model", [m if m in QUICKEST else pytest.param(m, marks=pytest.mark.long) for m in MODELS])
def test_every_prediction_closes_the_budgets_within_the_bounds(model):
    emulator, rows = fit_pools(model), far_rows()
    assert_closed(rows, emulator.predict(rows).mean)
    for exact in (True, False):
        means = emulator.means(emulator.tensor(rows.to_numpy()), exact=exact)
        assert_closed(rows, pd.DataFrame(means.numpy(), columns=OUTPUTS))
    for result in emulator.validation.values():
        assert_closed(make_pools().iloc[result["member"].astype(int)], result["predicted"].to_pandas())


def test_other_outputs_and_the_accuracy_are_as_without_budgets(gp):
    free, test = fit_pools("gp", budgets=None), em.read(make_pools(500, 1), INPUTS, OUTPUTS)
    found, before = (em.holdout(emulator, test) for emulator in (gp, free))
    xr.testing.assert_allclose(found["sd"].sel(output="other"), before["sd"].sel(output="other"))
    assert (found["rmse"] < 1.1 * before["rmse"]).all() and found["rmse"].sum() < before["rmse"].sum()
    assert (found["coverage"] > 0.88).all() and (found["standardised_rms"] > 0.75).all()
    np.testing.assert_allclose(found["sd"].sel(output="NEE"), found["sd"].sel(output="Total"), rtol=1e-6)


def test_the_sds_are_those_of_the_noise():
    random = np.random.default_rng(0)
    runs = pd.DataFrame({"a": random.random(2000)})
    runs["u"], runs["v"] = runs.a + 0.3 * random.normal(size=2000), 0.4 * random.normal(size=2000) - runs.a
    runs = runs.eval("total = u + v").eval("twice = 2 * a")
    outputs, budgets = ["u", "v", "total", "twice"], ["total = u + v", "twice = 2 * a"]
    emulator = fit_runs(runs, "bayesian_ridge", outputs, inputs=["a"], budgets=budgets)
    np.testing.assert_allclose(emulator.predict([[0.5]]).sd.to_array()[:, 0], [0.3, 0.4, 0.5, 0], rtol=0.05, atol=1e-12)


@pytest.mark.filterwarnings("ignore:Kept 10 runs")
def test_transforms_constants_and_gaps():
    runs = make_pools(50).assign(LitterC=0.0).eval("Total = VegC + SoilC")
    runs["NEE"] = runs["previous(Total)"] - runs["Total"]
    runs.loc[::5, "VegC"] = np.nan
    emulator, rows = fit_pools("gp", runs, transforms={"SoilC": "log"}, bounds=None), far_rows()[:150]
    mean = emulator.predict(rows).mean
    size = sum(abs(mean[name]) for name in POOLS)  # The logarithm's trend takes it to 1e11.
    assert (abs(mean["Total"] - sum(mean[name] for name in POOLS)) < 1e-15 * size).all() and mean["SoilC"].min() >= 0
    assert (abs(mean["LitterC"]) < 1e-12 * size).all()
    for result in (em.leave_one_out(emulator), em.k_fold(emulator, 2)):
        assert result["runs"].values.tolist() == [40, 50, 50, 50, 50, 50]
        assert np.abs(result["predicted"].to_pandas().eval("Total - VegC - SoilC")).max() < 1e-9


def test_other_units_give_the_same_predictions(gp):
    runs, rows = make_pools(), far_rows()[:50]
    budgets = ["Total = 1e9 * VegC + LitterC + SoilC", BUDGETS[1]]
    found = fit_pools("gp", runs.assign(VegC=runs.VegC * 1e-9), budgets=budgets).predict(rows)
    for own, wanted in zip(found, gp.predict(rows), strict=True):
        xr.testing.assert_allclose(own.assign(VegC=own["VegC"] * 1e9), wanted, atol=1e-4)


def test_inputs_that_leave_no_way_to_close_are_counted():
    runs = pd.DataFrame({"rain": np.linspace(0, 1, 30)}).eval("runoff = rain ** 2").eval("evap = rain - runoff")
    options = {"inputs": ["rain"], "bounds": {"*": (0, None)}, "budgets": "rain = runoff + evap"}
    with pytest.warns(em.EmulatorWarning, match="In 1 row the inputs leave no way"):
        mean = fit_runs(runs, "bayesian_ridge", ["runoff", "evap"], **options).predict([[-1], [0], [9]]).mean
    np.testing.assert_allclose(mean["runoff"] + mean["evap"], [0, 0, 9], atol=1e-14)


def test_a_budget_goes_with_an_output_that_cannot_be_fitted():
    with pytest.warns(em.EmulatorWarning) as caught:
        emulator = fit_pools(runs=make_pools().assign(NEE=np.nan))
    assert emulator.budgets == BUDGETS[:1] and any("Left out the budget" in str(own.message) for own in caught)


def test_draws_close_the_budgets_and_keep_their_spread(gp):
    rows, line = make_pools(20, 3), em.from_function(lambda x: x, {"b": (0, 1)})
    for emulator in (gp, em.combine([line, gp])):
        assert_closed(rows, em.draw(emulator, rows, 20))
    spread = em.draw(gp, rows, 500, outputs="SoilC")["SoilC"].std("draw")
    assert (spread / gp.predict(rows).sd["SoilC"]).mean() == pytest.approx(1, abs=0.15)


@pytest.mark.filterwarnings("ignore:No candidate is plausible")
def test_a_match_on_every_term_keeps_the_truth_as_often_as_stated(gp):
    """The errors of these five span three dimensions, and the observations add next to none."""
    names, kept = [*POOLS, "Total", "NEE"], 0
    for _, run in make_pools(60, 2).iterrows():
        observed = pd.DataFrame({"name": names, "value": run[names].to_numpy(), "sd": 1e-6})
        kept += em.history_match(gp, observed, [run[INPUTS].tolist()], confidence=0.8)["nroy"].item()
    assert 42 <= kept <= 57


def test_a_checkpoint_keeps_budgets_beside_fields_and_derived_outputs(tmp_path):
    runs = make_pfts(noise=0.01)
    runs["both"] = runs["oak"] + runs["grass"]
    outputs, options = ["lai", "oak", "grass", "both"], {"model": "bayesian_ridge", "budgets": "both = oak + grass"}
    emulator = em.derive(fit_pfts(runs, outputs, **options), {"rest": {"both": 1, "oak": -1}})
    emulator.save(tmp_path / "saved.safetensors")
    loaded, x = em.load(tmp_path / "saved.safetensors"), torch.rand(9, 3, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(loaded.moments(x), emulator.moments(x), rtol=1e-12, atol=0)
    assert loaded.budgets == ["both = oak + grass"]
    for found in (loaded.predict(x.numpy()).mean, em.draw(loaded, x.numpy(), 5, outputs=outputs)):
        np.testing.assert_allclose(found["both"] - found["oak"], found["grass"], rtol=1e-12)
    with pytest.warns(em.EmulatorWarning, match="no longer holds"):
        em.free(loaded.underived, "sla", {"pft": {"oak": 7, "grass": 13, "both": 7}})


def test_the_train_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_pools().round(3).to_csv("runs.csv", index=False)
    keys = ["data.path=runs.csv", "data.inputs=[a,b]", "data.outputs=[VegC,LitterC,SoilC,Total]", "model=lasso"]
    main(["train", *keys, f'budgets=["{BUDGETS[0]}"]', "checkpoint=pools.safetensors"])
    assert em.load("pools.safetensors").budgets == BUDGETS[:1]
    capsys.readouterr()
    main(["inspect", "checkpoint=pools.safetensors"])
    assert BUDGETS[0] in capsys.readouterr().out


@pytest.mark.skipif(not (DATA / "lpj_management").exists(), reason="needs the LPJ-GUESS runs")
def test_lpj_guess_closes_its_budgets_to_the_printed_digits():
    pools, runs = [*POOLS, "HarvSlowC"], []
    for folder in sorted((DATA / "lpj_management").iterdir()):
        table, fluxes = (pd.read_csv(folder / f"{name}.out.gz", sep=r"\s+") for name in ("cpool", "cflux"))
        before = table.groupby(["Lon", "Lat"])[pools].shift().rename(columns="previous({})".format)
        runs.append(pd.concat([table[[*pools, "Total"]], before, fluxes["NEE"]], axis=1).dropna())
    data = em.read(
        pd.concat(runs).drop_duplicates(list(before), ignore_index=True), list(before), [*pools, "Total", "NEE"]
    )
    changes = [f"change({name})" for name in pools]
    assert read_budgets([f"Total = {' + '.join(pools)}", f"{' + '.join(changes)} = -NEE"], data)
    with pytest.raises(em.DataError, match="break the budget"):
        read_budgets(f"{' + '.join(changes[:3])} = -NEE", data)

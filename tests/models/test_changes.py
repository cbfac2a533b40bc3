"""Changes and contrasts beside a large level: their components, their held-out errors and their scores.

Only the tests that take `real_data` are not synthetic.
"""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.jules import jules_series
from helpers.page import Page

import emulators as em
from emulators.cli import main
from emulators.data.fields import Field, Layout, field_results
from emulators.data.periods import changes, time_dimension
from emulators.validation.scores import score

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")

YEARS = np.arange(2000, 2048)
RAMP = np.linspace(0, 1, len(YEARS))
ENDS = {"a": [0.5, 0.5], "b": [0.1, 0.9]}
"""Rows whose stock changes by -4 and by 4."""


def stocks(n=80, seed=0, dim="year", shape=1.0, sites=None):
    """The level follows `a`, with noise several times the size of the trend. The trend follows `b` exactly."""
    random = np.random.default_rng(seed)
    a, b = random.random((2, n))
    level = 800 + 400 * a[:, None] + 25 * random.normal(size=(n, sites or 1))
    stock = level[..., None] * shape + 10 * (b[:, None, None] - 0.5) * RAMP
    runs = xr.Dataset({"a": ("member", a), "b": ("member", b), "stock": (("member", "site", dim), stock)}, {dim: YEARS})
    return runs if sites else runs.squeeze("site")


def read(runs, outputs=("stock",)):
    return em.read(runs, ["a", "b"], list(outputs))


def rise(emulator):
    mean = emulator.predict(ENDS).mean["stock"].to_numpy()
    return (mean[..., -1] - mean[..., 0]).T


@pytest.fixture(scope="module")
def fitted():
    runs = stocks()
    return em.fit(read(runs.assign(total=runs["a"] + runs["b"]), ["total", "stock"]), "gp")


def test_a_series_keeps_its_trend_beside_a_large_level():
    np.testing.assert_allclose(rise(em.fit(read(stocks()))), [-4, 4], atol=0.4)


SEASONS = 1 + 0.9 * np.sin(2 * np.pi * 4 * RAMP)


@pytest.mark.parametrize(
    ("made", "options"),
    [({"dim": "depth"}, {}), ({"shape": SEASONS}, {}), ({"sites": 100}, {}), ({}, {"components": 2})],
    ids=["a profile", "a seasonal cycle that scales", "more noisy levels than runs", "a given count"],
)
def test_a_small_contrast_is_kept(made, options):
    found = rise(em.fit(read(stocks(**made)), "gp", **options))
    np.testing.assert_allclose(found, np.broadcast_to([-4, 4], found.shape), atol=0.4)


def test_a_trend_is_kept_beside_a_level_and_a_large_seasonal_cycle():
    def seasonal(n, seed):
        runs, random = stocks(n, seed), np.random.default_rng(seed + 5)
        c = random.random(n)
        cycle = (200 * c + 20 * random.normal(size=n))[:, None] * np.sin(2 * np.pi * np.arange(len(YEARS)) / 6)
        return em.read(runs.assign(c=("member", c), stock=runs["stock"] + cycle), ["a", "b", "c"], ["stock"])

    assert em.holdout(em.fit(seasonal(80, 0), "gp"), seasonal(50, 1))["change_r2"] > 0.95


def test_the_components_do_not_depend_on_units_or_on_the_order_of_steps():
    runs = stocks()
    other = runs.assign(stock=runs["stock"] * 1e-9).isel(year=np.random.default_rng(0).permutation(len(YEARS)))
    scores = [em.fit(read(given), "gp").validation["leave_one_out"][["r2", "change_r2"]] for given in (runs, other)]
    xr.testing.assert_allclose(*scores, rtol=1e-4)


def test_noise_about_an_exact_level_does_not_spoil_it():
    runs = stocks()
    weather = np.random.default_rng(1).normal(size=(80, 1)) * (RAMP - 0.5) * 30
    emulator = em.fit(read(runs.assign(stock=runs["stock"] * 0 + weather + 400 * runs["a"])), "gp")
    level = emulator.predict({"a": [0.2, 0.8], "b": [0.5, 0.5]}).mean["stock"].mean("year")
    np.testing.assert_allclose(level, [80, 320], atol=0.1)


def test_a_series_with_only_a_level_has_one_component_and_no_score_of_its_change():
    runs = stocks()
    emulator = em.fit(read(runs.assign(stock=runs["stock"] * 0 + 400 * runs["a"])), "gp")
    assert emulator.components == {"stock": 1}
    assert emulator.validation["leave_one_out"]["change_r2"].isnull().all()


def test_held_out_errors_of_the_level_and_of_the_change_are_those_of_new_runs():
    def noisy(n, seed):
        runs = stocks(n, seed)
        return read(runs.assign(stock=runs["stock"] + np.random.default_rng(seed + 9).normal(size=(n, 1)) * RAMP))

    emulator, test = em.fit(noisy(150, 0), "gp"), noisy(500, 1)
    errors = emulator.held_out.at(np.array([0, -1]))[0], (test.y - emulator.predict_columns(test.x)[0])[:, [0, -1]]
    for error in errors:
        np.testing.assert_allclose([error[:, 0].std(), np.diff(error).std()], [25, 1], rtol=0.2)


def test_validation_rows_are_reduced_as_the_training_rows_are():
    emulator = em.fit(read(stocks()), "gp", validation=read(stocks(30, 1)))
    assert emulator.validation["held_back"]["change_r2"] > 0.99


def test_the_change_is_scored_between_the_first_and_last_eighths(fitted, tmp_path):
    test = stocks(30, 1)
    test["total"] = test["a"] + test["b"]
    scores = em.holdout(fitted, read(test.sortby("year", ascending=False), ["total", "stock"]))
    true, predicted = (
        stock[:, -6:].mean("year").to_numpy() - stock[:, :6].mean("year").to_numpy()
        for stock in (test["stock"], fitted.predict(test).mean["stock"])
    )
    square = np.mean((true - predicted) ** 2)
    np.testing.assert_allclose(scores["change_rmse"], [np.nan, square**0.5])
    np.testing.assert_allclose(scores["change_r2"], [np.nan, 1 - square / true.var()])
    np.testing.assert_allclose(field_results(scores)["stock"]["predicted_change"], predicted)
    fitted.save(tmp_path / "stock.safetensors")
    stored = em.load(tmp_path / "stock.safetensors").validation["leave_one_out"]
    xr.testing.assert_identical(stored["change_r2"], fitted.validation["leave_one_out"]["change_r2"])


def test_the_change_is_pooled_over_places_in_order_of_time_and_without_masks_or_gaps():
    grid = xr.DataArray(np.ones((16, 3)), {"year": np.arange(16)[::-1], "site": ["whole", "short", "once"]})
    grid[:8, 1], grid[1:, 2] = np.nan, np.nan
    field, slopes = Field(grid), np.array([1.0, 2, 6])
    true = (slopes[:, None] * (grid * grid["year"]).to_numpy().ravel())[:, field.cells]
    mean = 100 + true / 2
    true[0, 0] = np.nan
    scores = score(true, mean, np.ones_like(mean), list("xyz"), ["v"], [""], Layout(["v"], {"v": field}))
    change = np.array([[13.5, 7], [28, 14], [84, 42]])
    np.testing.assert_allclose(scores["v.true_change"], change[:, 0])
    np.testing.assert_allclose(scores["change_r2"], 1 - np.mean((change / 2) ** 2) / change.var(axis=0).mean())


@pytest.mark.parametrize(
    ("start", "frequency", "calendar", "year"),
    [
        ("2000-02-01", "MS", "standard", 12),
        ("2000-02-29", "ME", "standard", 12),
        ("2000-03-17", "D", "360_day", 360),
        ("2000-03-17", "6h", "noleap", 1460),
        ("2000-01-01", "10YS", "noleap", 1),
    ],
)
def test_the_change_of_dated_steps_is_between_whole_years(start, frequency, calendar, year):
    time = xr.date_range(start, periods=5 * year + 2, freq=frequency, calendar=calendar)
    step = np.arange(len(time))
    field = Field(xr.DataArray(np.ones(len(time)), {"time": time}))
    found = changes(field, np.array([np.cos(2 * np.pi * step / year), step]))
    np.testing.assert_allclose(found, [[0], [len(time) - year]], atol=1e-9)


@pytest.mark.parametrize(
    ("coords", "expected"),
    [
        ({"site": [1, 2], "Years": [1, 2]}, "Years"),
        ({"month": [1, 2], "year": [1, 2]}, "year"),
        ({"step": [1, 2], "when": xr.date_range("2000-01-01", periods=2, calendar="360_day")}, "when"),
        ({"lead": pd.to_timedelta([1, 2], unit="D")}, "lead"),
        ({"time": [1], "depth": [1, 2]}, None),
    ],
)
def test_the_time_dimension_is_found(coords, expected):
    assert time_dimension(xr.DataArray(1.0, coords, list(coords))) == expected


def test_the_report_shows_a_lost_trend_beside_a_good_level(tmp_path):
    scores = em.fit(read(stocks()), "gp", components=1).validation["leave_one_out"]
    assert scores["r2"] > 0.9 and scores["change_r2"] < 0.1
    summary = em.write_report(tmp_path / "report.html", scores)
    assert any(sentence.endswith("Take care with the trend of stock.") for sentence in summary)
    page = Page(tmp_path / "report.html")
    assert "R² of change" in page.text and "Predicted against true change" in page.images


def test_a_derived_change_is_predicted_and_scored_beside_its_series(fitted):
    emulator = em.derive(fitted, {"gain": {"stock": {"mean": {"year": "2042-2047 minus 2000-2005"}}}})
    scores = emulator.validation["leave_one_out"]
    assert scores["r2"].sel(output="gain") > 0.99 and scores["change_r2"].sel(output="gain").isnull()
    np.testing.assert_allclose(scores["rmse"].sel(output="gain"), scores["change_rmse"].sel(output="stock"), rtol=1e-3)


def test_the_commands_give_the_score_of_the_change(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs = stocks(30)
    runs.assign(total=runs["a"] + runs["b"]).to_netcdf("runs.nc")
    data = ["data.path=runs.nc", "data.inputs=[a,b]", "data.outputs=[total,stock]"]
    for command in (["train", *data, "model=gp", "out=results", "validation.folds=2"], ["inspect"]):
        main([*command, "checkpoint=stock.safetensors"])
        assert "R² of change" in capsys.readouterr().out
    found = pd.read_csv("results/scores.csv").groupby("output")["change_r2"].min()
    assert found["stock"] > 0.9 and np.isnan(found["total"])


@pytest.mark.long
@pytest.mark.parametrize("model", ["auto", "gp"])
@pytest.mark.parametrize(("name", "least"), [("cs_gb", 0.35), ("cv", 0.5)])
def test_jules_carbon_keeps_its_change(real_data, model, name, least):
    """An eighth of the 154 years is 20, so the change is 1995-2014 minus 1861-1880."""
    train, test = jules_series(real_data, name)
    assert em.holdout(em.fit(train, model), test)["change_r2"] >= least

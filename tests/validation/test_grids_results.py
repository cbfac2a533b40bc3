"""Scores, the report's section and gridded predictions."""

import html
import re

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.grid_data import as_table, dated, many_cells, tidy_rows, yearly
from sklearn import metrics

import emulators as em
from emulators.data.grids import reading, streaming

SPACE = em.Space({"a": (0, 1), "b": (0, 1)})


def wrapped(function=lambda a, b: 2 * a - b, name="y"):
    def moments(x):
        return function(x[:, :1], x[:, 1:]), 0.05 + 0.1 * x[:, :1]

    return em.from_function(moments, SPACE, [name])


@pytest.fixture(scope="module")
def fitted():
    """A GP on the left half of the range of `a`."""
    grid = yearly()
    grid["a"], grid["y"] = (grid.a / 2).assign_attrs(units="K"), grid.y.assign_attrs(units="kg m-2")
    return em.fit(em.read_grid({"low": grid}, ["a", "b"], ["y"]), "gp")


@pytest.fixture(scope="module")
def runs():
    table = many_cells(12).replace({"tundra": "<b>$x$"})
    future = table[table.year >= 2005]
    return em.read_grid(
        {"past": table[table.year < 2005], "hot": future, "cool": future.assign(a=future.a**2)}, ["a", "b"], ["y"]
    )


def test_scores_of_every_group_match_scikit_learn(runs):
    emulator = wrapped(lambda a, b: 2.2 * a - b**2)
    scores = em.grid_scores(emulator, runs, periods={"late": (2010, 2019), "overlap": (2000, 2012)}).sel(output="y")
    rows = tidy_rows(runs).assign(mean=lambda f: 2.2 * f.a - f.b**2, error=lambda f: f["mean"] - f.y)
    for scenario, biome, period, query in [
        ("all", "all", "all", "a == a"),
        ("cool", "all", "late", "scenario == 'cool' and year >= 2010"),
        ("all", "taiga", "overlap", "biome == 'taiga' and 2000 <= year <= 2012"),
    ]:
        some, got = rows.query(query), scores.sel(scenario=scenario, biome=biome, period=period)
        rmse = metrics.root_mean_squared_error(some.y, some["mean"])
        expected = {
            "runs": len(some),
            "rmse": rmse,
            "nrmse": rmse / np.ptp(some.y),
            "mae": metrics.mean_absolute_error(some.y, some["mean"]),
            "r2": metrics.r2_score(some.y, some["mean"]),
            "relative_bias": 100 * some.error.sum() / some.y.sum(),
            "coverage": (some.error.abs() <= 1.959964 * (0.05 + 0.1 * some.a)).mean(),
        }
        assert {name: got[name].item() for name in expected} == pytest.approx(expected)
    pooled, whole = scores.isel(scenario=0, biome=0, period=0), em.holdout(emulator, runs)
    assert all(pooled[name].item() == pytest.approx(whole[name].item()) for name in expected)
    empty = scores.sel(scenario="past", biome="all", period="late")
    assert empty.runs == 0 and np.isnan([empty.rmse, empty.nrmse, empty.r2, empty.relative_bias]).all()
    hot = rows[rows.scenario == "hot"]
    line = scores.trajectory_predicted.sel(scenario="hot", biome="savanna").dropna("year")
    np.testing.assert_allclose(line, hot[hot.biome == "savanna"].groupby("year")["mean"].mean())
    np.testing.assert_allclose(scores.map_bias.sel(scenario="hot").sortby("cell"), hot.groupby("cell").error.mean())


def test_default_periods_and_bad_ones(runs):
    assert em.grid_scores(wrapped(), runs, periods=20).period.values.tolist() == ["all", "1990–1999", "2000–2019"]
    for periods, cause in [([(1800, 1810)], "No row lies in"), ([2000, 2010], "first and last year"), (0, "whole")]:
        with pytest.raises(em.EmulatorError, match=cause):
            em.grid_scores(wrapped(), runs, periods=periods)


def test_training_cells_are_flagged_and_unseen_scenarios_marked(fitted):
    grids = {"low": yearly(1) / 4 + 0.1, "high": yearly(2) / 4 + 0.1}
    with pytest.warns(em.EmulatorWarning, match="trained on 11 cells of these 11"):
        scores = em.grid_scores(fitted, em.read_grid(grids, ["a", "b"], ["y"]))
    assert scores.held_out.values.tolist() == [False, False, True] and scores.sizes["biome"] == 1


@pytest.mark.parametrize("years", [True, False])
def test_the_report_has_tables_and_pictures(runs, years, tmp_path):
    data = runs if years else em.read_grid(many_cells(12, 1).drop(columns="year"), ["a", "b"], ["y"])
    em.grid_scores(wrapped(lambda a, b: 2 * a), data).to_netcdf(tmp_path / "scores.nc")
    scores = xr.load_dataset(tmp_path / "scores.nc")
    em.write_report(tmp_path / "page.html", scores)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    cells = [html.unescape(cell) for cell in re.findall(r"<td[^>]*>(.*?)</td>", page)]
    assert f"{scores.r2.sel(scenario='all', biome='taiga', period='all').item():.3f}" in cells
    assert page.count("<img") == (3 if years else 1) and ("<b>$x$" in cells) == years and "<b>" not in page


def test_predictions_keep_the_grid_and_calendar_of_the_source(tmp_path):
    grid = dated(yearly(), "360_day").isel(lat=slice(None, None, -1))
    grid = grid.assign_coords(lon=grid.lon % 360).sortby("lon")
    grid.drop_vars("y").to_netcdf(tmp_path / "drivers.nc")
    assert em.predict_grid(wrapped(), tmp_path / "drivers.nc", tmp_path / "out.nc") == 66
    out = xr.load_dataset(tmp_path / "out.nc")
    assert out.y_mean.dims == ("time", "lat", "lon") and out.attrs["Conventions"].startswith("CF-")
    np.testing.assert_allclose(out.y_mean, grid.y, atol=1e-6)
    np.testing.assert_allclose(out.y_sd, 0.05 + 0.1 * grid.a, atol=1e-6)
    assert out.lat.equals(grid.lat) and out.lon.equals(grid.lon) and out.lon.units == "degrees_east"
    assert out.time.dt.calendar == "360_day" and (out.time_bnds[:, 0] == grid.time.values).all()
    assert len(em.read_grid([tmp_path / "out.nc", yearly()], ["a", "b"], ["y_mean"])) == 66


def test_a_shuffled_table_is_put_on_its_map_a_little_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_ROWS", 20)
    monkeypatch.setattr(streaming, "MOST_HELD_BYTES", 500)
    grid = xr.concat([yearly(1), yearly(2).where(yearly().year > 2002)], pd.Index(["p", "q"], name="scenario"))
    grid = grid.where(grid.lon != -0.2)
    as_table(grid).sample(frac=1, random_state=0).to_parquet(tmp_path / "rows.parquet")
    em.predict_grid(wrapped(name="NPP/area"), tmp_path / "rows.parquet", tmp_path / "out.nc")
    out = xr.load_dataset(tmp_path / "out.nc").sortby("scenario")
    np.testing.assert_allclose(out.NPP_area_mean, grid.y, atol=1e-6)
    assert out.NPP_area_mean.long_name == "NPP/area" and out.year.values.tolist() == grid.year.values.tolist()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.nc", "rows.parquet"]


def test_scattered_sites_with_a_yearly_driver_go_along_one_dimension(tmp_path):
    sites = pd.DataFrame(
        {"site": list("PQRS"), "lon": [3.14159, 150.7, -71.28, 9.9], "lat": [45.1, -33.6152, 44.06, 1]}
    )
    source = [sites.assign(a=[0.1, 0.2, 0.3, 0.4]), pd.DataFrame({"year": [2001, 2002], "b": [0.0, 0.5]})]
    em.predict_grid(wrapped(), source, tmp_path / "out.nc")
    out = xr.load_dataset(tmp_path / "out.nc")
    np.testing.assert_allclose(out.y_mean, [[0.2, 0.4, 0.6, 0.8], [-0.3, -0.1, 0.1, 0.3]], atol=1e-6)
    assert out.y_mean.cell_name.values.tolist() == list("PQRS") and (out.y_mean.lon == sites.lon.values).all()
    with pytest.raises(em.DataError, match="do not lie on a regular map"):
        em.predict_grid(wrapped(), source, tmp_path / "out.nc", layout="map")


def test_one_warning_counts_extrapolation_and_another_missing_inputs(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_ROWS", 12)
    grid = yearly() * 0 + 0.25
    grid.a[:, 2], grid.b[0, 0, 0], grid.b[3, 1, 1] = 0.9, np.nan, -9999
    with pytest.warns(em.EmulatorWarning) as caught:
        assert em.predict_grid(fitted, grid, tmp_path / "out.nc") == 64
    assert [str(one.message) for one in caught] == [
        "There is no prediction in 2 rows with a missing input.",
        "The emulator extrapolates in 24 rows: outside the training range of a.",
    ]
    out = xr.load_dataset(tmp_path / "out.nc")
    assert out.y_mean.units == out.y_sd.units == "kg m-2" and out.y_mean.count() == 64
    assert out.y_mean[0, 1, 1].item() == pytest.approx(fitted.predict([0.25, 0.25]).mean["y"].item())


def test_a_failure_leaves_the_earlier_file(fitted, tmp_path):
    path, grid = tmp_path / "out.nc", yearly()
    grid.to_netcdf(path)
    before = path.read_bytes()
    with pytest.raises(em.DataError, match="'a' is in 'degC' in dataset 1, but in 'K' in the emulator"):
        em.predict_grid(fitted, grid.assign(a=grid.a.assign_attrs(units="degC")), path)
    with pytest.raises(em.EmulatorError, match="one of the sources"):
        em.predict_grid(fitted, path, path)
    with pytest.raises(em.EmulatorError, match="Did you mean 'disturbed'"):
        em.predict_grid(fitted, grid, path, disturbance=1850)
    with pytest.raises(RuntimeError):
        em.predict_grid(wrapped(lambda a, b: a @ torch.ones(5)), grid, path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
@pytest.mark.parametrize("options", [{}, {"disturbed": 2001, "where": "year > 2000"}])
def test_initial_pools_and_the_timer_keep_their_meaning(options, tmp_path, monkeypatch):
    inputs = ["a", "y_init", *["time_since_disturbance"] * bool(options)]
    data = em.read_grid(yearly(), inputs, ["y"], **options)
    assert data.derived_with == ({"disturbed": 2001} if options else {"initial_year": 2000})
    assert em.stream(yearly(), inputs, ["y"], **options).derived_with == data.derived_with
    em.fit(data, "random_forest", trees=5).save(tmp_path / "saved.safetensors")
    emulator = em.load(tmp_path / "saved.safetensors")

    def predicted(source, **given):
        em.predict_grid(emulator, source, tmp_path / "p.nc", where="year > 2002", **given)
        return xr.load_dataset(tmp_path / "p.nc").y_mean.to_numpy()

    expected, late = predicted(yearly()), yearly().sel(year=slice(2003, None))
    rows = data.take(data.labels["year"] > 2002)
    np.testing.assert_allclose(np.nansum(expected), emulator.predict(rows).mean.y.sum(), rtol=1e-5)
    earlier = xr.concat([yearly(1).isel(year=[0]).assign_coords(year=[1999]), yearly()], "year")
    monkeypatch.setattr(reading, "BLOCK_ROWS", 20)
    for name, grid in (("earlier", earlier), ("late", late)):
        as_table(grid).to_parquet(tmp_path / f"{name}.parquet")
    for source in (earlier, tmp_path / "earlier.parquet", late.assign(y_init=yearly().y.sel(year=2000, drop=True))):
        np.testing.assert_array_equal(predicted(source), expected)
    for source in (late, tmp_path / "late.parquet"):
        with pytest.raises(em.DataError, match=r"initial y is that of 2000.*trained with.*initial_year="):
            predicted(source)
    assert np.nanmax(abs(predicted(late, initial_year=2003) - expected)) > 0.01


@pytest.mark.filterwarnings("ignore:The emulator (extrapolates|was trained on)", "ignore:Left out")
def test_each_pool_keeps_its_own_first_year_and_scores_warn_of_another():
    sources = [yearly()[["a", "y"]], yearly()[["b"]].sel(year=slice(2002, None))]
    data = em.read_grid(sources, ["a", "y_init", "b_init"], ["y"])
    assert data.derived_with == {"initial_year": {"y_init": 2000, "b_init": 2002}}
    np.testing.assert_array_equal(em.read_grid(yearly(), data.inputs, ["y"], **data.derived_with).x, data.x)
    with pytest.warns(em.EmulatorWarning, match="read with initial_year=2000, but the emulator was trained with"):
        em.grid_scores(em.fit(data, "random_forest", trees=2), em.read_grid(yearly(), data.inputs, ["y"]))


def test_the_path_must_be_netcdf(tmp_path):
    with pytest.raises(em.EmulatorError, match=r"ends in \.nc, not p\.csv"):
        em.predict_grid(wrapped(), yearly(), tmp_path / "p.csv")
    assert not list(tmp_path.iterdir())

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


def cells_at(lon, lat):
    return pd.DataFrame({"lon": lon, "lat": lat}).assign(a=lambda f: np.linspace(0, 1, len(f)), b=0.0)


def block(lon, lat):
    return cells_at(*(axis.ravel() for axis in np.meshgrid(lon, lat)))


def written(source, folder, **options):
    em.predict_grid(wrapped(), source, folder / "out.nc", **options)
    return xr.load_dataset(folder / "out.nc")


@pytest.mark.parametrize(
    "cells",
    [
        cells_at([9.75, 13.75, 23.75, 21.75], [49.75, 55.75, 61.75, 39.75]),
        cells_at([10, 12, 16, 22], [50, 52, 58, 54]),
        cells_at([10.25], [50.25]),
        block([11, 13], [51, 53]),
        block(0.25 + 2 * np.arange(6), 0.25 + 2 * np.arange(6)),
        block(0.25 + np.arange(6), 0.25 + 0.5 * np.arange(6)),
    ],
)
def test_scattered_or_thinned_cells_are_points_until_their_resolution_is_given(cells, tmp_path):
    out = written(cells, tmp_path)
    assert out.y_mean.dims == ("cell",) and "lat_bnds" not in out and set(out.y_mean.coords) == {"lat", "lon"}
    np.testing.assert_allclose(np.c_[out.lon, out.lat, out.y_mean / 2], cells[["lon", "lat", "a"]], atol=1e-6)
    with pytest.raises(em.DataError, match="resolution="):
        written(cells, tmp_path, layout="map")
    out = written(cells, tmp_path, resolution=0.5)
    for axis in (out.lat, out.lon):
        np.testing.assert_allclose(out[axis.bounds], axis.to_numpy()[:, None] + [-0.25, 0.25])
        np.testing.assert_allclose(np.diff(axis), 0.5)
    at = out.y_mean.sel(lon=xr.DataArray(cells.lon), lat=xr.DataArray(cells.lat))
    np.testing.assert_allclose(at, 2 * cells.a, atol=1e-6)
    assert out.y_mean.count() == len(cells)


def test_cells_that_touch_show_their_resolution_even_when_printed_roughly(tmp_path):
    cells = block((0.9375 + 1.875 * np.arange(8)).round(2), (80.625 + 1.25 * np.arange(8)).round(2))[3:]
    out = written(cells, tmp_path)
    assert out.y_mean.shape == (8, 8) and out.lat_bnds.max() <= 90
    np.testing.assert_allclose(out.lon_bnds, 1.875 * (np.arange(8)[:, None] + [0, 1]), atol=0.01)
    np.testing.assert_allclose(out.lat_bnds, 80 + 1.25 * (np.arange(8)[:, None] + [0, 1]), atol=0.01)


def test_listed_cells_have_four_corners_anticlockwise(tmp_path):
    out = written(cells_at([10.5, 20.5], [0.25, 5.25]), tmp_path, layout="cells", resolution=[0.5, 1])
    assert out[out.lon.bounds][0].values.tolist() == [10, 11, 11, 10]
    assert out[out.lat.bounds][0].values.tolist() == [0, 0, 0.5, 0.5]


def test_a_map_keeps_its_own_bounds_and_a_thinned_one_gets_none(tmp_path):
    grid = block(0.25 + np.arange(12) / 2, 0.25 + np.arange(12) / 2).set_index(["lat", "lon"]).to_xarray()
    out = written(grid.isel(lat=slice(None, None, -1)), tmp_path)
    assert out.lat_bnds[0].values.tolist() == [6, 5.5] and out.lon_bnds[0].values.tolist() == [0, 0.5]
    thinned = grid.isel(lat=slice(None, None, 4), lon=[0, 1, 7])
    assert not {"lat_bnds", "lon_bnds"} & set(written(thinned, tmp_path))
    thinned["edges"] = ("lat", "two"), thinned.lat.to_numpy()[:, None] + [-0.25, 0.25]
    thinned.lat.attrs["bounds"] = "edges"
    np.testing.assert_array_equal(written(thinned, tmp_path).lat_bnds, thinned.edges)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"resolution": 0}, "resolution"),
        ({"resolution": [1, 1, 1]}, "lat, lon"),
        ({"resolution": 0.4, "layout": "map"}, "0.4°"),
    ],
)
def test_a_resolution_that_cannot_be(options, cause, tmp_path):
    with pytest.raises(em.EmulatorError, match=cause):
        written(cells_at([0.25, 1.25], [0.25, 1.25]), tmp_path, **options)


def test_real_cells_come_out_on_their_half_degree_map(real_data, tmp_path):
    table = pd.read_csv(real_data / "lpj_guess" / "forest_cells.csv")
    out = written(cells_at(table.Lon, table.Lat), tmp_path)
    assert out.y_mean.count() == len(table) and {*np.diff(out.lon_bnds).flat, *np.diff(out.lat_bnds).flat} == {0.5}


@pytest.fixture(scope="module")
def globe():
    """Every 10° cell of the Earth, in two years."""
    cells = block(np.arange(5, 360, 10), np.arange(-85, 90, 10)).merge(pd.DataFrame({"year": [1, 2]}), how="cross")
    return cells.eval("y = 2 * a + lat / 300 + year / 10")


def test_scores_weighted_by_area_match_scikit_learn(globe):
    scores = em.grid_scores(wrapped(), em.read_grid(globe, ["a", "b"], ["y"]), weights="area")
    got, weight, mean = scores.squeeze(), np.cos(np.radians(globe.lat)), 2 * globe.a
    expected = {
        "runs": len(globe),
        "rmse": metrics.root_mean_squared_error(globe.y, mean, sample_weight=weight),
        "mae": metrics.mean_absolute_error(globe.y, mean, sample_weight=weight),
        "r2": metrics.r2_score(globe.y, mean, sample_weight=weight),
        "relative_bias": 100 * (weight @ mean / (weight @ globe.y) - 1),
        "coverage": np.average(abs(mean - globe.y) <= 1.959964 * (0.05 + 0.1 * globe.a), weights=weight),
    }
    assert {name: got[name].item() for name in expected} == pytest.approx(expected)
    assert got.trajectory_true[0] == pytest.approx(np.average(globe.y[::2], weights=weight[::2]))
    assert "total_true" not in scores


def test_totals_over_the_globe_are_its_area_times_the_mean(globe, tmp_path):
    data = em.read_grid({"p": globe.assign(y=3.0), "q": globe.assign(y=4.0)}, ["a", "b"], ["y"])
    scores = em.grid_scores(wrapped(), data, weights="area", resolution=10)
    sphere = 4 * np.pi * 6_371_000.0**2
    np.testing.assert_allclose(scores.total_true.squeeze(), sphere * np.outer([np.nan, 3, 4], [1, 1]))
    np.testing.assert_allclose(scores.total_predicted[:, 1:], sphere * scores.trajectory_predicted[:, 1:])
    em.write_report(tmp_path / "page.html", scores)
    assert "weighted by area" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("keys", [["lon", "lat"], ["site"]])
def test_weights_are_looked_up_in_a_table(keys):
    cells = cells_at([350.25, 0.25, 5.25], [1.25, 2.25, 3.25]).assign(site=list("PQR"), y=[1, 2, 4], land=[5, 0, 1])
    data = em.read_grid(cells[[*keys, "a", "b", "y"]], ["a", "b"], ["y"])
    scores = em.grid_scores(wrapped(), data, weights=cells[[*keys, "land"]][::-1])
    assert (scores.total_true.item(), scores.total_predicted.item()) == pytest.approx((9, 2))
    for options, cause in [
        ({"weights": cells[[*keys, "land"]][1:]}, "no weight, or a negative one, for 1 cell"),
        ({"weights": cells[[*keys, "land", "y"]]}, "one variable"),
        ({"resolution": 0.5}, "needs weights=area"),
    ]:
        with pytest.raises(em.EmulatorError, match=cause):
            em.grid_scores(wrapped(), data, **options)


@pytest.mark.parametrize("sampled", [False, True])
def test_a_scenario_alone_is_a_fair_test_even_with_the_same_drivers(sampled, tmp_path):
    table = many_cells(12, 1000 if sampled else 10)
    runs = {name: table.assign(y=table.y + shift) for name, shift in (("kept", 0), ("cut", 0.1), ("felled", 0.3))}
    train, _, test = em.split_cells(
        em.read_grid(runs, ["a", "b"], ["y"]), validation=0, test=0, held_out_scenarios="cut"
    )
    em.fit(train, "bayesian_ridge").save(tmp_path / "saved.safetensors")
    emulator = em.load(tmp_path / "saved.safetensors")
    scores, held = em.grid_scores(emulator, test), em.holdout(emulator, test)
    assert (scores.trained_cells, scores.cells_trained_in_other_scenarios) == (0, 12)
    assert (held.label, held.runs.item()) == ("separate test scenarios", len(table))
    assert held.rmse.item() == pytest.approx(0.05, rel=0.01)
    with pytest.warns(em.EmulatorWarning, match="trained on 12 cells"):
        em.grid_scores(emulator, em.read_grid({"another name": table}, ["a", "b"], ["y"]))

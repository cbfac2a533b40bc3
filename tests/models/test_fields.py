"""Field outputs: reading, fitting, scores and checkpoints. Only the tests that take `real_data` are not synthetic."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import inside
from helpers.maps import INPUTS, LAT, LON, SEA, fit_maps, make_maps, read_maps, true_maps

import emulators as em
from emulators.data.fields import field_results
from emulators.models import MODELS
from emulators.models.principal_components import Reduction, varimax
from emulators.models.scaling import Output

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")


@pytest.fixture(scope="module")
def mapped():
    return fit_maps(make_maps(), ["heat", "total"], weights="area")


def test_a_field_of_rank_three_is_recovered_in_its_own_coordinates(mapped):
    rows = inside(20)
    mean, sd = mapped.predict(rows)
    assert mapped.components == {"heat": 3}
    assert (mean["heat"].dims, mean["total"].dims) == (("row", "lat", "lon"), ("row",))
    assert mean["heat"].attrs == {"long_name": "a made-up flux", "units": "W m-2"}
    xr.testing.assert_identical(mean["lat"], make_maps()["lat"])
    np.testing.assert_allclose(mean["heat"], true_maps(rows.to_numpy()), atol=0.02)
    np.testing.assert_array_equal(sd["heat"].isnull(), np.broadcast_to(SEA, sd["heat"].shape))
    assert (mean["heat"][:, -1, -1] == 7).all() and (sd["heat"][:, -1, -1] == 0).all()


def test_columns_have_names_and_fold_back(mapped):
    rows = inside(3)
    prediction, columns = mapped.predict(rows), mapped.means(mapped.tensor(rows.to_numpy())).numpy()
    frame = prediction.to_frame()
    assert frame.shape[1] == 2 * ((~SEA).sum() + 1)
    np.testing.assert_array_equal(frame["heat[lat=15,lon=90]_sd"], prediction.sd["heat"].sel(lat=15, lon=90))
    np.testing.assert_allclose(frame[[f"{name}_mean" for name in mapped.layout.names]], columns)
    folded = mapped.layout.select(["heat"]).fold(columns[:, mapped.positions(["heat"])], ["row"])
    np.testing.assert_allclose(folded["heat"], prediction.mean["heat"])


def test_components_are_those_of_the_weighted_singular_values():
    data = read_maps(make_maps(noise=0.1), weights="area")
    weights = np.broadcast_to(np.cos(np.deg2rad(LAT))[:, None], SEA.shape)[~SEA]
    np.testing.assert_allclose(data.fields["heat"].weights, weights)
    found = Reduction(Output("heat"), data.fields["heat"], torch.tensor(data.y), torch.tensor(data.groups))
    anomalies = (data.y - data.y.mean(axis=0)) / np.where(found.unit > 0, found.unit, 1)
    left, values, _ = np.linalg.svd(anomalies * np.sqrt(weights / weights.sum()), full_matrices=False)
    np.testing.assert_allclose(found.scores[:, :5].abs(), np.abs(left * values)[:, :5], atol=1e-9)


def test_varimax_turns_mixed_patterns_back_into_local_ones():
    local = torch.eye(3, dtype=torch.float64).repeat_interleave(4, dim=0) * 3**0.5
    mixing = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))[0]
    turned = local @ mixing @ varimax(local @ mixing, torch.full((12,), 1 / 12, dtype=torch.float64))
    np.testing.assert_allclose(turned.abs().sort(dim=1).values, [[0, 0, 3**0.5]] * 12, atol=1e-5)


def test_a_sample_of_a_large_field_finds_even_a_tiny_pattern_in_any_order_of_cells():
    random, sizes = torch.Generator().manual_seed(0), torch.tensor([30_000, 20_000, 3])
    local = torch.eye(3, dtype=torch.float64).repeat_interleave(sizes, dim=0)
    local *= 0.5 + torch.rand(len(local), 1, dtype=torch.float64, generator=random)
    local /= local.square().mean(dim=0).sqrt()
    mixed = local @ torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64, generator=random))[0]
    weights = torch.full_like(local[:, 0], 1 / len(local))
    rotation = varimax(mixed, weights)
    np.testing.assert_allclose((mixed @ rotation).abs().sort().values, local.sort().values, atol=1e-3)
    np.testing.assert_allclose(varimax(mixed[torch.randperm(len(mixed), generator=random)], weights), rotation)


def test_cells_of_no_weight_do_not_steer_the_components():
    maps = make_maps()
    maps["heat"][:, 0] += 30 * np.random.default_rng(1).normal(size=(40, len(LON)))
    maps["land"] = ("lat", (LAT[0] < LAT).astype(float))
    rows = inside(10)
    errors = [
        abs(fit_maps(maps, weights=weights, components=3).predict(rows).mean["heat"] - true_maps(rows.to_numpy()))
        for weights in ("land", None)
    ]
    assert errors[0][:, 1:].max() < 0.02 < 0.5 < errors[1][:, 1:].max()


def test_noise_gets_no_components():
    assert fit_maps(make_maps(noise=0.02)).components == {"heat": 3}


def test_the_truncated_variance_is_added_back():
    """One component of three leaves large errors, which the intervals must own up to."""
    scores = em.holdout(fit_maps(make_maps(noise=0.05), components=1), read_maps(make_maps(200, 5, noise=0.05)))
    assert scores["rmse"] > 0.3 and 0.92 < scores["coverage"] < 0.99 and 0.8 < scores["standardised_rms"] < 1.1


@pytest.mark.parametrize("change", ["units", "dimensions", "runs"])
def test_units_and_the_order_of_dimensions_or_runs_do_not_matter(change):
    maps, rows = make_maps(noise=0.05), inside(5)
    scale, offset = (1e-9, 1e-3) if change == "units" else (1, 0)
    other = maps.assign(heat=maps["heat"] * scale + offset)
    if change == "dimensions":
        other = other.transpose("lon", "member", "lat").isel(lat=slice(None, None, -1))
    if change == "runs":
        other = other.isel(member=np.random.default_rng(0).permutation(40))
    expected, found = (fit_maps(one).predict(rows) for one in (maps, other))
    for ours, theirs in zip((found.mean - offset, found.sd), expected, strict=True):
        np.testing.assert_allclose(ours["heat"].sortby("lat").transpose(..., "lon") / scale, theirs["heat"], atol=1e-3)


def test_masks_gaps_and_failed_runs_are_named():
    maps = make_maps()
    heat = maps["heat"].to_numpy()
    heat[4] *= 1e7
    heat[:, 0, 0], heat[:30, 0, 1] = -9999, np.nan
    heat[1, 3, 3:6], heat[2, :5], heat[3, 4, 4] = np.nan, np.nan, np.inf
    with pytest.warns(em.EmulatorWarning, match="Masked 1 cell of heat that most runs lack"):
        data = read_maps(maps)
    assert len(data.fields["heat"]) == (~SEA).sum() - 2
    reasons = {finding.member: (finding.reason.split(",")[0], finding.left_out) for finding in data.findings}
    blown = ("blown up", True)
    assert reasons == {"1": ("with gaps in a field", False), "2": ("failed", True), "3": blown, "4": blown}
    emulator = em.fit(data)
    filled = emulator.predict(data.x[1]).mean["heat"][0, 3, 3:6]
    np.testing.assert_allclose(filled, true_maps(data.x[1:2])[0, 3, 3:6], atol=0.02)
    assert emulator.validation["leave_one_out"]["heat.true"].isnull().sum() == 3


def test_runs_in_several_files_are_joined_by_member(tmp_path):
    maps = make_maps()
    maps[INPUTS].to_dataframe().sample(frac=1, random_state=0).to_csv(tmp_path / "design.csv")
    maps[["heat"]].isel(member=slice(25)).to_netcdf(tmp_path / "first.nc")
    maps[["heat"]].isel(member=slice(25, None)).sortby("lat", ascending=False).to_netcdf(tmp_path / "second.nc")
    joined = read_maps([tmp_path / name for name in ("design.csv", "first.nc", "second.nc")])
    pd.testing.assert_frame_equal(joined.to_frame().sort_index(), read_maps(maps).to_frame().sort_index())
    with pytest.raises(em.DataError, match="has no rows"):
        read_maps([maps[INPUTS].to_dataframe()[:0], tmp_path / "first.nc"])


@pytest.mark.parametrize(
    ("reading", "fitting", "message"),
    [
        ({"weights": "depth"}, {}, "no variable 'depth'"),
        ({"weights": -np.ones(SEA.shape)}, {}, "not negative"),
        ({"weights": np.ones(3)}, {}, "array of shape"),
        ({"weights": "area", "outputs": ["total"]}, {}, "Weights are for the cells"),
        ({"outputs": ["total"]}, {"components": 2}, "Components are for fields"),
        ({}, {"components": {"haet": 2}}, "Did you mean 'heat'"),
        ({}, {"components": 0}, "at least 1"),
    ],
)
def test_faults_are_named(reading, fitting, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.fit(read_maps(make_maps(), **reading), **fitting)


def test_too_many_rows_are_refused(mapped, monkeypatch):
    monkeypatch.setattr("emulators.emulator.MOST_FIELD_BYTES", 16 * SEA.size * 10)
    with pytest.raises(em.EmulatorError, match="at most 10 rows"):
        mapped.predict(inside(11))


def test_bounds_and_transforms_apply_to_each_cell():
    maps, rows = make_maps(), inside(30)
    truth = true_maps(rows.to_numpy())
    logged = fit_maps(maps.assign(heat=np.exp(maps["heat"])), transforms={"heat": "log"})
    np.testing.assert_allclose(logged.predict(rows).mean["heat"], np.exp(truth), rtol=0.02)
    floored = fit_maps(maps.assign(heat=maps["heat"].clip(min=5)), bounds={"heat": (5, None)})
    assert floored.predict(rows).mean["heat"].min() == 5


def test_scores_are_pooled_and_mapped(mapped):
    test = make_maps(30, 5, noise=0.01)
    scores = em.holdout(mapped, read_maps(test.sortby("lat", ascending=False)))
    error = mapped.predict(test).mean["heat"].rename(row="member") - test["heat"]
    np.testing.assert_allclose(scores["rmse"], np.sqrt((error**2).mean()))
    np.testing.assert_allclose(scores["r2"], 1 - (error**2).mean() / test["heat"].var("member").mean())
    maps = field_results(scores)["heat"]
    xr.testing.assert_allclose(maps["rmse"], np.sqrt((error**2).mean("member")), atol=1e-12)
    xr.testing.assert_allclose(maps["bias"], error.mean("member"), atol=1e-12)


def test_k_fold_equals_fits_without_each_fold():
    data = read_maps(make_maps(noise=0.05))
    scores = em.k_fold(em.fit(data, components=2), 2, shuffle=False)
    alone = em.fit(data.take(np.arange(1, 40, 2)), components=2)
    np.testing.assert_allclose(scores["heat.predicted"][::2], alone.predict_columns(data.x[::2])[0])


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_fields_survive_a_checkpoint(tmp_path, calendar):
    maps = make_maps(noise=0.05)
    time = xr.date_range("2000-01-01", periods=4, freq="MS", calendar=calendar)
    series = maps["b"] * xr.DataArray([[1, 2, 3, 4], [0, 1, 0, 2]], {"site": ["NA", "é"], "time": time})
    maps.assign(series=series).to_netcdf(tmp_path / "maps.nc")
    before = fit_maps(tmp_path / "maps.nc", ["heat", "total", "series"], weights="area", components={"heat": 4})
    before.save(tmp_path / "maps.safetensors")
    after = em.load(tmp_path / "maps.safetensors")
    for ours, theirs in zip(after.predict(inside(4)), before.predict(inside(4)), strict=True):
        xr.testing.assert_allclose(ours, theirs, atol=1e-12)
    assert list(ours["time"].to_numpy()) == list(series["time"].to_numpy())
    assert (after.components, after.given_components) == ({"heat": 4, "series": 1}, {"heat": 4})
    assert after.data.hash == before.data.hash
    xr.testing.assert_identical(after.validation["leave_one_out"], before.validation["leave_one_out"])


@pytest.mark.parametrize("options", [{}, {"bounds": {"heat": (-50, None)}}])
def test_shapley_values_of_a_field_are_those_of_its_weighted_mean(options):
    emulator = fit_maps(make_maps(), ["heat", "total"], weights="area", **options)

    def averaged(x):
        mean = emulator.predict(x.numpy()).mean
        heat = mean["heat"].weighted(np.cos(np.deg2rad(mean["lat"]))).mean(["lat", "lon"])
        return np.column_stack([mean["total"], heat])

    expected = em.shapley(em.from_function(averaged, emulator.space, ["total", "heat"]), inside(3), inside(5, 2))
    np.testing.assert_allclose(em.shapley(emulator, inside(3), inside(5, 2), outputs=["total", "heat"]), expected)


@pytest.mark.parametrize("columns", [[0], [5, 1, 0, 5], [3, 4], [9, 2]])
def test_selected_columns_are_those_of_the_whole_prediction(columns):
    emulator = fit_maps(make_maps(20), ["total", "heat"], model="lasso", components=2)
    x = emulator.tensor(emulator.data.x[:4])
    for found, whole in zip(emulator.predictor.selected(columns)(x), emulator.moments(x), strict=True):
        torch.testing.assert_close(found, whole[:, columns])


@pytest.mark.parametrize("model", sorted(MODELS.keys() - {"gp"}))
def test_every_model_fits_a_field(model, tmp_path):
    net = {"steps": 200, "penalty": 1, "width": 16}
    quick = {"mlp": net, "deep_ensemble": net | {"members": 2}, "random_forest": {"trees": 20}}
    settings = {"candidates": ["gp"]} if model == "auto" else quick.get(model, {})
    fit_maps(make_maps(120, noise=0.05), model=model, **settings).save(tmp_path / "heat.safetensors")
    scores = em.holdout(em.load(tmp_path / "heat.safetensors"), read_maps(make_maps(60, 5, noise=0.05)))
    assert scores["r2"] > 0.8 and 0.85 < scores["coverage"] <= 1


def clm5_maps(folder):
    return (
        em.read(folder / "clm5_fields" / name, "medlynslope:baseflow_scalar", ["latent_heat"])
        for name in ("train.nc", "test.nc")
    )


@pytest.mark.long
def test_the_default_on_clm5_maps(real_data):
    train, test = clm5_maps(real_data)
    scores = em.holdout(em.fit(train), test)
    assert scores["rmse"] <= 0.30 and 0.92 <= scores["coverage"] <= 0.98


def test_clm5_maps(real_data):
    train, test = clm5_maps(real_data)
    emulator = em.fit(train, "gp")
    scores = em.holdout(emulator, test)
    assert scores["rmse"] <= 0.55 and 0.90 <= scores["coverage"] <= 0.98
    observed = em.Observations.read(real_data / "clm5_fields/observed.nc", sd=3, discrepancy=3.5)
    match = em.history_match(emulator, observed, test, cutoff=3)
    truth = xr.load_dataset(real_data / "clm5_fields/test.nc") - xr.load_dataset(real_data / "clm5_fields/observed.nc")
    passes = np.sqrt((truth["latent_heat"] ** 2).mean(["lat", "lon"]) / (3**2 + 3.5**2)).to_numpy() <= 3
    assert match["cells"] == 722 and 0.3 < passes.mean() < 0.8
    assert match["nroy"][passes].all() and match["nroy"][~passes].mean() < 0.25


def test_sea_breeze(real_data):
    runs = xr.load_dataset(real_data / "sea_breeze/ensemble.nc")
    train, test = (em.read(runs.isel(member=part), "DLEAF:LAI_MAR", ["v", "theta"]) for part in np.s_[:80, 80:])
    emulator = em.fit(train, "gp")
    scores = em.holdout(emulator, test)
    assert (scores["r2"] > 0.85).all() and (scores["coverage"] > 0.9).all()
    mean, sd = emulator.predict(test)
    assert mean["v"].dims == ("row", "region", "level", "step") and (sd["theta"].sel(step=1) == 0).all()
    np.testing.assert_array_equal(mean["theta"].sel(step=1), runs["theta"][80:].sel(step=1))

"""Derived outputs: exact means, variances that allow for shared errors, and a place in every analysis."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import ROOT, fit_runs, inside, make_runs
from helpers.manual import blocks, commands
from helpers.maps import LAT, LON, SEA, fit_maps, make_maps, read_maps

import emulators as em
from emulators.cli import main
from emulators.data.sums import read_sums, with_sums
from emulators.models.derived import Summed
from emulators.models.principal_components import Basis
from emulators.validation.cross_validation import held_out_errors

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates", "ignore:Kept 60 runs")

AREA = xr.DataArray(np.cos(np.deg2rad(LAT)), {"lat": LAT})
SUMS = {
    "global": {"heat": {"mean": "all"}},
    "mixed": {"heat": {"mean": {"lat": [-20, 50]}, "factor": 2}, "total": -3, "units": "K"},
}


def shared(n, seed):
    """Synthetic runs whose two outputs share nine tenths of their noise's sd."""
    runs, noise = make_runs(n, seed), np.random.default_rng([seed, 1]).normal(size=(3, n))
    return runs.assign(
        y=runs.a + runs.b + 0.1 * noise[0] + 0.01 * noise[1], z=runs.b + 0.1 * noise[0] + 0.01 * noise[2]
    )


def observed(name, value, sd):
    return pd.DataFrame({"name": [name], "value": [value], "sd": [sd]})


def scored(emulator, runs):
    return em.holdout(emulator, runs).sel(output=list(emulator.derived))


def truth_kept(emulator, runs, name, sd):
    """Each run in turn is the truth, and is observed with noise."""
    values = with_sums(runs, emulator.derived, emulator.layout).columns([name])[:, 0]
    values = values + sd * np.random.default_rng(0).normal(size=len(runs))
    matches = (em.history_match(emulator, observed(name, y, sd), x[None]) for x, y in zip(runs.x, values, strict=True))
    return np.mean([match["nroy"].item() for match in matches])


@pytest.fixture(scope="module")
def maps():
    return fit_maps(make_maps(noise=0.05), ("heat", "total"), weights="area")


@pytest.fixture(scope="module")
def summed(maps):
    return em.derive(maps, SUMS)


@pytest.fixture(scope="module")
def pair():
    return em.derive(fit_runs(shared(100, 0)), {"sum": {"y": 1, "z": 1}, "difference": {"y": 1, "z": -1}})


@pytest.mark.parametrize("options", [{}, {"transforms": {"heat": "log"}}, {"bounds": {"heat": [4, None]}}])
@pytest.mark.filterwarnings("ignore:Some runs lie outside")
def test_the_moments_follow_those_of_the_cells(options):
    runs = make_maps(25, noise=0.05)
    fitted = fit_maps(runs.assign(heat=runs["heat"] + 2), ("heat", "total"), weights="area", components=3, **options)
    emulator = em.derive(fitted, SUMS)
    (mean, sd), before = emulator.predict(inside(9)), fitted.predict(inside(9))
    assert (emulator.outputs, fitted.outputs) == (["heat", "total", "global", "mixed"], ["heat", "total"])
    xr.testing.assert_equal(mean[fitted.outputs], before.mean)
    band = mean["heat"].sel(lat=slice(-20, 50)).weighted(AREA).mean(["lat", "lon"])
    np.testing.assert_allclose(mean["mixed"], 2 * band - 3 * mean["total"], rtol=1e-12)
    weights = AREA * mean["heat"][0].notnull()
    independent = ((sd["heat"] * weights / weights.sum()) ** 2).sum(["lat", "lon"])
    np.testing.assert_allclose(sd["global"] ** 2, emulator.derived["global"].factor * independent, rtol=1e-10)
    x = emulator.tensor(inside(2).to_numpy())
    torch.testing.assert_close(emulator.means(x), emulator.moments(x)[0])
    assert torch.autograd.gradgradcheck(
        lambda x: [one[:, 1:3] for one in emulator.reduced.moments(x)], x.requires_grad_()
    )
    assert em.history_match(emulator, observed("global", float(mean["global"][0]), 0.01), inside(9))["nroy"][0]


def test_shared_errors_add_up_in_a_total_and_cancel_in_a_difference(pair):
    scores = scored(pair, em.read(shared(1000, 1), "a:c", ["y", "z"]))
    assert pair.derived["sum"].factor > 1.8 and pair.derived["difference"].factor < 0.05
    assert (abs(scores["standardised_rms"] - 1) < 0.2).all() and (abs(scores["coverage"] - 0.95) < 0.04).all()


@pytest.mark.parametrize("name", ["sum", "difference"])
def test_a_match_keeps_the_truth(pair, name):
    assert truth_kept(pair, em.read(shared(100, 2), "a:c", ["y", "z"]), name, 0.005) >= 0.92


def test_analyses_take_a_derived_output(pair):
    """The difference is a, to within far less than the error of either part."""
    seen = observed("difference", 0.4, 0.005)
    assert 0.04 < em.history_match(pair, seen, 5000)["nroy_fraction"] < 0.15
    assert (abs(em.next_wave(pair, seen, 5)["a"] - 0.4) < 0.1).all()
    fit = em.calibrate(pair, seen, fixed={"b": 0.5, "c": 0.5}, starts=2).sel(input="a")
    assert abs(fit["best"] - 0.4) < 0.02 and 0.01 < fit["sd"] < 0.03
    assert em.sobol(pair, n=256)["first"].sel(output="difference", input="a") > 0.95
    assert em.confusion(pair, {"name": ["difference"], "lower": [0.3], "upper": [0.7]})["hss"] > 0.8
    assert em.leave_one_out(pair)["r2"].sel(output="difference") > 0.99


@pytest.mark.parametrize("rule", [{}, {"cutoff": 3}])
@pytest.mark.parametrize("names", [["global"], ["mixed", "total", "global"], ["mixed", "heat"]])
def test_shortcuts_change_no_verdict(summed, names, rule, monkeypatch):
    rows, truth = inside(6000), summed.predict(inside(1, seed=5)).mean.isel(row=0, drop=True)
    seen = em.Observations.read(truth[names].drop_attrs(), sd=0.2)
    nroy = em.history_match(summed, seen, rows, **rule)["nroy"]
    for method in ("shortcuts", "joint_shortcuts"):
        monkeypatch.setattr(Summed, method, lambda *_: [])
    assert 0 < nroy.mean() < 1 and nroy.equals(em.history_match(summed, seen, rows, **rule)["nroy"])


def test_brackets_hold_the_exact_moments(summed):
    predictor, x = summed.reduced.predictor, summed.tensor(inside(50).to_numpy())
    mean, variance = (one[:, [2, 4, 0, 1]] for one in predictor(x))
    brackets = [one.bracket(predictor.prepare(x)) for one in predictor.joint_shortcuts([2, 4, 0, 1])]
    assert len(brackets) > 1
    for low, high, least, most in brackets[:-1]:
        # Some have the mean itself at both ends, added up in another order.
        assert ((low - 1e-10 <= mean) & (mean <= high + 1e-10) & (least <= variance) & (variance <= most)).all()
    torch.testing.assert_close(tuple(brackets[-1]), (mean, mean, variance, variance))


def test_no_cell_of_a_linear_field_is_predicted(summed, monkeypatch):
    monkeypatch.setattr(Basis, "latent", None)
    monkeypatch.setattr(Basis, "mean", None)
    assert 0 < em.history_match(summed, observed("global", 6.5, 0.02), 2000)["nroy_fraction"] < 0.2
    fit = em.calibrate(summed, observed("global", 6.5, 0.02), fixed={"b": 0.5, "c": 0.5}, starts=1)
    assert abs(summed.reduced.predict([[fit["best"].item(), 0.5, 0.5]]).mean["global"] - 6.5) < 0.01


def test_a_functions_errors_are_independent_and_sums_of_sums_are_exact():
    function = em.from_function(lambda x: (x, x * 0 + x.new_tensor([3, 4])), {"a": (0, 1), "b": (0, 1)}, ["y", "z"])
    first = em.derive(function, {"difference": {"y": 1, "z": -1}})
    mean, sd = em.derive(first, {"back": {"difference": 2, "z": 2}}).predict([[0.5, 0.2]])
    assert [one.item() for one in (*mean.values(), *sd.values())] == pytest.approx([0.5, 0.2, 0.3, 1, 3, 4, 5, 6])


def test_one_part_keeps_its_own_sd(emulator):
    sd = em.derive(emulator, {"twice": {"y": -2}}).predict(inside(3)).sd
    np.testing.assert_allclose(sd["twice"], 2 * sd["y"])


def test_gaps_in_every_run():
    def noisy(n, seed):
        runs, random = make_maps(n, seed, noise=0.02), np.random.default_rng([seed, 1])
        return runs.assign(heat=runs["heat"] + xr.DataArray(0.2 * random.normal(size=n), dims="member"))

    runs = noisy(60, 0)
    runs["heat"] = runs["heat"].where(np.random.default_rng(3).random(runs["heat"].shape) > 0.15)
    emulator = em.derive(fit_maps(runs, components=4), {"global": SUMS["global"]})
    assert np.isnan(emulator.training_data().columns(["global"])).all()
    assert abs(scored(emulator, read_maps(noisy(500, 1)))["standardised_rms"] - 1) < 0.25


def test_parts_that_no_run_has_together():
    runs = make_runs(noise=0.02)
    runs.loc[:29, "y"] = runs.loc[30:, "z"] = np.nan
    fitted = fit_runs(runs.assign(w=runs["a"] + runs["z"]), outputs=("y", "z", "w"))
    with pytest.warns(em.EmulatorWarning, match="Too few held-out runs"):
        emulator = em.derive(fitted, {"sum": {"y": 1, "z": 1}})
    sd = emulator.predict(inside(5)).sd
    assert (sd["sum"] >= (sd["y"] + sd["z"]) * (1 - 1e-12)).all()


def test_a_sum_that_is_not_explained_is_named():
    runs = shared(40, 0)
    with pytest.warns(em.EmulatorWarning, match="explains little of noise"):
        em.derive(fit_runs(runs.assign(z=runs["a"] + runs["b"])), {"noise": {"y": 1, "z": -1}})


def test_runs_that_went_wrong_have_the_sums_too():
    runs = make_runs(noise=0.02)
    runs.loc[3, "y"] = 1e12
    with pytest.warns(em.EmulatorWarning):
        emulator = em.derive(fit_runs(runs), {"sum": {"y": 1, "z": 1}})
    others = emulator.training_data().others
    assert others.y[0, -1] == others.y[0, :2].sum() and "sum" in others.extreme
    assert 0 < em.history_match(emulator, observed("sum", 2, 0.1), 1000)["nroy_fraction"] < 1


def value_of(definition, field):
    runs = xr.Dataset({"a": ("member", [0.0, 1, 2]), "f": field * xr.DataArray([1.0, 2, 3], dims="member")})
    runs = em.read(runs.transpose("member", ...), "a", "f")
    return with_sums(runs, read_sums({"s": {"f": definition}}, runs.layout, {}, {}), runs.layout).y[0, -1]


def test_selections_of_times():
    months = xr.date_range("2000-01-01", periods=48, freq="MS", calendar="noleap", use_cftime=True)
    series = xr.DataArray(np.arange(48.0) ** 2, {"time": months})
    period = "2002-2003 minus 2000"
    assert value_of({"mean": {"time": period}}, series) == pytest.approx(em.period_means(series, {"": period})["mean"])
    assert value_of({"sum": {"time": [2000, 2002]}}, series) == series[:36].sum()
    assert value_of({"sum": {"time": {"first": "2001-06", "last": 2001}}}, series) == series[17:24].sum()
    years = xr.DataArray([1.0, 2, 4, 8], {"year": [1990, 1991, 1992, 1993]})
    assert value_of({"mean": {"year": "1992-1993 minus 1990-1991"}}, years) == 4.5
    assert value_of({"sum": {"year": slice(1991, None)}}, years) == 14
    with pytest.raises(em.DataError, match="needs all of 1994"):
        value_of({"mean": {"year": "1990-1994"}}, years)


def test_selections_of_places_and_labels(tmp_path):
    places = {"lon": ("land", [350.0, 10, 180, 20]), "biome": ("land", ["wet", "dry", "wet", "ice"])}
    points = xr.DataArray([1.0, 2, 4, 8], {"land": np.arange(4), **places}, "land")
    xr.Dataset({"area": points * 10, "class": points.copy(data=[1, 2, np.nan, 2])}).to_netcdf(file := tmp_path / "g.nc")
    for term, value in [
        ({"sum": {"lon": [-15, 15]}}, 3),
        ({"sum": {"biome": "wet"}}, 5),
        ({"mean": {"biome": ["wet", "ice"], "lon": [0, 200]}}, 6),
        ({"sum": {"land": [0, 3]}, "factor": -2}, -18),
        ({"sum": "all", "weights": f"{file}:area", "mask": f"{file}:class", "equals": 2}, 680),
        ({"mean": "all", "mask": f"{file}:class"}, 21 / 5),
        (points.copy(data=[1, 0, 0, -1])[::-1], -7),
    ]:
        assert value_of(term, points) == pytest.approx(value), term


def test_units(maps):
    area = xr.DataArray(np.where(SEA, np.nan, 2.0), {"lat": LAT, "lon": LON}, attrs={"units": "m2"})
    units = em.derive(maps, SUMS | {"power": {"heat": area}}).units
    assert [units[name] for name in ("global", "mixed", "power")] == ["W m-2", "K", "W m-2 m2"]
    with pytest.raises(em.DataError, match="adds 'W m-2', 'K'"):
        em.derive(maps, SUMS | {"both": {"global": 1, "mixed": 1}})


@pytest.mark.parametrize(
    ("definitions", "message"),
    [
        (["heat"], "by name"),
        ({"s": "heat"}, "by output"),
        ({"s": {"haet": 1}}, "Did you mean 'heat'"),
        ({"s": {"heat": 1}}, "mean or its sum"),
        ({"s": {"total": {"mean": "all"}}}, "one number a run"),
        ({"s": {"total": np.nan}}, "finite number"),
        ({"s": {"total": [1, -1]}}, "no weight other than 0"),
        ({"s": {"heat": {"mean": "all", "wieghts": "area"}}}, "Did you mean 'weights'"),
        ({"s": {"heat": {"mean": {"year": 2000}}}}, "no coordinate 'year'"),
        ({"s": {"heat": {"mean": {"lat": [0, 1]}}}}, "selects no cell"),
        ({"s": {"heat": {"mean": {"lat": -45, "lon": [45, 135]}}}}, "selects no cell"),
        ({"s": {"heat": {"mean": "all", "weights": -AREA}}}, "negative weights"),
        ({"s": {"heat": AREA[1:]}}, "missing or infinite in 8 cells"),
        ({"s": {"heat": AREA.assign_coords(lat=LAT + 1)}}, "Regrid"),
        ({"s": {"heat": {"sum": "all", "mask": "absent.nc:biome"}}}, "Cannot read absent.nc"),
        *(({name: {"total": 2}}, "name is taken") for name in ("total", "a", "lat", "global")),
    ],
)
def test_mistakes(summed, definitions, message):
    with pytest.raises(em.DataError, match=message):
        em.derive(summed, definitions)


def test_a_checkpoint_holds_it_whole(maps, summed, tmp_path):
    summed.save(tmp_path / "e.safetensors")
    loaded = em.derive(em.load(tmp_path / "e.safetensors"), SUMS)
    for own, other in zip(loaded.predict(inside(4)), summed.predict(inside(4)), strict=True):
        xr.testing.assert_identical(own, other)
    np.testing.assert_array_equal(loaded.held_out.scaled, summed.held_out.scaled)
    np.testing.assert_array_equal(loaded.held_out.true, loaded.training_data().y)
    assert loaded.strictest_validation(list(SUMS))["r2"].min() > 0.95
    assert loaded.underived.training_data().hash == maps.training_data().hash
    xr.testing.assert_equal(loaded.underived.strictest_validation(), maps.strictest_validation())


@pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")
def test_a_checkpoint_of_format_1():
    old = em.load(ROOT / "tests/checkpoints/format-1-field.safetensors")
    errors = held_out_errors(em.derive(old, {"s": {next(iter(old.fields)): {"mean": "all"}}}))
    error, sd = errors.at(np.array([-1]))
    assert errors.true.shape[1] == old.layout.size + 1 and 0.7 < np.mean((error / sd) ** 2) < 1


@pytest.mark.parametrize(
    "format", ["native", "torchscript", *(pytest.param(f, marks=pytest.mark.long) for f in ("onnx", "pt2"))]
)
@pytest.mark.parametrize("transform", [None, "sqrt"])
def test_exports(format, transform, tmp_path):
    runs = make_maps(20)
    fitted = fit_maps(
        runs.assign(heat=runs["heat"] + 2), ("heat", "total"), components=2, transforms={"heat": transform}
    )
    emulator = em.derive(fitted, SUMS)
    assert em.export_emulator(emulator, tmp_path, format).errors["float64"] < 1e-6


def test_the_commands_and_the_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_maps(20).to_netcdf("runs.nc")
    inside(3).to_csv("rows.csv", index=False)
    observed("north", 7, 0.1).to_csv("obs.csv", index=False)
    runs = ["data.path=runs.nc", "data.inputs=[a,b,c]", "data.outputs=[heat]", "model=gp", "components=3"]
    keys = ["checkpoint=maps.safetensors", "observations=obs.csv", "analysis.candidates=1000", "learn.projected=0"]
    main(["train", *runs, *keys, "validation.folds=2", "derived={north: {heat: {mean: {lat: [0, 90]}}}}"])
    assert "\n  north " in capsys.readouterr().out
    assert "north" in xr.load_dataset("results/history_match.nc")["observation"]
    main(["inspect", "checkpoint=maps.safetensors"])
    assert "north  W m-2  heat" in capsys.readouterr().out
    main(commands("docs/derived.md")[0])
    assert list(pd.read_csv("predictions.csv"))[-4:] == ["north_mean", "north_sd", "tropics_mean", "tropics_sd"]
    exec(blocks("docs/derived.md", "python")[0], names := {})
    assert 0 < names["match"]["nroy_fraction"] < 1


def test_refits_derive_the_sums_afresh(maps):
    emulator = em.derive(maps, {"global": SUMS["global"], "twice": {"total": 2}})
    scores = em.k_fold(emulator, 2)
    for key in ("predicted", "sd"):
        np.testing.assert_allclose(scores[key].sel(output="twice"), 2 * scores[key].sel(output="total"), rtol=1e-12)
    assert scores["r2"].sel(output="global") > 0.95 and "k_fold" not in maps.validation


def test_evaluate_and_calibrate(summed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    summed.save("e.safetensors")
    make_maps(10, seed=1).to_netcdf("test.nc")
    observed("north", 7, 0.1).to_csv("obs.csv", index=False)
    keys = ["checkpoint=e.safetensors", "observations=obs.csv", "derived={north: {heat: {mean: {lat: [0, 90]}}}}"]
    analyses = ["analysis.candidates=1000", "learn.projected=0", "learn.projection=global", "sensitivity.methods=sobol"]
    main(["evaluate", *keys, *analyses, "sensitivity.outputs=north", "sensitivity.samples=64", "data.path=test.nc"])
    scores = pd.read_csv("results/scores.csv")
    assert {"global", "north"} <= set(scores["output"][scores["method"] == "holdout"])
    main(["calibrate", *keys, "fixed={b: 0.5, c: 0.5}", "starts=1", "out=fit"])
    assert 0.3 < pd.read_csv("fit/best.csv")["a"].item() < 0.8


def clm5(folder):
    files = (folder / "clm5_fields" / name for name in ("train.nc", "test.nc"))
    sums = {"global": {"latent_heat": {"mean": "all"}}, "tropics": {"latent_heat": {"mean": {"lat": [-23, 23]}}}}
    return *(em.read(file, "medlynslope:baseflow_scalar", "latent_heat", weights="area") for file in files), sums


def jules(folder):
    runs = pd.read_csv(folder / "jules_series/lhs_u-ao732.txt", sep=r"\s+").rename_axis("member").to_xarray()
    inputs = list(runs)
    for name, file in {"cv": "cv", "cs": "cs_gb"}.items():
        years, *values = np.loadtxt(folder / f"jules_series/Annual.{file}.global_sum.txt.gz")
        runs[name] = xr.DataArray(np.array(values) / 1e12, {"member": runs["member"], "year": years.astype(int)})
    sides = runs.isel(member=slice(240)), runs.isel(member=slice(240, None)).drop_sel(member=294)  # That one blew up.
    sums = {f"{name} change": {name: {"mean": {"year": "1995-2014 minus 1861-1880"}}} for name in ("cv", "cs")}
    return *(em.read(side, inputs, ["cv", "cs"]) for side in sides), sums


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::emulators.errors.EmulatorWarning")
@pytest.mark.parametrize("model", ["gp", "auto"])
@pytest.mark.parametrize("ensemble", [clm5, jules])
def test_real_test_runs(real_data, ensemble, model):
    train, test, sums = ensemble(real_data)
    emulator = em.derive(em.fit(train, model), sums)
    scores = scored(emulator, test)
    for name, one in emulator.derived.items():
        own = scores.sel(output=name)
        independent = float((abs(own["standardised_error"]) * one.factor**0.5 < 1.96).mean())
        kept = truth_kept(emulator, test, name, 0.03 * float(own["true"].std()))
        print(f"{name}, {model}: R² {own['r2']:.2f}, coverage {own['coverage']:.2f}, if independent {independent:.2f}")
        assert own["coverage"] >= 0.9 and 0.6 < own["standardised_rms"] < 1.2 and kept >= 0.93

"""Time bounds decide a step's period and weight. The series are synthetic: means of known daily values."""

import numpy as np
import pytest
import xarray as xr

import emulators as em

DAILY = np.random.default_rng(0).normal(10, 3, 365 * 20)
MONTHS = np.r_[0, np.tile([31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31], 20).cumsum()]
CLOCK = {"units": "days since 2000-01-01", "calendar": "noleap"}


def averaged(edges, stamp=1.0):
    """Over the steps between these days, stamped at this share of each."""
    bounds = np.c_[edges[:-1], edges[1:]].astype(float)
    means = [DAILY[first:last].mean() for first, last in bounds.astype(int)]
    time = ("time", bounds @ [1 - stamp, stamp], CLOCK | {"bounds": "edges"})
    return xr.Dataset({"y": ("time", means), "edges": (("time", "nv"), bounds)}, {"time": time})


def truth(first, last):
    return DAILY[365 * (first - 2000) : 365 * (last - 1999)].mean()


def mean(series, period):
    return em.period_means(series, {"": period})["y"].to_numpy()


def ensemble(series):
    a = xr.DataArray(np.linspace(1, 2, 12), dims="member")
    return series.assign(a=a, y=a * series["y"])


@pytest.mark.parametrize("seed", range(6))
def test_steps_of_any_lengths_give_the_mean_of_their_days(seed):
    rng = np.random.default_rng(seed)
    edges = np.union1d(rng.integers(0, 1460, rng.choice([3, 40, 900])), [0, 365, 730, 1095, 1460])
    series = averaged(edges, rng.choice([0, 0.5, 1])).isel(time=rng.permutation(len(edges) - 1))
    for form in (series, xr.decode_cf(series), series.transpose("nv", ...), series.isel(nv=[1, 0])):
        assert mean(form, "2001-2002") == pytest.approx(truth(2001, 2002), rel=1e-12)


def test_a_step_across_new_year_counts_by_its_days_on_each_side():
    series = averaged(np.arange(0, 1100, 8))
    assert mean(series, 2001) == pytest.approx(np.repeat(series["y"].to_numpy(), 8)[365:730].mean(), rel=1e-12)


def test_decades_make_a_period_only_when_whole():
    decades = averaged(np.array([0, 3650, 7300]), 0.5)
    assert mean(decades, "2010-2019") == pytest.approx(truth(2010, 2019))
    assert mean(decades.isel(time=[0]), "2000-2009") == pytest.approx(truth(2000, 2009))
    with pytest.raises(em.DataError, match=r"only part of a step.*from 2000 to 2010"):
        mean(decades, 2005)
    with pytest.raises(em.DataError, match="not one calendar year"):
        em.read_grid(decades.expand_dims(lat=[0.0], lon=[0.0]), ["year"], ["y"])


@pytest.mark.parametrize("change", [(0, -1 / 86400), (0, -1), (0.5, -0.5), "early", "instant"])
def test_bounds_that_nearly_meet(change):
    """They may end at 23:59:59 or on the last day, or run from noon to noon. CLM starts early, or with an instant."""
    series = averaged(MONTHS[:37])
    if change == "early":
        series["edges"][0, 0] = -1 / 48
    elif change == "instant":
        series = series.isel(time=[0, *range(36)]).copy(deep=True)
        series["edges"][0], series["y"][0] = 0, 1e3
    else:
        series["edges"] += change
    assert mean(series, "2000-2002") == pytest.approx(truth(2000, 2002), rel=1e-9 if change != (0.5, -0.5) else 1e-4)


def test_gaps_and_overlaps_are_refused():
    series = averaged(np.arange(0, 731, 5))
    with pytest.raises(em.DataError, match="needs all of 2001"):
        mean(series.drop_isel(time=100), 2001)
    series["edges"][100, 1] += 3
    with pytest.raises(em.DataError, match="same time more than once, in 2001"):
        mean(series, 2001)


def test_bounds_are_found_in_any_state(tmp_path):
    series = averaged(MONTHS[:37])
    dates = xr.decode_cf(series)
    counted = series.assign(edges=(("time", "nv"), np.c_[0:36, 1:37])).assign_coords(
        time=("time", np.arange(1, 37), {"units": "months since 2000-01", "calendar": "noleap", "bounds": "edges"})
    )
    for form in (
        dates.assign(edges=series["edges"].variable),
        xr.decode_cf(series, decode_coords="all"),
        xr.concat([dates, dates], "member", data_vars="all"),
        series.rename_vars(time="valid").set_coords("valid").rename(time="record"),
        counted,
    ):
        assert mean(form, 2001) == pytest.approx(truth(2001, 2001), rel=1e-12)


def test_months_do_not_slip_when_their_bounds_are_left_behind():
    for stamp in (0, 0.5, 1):
        alone = xr.decode_cf(averaged(MONTHS[:37], stamp))["y"]
        assert mean(alone, 2001) == pytest.approx(truth(2001, 2001), rel=1e-12)
    with pytest.raises(em.DataError, match="lacks its bounds, 'edges'"):
        mean(alone.sel(time=slice("2001", "2002")), 2001)
    with pytest.raises(em.DataError, match="lacks its bounds"):
        mean(averaged(MONTHS[:49:12]).drop_vars("edges"), 2001)
    with pytest.raises(em.DataError, match="has no time bounds"):
        mean(alone.drop_attrs(), 2001)


def test_a_century_of_seconds_in_single_precision():
    days = MONTHS[:37] + 365 * 150
    attrs = {"units": "seconds since 1850-01-01", "calendar": "noleap", "bounds": "edges"}
    series = averaged(MONTHS[:37]).assign_coords(time=("time", np.float32(86400 * days[1:]), attrs))
    series["edges"] = ("time", "nv"), np.float32(86400 * np.c_[days[:-1], days[1:]])
    for form in (series, series.drop_vars("edges")):
        assert mean(form, 2001) == pytest.approx(truth(2001, 2001), rel=1e-5)


@pytest.mark.parametrize("edges", [MONTHS[:37], np.array([0, 30, 365, 400, 420, 730, 1000, 1095])])
def test_a_saved_emulator_of_a_series_keeps_its_steps(edges, tmp_path):
    ensemble(averaged(edges)).to_netcdf(tmp_path / "runs.nc")
    em.fit(em.read(tmp_path / "runs.nc", "a", "y"), "bayesian_ridge").save(tmp_path / "y.safetensors")
    emulator = em.derive(em.load(tmp_path / "y.safetensors"), {"year": {"y": {"mean": {"time": 2001}}}})
    predicted = emulator.predict({"a": [1.5]}).mean
    assert predicted["year"].item() == pytest.approx(1.5 * truth(2001, 2001), rel=1e-5)
    predicted[["y"]].to_netcdf(tmp_path / "predicted.nc")
    with xr.open_dataset(tmp_path / "predicted.nc", decode_times=False) as stored:
        assert mean(stored, 2001) == pytest.approx(predicted["year"].item())


@pytest.mark.parametrize(
    ("edges", "kept"), [(np.array([0, 30, 365, 400, 420, 730]), True), (MONTHS[:25], True), (MONTHS[:25], False)]
)
def test_collected_runs_keep_their_steps(edges, kept, tmp_path):
    from emulators.cli import main

    series = averaged(edges)
    for member in (1, 2, 3):
        run = series.assign(y=member * series["y"]).drop_vars([] if kept else "edges")
        for part, steps in enumerate((slice(2), slice(2, None))):
            run.isel(time=steps).to_netcdf(tmp_path / f"run{member}_part{part}.nc")
    (tmp_path / "design.csv").write_text("member,a\n1,0.1\n2,0.2\n3,0.4\n")
    files, out = tmp_path / "run{member}_*", tmp_path / "ensemble.nc"
    main(["collect", f"files='{files}'", f"design={tmp_path / 'design.csv'}", "variables=[y]", f"out={out}"])
    data = em.read(out, "a", "y", periods={"late": 2001})
    np.testing.assert_allclose(data.y.ravel(), truth(2001, 2001) * np.arange(1, 4))

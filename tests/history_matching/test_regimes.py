"""Rare regimes, and runs that crash, collapse or blow up, in a history match. All data but JULES's are synthetic."""

import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.common import cube

import emulators as em

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates", "ignore:No candidate is plausible")


def design(runs=100, seed=0, inputs=2):
    return em.latin_hypercube(cube(inputs), runs, seed)


def read(table, **options):
    with warnings.catch_warnings(action="ignore", category=em.EmulatorWarning):
        return em.read(
            table, outputs=[n for n in table if n[0] != "x"], space=cube(table.filter(like="x").shape[1]), **options
        )


def seen(**values):
    return pd.DataFrame([(name, *pair) for name, pair in values.items()], columns=["name", "value", "sd"])


def along(*values):
    return pd.DataFrame({"x0": values, "x1": 0.5})


def test_the_truth_in_a_rare_regime_is_kept():
    kept = []
    for seed in range(20):
        data = read(design(40, seed).eval("q = 50 * (x0 - 0.85) * (x0 > 0.85) + 1e-3 * x1"))
        assert len(data) == 40
        kept.append(em.history_match(em.fit(data), seen(q=(4, 0.2)), along(0.93, 0.3))["nroy"].to_numpy().tolist())
    assert kept.count([True, False]) >= 19


@pytest.mark.parametrize(
    "regime",
    [
        "50 * (x0 - 0.85) * (x0 > 0.85) + 1e-7 * x1",
        "(5 + x1) * (x0 > 0.9) + 1e-3 * x1",
        "-40 * (x0 + x1 - 1.5) * (x0 + x1 > 1.5) + 1e-3 * x2",
        "9 * (0.4 < x3 < 0.5) + 1e-3 * x1",
    ],
)
def test_regimes_stay_and_a_blow_up_beside_them_goes(regime):
    for seed in range(5):
        table = design(120, seed, 10).eval(f"q = {regime}")
        table.loc[7, "q"] = 1e12
        assert read(table).left_out["member"].tolist() == ["7"]


@pytest.mark.parametrize(
    "values",
    [
        lambda x, random: np.where(x.index.isin(random.choice(100, 8)), 1e4 * (1 + x.x1), x.x1),
        lambda x, random: np.where(x.x0 > 0.9, 10 ** random.uniform(6, 30, 100), x.x1),
        lambda x, random: np.where(x.x0 > 0.9, 1e9 * (1 + x.x1), x.x1),
    ],
    ids=["scattered", "erratic", "absurd"],
)
def test_true_blow_ups_still_go(values):
    for seed in range(10):
        table = design(100, seed, 5)
        assert read(table.assign(y=values(table, np.random.default_rng(seed)))).y.max() <= 1


def test_an_output_rules_out_nothing_where_it_blew_up_and_the_others_still_do():
    table = design().eval("y = x0\nz = x1")
    table["y"] = table["y"].mask(table["x0"] > 0.85, 3e15)
    rows = pd.DataFrame({"x0": [0.2, 0.6, 0.95, 0.95], "x1": [0.5, 0.5, 0.5, 0.9]})
    emulator, observed = em.fit(read(table), "gp"), seen(y=(0.2, 0.02), z=(0.5, 0.02))
    match = em.history_match(emulator, observed, rows)
    assert match["nroy"].to_numpy().tolist() == [True, False, True, False]
    assert match["likely_to_fail"].to_numpy().tolist() == [False, False, True, False]
    assert em.history_match(emulator, observed, rows, cutoff=3)["nroy"].to_numpy().tolist() == [True] + [False] * 3
    assert em.next_wave(emulator, observed, 20)["x0"].max() < 0.3


def test_one_extreme_run_shields_its_corner_only_from_an_observation_on_its_side():
    table = design(40).eval("q = 1e-3 * x1")
    table.loc[table["x0"].idxmax(), "q"] = 3.0
    emulator, rows = em.fit(read(table)), along(0.995, 0.3)
    assert len(emulator.data) == 39
    assert em.history_match(emulator, seen(q=(2, 0.2)), rows)["nroy"].to_numpy().tolist() == [True, False]
    assert not em.history_match(emulator, seen(q=(9e-4, 1e-5)), rows)["nroy"].any()


@pytest.fixture(scope="module")
def troubled():
    """Runs collapse where x0 is above 0.8, and crash where it is below 0.2."""
    table = design(150).eval("npp = (50 + 20 * x1) * (x0 < 0.8)")
    return em.fit(read(table.assign(npp=table["npp"].mask(table["x0"] < 0.2)), collapsed="npp < 1"), "gp")


def test_a_collapse_rules_its_region_out_and_a_crash_does_not(troubled, tmp_path):
    troubled.save(tmp_path / "y.safetensors")
    for emulator in (troubled, em.load(tmp_path / "y.safetensors")):
        match = em.history_match(emulator, seen(npp=(60, 1)), 50_000)
        shares = [match[f"{name}_fraction"].item() for name in ("nroy", "likely_to_fail", "collapsed")]
        assert shares == pytest.approx([0.8 * 0.3, 0.2 * 0.3, 0.2], abs=0.015) and 0.95 <= match["truth_kept"] < 0.997
        assert em.next_wave(emulator, seen(npp=(60, 1)), 50)["x0"].between(0.19, 0.81).all()
    assert em.sample_nroy(troubled, seen(npp=(60, 1)), 100)["nroy_fraction"] == pytest.approx(0.24, abs=0.015)
    match.to_netcdf(tmp_path / "match.nc")
    summary = " ".join(em.write_report(tmp_path / "report.html", xr.load_dataset(tmp_path / "match.nc")))
    assert "Runs collapse in" in summary and "likely to fail at" in summary
    assert em.history_match(troubled, seen(npp=(60, 1)), along(0.9), cutoff=3)["nroy"]


def test_a_collapse_that_meets_the_observations_is_kept(troubled):
    assert em.history_match(troubled, seen(npp=(0.5, 1)), along(0.9, 0.5))["nroy"].to_numpy().tolist() == [True, False]


def test_without_a_space_the_candidates_span_the_runs_that_crashed():
    table = design(48).eval("y = x0")
    with pytest.warns(em.EmulatorWarning, match="Left out 12"):
        emulator = em.fit(em.read(table.assign(y=table["y"].mask(table["x0"] > 0.75)), "x*", "y"))
    match = em.history_match(emulator, seen(y=(0.9, 0.01)), 20_000)
    assert match["points"].sel(input="x0").mean() == pytest.approx(0.9, abs=0.01) and match["likely_to_fail"].sum() > 0


def test_the_next_wave_goes_to_extreme_runs_that_are_like_the_observation():
    table = design(48, 0, 20).eval("q = 1000 * (x0 - 0.96) * (x0 > 0.96) + 0.01 * x1")
    emulator = em.fit(read(table))
    assert len(emulator.data) < 48 and em.next_wave(emulator, seen(q=(35, 1)), 20)["x0"].max() > 0.98


def test_scattered_failures_rule_nothing_out():
    table = design(120).eval("npp = 50 + 20 * x1")
    plain = em.history_match(em.fit(read(table), "gp"), seen(npp=(60, 1)), 20_000)
    table.loc[::2, "npp"], table.loc[1::8, "npp"], table.loc[3, "npp"] = np.nan, 0, 1e30
    emulator = em.fit(read(table, collapsed="npp < 1"), "gp")
    match = em.history_match(emulator, seen(npp=(60, 1)), 20_000)
    assert match["nroy_fraction"].item() == pytest.approx(plain["nroy_fraction"].item(), abs=0.005)
    assert not match["likely_to_fail"].any() and len(em.next_wave(emulator, seen(npp=(60, 1)), 10)) == 10


def test_scattered_collapses_that_leave_the_observed_output_alone_change_nothing():
    table = design(60).eval("npp = 50 + 20 * x1\nalbedo = x0")
    table.loc[::6, "npp"] = 0
    match = em.history_match(em.fit(read(table, collapsed="npp < 1"), "gp"), seen(albedo=(0.5, 0.05)), 20_000)
    assert match["nroy_fraction"].item() == pytest.approx(0.3, abs=0.01)


def test_the_truth_beside_a_collapse_is_kept_with_few_runs():
    lost, truths = [], np.random.default_rng(0).random((2000, 4))
    truths = truths[truths[:, 0] + 0.3 * truths[:, 2] < 0.9]
    for seed in range(10):
        table = design(30, seed, 4).eval("npp = (50 + 5 * x1) * (x0 + 0.3 * x2 < 0.9)")
        match = em.history_match(em.fit(read(table, collapsed="npp < 1")), seen(npp=(52, 5)), truths)
        lost.append(1 - match["nroy_fraction"].item())
    assert np.mean(lost) < 0.05

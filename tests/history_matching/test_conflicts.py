"""Observations that cannot be met together. All data but CLM5's are synthetic."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers.common import cube, fit_runs, make_runs
from helpers.maps import fit_maps, make_maps, observed_map

import emulators as em

pytestmark = pytest.mark.filterwarnings("ignore:The emulator extrapolates")

TWICE = em.from_function(lambda x: x[:, [0, 0, 1]], cube(2), ["amazon", "congo", "lai"])
SEEN = pd.DataFrame({"name": TWICE.outputs, "value": [0.2, 0.8, 0.5], "sd": [0.05, 0.05, 0.005]})


def sets(result):
    return [set(result["observation"].to_numpy()[row]) for row in result["conflicting"].to_numpy()]


def is_empty(emulator, observations, **options):
    return not em.history_match(emulator, observations, 200_000, **options)["nroy"].any()


@pytest.mark.parametrize("options", [{}, {"cutoff": 3}])
def test_an_empty_match_blames_the_conflict_and_not_the_tightest_observation(options, tmp_path):
    with pytest.warns(em.EmulatorWarning, match="cannot be met together: 'amazon' and 'congo'") as caught:
        match = em.history_match(TWICE, SEEN, 100_000, **options)
    assert caught[0].filename == __file__
    assert match["responsible"] in ("amazon", "congo") and sets(match) == [{"amazon", "congo"}]
    match.to_netcdf(tmp_path / "match.nc")
    summary = em.write_report(tmp_path / "report.html", xr.load_dataset(tmp_path / "match.nc"))
    assert sum("'amazon' and 'congo'" in line for line in summary) == 1
    assert "<li>amazon, congo</li>" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(em.EmulatorError, match="'amazon' and 'congo'"):
        em.next_wave(TWICE, SEEN, **options)


@pytest.mark.filterwarnings("ignore:No candidate")
@pytest.mark.parametrize("stated", [0, 0.05])
def test_the_needed_discrepancy_is_enough_and_not_much_more(stated):
    seen = SEEN.assign(discrepancy=[stated, stated, 0])
    needed = em.conflicts(TWICE, seen)["needed_discrepancy"].to_numpy()
    assert needed[2] == 0
    for i in (0, 1):
        enough, half = (
            seen.assign(discrepancy=seen.discrepancy.mask(seen.index == i, f * needed[i])) for f in (1, 0.6)
        )
        assert not is_empty(TWICE, enough) and is_empty(TWICE, half)


def test_minimal_sets_of_every_size_and_the_largest_set_that_can_be_met():
    def outputs(x):
        a, b, c, d, e, f, g = x.T
        return torch.stack([a, a, a, b, c, b + c, d, e, f, d + e + f, g, g], dim=1)

    emulator = em.from_function(outputs, cube(7), ["a1", "a2", "odd", "b", "c", "bc", "d", "e", "f", "def", "g", "far"])
    seen = {
        "name": emulator.outputs,
        "value": [0.3, 0.31, 0.8, 0.2, 0.2, 1, 0.2, 0.2, 0.2, 1, 0.5, 9],
        "sd": [0.01] * 12,
    }
    result = em.conflicts(emulator, seen)
    assert sets(result) == [{"far"}, {"a1", "odd"}, {"a2", "odd"}, {"b", "c", "bc"}, {"d", "e", "f", "def"}]
    compatible = result["compatible"].to_series()
    assert compatible.sum() == 8 and compatible[["a1", "a2", "g"]].all() and result.attrs["complete"]
    assert em.history_match(emulator, pd.DataFrame(seen)[compatible.to_numpy()], result["best"].to_numpy())["nroy"]
    turned = em.conflicts(emulator, pd.DataFrame(seen)[::-1])
    assert sets(turned) == sets(result) and turned["compatible"].to_series().to_dict() == compatible.to_dict()


def test_a_region_too_small_for_the_candidates_is_no_conflict():
    plane = em.from_function(lambda x: x, cube(12), [f"y{i}" for i in range(12)])
    seen = {"name": plane.outputs, "value": np.linspace(0.1, 0.9, 12), "sd": [0.002] * 12}
    with pytest.warns(em.EmulatorWarning, match="can be met together, but at none of these candidates"):
        assert em.history_match(plane, seen, 5000).sizes["conflict"] == 0
    result = em.conflicts(plane, seen)
    np.testing.assert_allclose(result["best"], seen["value"], atol=0.002)
    assert result["compatible"].all() and not result["in_tension"].any() and not result["needed_discrepancy"].any()


def test_an_observation_in_tension_is_named_with_its_standardised_residual():
    five = em.from_function(lambda x: x[:, [0] * 5], cube(2), list("pqrst"))
    result = em.conflicts(five, {"name": five.outputs, "value": [0.5, 0.5, 0.5, 0.5, 0.575], "sd": [0.02] * 5})
    assert not result.sizes["conflict"] and result["in_tension"].to_numpy().tolist() == [False] * 4 + [True]
    assert result["tension"][-1] == pytest.approx(0.075 / 0.02 / (1 + 1 / 4) ** 0.5, abs=0.15)
    assert "In tension with the rest, though not in conflict: 't'" in result.attrs["conflicts"]


def test_honest_observations_are_seldom_said_to_disagree():
    emulator, random = (
        em.from_function(lambda x: x[:, [0, 1] * 10], cube(2), [f"y{i}" for i in range(20)]),
        np.random.default_rng(0),
    )
    found = [
        em.conflicts(emulator, {"name": emulator.outputs, "value": random.normal(0.5, 0.05, 20), "sd": [0.05] * 20})
        for _ in range(25)
    ]
    assert sum(bool(one.sizes["conflict"] or one["in_tension"].any()) for one in found) <= 4  # 6 % should be.


@pytest.mark.parametrize("model", ["gp", "random_forest"])
def test_a_fitted_emulator_with_or_without_slopes(model):
    runs = make_runs(150, noise=0.01).eval("w = 2 * y")
    seen = {"name": ["y", "w", "z"], "value": [0.2, 3.2, 1.3], "sd": [0.02, 0.02, 0.01]}
    assert sets(em.conflicts(fit_runs(runs, model, "ywz"), seen)) == [{"y", "w"}]


def test_a_shared_bias_needs_a_discrepancy_of_its_own_size():
    emulator, biased = fit_maps(make_maps(noise=0.02)), observed_map() + 4
    result = em.conflicts(emulator, em.Observations.read(biased, sd=0.5))
    assert 0 < result["needed_discrepancy"].max() < 12 and "observation_covariance" in result.attrs["conflicts"]
    needed = emulator.fields["heat"].fold(result["needed_discrepancy"].to_numpy())
    assert not em.conflicts(emulator, em.Observations.read(biased, sd=0.5, discrepancy=needed)).sizes["conflict"]


def test_a_fields_cells_are_named_unless_the_cutoff_is_fixed():
    emulator, seen = fit_maps(make_maps(noise=0.02)), observed_map().copy()
    seen[3, 2] += 60
    seen, cell = em.Observations.read(seen, sd=0.3), f"heat[lat={seen.lat[3].item():g},lon={seen.lon[2].item():g}]"
    assert sets(em.conflicts(emulator, seen)) == [{cell}] and sets(em.conflicts(emulator, seen, cutoff=3)) == [{"heat"}]
    with pytest.warns(em.EmulatorWarning, match="even alone"):
        assert em.history_match(emulator, seen, 2000)["responsible"] == cell

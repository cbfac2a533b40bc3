"""Uniform points of NROY regions whose shape and volume are known, and the designs chosen among them."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.common import cube, fit_runs, make_runs
from scipy import stats
from scipy.spatial.distance import cdist, pdist

import emulators as em
from emulators.design.failure_model import fit_failures
from emulators.design.unit_cube import maximin_subset
from emulators.history_matching.next_wave import next_wave
from emulators.history_matching.nroy_sampling import sample_nroy

ZERO = pd.DataFrame({"name": ["y"], "value": [0.0], "sd": [1.0]})


def balls(size, volumes, centres=(0.3, 0.7)):
    """An emulator whose NROY region, given ZERO, is two balls; and their radii."""
    radii = [(v * math.gamma(size / 2 + 1) / math.pi ** (size / 2)) ** (1 / size) for v in volumes]

    def distance(x):
        return 3 * torch.minimum(*((x - c).norm(dim=1) / r for c, r in zip(centres, radii, strict=True)))

    return em.from_function(distance, cube(size)), radii


@pytest.mark.parametrize("share", [0.5, 0.1])
def test_a_tiny_region_in_two_pieces_is_sampled_in_proportion(share):
    emulator, radii = balls(10, [1e-8 * share, 1e-8 * (1 - share)])
    result = sample_nroy(emulator, ZERO, 5000)
    x = result["points"].to_numpy()
    reach = np.column_stack([np.linalg.norm(x - c, axis=1) / r for c, r in zip((0.3, 0.7), radii, strict=True)])
    assert result.attrs["method"] == "ladder"
    assert reach.min(axis=1).max() <= 1
    assert (reach[:, 0] <= 1).mean() == pytest.approx(share, abs=0.03)
    assert stats.kstest(reach.min(axis=1) ** 10, "uniform").pvalue > 1e-3
    assert abs(result["nroy_fraction"] - 1e-8) < 3 * result["nroy_fraction_error"] < 0.6e-8
    assert len(np.unique(x, axis=0)) > 0.99 * len(x)


def test_a_thin_curved_region_is_covered_evenly():
    ring = em.from_function(lambda x: ((x[:, :2] - 0.5).norm(dim=1) - 0.3) * 3e5, cube(4))
    result = sample_nroy(ring, ZERO, 2000)
    x = result["points"].to_numpy() - 0.5
    assert float(result["nroy_fraction"]) == pytest.approx(2 * math.pi * 0.3 * 2e-5, rel=0.25)
    assert stats.kstest(np.arctan2(x[:, 0], x[:, 1]) / (2 * math.pi) + 0.5, "uniform").statistic < 0.06
    assert stats.kstest(x[:, 3] + 0.5, "uniform").statistic < 0.05


@pytest.mark.parametrize(("width", "method"), [(0.2, "rejection"), (1e-5, "ladder")])
def test_log_scales_and_switches_are_uniform_on_their_own_terms(width, method):
    space = {
        "rate": {"lower": 1e-4, "upper": 1, "scale": "log"},
        "scheme": {"lower": 0, "upper": 2, "scale": "switch"},
        "a": (0, 1),
    }
    emulator = em.from_function(lambda x: 3 * x[:, 2] / (width * (1 + x[:, 1])), space)
    result = sample_nroy(emulator, ZERO, 4000)
    points = result["points"].to_pandas()
    assert result.attrs["method"] == method
    assert float(result["nroy_fraction"]) == pytest.approx(2 * width, rel=0.2)
    assert points["scheme"].value_counts(normalize=True).to_dict() == pytest.approx(
        {0: 1 / 6, 1: 2 / 6, 2: 3 / 6}, abs=0.04
    )
    assert stats.kstest(-np.log10(points["rate"]) / 4, "uniform").statistic < 0.04


def test_a_point_must_pass_every_wave_whatever_the_order_of_its_inputs():
    first = em.from_function(lambda x: 6 * x[:, 0], {"a": (0, 1), "b": (0, 1)})
    second = em.from_function(lambda x: 15 * x[:, 0], {"b": (0, 0.5), "a": (0, 0.5)}, ["z"])
    result = sample_nroy([first, second], pd.concat([ZERO, ZERO.assign(name="z")]), 3000)
    assert result["points"].max("point").to_numpy() == pytest.approx([0.5, 0.2], abs=0.002)
    assert abs(result["nroy_fraction"] - 0.1) < 4 * result["nroy_fraction_error"]
    with pytest.raises(em.DataError, match="no emulated output 'w'"):
        sample_nroy([first, second], ZERO.assign(name="w"))


def test_the_ladder_agrees_with_rejection_on_a_gp(emulator, observed):
    tight = observed.assign(sd=0.0)
    plain = em.history_match(emulator, tight, 400_000, cutoff=0.5)
    result = sample_nroy(emulator, tight, 1000, cutoff=0.5)
    assert result.attrs["method"] == "ladder"
    error = math.hypot(result["nroy_fraction_error"], plain["nroy_fraction_error"])
    assert abs(result["nroy_fraction"] - plain["nroy_fraction"]) < 3 * error
    assert em.implausibility(emulator, tight, result["points"], cutoff=0.5).max() <= 0.5


def test_an_empty_region_names_the_observation_and_the_least_implausibility():
    emulator = em.from_function(lambda x: torch.stack([x[:, 0], 5 + (x - 0.5).norm(dim=1)], 1), cube(3), ["z", "y"])
    observations = pd.concat([ZERO.assign(name="z"), ZERO])
    with pytest.warns(em.EmulatorWarning, match=r"No parameter set is plausible.*'y'"):
        result = sample_nroy(emulator, observations)
    assert (result.sizes["point"], result["nroy_fraction"], result["responsible"]) == (0, 0, "y")
    assert float(result["least_implausibility"]) == pytest.approx(5, abs=0.02)
    with pytest.raises(em.EmulatorError, match=r"There is no next wave.*NaN"):
        next_wave(em.from_function(lambda x: x[:, 0] * torch.nan, cube(2)), ZERO)


def test_the_next_wave_covers_each_piece_and_nothing_between():
    emulator, _ = balls(3, [0.01, 0.002])
    design = next_wave(emulator, ZERO, 60)
    assert list(design) == emulator.inputs
    assert em.implausibility(emulator, ZERO, design).max() <= 3
    assert 8 <= (design["x0"] > 0.5).sum() <= 20
    assert pdist(design).min() > 3 * pdist(sample_nroy(emulator, ZERO, 60)["points"]).min()
    pd.testing.assert_frame_equal(design, next_wave(emulator, ZERO, 60))


def test_the_next_wave_keeps_away_from_runs(observed):
    runs = make_runs(80)
    emulator = fit_runs(runs)
    first = next_wave(emulator, observed, 20)
    second = next_wave(emulator, observed, 20, away_from=first[["c", "a", "b"]])
    assert cdist(first, runs[["a", "b", "c"]]).min() > 0.1
    assert cdist(second, first).min() > 0.08


def test_the_next_wave_keeps_out_of_likely_failures():
    x = np.random.default_rng(0).random((200, 2))
    failures = fit_failures(em.Space(cube(2)), x, x[:, 1] > 0.6)
    design = next_wave(em.from_function(lambda x: x[:, 0], cube(2)), ZERO, 50, failures=failures)
    assert design["x1"].max() == pytest.approx(0.6, abs=0.03)
    with pytest.raises(em.DataError, match="has 2 parameters"):
        next_wave(em.from_function(lambda x: x[:, 0], cube(3)), ZERO, failures=failures)


def test_a_space_of_switches_gives_each_plausible_set_once():
    space = {name: {"lower": 0, "upper": 1, "scale": "switch"} for name in "abc"}
    with pytest.warns(em.EmulatorWarning, match="only 4 new parameter sets"):
        design = next_wave(em.from_function(lambda x: 2 * x.sum(dim=1), space), ZERO, 10)
    assert sorted(design.sum(axis=1)) == [0, 1, 1, 1]


@pytest.mark.parametrize("options", [{"n": 0}, {"n": 1e9}, {"cutoff": -1}, {"nth": 2}, {"risk": 2}, {"failures": 1}])
def test_bad_options_are_refused(options):
    with pytest.raises(em.EmulatorError, match=next(iter(options))):
        next_wave(em.from_function(lambda x: x[:, 0], cube(2)), ZERO, **options)


def test_a_maximin_subset_is_within_half_of_the_best():
    points = torch.rand(14, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    best = max(pdist(points[list(some)]).min() for some in itertools.combinations(range(14), 4))
    assert pdist(points[maximin_subset(points, 4)]).min() >= best / 2
    line = torch.linspace(0, 1, 9, dtype=torch.float64)[:, None]
    assert maximin_subset(line, 2, line[:1]).tolist() == [8, 4]
    assert sorted(maximin_subset(torch.zeros(3, 2), 3).tolist()) == [0, 1, 2]

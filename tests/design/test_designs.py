import itertools
import math

import numpy as np
import pandas as pd
import pytest
from helpers.common import cube
from scipy.spatial.distance import pdist
from scipy.stats import qmc

import emulators as em
from emulators.design.space_filling import MOST_RUNS, generating_vector, good_lattice_points, make_design


def fills_every_stratum(x):
    return (np.sort(np.floor(x * len(x)), axis=0) == np.arange(len(x))[:, None]).all()


@pytest.mark.parametrize(("n", "d"), [(500, 32), (20, 2), (50, 3), (10, 20)])
def test_maximin_is_a_hypercube_far_wider_than_random_ones(n, d):
    x = make_design(cube(d), n).to_numpy()
    sampler = qmc.LatinHypercube(d, rng=0)
    assert fills_every_stratum(x)
    assert pdist(x).min() > 1.08 * max(pdist(sampler.random(n)).min() for _ in range(100))


def test_a_small_maximin_design_is_the_best_of_all():
    best = max(pdist(np.column_stack([range(7), order])).min() for order in itertools.permutations(range(7)))
    assert pdist(make_design(cube(2), 7).to_numpy()).min() == pytest.approx(best / 7)


@pytest.mark.parametrize("method", MOST_RUNS)
def test_scales_switches_and_fixed_parameters(method):
    space = em.Space(
        {
            "k": {"lower": 1e-3, "upper": 10, "scale": "log"},
            "fixed": (2, 2),
            "scheme": {"lower": 1, "upper": 4, "scale": "switch"},
            "t": (-5, 5),
        }
    )
    table = make_design(space, 32, method, seed=3)
    assert fills_every_stratum(np.column_stack([(np.log10(table.k) + 3) / 4, (table.t + 5) / 10]))
    assert table.scheme.value_counts().to_dict() == {1: 8, 2: 8, 3: 8, 4: 8} and (table.fixed == 2).all()
    assert table.equals(make_design(space, 32, method, seed=3))
    assert table.equals(make_design(space, 32, method, seed=4)) == (method == "lattice")
    if method != "lattice":
        assert [len(make_design(space, n, method)) for n in (1, 2, 3)] == [1, 2, 3]


def test_a_longer_sobol_design_starts_with_the_shorter():
    assert make_design(cube(3), 50, "sobol").equals(make_design(cube(3), 70, "sobol")[:50])


def test_lattice_points_follow_the_formula_with_the_best_generator():
    n, k = 34, np.arange(1, 35)[:, None]

    def lattice(h):
        return (2 * np.where(k * h % n, k * h % n, n) - 1) / (2 * n)

    least = min(qmc.discrepancy(lattice(np.array([1, h])), method="WD") for h in range(2, n) if math.gcd(h, n) == 1)
    assert generating_vector(n, 2).tolist() == [1, 13]  # Fibonacci's
    assert np.array_equal(good_lattice_points(n, 2), lattice(np.array([1, 13])))
    assert qmc.discrepancy(good_lattice_points(n, 2), method="WD") == pytest.approx(least)


@pytest.mark.parametrize(("n", "d"), [(100, 7), (380, 38), (30, 6)])
def test_lattices_are_hypercubes_of_low_discrepancy(n, d):
    x = good_lattice_points(n, d)
    assert fills_every_stratum(x)
    assert qmc.discrepancy(x, method="WD") < qmc.discrepancy(make_design(cube(d), n, "sobol"), method="WD")


def test_ranges_as_bounds_multipliers_and_percents(tmp_path):
    (tmp_path / "space.csv").write_text(
        "Name;Lower;Upper;Default;Percent;Kind;Base\n"
        "plain;1;3;2;;;\nfactor;0,5;2;;;Multiplier;\nknown;0,5;2;;;multiplier;-4\n"
        "around;;;10;±30 %;;\nrelative;;;;12,5%;;\n",
        encoding="utf-8",
    )
    space = em.Space.read(tmp_path / "space.csv")
    assert [(one.lower, one.upper, one.default, one.kind) for one in space] == [
        (1, 3, 2, "value"),
        (0.5, 2, 1, "multiplier"),
        (-8, -2, -4, "value"),
        (7, 13, 10, "value"),
        (0.875, 1.125, 1, "multiplier"),
    ]
    assert em.Space.read(space.to_frame()) == space
    assert em.Space({"around": {"default": 10, "percent": 30}}) == space.select(["around"])
    assert em.Space.read(pd.DataFrame({"name": ["relative"], "percent": [12.5]})) == space.select(["relative"])
    assert make_design(space, 4, default_run=True).iloc[0].tolist() == [2, 1, -4, 10, 1]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"lower": 0, "upper": 1, "percent": 10}, "either lower and upper, or a percent"),
        ({"percent": -10}, "at least 0"),
        ({"percent": 10, "default": 0}, "cannot be 0"),
        ({"lower": 1, "upper": 2, "base": 3}, "only multipliers"),
        ({"lower": 0.5, "upper": 2, "kind": "multiplier", "default": 0.08}, "as `base`"),
        ({"lower": 0.5, "upper": 2, "kind": "multipler"}, "Did you mean 'multiplier'"),
    ],
)
def test_unclear_ranges_are_refused(spec, message):
    with pytest.raises(em.EmulatorError, match=message):
        em.Space({"k": spec})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": 0}, "from 1 to 5,000"),
        ({"n": 1e9, "method": "sobol"}, "n for a sobol design"),
        ({"n": 10, "method": "sobel"}, "Did you mean 'sobol'"),
        ({"n": 10, "method": "lattice"}, "next size that serves is 40"),
        ({"n": 10, "default_run": True}, "needs a default for x0"),
    ],
)
def test_impossible_designs_are_refused(arguments, message):
    with pytest.raises(em.EmulatorError, match=message):
        make_design(cube(20), **arguments)

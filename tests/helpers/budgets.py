"""A synthetic step of three carbon pools. They sum to `Total`, and it changes by `-NEE`. Litter is often empty."""

import numpy as np
import pandas as pd

from helpers.common import fit_runs

INPUTS, OUTPUTS = ["a", "b", "previous(Total)"], ["VegC", "other", "LitterC", "SoilC", "Total", "NEE"]
POOLS = ["VegC", "LitterC", "SoilC"]
BUDGETS = ["Total = VegC + LitterC + SoilC", "change(Total) = -NEE"]
BOUNDS = dict.fromkeys([*POOLS, "Total"], (0, None))


def make_pools(n=80, seed=0, noise=0.02):
    random = np.random.default_rng(seed)
    runs = pd.DataFrame(random.random((n, 3)) * [1, 1, 5] + [0, 0, 1], columns=INPUTS)
    a, b, before = runs.to_numpy().T
    wobble = noise * random.normal(size=(4, n))
    runs["VegC"] = (0.4 * before * np.sin(2 * a) + wobble[0]).clip(0)
    runs["LitterC"] = (b - 0.4 + wobble[1]).clip(0)
    runs["SoilC"] = 0.5 * before + a * b + wobble[2]
    runs["Total"] = runs[POOLS].sum(axis=1)
    return runs.assign(NEE=before - runs["Total"], other=np.cos(3 * a) + wobble[3])


def fit_pools(model="bayesian_ridge", runs=None, **options):
    runs = make_pools() if runs is None else runs
    return fit_runs(runs, model, OUTPUTS, inputs=INPUTS, **{"budgets": BUDGETS, "bounds": BOUNDS} | options)


def far_rows(n=300):
    """From inside the training range to a hundred times its width beyond."""
    random = np.random.default_rng(5)
    return pd.DataFrame(0.5 + random.normal(size=(n, 3)) * np.geomspace(0.2, 100, n)[:, None], columns=INPUTS)


def assert_closed(x, y):
    """`y` has the outputs by name."""
    assert np.abs(y["Total"] - sum(y[name] for name in POOLS)).max() < 1e-9
    assert np.abs(y["Total"] + y["NEE"] - x["previous(Total)"].to_numpy()).max() < 1e-9
    assert all((y[name] >= 0).all() for name in BOUNDS)

"""Chaining rows by cell, scenario and year."""

import numpy as np
import pandas as pd
import pytest

from emulators.data.grids.chains import Chains, Lagged


def chained(rows, step=None):
    """The chains of (cell, scenario, year) rows, as lists of positions. A tuple of scenarios shares a row."""
    cell, owners, year = zip(*rows, strict=True)
    labels = {
        "cell": np.array(cell),
        "year": np.array(year),
        "scenario": np.array([own if isinstance(own, str) else "historical" for own in owners], dtype=object),
        "shared_by": np.array(["" if isinstance(own, str) else "\t".join(own) for own in owners], dtype=object),
    }
    chains = Chains.of(labels, step).distinct()
    return sorted(part.tolist() for part in np.split(chains.rows, np.flatnonzero(~chains.follows)[1:]))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(1, "", 2001), (2, "", 2002), (1, "", 2000), (2, "", 2003)], [[1, 3], [2, 0]]),
        ([(1, "", year) for year in (1, 2, 4, 5, 6)], [[0, 1], [2, 3, 4]]),
        ([(1, "", year) for year in (-10, 0, 10, 30, 31)], [[0, 1, 2], [3], [4]]),
        ([(1, "a", 1), (1, "a", 2), (1, "b", 3), (1, "b", 4)], [[0, 1], [2, 3]]),
        ([(1, "Historical", 1), (1, "Historical", 2), (1, "a", 3), (1, "z", 3)], [[0, 1, 2], [0, 1, 3]]),
        ([(1, "historical", 1), (1, "historical", 2), (1, "a", 4), (2, "a", 3)], [[0, 1], [2], [3]]),
        ([(1, "historical", 1), (1, "historical", 2), (1, "historical", 3), (1, "a", 2)], [[0, 1, 2], [0, 3]]),
        ([(1, ("a", "b"), 1), (1, "a", 2), (1, "b", 2), (1, "c", 2)], [[0, 1], [0, 2], [3]]),
        ([(1, "a", 1), (1, "b", 1), (1, ("a", "b"), 2), (1, "a", 3), (1, "b", 3)], [[0, 2, 3], [1, 2, 4]]),
        ([(1, ("a", "b"), 1), (1, ("a", "b"), 2)], [[0, 1]]),
    ],
    ids=["cells", "gap", "decades", "scenarios", "history", "late", "branch", "shared", "merging", "copies"],
)
def test_only_a_cells_own_next_step_follows(rows, expected):
    assert chained(rows) == expected


def test_lags_and_running_means_agree_with_pandas():
    random = np.random.default_rng(0)
    rows = pd.DataFrame([(cell, year) for cell in range(3) for year in range(40)], columns=["cell", "year"])
    rows = rows.assign(rain=random.random(len(rows))).drop([17, 55, 56]).reset_index(drop=True)
    chains = Chains.of({name: rows[name].to_numpy() for name in ("cell", "year")})
    each = rows.groupby((rows["year"].diff() != 1).cumsum())["rain"]
    earlier = [each.shift(back).fillna(each.transform("first")) for back in range(5)]
    values = rows["rain"].to_numpy()[chains.rows]
    np.testing.assert_allclose(Lagged("", 0, 2, 2).along(chains, values), earlier[2])
    np.testing.assert_allclose(Lagged("", 0, 0, 4).along(chains, values), np.mean(earlier, axis=0))

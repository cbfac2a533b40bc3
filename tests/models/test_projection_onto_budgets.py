"""The projection onto budgets and bounds, against least squares and linear programming."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

import emulators as em
from emulators.data.budgets import Budget
from emulators.models.budgets import Projection
from emulators.models.scaling import Output


def projection(texts, inputs=(), sd=None, **bounds):
    specs = [Output(name, lower=low, upper=high) for name, (low, high) in bounds.items()]
    return Projection([*map(Budget.parse, texts)], inputs, specs, np.ones(len(specs)) if sd is None else sd)


def random_problem(seed, bounded=True):
    """A y = x, with overlapping equations."""
    random = np.random.default_rng(seed)
    count = int(random.integers(2, 9))
    a = np.zeros((int(random.integers(1, min(count, 4) + 1)), count))
    while np.linalg.matrix_rank(a) < len(a) or not a.any(axis=0).all():
        a = random.choice([0, 0, 1, 1, -1, 0.3, -2.5], a.shape)
    texts = [" + ".join(f"{w} * y{j}" for j, w in enumerate(row) if w) + f" = x{i}" for i, row in enumerate(a)]
    ends = [[(0, None), (0, 1), (None, None), (-1, None), (None, 2)][i] for i in random.integers(5, size=count)]
    ends, sd = ends if bounded else [(None, None)] * count, 10 ** random.uniform(-2, 2, count)
    own = projection(texts, [f"x{i}" for i in range(len(a))], sd, **{f"y{j}": end for j, end in enumerate(ends)})
    return own, a, ends, sd, random


@pytest.mark.parametrize("seed", range(10))
def test_without_bounds_it_is_weighted_least_squares(seed):
    own, a, _, sd, random = random_problem(seed, bounded=False)
    x, y = (random.normal(size=(20, size)) for size in a.shape)
    wanted = y + np.linalg.lstsq(a * sd, (x - y @ a.T).T, rcond=None)[0].T * sd
    np.testing.assert_allclose(own(torch.tensor(x), torch.tensor(y)), wanted, atol=1e-8)


@pytest.mark.parametrize("seed", range(60))
def test_budgets_and_bounds_hold_together_whenever_they_can(seed):
    own, a, ends, _, random = random_problem(seed)
    x, y = torch.tensor(random.normal(size=(12, len(a)))), torch.tensor(100 * random.normal(size=(12, len(ends))))
    found, (low, high) = own(x, y), np.array(ends, float).T
    assert not (found.numpy() < low).any() and not (found.numpy() > high).any()
    possible = [linprog(np.zeros(len(ends)), A_eq=a, b_eq=row, bounds=ends).success for row in x.numpy()]
    assert (np.abs(found.numpy() @ a.T - x.numpy()).max(axis=1) < 1e-9).tolist() == possible
    assert (~own.is_open(x, found[:, own.columns])).tolist() == possible
    # Values that already meet both stay as they are.
    torch.testing.assert_close(own(x, found)[possible], found[possible], rtol=0, atol=1e-7)


def test_an_empty_pool_passes_its_share_to_the_others():
    own = projection(["a + b + c = 1"], sd=[0.1, 1, 2], a=(0, None), b=(0, None), c=(0, None))
    found = own(torch.empty(2, 0), torch.tensor([[0, 0.7, 0.8], [1e30, -1e25, 3]], dtype=torch.float64))
    np.testing.assert_allclose(found, [[0, 0.6, 0.4], [1, 0, 0]], atol=1e-15)


@pytest.mark.parametrize("seed", range(5))
def test_gradients_match_finite_differences(seed):
    own, a, _, _, random = random_problem(seed)
    y = torch.tensor(random.normal(size=(4, a.shape[1])), requires_grad=True)
    assert torch.autograd.gradcheck(own, (torch.tensor(random.random((4, a.shape[1])) @ a.T, requires_grad=True), y))


def test_forty_fractions_and_a_repeated_budget_are_no_trouble():
    total = " + ".join(names := [f"f{i}" for i in range(40)])
    own = projection([f"{total} = 1", f"({total}) / 3 = 1 / 3"], **dict.fromkeys(names, (0, 1)))
    found = own(torch.empty(50, 0), torch.tensor(np.random.default_rng(0).normal(size=(50, 40))))
    assert (found.sum(dim=1) - 1).abs().max() < 1e-14 and found.min() == 0


@pytest.mark.parametrize(
    ("texts", "message"),
    [(["a + b = 1", "a + b = 2"], "contradict"), (["a + b = -1"], "Widen"), (["a = u", "a = v"], "not up to")],
)
def test_budgets_that_can_never_hold_are_refused(texts, message):
    with pytest.raises(em.DataError, match=message):
        projection(texts, ["u", "v"], a=(0, None), b=(0, None))

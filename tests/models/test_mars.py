"""MARS against brute force, exact answers and py-earth2."""

import numpy as np
import pytest
from helpers.common import fit_runs, make_runs
from helpers.friedman import ensemble, friedman
from sklearn.metrics import r2_score

import emulators as em
from emulators.models.mars import Mars
from emulators.models.mars.forward import Knots


def rss(columns, y):
    return np.square(y - columns.T @ np.linalg.lstsq(columns.T, y)[0]).sum()


@pytest.mark.parametrize("power", [0, 1, 2])
def test_running_sums_equal_direct_sums(power):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(900, 3)), random.normal(size=(50, 900))
    x[:, 1], x[:, 2] = x[:, 1].round(), 0
    knots = Knots(x, 12)
    past = x[:, :, None] - knots.at
    np.testing.assert_allclose(
        knots.sums(weights, power), np.tensordot(weights, past**power * (past >= 0), 1), atol=1e-9
    )


def test_each_step_is_the_one_that_brute_force_takes():
    random = np.random.default_rng(0)
    x = random.random((400, 4))
    y = np.abs(x[:, 0] - 0.4) * (1 + 3 * np.abs(x[:, 1] - 0.5)) + np.abs(x[:, 2] - 0.6) + 0.02 * random.normal(size=400)
    basis, parents, at = [np.ones(400)], [(np.ones(400), None)], Knots(x, 3).at
    for steps in range(1, 5):
        pairs = [
            (parent * (x[:, i] - knot).clip(0), parent * (knot - x[:, i]).clip(0), i, own)
            for parent, own in parents
            for i in set(range(4)) - {own}
            for knot in at[i, 1:]
        ]
        *pair, i, own = min(pairs, key=lambda pair: rss(np.array([*basis, *pair[:2]]), y))
        basis += pair
        parents += [(one, i) for one in (*pair, x[:, i] - x[:, i].mean()) if own is None]
        found = Mars(max_terms=1 + 2 * steps, knots=3, penalty=0, squares=False).splines(x, y)
        assert np.square(found.predict(x)[:, 0] - y).sum() == pytest.approx(rss(np.array(basis), y), rel=1e-3)


def test_gcv_importance_and_leverage_equal_refits():
    x, y = friedman(0, 200, 9)
    found = Mars(penalty=3).splines(x * 50 + 1000, y)
    terms = found.terms.take(0)
    columns, costs = terms.values(x * 50 + 1000), 1 + 0.75 * terms.choices()

    def gcv(kept):
        return rss(columns[kept], y) / 200 / (1 - costs[kept].sum() / 200) ** 2

    assert found.gcv[0] == pytest.approx(gcv(slice(None)))
    rises = [gcv(~uses) - found.gcv[0] for uses in terms.use(9).T]
    np.testing.assert_allclose(found.importance[:, 0], np.clip(rises, 0, None), atol=1e-8)
    np.testing.assert_allclose(found.root[0] @ found.root[0].T, np.linalg.inv(columns @ columns.T), atol=1e-8)


def test_a_function_of_its_own_kind_is_recovered():
    x = np.random.default_rng(0).integers(0, 11, (300, 5)) / 10
    y = 2 * (x[:, 0] - 0.4).clip(0) * (0.7 - x[:, 1]).clip(0) + np.abs(x[:, 0] - 0.4) + x[:, 2]
    found = Mars().splines(x, y)
    np.testing.assert_allclose(found.predict(x)[:, 0], y, atol=1e-9)
    assert (found.importance[:, 0] > 0).tolist() == [True, True, True, False, False]


def test_outputs_in_a_batch_equal_those_fitted_alone():
    x, y = friedman(0, 120, 8)
    outputs = np.column_stack([y, np.where(x[:, 0] < 0.8, y, np.nan), x[:, 7] * 1e-9, 0 * y + 3, np.sin(9 * x[:, 2])])
    together = Mars().splines(x, outputs)
    for i, output in enumerate(outputs.T):
        alone = Mars().splines(x[~np.isnan(output)], output[~np.isnan(output)])
        np.testing.assert_allclose(together.predict(x)[:, i], alone.predict(x)[:, 0], rtol=1e-7)
        np.testing.assert_allclose(together.importance[:, i], alone.importance[:, 0], rtol=1e-6)
    assert not together.importance[:, 3].any()


def test_a_fold_never_sees_the_outputs_of_the_rows_that_it_holds_out():
    x, y = friedman(0, 120, 8)
    used = np.arange(120)[None] % 5 > 0
    fits = (Mars().splines(x, one, used).predict(x) for one in (y, np.where(used[0], y, 1e3)))
    np.testing.assert_array_equal(*fits)


def test_settings_shape_the_terms():
    x, y = friedman(0, 200, 7, noise=0)
    assert Mars(degree=1).splines(x, y).terms.use(7).sum(axis=2).max() == 1
    assert Mars(max_terms=6).splines(x, y).weights.size <= 6
    for squares in (False, True):
        terms = Mars(degree=3, squares=squares).splines(x, y).terms
        assert (terms.use(7).sum(axis=2) < np.count_nonzero(terms.slopes, axis=2)).any() == squares


@pytest.mark.parametrize("setting", [{"degree": 0}, {"max_terms": 1e6}, {"penalty": -1}, {"squares": "no"}])
def test_bad_settings_are_named(runs, setting):
    with pytest.raises(em.EmulatorError, match=f"{next(iter(setting))} must be"):
        em.fit(em.read(runs, "a:c", "y"), "mars", **setting)


@pytest.mark.parametrize("seed", range(3))
def test_as_accurate_as_py_earth(seed):
    earth = pytest.importorskip("pyearth").Earth(max_degree=2)
    (x, y), (test, truth) = friedman(seed), friedman(99, 2000, noise=0)
    test = test.clip(x.min(axis=0), x.max(axis=0))
    ours = em.fit(ensemble(x, y=y), "mars").predict(test).mean["y"]
    assert r2_score(truth, ours) > max(0.98, r2_score(truth, earth.fit(x, y).predict(test)) - 0.01)


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
@pytest.mark.parametrize("rows", [300, 25_000])
def test_intervals_hold_new_runs(rows):
    emulator = em.fit(em.read(make_runs(rows, noise=0.1), "a:c", ["y", "z"]), "mars")
    scores = em.holdout(emulator, em.read(make_runs(3000, seed=1, noise=0.1), "a:c", ["y", "z"]))
    np.testing.assert_allclose(scores["coverage"], 0.95, atol=0.025)
    near, far = emulator.predict([[0.5, 0.5, 0.5], [5, 5, 5]]).sd["y"]
    assert near < far


@pytest.mark.filterwarnings("ignore:The emulator extrapolates")
def test_the_intervals_of_an_exact_line_cover_its_rounding():
    train, test = (make_runs(n, seed).eval("y = 3 * a + 1") for n, seed in ((60, 0), (100, 1)))
    assert em.holdout(fit_runs(train, "mars", "y"), em.read(test, list("abc"), "y"))["coverage"] > 0.9

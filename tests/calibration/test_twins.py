"""Twin experiments: how often the 90 % intervals of a default calibration hold a known truth. All are synthetic.

Each truth is drawn from the prior, so an exact posterior would hold it 90 % of the time. `pytest -s` prints the shares.
"""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.linear_gaussian import quietly, table
from helpers.twins import PRIOR, T, curves, fitted
from scipy import signal

import emulators as em

pytestmark = pytest.mark.long


def assert_honest(name, experiment, count=100):
    """`experiment` takes a random generator, and returns a result and its truth."""
    held = []
    for seed in range(count):
        result, truth = experiment(np.random.default_rng(seed))
        low, high = result["quantiles"].sel(level=[0.05, 0.95]).to_numpy()
        held.append((low <= truth) & (truth <= high))
    print(f"\n{name}: {np.mean(held):.3f} of {count}, by parameter {np.mean(held, axis=0).round(2)}")
    assert 0.85 <= np.mean(held) <= 0.96


def red_noise(random, count, lag_one=0.8):
    return signal.lfilter([np.sqrt(1 - lag_one**2)], [1, -lag_one], random.normal(size=count + 100))[100:]


def observed_through(emulator, simulate, sd, random, noise=None):
    truth = PRIOR.rvs(len(emulator.inputs), random)
    noise = random.normal(size=len(emulator.outputs)) if noise is None else noise
    observations = table(simulate(truth[None])[0] + sd * noise, sd, emulator.outputs)
    return quietly(em.calibrate, emulator, observations), truth


def test_sixty_outputs_through_forty_runs():
    emulators = [fitted(curves, "abcd", 40, seed) for seed in range(10)]
    sd = 0.05 * curves(np.random.default_rng(0).random((1000, 4))).std(axis=0)
    assert_honest("60 outputs", lambda random: observed_through(random.choice(emulators), curves, sd, random))


@pytest.mark.parametrize("outputs", [1, 5, 100])
def test_few_and_many_outputs_through_an_emulator(outputs):
    weights = np.random.default_rng(1).normal(size=(2, 3, outputs))

    def simulate(x):
        return np.sin(2 * x @ weights[0]) + np.tanh(x**2 @ weights[1])

    emulators = [fitted(simulate, "abc", 30, seed) for seed in range(5)]
    assert_honest(outputs, lambda random: observed_through(random.choice(emulators), simulate, 0.02, random))


def test_two_solutions():
    def simulate(x):
        return np.c_[(x[:, 0] - 0.5) ** 2, x[:, 1] + 0.02 * x[:, 0]]

    emulator = fitted(simulate, "ab", 30, 0)
    assert_honest("Two solutions", lambda random: observed_through(emulator, simulate, 0.005, random))


@pytest.mark.parametrize("model", ["exact", "gp", "auto"])
def test_a_step(model):
    def simulate(x):
        return np.c_[(x[:, 0] > 0.6) + 0.2 * x[:, 1], x[:, 1] + 0.1 * x[:, 0]]

    exact = em.from_function(lambda x: torch.tensor(simulate(x.numpy())), dict.fromkeys("ab", (0, 1)), ["y0", "y1"])
    emulator = exact if model == "exact" else fitted(simulate, "ab", 60, 0, model)
    assert_honest(f"A step, {model}", lambda random: observed_through(emulator, simulate, 0.03, random))


def test_scalars_with_autocorrelated_errors():
    shapes = np.stack([np.ones(60), 2 * T - 1, np.sin(12 * T)])
    model = em.from_function(
        lambda x: x @ torch.tensor(shapes), dict.fromkeys("abc", (0, 1)), [f"y{i}" for i in range(60)]
    )
    assert_honest(
        "Scalars", lambda random: observed_through(model, lambda x: x @ shapes, 0.1, random, red_noise(random, 60))
    )


@pytest.mark.parametrize(
    ("months", "lag_one", "sd"), [(120, 0.8, 0.1), (36, 0.8, 0.1), (36, 0.8, None), (36, 0.5, None), (36, 0, 0.1)]
)
def test_a_series_with_autocorrelated_errors(months, lag_one, sd):
    rows = pd.DataFrame({"year": np.arange(months) // 12, "month": np.arange(months) % 12 + 1})
    shapes = torch.tensor(np.stack([np.ones(months), np.sin(rows["month"] * np.pi / 6), np.linspace(-1, 1, months)]))

    def experiment(random):
        truth = PRIOR.rvs(3, random)
        observed = rows.assign(gpp=truth @ shapes.numpy() + 0.1 * red_noise(random, months, lag_one))
        space = dict.fromkeys("abc", (0, 1))
        return quietly(
            em.calibrate, lambda p: {"gpp": torch.hstack([*p.values()]) @ shapes}, observed, space=space, sd=sd
        ), truth

    assert_honest(f"{months} months, lag-one {lag_one}, sd {sd}", experiment)

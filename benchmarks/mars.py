"""MARS beside py-earth2, on synthetic ensembles of 380 runs and 38 parameters of which seven are active.

python benchmarks/mars.py [--seeds 20] [--functions friedman hinges rmse] [--noise 0.1]

Times are processor seconds for one fit, so set OMP_NUM_THREADS=1. `light` is one set of splines, as py-earth2 fits.
`whole` is `em.fit`, which also fits five folds, calibrates a variance and scores itself.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pyearth import Earth
from sklearn.metrics import r2_score

import emulators as em
from emulators.models.mars import Mars

RUNS, INPUTS, ACTIVE, TESTS = 380, 38, 7, 2000


def friedman(a, b, c, d, e, f, g):
    """Friedman's (1991) test function, with two more inputs."""
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + 4 * f * g + 2 * g


def hinges(a, b, c, d, e, f, g):
    """Thresholds, a step and a decay."""
    product = (d - 0.3).clip(0) * (0.8 - e).clip(0)
    return 3 * (a - 0.4).clip(0) + 2 * abs(b - 0.63) + c + 4 * product + 0.8 * (f > 0.5) + 0.7 * np.exp(-5 * g)


def rmse(*active):
    """The distance of a linear model's 30 outputs from those of its default run, as the CLM4 study screens."""
    slopes = np.random.default_rng(0).normal(size=(30, ACTIVE)) * np.linspace(3, 1.2, ACTIVE)
    return np.sqrt(np.square(slopes @ (np.array(active) - np.linspace(0.3, 0.7, ACTIVE)[:, None])).mean(axis=0))


FUNCTIONS = {one.__name__: one for one in (friedman, hinges, rmse)}


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def trial(function: Callable[..., np.ndarray], noise: float, seed: int) -> dict[str, float]:
    random = np.random.default_rng(seed)
    space = em.Space({f"p{i}": (0, 1) for i in range(INPUTS)})
    active = random.permutation(INPUTS)[:ACTIVE]
    runs, test = em.latin_hypercube(space, RUNS, seed), random.uniform(0.005, 0.995, (TESTS, INPUTS))
    x, truth = runs.to_numpy(), function(*test.T[active])
    y = function(*x.T[active]) + noise * truth.std() * random.normal(size=RUNS)
    data = em.read(runs.assign(y=y), outputs="y", space=space)
    earth, earth_time = timed(partial(Earth(max_degree=2).fit, x, y))
    emulator, whole_time = timed(partial(em.fit, data, "mars"))
    return {
        "found": set(np.flatnonzero(em.screen(data)["selected"])) == set(active),
        "R²": r2_score(truth, emulator.predict(test).mean["y"]),
        "py-earth2 R²": r2_score(truth, earth.predict(test)),
        "light s": timed(partial(Mars().splines, x, y))[1],
        "whole s": whole_time,
        "py-earth2 s": earth_time,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--functions", nargs="+", choices=FUNCTIONS, default=list(FUNCTIONS))
    parser.add_argument("--noise", type=float, default=0.1, help="as a share of the output's standard deviation")
    options = parser.parse_args()
    trial(friedman, 0, 0)  # So that imports are not timed.
    for name in options.functions:
        table = pd.DataFrame([trial(FUNCTIONS[name], options.noise, seed) for seed in range(options.seeds)])
        print(f"\n{name}: selects just the seven in {table.pop('found').sum()} of {options.seeds} seeds")
        print(f"R² less py-earth2's, at worst: {(table['R²'] - table['py-earth2 R²']).min():+.4f}")
        print(table.agg(["mean", "median"]).round(4).to_string(), flush=True)


if __name__ == "__main__":
    main()

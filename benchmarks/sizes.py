"""Time each step on synthetic ensembles of other shapes, to find where the product is slow.

python benchmarks/sizes.py
"""

import time
import warnings

import numpy as np
import pandas as pd

import emulators as em

SHAPES = [(20, 2, 1), (100, 6, 500), (300, 5, 8), (400, 200, 4), (1000, 10, 4), (3000, 20, 2)]
CANDIDATES = 200_000


def timed(work, *arguments):
    start = time.perf_counter()
    result = work(*arguments)
    return result, time.perf_counter() - start


def simulate(x, outputs):
    weights = np.random.default_rng(1).normal(size=(x.shape[1], outputs)) / np.arange(1, x.shape[1] + 1)[:, None]
    return np.tanh((x - 0.5) @ weights) + 0.3 * np.sin(4 * x[:, :1]) * x[:, 1:2]


def main():
    warnings.simplefilter("ignore", em.EmulatorWarning)
    rng = np.random.default_rng(0)
    print(f"Seconds. predict has 10,000 rows; the next two have {CANDIDATES:,}, and up to 8 observations.")
    print("runs inputs outputs    read     fit predict implaus   match  NROY  LOO R²")
    for index, (runs, inputs, outputs) in enumerate(SHAPES):
        x, rows = rng.random((runs, inputs)), rng.random((CANDIDATES, inputs))
        y = simulate(x, outputs)
        data, read = timed(em.read, pd.DataFrame(x).add_prefix("x").join(pd.DataFrame(y).add_prefix("y")), "x*", "y*")
        if not index:
            em.fit(data)  # Imports Lightning.
        emulator, fit = timed(em.fit, data)
        observed = {"name": data.outputs[:8], "value": y[0, :8], "sd": 0.25 * y.std(axis=0)[:8]}
        _, predict = timed(emulator.predict, rows[:10_000])
        _, implausibility = timed(em.implausibility, emulator, observed, rows)
        result, match = timed(em.history_match, emulator, observed, CANDIDATES)
        seconds = "".join(f"{value:8.2f}" for value in (read, fit, predict, implausibility, match))
        r2 = emulator.validation["leave_one_out"]["r2"].mean().item()
        print(
            f"{runs:4} {inputs:6} {outputs:7}{seconds} {result['nroy_fraction'].item():5.2f} {r2:7.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()

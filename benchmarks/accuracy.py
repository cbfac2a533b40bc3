"""Five-fold error and coverage of each model's defaults, on real and synthetic ensembles.

python benchmarks/accuracy.py [MODEL ...]
"""

import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import emulators as em
from emulators.simulators.demo import OUTPUTS, synthetic_study
from emulators.simulators.land import SPACE

DATA = Path(os.environ.get("EMULATORS_DATA", "../shared/data"))


def table(x, y):
    return em.read(pd.DataFrame(x).add_prefix("x").join(pd.DataFrame(y).add_prefix("y")), "x*", "y*")


def some_cells(path, name):
    """Twelve of a field's cells, as scalar outputs."""
    runs = xr.load_dataset(path)
    x = np.column_stack([one for one in runs.values() if one.ndim == 1])
    y = runs[name].to_numpy().reshape(len(x), -1)
    y = y[:, y.std(axis=0) > 0.01 * np.nanmax(y.std(axis=0))]
    return table(x, y[:, np.random.default_rng(1).choice(y.shape[1], 12, replace=False)])


def ensembles():
    """Name, runs, and the outputs that are scored."""
    if DATA.is_dir():
        options = {"space": DATA / "jules/parameters.csv", "where": "level1a == 1"}
        jules = em.read(DATA / "jules/ensemble.csv", outputs=["npp:c4PftFrac", "*_anom"], **options)
        yield "JULES", jules, ["npp", "nbp", "cSoil", "cVeg"]
        yield "WRF sea breeze", some_cells(DATA / "sea_breeze/ensemble.nc", "v"), None
        yield "CLM5", some_cells(DATA / "clm5_fields/train.nc", "latent_heat"), None
    runs, _ = synthetic_study(em.latin_hypercube(SPACE, 300, seed=1))
    yield "land model, synthetic", em.read(runs, outputs=list(OUTPUTS), space=SPACE), None
    random = np.random.default_rng(1)
    a, b, c, d, e, *_ = x = random.random((10, 200))
    y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + 0.5 * random.normal(size=200)
    yield "Friedman, synthetic", table(x.T, y), None


def main():
    warnings.simplefilter("ignore", em.EmulatorWarning)
    print("ensemble               model          PMAE %  coverage  fit, s")
    for name, data, scored in ensembles():
        for model in sys.argv[1:] or ("gp", "mlp", "deep_ensemble", "random_forest"):
            start = time.perf_counter()
            emulator = em.fit(data, model)
            seconds = time.perf_counter() - start
            scores = em.k_fold(emulator, 5, shuffle=False).sel(output=scored or data.outputs)
            pmae, coverage = (scores[key].mean().item() for key in ("pmae", "coverage"))
            each = f"  {scores['pmae'].to_numpy().round(2)} {scores['coverage'].to_numpy().round(3)}" if scored else ""
            print(f"{name:22} {model:14} {pmae:6.2f} {coverage:9.3f} {seconds:7.1f}{each}", flush=True)


if __name__ == "__main__":
    main()

"""Five-fold error and coverage of each model's defaults, on real and synthetic ensembles, and the time of a fit.

python benchmarks/accuracy.py [MODEL ...]
"""

import sys
import time
import warnings

import ensembles
import numpy as np
from ensembles import table

import emulators as em
from emulators.simulators.demo import OUTPUTS, synthetic_study
from emulators.simulators.land import SPACE


def cases():
    """Name, runs, and any outputs whose own scores are shown."""
    if ensembles.DATA.is_dir():
        yield "JULES", ensembles.jules(), ["npp", "nbp", "cSoil", "cVeg"]
        yield "CAM6", ensembles.cam6(), None
        yield "CLM5 leaf area", ensembles.clm5_leaf_area(), None
        yield "WRF sea breeze", ensembles.some_cells("sea_breeze/ensemble.nc", "v"), None
        yield "CLM5 latent heat", ensembles.some_cells("clm5_fields/train.nc", "latent_heat"), None
    runs, _ = synthetic_study(em.latin_hypercube(SPACE, 300, seed=1))
    yield "land model, synthetic", em.read(runs, outputs=list(OUTPUTS), space=SPACE), None
    random = np.random.default_rng(1)
    a, b, c, d, e, *_ = x = random.random((10, 200))
    y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + 0.5 * random.normal(size=200)
    yield "Friedman, synthetic", table(x.T, y), None


def main():
    warnings.simplefilter("ignore", em.EmulatorWarning)
    em.fit(table(*np.random.default_rng(0).random((2, 9, 1))))  # The first fit imports Lightning.
    print("ensemble               model          PMAE %  coverage  fit, s")
    for name, data, scored in cases():
        for model in sys.argv[1:] or ("gp", "deep_ensemble", "auto"):
            start = time.perf_counter()
            emulator = em.fit(data, model)
            seconds = time.perf_counter() - start
            scores = em.k_fold(emulator, 5, shuffle=False)
            pmae, coverage = (scores[key].mean().item() for key in ("pmae", "coverage"))
            own = scores.sel(output=scored or [])
            each = f"  {own['pmae'].to_numpy().round(2)} {own['coverage'].to_numpy().round(3)}" if scored else ""
            each += f"  {emulator.choice.model}" if emulator.choice else ""
            print(f"{name:22} {model:14} {pmae:6.2f} {coverage:9.3f} {seconds:7.1f}{each}", flush=True)


if __name__ == "__main__":
    main()

"""Twin experiments on real ensembles: how often do a calibration's and a projection's 90 % intervals hold the truth?

    python benchmarks/intervals.py [JULES] [CAM6] [CLM5] [maps] [--runs 30] [--model auto]

Held-out runs play the truth, under a flat prior like their design's. Every other output is observed, with noise of a
tenth of its sd, and the rest are projected. Of the maps, the northern half is observed.
"""

import argparse
import time
import warnings

import ensembles
import numpy as np
import pandas as pd

import emulators as em


def maps():
    files = (ensembles.DATA / "clm5_fields" / name for name in ("train.nc", "test.nc"))
    space = dict.fromkeys(["medlynslope", "dleaf", "kmax", "fff", "dint", "baseflow_scalar"], (0, 1))
    return [em.read(file, outputs="latent_heat", space=space) for file in files]


SIDES = {
    "JULES": lambda: ensembles.split(ensembles.jules()),
    "CAM6": lambda: ensembles.split(ensembles.cam6()),
    "CLM5": lambda: ensembles.split(ensembles.clm5_leaf_area()),
    "maps": maps,
}


def twin(emulator, x, y, sd, random):
    """Of parameters, and then of projected values: the share that each stage holds, and the mean width that is left."""
    noisy, seen = random.normal(y, sd), np.arange(len(y)) % 2 == 0
    if emulator.fields:
        ((name, field),), seen = emulator.fields.items(), np.arange(len(y)) >= len(y) / 2
        values, errors = (field.fold(np.where(seen, one, np.nan)).rename(name) for one in (noisy, sd))
        observations = em.Observations.read(values.to_dataset().assign({f"{name}_sd": errors}))
    else:
        observations = pd.DataFrame({"name": emulator.outputs, "value": noisy, "sd": sd})[seen]
    result = em.calibrate(emulator, observations, prior_sd={"*": np.inf})
    bands = em.project(emulator, observations, result=result).sel(level=[0.05, 0.95])
    bands = np.concatenate([one.to_numpy().reshape(2, 2, -1) for one in bands.values()], axis=-1)
    bands = bands[..., ~np.isnan(bands[0, 0])][..., ~seen]
    intervals = np.stack([result[key].sel(level=[0.05, 0.95]) for key in ("prior_quantiles", "quantiles")])
    found = []
    for stages, truth in ((intervals, x), (bands, y[~seen])):
        low, high = stages.swapaxes(0, 1)
        found += [*((low <= truth) & (truth <= high)).mean(axis=1), np.nanmean((high - low)[1] / (high - low)[0])]
    return [*found, result["converged"].all()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SIDES))
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--model", default="auto")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("ensemble  parameters: prior, posterior, width  projections: prior, constrained, width  converged  seconds")
    for name in options.names:
        (train, test), random = SIDES[name](), np.random.default_rng(0)
        emulator, sd, start = em.fit(train, options.model), 0.1 * np.nanstd(train.y, axis=0), time.perf_counter()
        found = [
            twin(emulator, test.x[i], test.y[i], sd, random) for i in random.permutation(len(test))[: options.runs]
        ]
        seconds = (time.perf_counter() - start) / len(found)
        print(f"{name:8}", *(f"{one:10.3f}" for one in (*np.mean(found, axis=0), seconds)), flush=True)


if __name__ == "__main__":
    main()

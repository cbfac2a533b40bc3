"""Optimisation from few runs: two test functions beside UQPyL's ASMO, and real ET beside the product's own ASMO.

    python benchmarks/optimise.py [--peers PYTHON] [--seeds 10] [--only functions|et]

PYTHON is that of an environment with UQPyL 2.1.7 and six. It runs this same file, with UQPyL's default kriging and
SCE-UA, and a first design of 100. Times are CPU seconds on one thread for one whole search, without imports.
"""

import argparse
import json
import os
import subprocess
import time
from functools import partial
from pathlib import Path

if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np

DATA = Path(os.environ.get("EMULATORS_DATA", Path(__file__).parents[2] / "shared" / "data"))
BUDGET, PEER_DESIGN, SCREENED = 133, 100, 7
DEPTHS = np.array([1, 1.2, 3, 3.2])
STEEPNESS = np.array(
    [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
)
CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def hartmann(x):
    return -DEPTHS @ np.exp(-(STEEPNESS * (x - CENTRES) ** 2).sum(axis=1))


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


FUNCTIONS = {"Hartmann-6": (hartmann, 6, 0.0, 1.0), "Rosenbrock-7": (rosenbrock, 7, -2.0, 2.0)}


def repeated(search, seeds):
    """The best value and the time, for each seed."""
    best, seconds = [], []
    for seed in seeds:
        start = time.process_time()
        best.append(float(search(seed=seed)))
        seconds.append(time.process_time() - start)
    return {"best": best, "seconds": seconds}


def ours(f, size, low, high):
    from emulators import optimise

    return lambda seed: optimise(f, {f"x{i}": (low, high) for i in range(size)}, BUDGET, seed)["best_value"]


def peers(f, size, low, high):
    from UQPyL.optimization.expensive import ASMO
    from UQPyL.problem import Problem

    def search(seed):
        problem = Problem(size, 1, high, low, lambda rows: np.array([[f(x)] for x in rows]))
        asmo = ASMO(nInit=PEER_DESIGN, maxFEs=BUDGET, verboseFlag=False, saveFlag=False)
        return np.min(asmo.run(problem, seed=seed).bestObjs)

    return search


def functions(side, seeds):
    return {name: repeated(side(*problem), seeds) for name, problem in FUNCTIONS.items()}


def evapotranspiration(data, seeds):
    """The embedded model, as a black box, against the training months of FLUXNET2015 (Pastorello et al. 2020)."""
    import emulators as em
    from emulators.simulators.sites import FLUX_SPACE, Sites

    sites, names = Sites(data / "flux_sites" / "broadleaf_monthly.csv"), FLUX_SPACE.names
    observed = sites.months["et"].where(sites.months["split"] == "train").to_numpy()

    # As in the paper, screening looks at the distance from the default run, in ten runs for each parameter.
    runs = em.make_design(FLUX_SPACE, 10 * len(names), "lattice")
    change = sites.run(names, runs.to_numpy())["et"] - sites.run(names, FLUX_SPACE.defaults)["et"]
    runs["rmse"] = np.sqrt((change**2).mean(axis=1))
    space = em.reduced_space(FLUX_SPACE, em.screen(em.read(runs, names, ["rmse"], FLUX_SPACE), most=SCREENED))
    assert len(space.free) == SCREENED, space.free

    def series(x):
        return sites.run(names, x)["et"]

    def rmse(x):
        return np.sqrt(np.nanmean((series(x) - observed) ** 2))

    searches = {
        "asmo": partial(em.optimise, rmse, space, BUDGET, method="asmo"),
        "gp, from the RMSE": partial(em.optimise, rmse, space, BUDGET // 2),
        "gp, from the series": partial(em.optimise, series, space, BUDGET // 2, observed=observed),
    }
    print(f"ET in mm/day, from {rmse(space.defaults):.4f} by default, with {', '.join(space.free)} free")
    return {name: repeated(lambda seed, f=f: f(seed=seed)["best_value"], seeds) for name, f in searches.items()}


def show(label, results):
    for name, runs in results.items():
        best, seconds = runs["best"], np.median(runs["seconds"])
        print(f"{label}{name}: median {np.median(best):.4f} ({min(best):.4f} to {max(best):.4f}), {seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--only", choices=["functions", "et", "peer"])
    options = parser.parse_args()
    seeds = range(options.seeds)
    if options.only == "peer":
        print(json.dumps(functions(peers, seeds)))
    if options.only in (None, "functions"):
        show("emulators, ", functions(ours, seeds))
        if options.peers:
            command = [options.peers, __file__, "--only", "peer", "--seeds", str(options.seeds)]
            show("UQPyL, ", json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
    if options.only in (None, "et"):
        show("", evapotranspiration(DATA, seeds))


if __name__ == "__main__":
    main()

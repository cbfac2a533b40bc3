"""A maximin Latin hypercube beside the best of many random ones, and the other designs of that size.

python benchmarks/designs.py [--runs 500] [--inputs 32] [--tries 10000]
"""

import argparse
import time
from functools import partial

import numpy as np
from scipy.spatial.distance import pdist
from scipy.stats import qmc

from emulators.data.space import Space
from emulators.design.space_filling import make_design


def best_of_random(runs: int, inputs: int, tries: int) -> np.ndarray:
    sampler = qmc.LatinHypercube(inputs, rng=0)
    return max((sampler.random(runs) for _ in range(tries)), key=lambda x: pdist(x, "sqeuclidean").min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("runs", 500), ("inputs", 32), ("tries", 10_000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    size = parser.parse_args()
    space = Space({f"x{i}": (0, 1) for i in range(size.inputs)})
    makers = {method: partial(make_design, space, size.runs, method) for method in ("maximin", "sobol", "lattice")}
    makers[f"best of {size.tries:,} random"] = partial(best_of_random, size.runs, size.inputs, size.tries)
    print(
        f"{'design':24}{'seconds':>9}{'least distance':>16}{'largest correlation':>21}{'wrap-around discrepancy':>25}"
    )
    for name, make in makers.items():
        start = time.perf_counter()
        x = np.asarray(make())
        seconds, correlation = time.perf_counter() - start, np.abs(np.corrcoef(x.T) - np.eye(size.inputs)).max()
        print(
            f"{name:24}{seconds:9.2f}{pdist(x).min():16.3f}{correlation:21.3f}{qmc.discrepancy(x, method='WD'):25.4g}"
        )


if __name__ == "__main__":
    main()

"""A synthetic simulator with a choice of scheme, whose effects follow no order of the schemes' names."""

import numpy as np
import pandas as pd

SCHEMES = {"medlyn": 1.0, "ball_berry": 0.0, "leuning": -2.0, "jarvis": 3.0}


def scheme_output(table):
    return np.sin(3 * table["a"]) + table["scheme"].map(SCHEMES).astype(float)


def scheme_runs(count=60, seed=0):
    random = np.random.default_rng(seed)
    runs = pd.DataFrame({"a": random.random(count), "b": random.random(count)})
    runs.insert(1, "scheme", np.resize(list(SCHEMES), count))
    return runs.assign(y=scheme_output(runs))

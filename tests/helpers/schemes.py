"""A synthetic simulator with a choice of scheme, whose effects follow no order of the schemes' names."""

import numpy as np
import pandas as pd
import torch

import emulators as em

SCHEMES = {"medlyn": 1.0, "ball_berry": 0.0, "leuning": -2.0, "jarvis": 3.0}


def scheme_output(table):
    return np.sin(3 * table["a"]) + table["scheme"].map(SCHEMES).astype(float)


def scheme_runs(count=60, seed=0):
    random = np.random.default_rng(seed)
    runs = pd.DataFrame({"a": random.random(count), "b": random.random(count)})
    runs.insert(1, "scheme", np.resize(list(SCHEMES), count))
    return runs.assign(y=scheme_output(runs))


def scheme_function(order):
    """An exact emulator of 4a plus the scheme's effect, with the schemes listed in this order."""
    effects = torch.tensor([SCHEMES[name] for name in order], dtype=torch.float64)
    space = {"a": (0, 1), "scheme": list(order), "b": (0, 1)}
    return em.from_function(lambda x: 4 * x[:, 0] + effects[x[:, 1].round().long()], space)

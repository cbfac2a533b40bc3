"""The prior and the synthetic simulator of twin experiments."""

import numpy as np
import pandas as pd
from scipy import stats

import emulators as em
from helpers.linear_gaussian import quietly

PRIOR = stats.truncnorm(-1.25, 1.25, 0.5, 0.4)
T = np.linspace(0, 1, 60)


def fitted(simulate, inputs, runs, seed, model="gp"):
    space = dict.fromkeys(inputs, (0, 1))
    design = em.latin_hypercube(space, runs, seed=seed)
    y = pd.DataFrame(simulate(design[list(inputs)].to_numpy()), design.index).add_prefix("y")
    return quietly(em.fit, em.read(pd.concat([design, y], axis=1), list(inputs), list(y), space), model)


def curves(x):
    a, b, c, d = x.T[..., None]
    return 2 * a + np.sin(6.28 * T + 2 * b) * (0.5 + c) + np.exp(-3 * T * d) * np.sin(5 * a * d)

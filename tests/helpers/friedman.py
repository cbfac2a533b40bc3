"""Friedman's test function, with inputs that do nothing."""

import numpy as np
import pandas as pd

import emulators as em


def friedman(seed, runs=380, inputs=38, noise=0.5):
    """Synthetic runs in which the first seven inputs are active."""
    random = np.random.default_rng(seed)
    x = random.random((runs, inputs))
    a, b, c, d, e, f, g = x.T[:7]
    y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + 4 * f * g + 2 * g
    return x, y + noise * random.normal(size=runs)


def ensemble(x, space=None, **outputs):
    return em.read(pd.DataFrame(x).add_prefix("p").assign(**outputs), "p*", list(outputs), space)

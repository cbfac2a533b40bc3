"""The standard synthetic ensemble, quick model settings, and where the project and its real data lie."""

import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

import emulators as em

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("EMULATORS_DATA", ROOT.parent / "shared" / "data")).resolve()


@contextmanager
def precision(backend, setting):
    before, backend.fp32_precision = backend.fp32_precision, setting
    try:
        yield
    finally:
        backend.fp32_precision = before


def make_runs(n=60, seed=0, noise=0.0):
    """A synthetic ensemble of three inputs on [0, 1] and two smooth outputs."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((n, 3)), columns=["a", "b", "c"])
    frame["y"] = np.sin(4 * frame.a) + frame.b**2 + noise * rng.normal(size=n)
    frame["z"] = np.exp(frame.b - frame.c) + frame.a * frame.c + noise * rng.normal(size=n)
    return frame


_NET, _FOREST = {"steps": 60, "width": 16, "depth": 2}, {"trees": 12}
QUICK = {
    "mlp": _NET,
    "deep_ensemble": _NET | {"members": 3},
    "random_forest": _FOREST,
    "xgboost": {"trees": 20, "learning_rate": 0.3},
    "auto": {"candidates": {"mlp": _NET, "random_forest": _FOREST}},
}
"""Settings for tests in which accuracy is not the point."""


def fit_runs(frame, model="gp", outputs=("y", "z"), space=None, inputs=("a", "b", "c"), **options):
    return em.fit(em.read(frame, list(inputs), list(outputs), space), model, **QUICK.get(model, {}) | options)


def cube(size):
    return em.Space({f"x{i}": (0, 1) for i in range(size)})


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Killed(BaseException):
    """Stands for a kill, which no handler of exceptions sees."""


def inside(n, seed=1):
    return pd.DataFrame(np.random.default_rng(seed).uniform(0.1, 0.9, (n, 3)), columns=["a", "b", "c"])

"""A synthetic land model with three PFTs in two biomes: `q10` is shared, and `sla` and `root` act on each PFT alone."""

import numpy as np
import xarray as xr

import emulators as em

SPACE = {"q10": (0, 1), "sla": (0, 1), "root": (0, 1)}
PFT, BIOME = np.array([7, 1, 13, 1, 7, 13]), np.array([1, 1, 1, 2, 2, 2])


def leaf_area(q10, sla, root):
    """(runs, cells), from arrays of that shape or (runs, 1)."""
    return 2 + BIOME * q10 + np.sin(sla * PFT**0.5) + 0.1 * PFT * root * q10


def make_pfts(n=40, seed=0, noise=0.0):
    """Tied runs: the field `lai`, and the scalars `oak` and `grass`, which are two of its cells."""
    random = np.random.default_rng(seed)
    x = random.random((3, n, 1))
    lai = leaf_area(*x) + noise * random.normal(size=(n, len(PFT)))
    variables = {name: ("member", column[:, 0]) for name, column in zip(SPACE, x, strict=True)}
    variables |= {"lai": (("member", "cell"), lai), "oak": ("member", lai[:, 0]), "grass": ("member", lai[:, 2])}
    return xr.Dataset(variables, {"cell": np.arange(len(PFT)), "pft": ("cell", PFT), "biome": ("cell", BIOME)})


def fit_pfts(runs, outputs=("lai",), model="gp", **options):
    return em.fit(em.read(runs, list(SPACE), list(outputs), SPACE), model, **options)

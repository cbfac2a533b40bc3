"""First designs: points that fill a parameter space before anything is known about the simulator."""

import math

import numpy as np
import pandas as pd

from emulators.data.space import Space, SpaceLike, as_space
from emulators.data.table import Floats
from emulators.design.hypercubes import maximin_ranks
from emulators.design.lattices import good_lattice_points
from emulators.design.sampling import latin_hypercube, placed
from emulators.errors import EmulatorError, check_choice, check_count, listing

MOST_RUNS = {"maximin": 5_000, "sobol": 2**20, "lattice": 20_000, "latin_hypercube": 2**20}


def design(
    space: SpaceLike, n: int, method: str = "maximin", seed: int = 0, *, default_run: bool = False
) -> pd.DataFrame:
    """`n` points in the parameters' own units, spread evenly on each one's scale.

    Args:
        method: `maximin`, a Latin hypercube whose points lie far apart; `sobol`, the start of a scrambled Sobol
            sequence; `lattice`, good lattice points, which need no seed; or `latin_hypercube`, a random one.
        default_run: Put one more row first, with every parameter at its default.
    """
    space = as_space(space)
    check_choice("design method", method, MOST_RUNS)
    n = check_count(f"n for a {method} design", n, 1, MOST_RUNS[method])
    seed = check_count("seed", seed, 0)
    if default_run and (lacking := [one.name for one in space if one.default is None]):
        raise EmulatorError(f"The default run needs a default for {listing(lacking)}.")
    if method == "latin_hypercube":
        table = latin_hypercube(space, n, seed)
    else:
        unit = np.full((n, len(space)), 0.5)
        if free := space.free:
            unit[:, np.isin(space.names, free)] = _in_unit_cube(space.select(free), n, method, seed)
        table = placed(space, unit)
    return pd.DataFrame(np.vstack([space.defaults, table]), columns=space.names) if default_run else table


make_design = design
"""Its public name, since `emulators.design` is this package."""


def _in_unit_cube(space: Space, n: int, method: str, seed: int) -> Floats:
    if method == "lattice":
        return good_lattice_points(n, len(space))
    if method == "sobol":
        from scipy.stats import qmc

        return qmc.Sobol(len(space), rng=seed).random_base2(math.ceil(math.log2(n)))[:n]
    # Runs that set a switch alike are no farther apart for lying in different strata of it.
    steps = np.array([min(n, one.upper - one.lower + 1) if one.scale == "switch" else n for one in space])
    levels = np.floor((np.floor((np.arange(n)[:, None] + 0.5) * steps / n) + 0.5) * n / steps)
    return (maximin_ranks(levels, np.random.default_rng(seed)) + 0.5) / n

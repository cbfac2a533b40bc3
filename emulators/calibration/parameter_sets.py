"""Prior and posterior ensembles of parameter sets, from a calibration or a history match."""

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.categories import HELD_CATEGORIES, recorded_categories, with_words
from emulators.data.space import Parameter, Space, recorded_space
from emulators.design.space_filling import latin_hypercube
from emulators.errors import DataError, check_choice, check_count

STAGES = ("prior", "constrained")


def parameter_sets(result: xr.Dataset, n: int = 100, *, stage: str = "constrained", seed: int = 0) -> pd.DataFrame:
    """An ensemble of parameter sets to run, as `write_runs` and `predict` take it.

    Args:
        result: Of `calibrate` or `mcmc`; or of `history_match` or `sample_nroy`, whose prior is their space.
        n: How many sets.
        stage: `constrained` (or `posterior`), for draws of the posterior or of NROY; or `prior`.
        seed: For the choice.

    Returns:
        A DataFrame of `n` rows, with a column for each parameter in its own units. Held ones keep their values.

    Raises:
        DataError: If `result` is of another kind, or holds fewer than `n` sets.
        EmulatorError: If `stage` is unknown, or `n` is not from 1 to 1,000,000.

    Example:
        >>> line = em.from_function(lambda x: x, {"a": (0, 1)})
        >>> result = em.calibrate(line, {"name": ["y"], "value": [0.3], "sd": [0.01]})
        >>> em.parameter_sets(result, 3)["a"].round(1).tolist()
        [0.3, 0.3, 0.3]
    """
    check_choice("stage", stage, (*STAGES, "posterior"))
    if len(sets := some_sets(result, stage, check_count("n", n, 1, 1_000_000), seed)) < n:
        cure = "sample_nroy finds more." if "points" in result else "Ask for fewer."
        raise DataError(f"That result holds {len(sets):,} parameter sets, not {n:,}. {cure}")
    return sets


def some_sets(result: xr.Dataset, stage: str, most: int, seed: int) -> pd.DataFrame:
    """Up to `most` sets, from all along the chains, in no order."""
    space, random = space_of(result), np.random.default_rng(check_count("seed", seed, 0))
    if "points" in result and stage == "prior":
        return latin_hypercube(space, most, seed=seed)
    key = "points" if "points" in result else "prior_samples" if stage == "prior" else "samples"
    x = result[key].transpose(..., "input").to_numpy().reshape(-1, result.sizes["input"])
    edges = np.unique(np.arange(most + 1) * len(x) // most)
    chosen = random.permutation(random.integers(edges[:-1], edges[1:]))
    sets = pd.DataFrame(x[chosen], columns=result["input"].to_numpy().tolist())
    return with_words(sets.assign(**{p.name: p.lower for p in space if p.name not in sets}), space.categories)


def space_of(result: xr.Dataset) -> Space:
    """The ranges that a result was drawn from. A parameter that was held has just its value."""
    if not (isinstance(result, xr.Dataset) and ("points" in result or "best" in result)):
        raise DataError(
            "Give a result of calibrate, mcmc, history_match or sample_nroy. xarray.load_dataset opens a stored one."
        )
    if "points" not in result and "prior_samples" not in result:
        raise DataError("That calibration was stored without samples of its prior, so it must be repeated.")
    held = result["held_value"].to_series().items() if "held_value" in result else ()
    drawn = recorded_space(result)
    categories = recorded_categories(result, HELD_CATEGORIES)
    kinds = {name: {"scale": "switch", "categories": own} for name, own in categories.items()}
    fixed = (Parameter(str(name), value, value, **kinds.get(str(name), {})) for name, value in held)  # type: ignore[arg-type]
    return Space([*drawn, *fixed], drawn.constraints)

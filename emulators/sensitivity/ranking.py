"""The inputs ranked by several methods side by side, as in Table 3 of McNeall et al."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from emulators.errors import EmulatorError, check_count

MEASURES = {
    "one_at_a_time": ("variance", 1),
    "fast": ("total", 1),
    "sobol": ("total", 1),
    "morris": ("mu_star", 2),
    "filtering": ("ks", 2),
    "nroy": ("first", 1),
    "shapley_effects": ("effect", 1),
}
"""What each method ranks by, and the power that makes it grow as a variance does."""
SMALL, NEGLIGIBLE = 0.1, 0.001
SIGNIFICANT = 0.001


def rank_inputs(results: Iterable[xr.Dataset] | Mapping[str, xr.Dataset], top: int = 10) -> xr.Dataset:
    """Rank the inputs by several sensitivity analyses side by side.

    Each output's measures are scaled to run from 0 to 1, and their mean over the outputs is an input's `score`.

    Args:
        results: Of `one_at_a_time`, `fast`, `sobol` without groups, `morris`, `monte_carlo_filter`,
            `nroy_sensitivity` or `shapley_effects`. A mapping names the analyses, as two results of one method need.
        top: How many of each analysis's leading inputs are active unless they are negligible.

    Returns:
        A Dataset with `score` and `rank` over (input, analysis), the most important input first. Over `input` are
        `best_rank`; `largest`, its greatest effect on any output by any method, as a share of the variance due to that
        output's leading input; and `inactive`. That marks an input outside every method's `top` whose `largest` is
        under 0.1, and any whose `largest` is under 0.001.

    Raises:
        EmulatorError: If a result is of another kind, their inputs differ, or two unnamed ones share a method.

    Example:
        >>> model = em.from_function(lambda x: x[:, 0] + 2 * x[:, 1], {"a": (0, 1), "b": (0, 1)})
        >>> em.rank_inputs([em.sobol(model), em.morris(model)])["best_rank"].to_series().to_dict()
        {'b': 1, 'a': 2}
    """
    top, named = check_count("top", top, 1), _named(results)
    inputs = next(iter(named.values()))["input"].to_numpy()
    scores, largest = {}, np.zeros(len(inputs))
    for name, result in named.items():
        if set(result["input"].to_numpy()) != set(inputs):
            raise EmulatorError(f"The results to rank must have the same inputs, and those of {name!r} differ.")
        result = result.sel(input=inputs)
        measure, power = MEASURES[result.attrs["method"]]
        values = result[measure].fillna(0).clip(min=0)
        if (spread := values.max("input") - values.min("input")).any():
            scores[name] = ((values - values.min("input")) / spread.where(spread > 0)).mean("output").to_numpy()
        elif result[measure].notnull().any():
            scores[name] = np.zeros(len(inputs))
        sizes = (values / values.max("input").where(values.any("input"))).where(_beyond_noise(result), 0) ** power
        largest = np.fmax(largest, sizes.max("output").to_numpy())
    if not scores:
        raise EmulatorError("There is nothing to rank by: every measure in the results is NaN.")
    score = pd.DataFrame(scores, inputs)
    rank = score.round(12).rank(ascending=False, method="min").astype(int)
    best = rank.min(axis=1).to_numpy()
    table = xr.Dataset(
        {
            "score": (("input", "analysis"), score.to_numpy()),
            "rank": (("input", "analysis"), rank.to_numpy()),
            "best_rank": ("input", best),
            "largest": ("input", largest),
            "inactive": ("input", largest < np.where(best > top, SMALL, NEGLIGIBLE)),
        },
        {"input": inputs, "analysis": list(scores)},
        {"section": "sensitivity", "method": "ranks", "top": top},
    )
    return table.isel(input=np.lexsort([inputs, rank.mean(axis=1), best]))


def _named(results: Iterable[xr.Dataset] | Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    results = [results] if isinstance(results, xr.Dataset) else results
    listed = list(results.values() if isinstance(results, Mapping) else results) if np.iterable(results) else []
    methods = [result.attrs.get("method") if isinstance(result, xr.Dataset) else None for result in listed]
    if not listed or set(methods) - set(MEASURES) or any({"output", "input"} - set(result.dims) for result in listed):
        raise EmulatorError(
            "rank_inputs takes a list of whole results of one_at_a_time, fast, sobol without groups, morris, "
            "monte_carlo_filter, nroy_sensitivity or shapley_effects."
        )
    names = list(map(str, results if isinstance(results, Mapping) else methods))
    if len(set(names)) < len(names):
        raise EmulatorError("Two results are of the same method. Name them, as in {'modern': this, 'anomaly': that}.")
    return dict(zip(names, listed, strict=True))


def _beyond_noise(result: xr.Dataset) -> xr.DataArray | bool:
    """Three of the methods give an input with no effect a small measure by chance."""
    if result.attrs["method"] == "filtering":
        return result["p_value"] < SIGNIFICANT
    if result.attrs["method"] == "nroy":
        return result["first"] > 3 * (result["first_high"] - result["first"])
    return result["effect_low"] > 0 if "effect" in result else True

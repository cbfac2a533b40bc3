"""The `sensitivity` and `shapley` keys of `train` and `evaluate`: which methods to run, and their tables."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from emulators.data.ensemble import Ensemble
from emulators.data.names import select
from emulators.data.observations import Observations
from emulators.data.space import as_space
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, EmulatorWarning, check_choice, check_count, counted, warn
from emulators.history_matching.candidates import PILOT_ROWS
from emulators.history_matching.rule import Region, RuleOptions
from emulators.sensitivity.fast import curve_points, fast
from emulators.sensitivity.groups import partition
from emulators.sensitivity.morris import morris, one_at_a_time
from emulators.sensitivity.ranking import MEASURES, rank_inputs
from emulators.sensitivity.regional import FEWEST_FILTERED, FEWEST_POINTS, monte_carlo_filter, nroy_sensitivity
from emulators.sensitivity.shapley import MOST_BACKGROUND, check_settings, shapley
from emulators.sensitivity.sobol import FEWEST, MOST, players, sobol
from emulators.workflows.config import SensitivityKeys, ShapleyKeys, StudyKeys, as_text, as_texts, overridden

ROWS = 500
"""As many as Natel et al. explain."""


def wants_shapley(keys: ShapleyKeys) -> bool:
    """Whether there are rows to explain."""
    settings = [f"shapley.{name}" for name, value in vars(keys).items() if value is not None]
    if keys.rows is None and keys.groups is None and (key := overridden(*settings)):
        raise EmulatorError(f"{key} does nothing by itself. Add shapley.rows={ROWS}, or give shapley.groups.")
    return keys.groups is not None if keys.rows is None else keys.rows != 0


def check_shapley(keys: ShapleyKeys, data: Ensemble) -> None:
    """Refuse before a long fit what would be refused after it."""
    if wants_shapley(keys):
        _count(keys)
        if isinstance(keys.background, Real):
            check_count("shapley.background", keys.background, 1, MOST_BACKGROUND)
        check_settings(keys.method, keys.exact_up_to, keys.permutations)
        select(as_text(keys.outputs) or [], data.outputs, "output")
        if keys.groups not in (None, "correlated"):
            partition(as_text(keys.groups), data.inputs)


def explain(study: StudyKeys, emulator: Emulator, test: Ensemble | None) -> xr.DataArray:
    """At a table's rows, or at a sample of the test rows, or else of the training rows."""
    options: dict[str, Any] = {**_options(study.shapley), "seed": study.seed}
    if not (count := _count(study.shapley)):
        return shapley(emulator, study.shapley.rows, **options)
    pool = emulator.training_data() if test is None else test
    chosen = np.random.default_rng(study.seed).choice(len(pool), min(count, len(pool)), replace=False)
    with warnings.catch_warnings():
        if not isinstance(study.shapley.background, str):
            # Test rows outside the training range were counted when they were scored.
            warnings.filterwarnings("ignore", "The emulator extrapolates")
        return shapley(emulator, pool.take(np.sort(chosen)), **options)


def _count(keys: ShapleyKeys) -> int:
    """0 if the rows are a table."""
    if isinstance(keys.rows, str):
        return 0
    return check_count("shapley.rows", ROWS if keys.rows is None else keys.rows, 1)


def _options(keys: ShapleyKeys) -> dict[str, Any]:
    options = {key: value for key, value in asdict(keys).items() if key != "rows"}
    return options | {key: as_text(options[key]) for key in ("groups", "outputs")}


METHODS = tuple(MEASURES)
RESULTS = tuple(f"sensitivity_{name}" for name in (*METHODS, "sobol_groups", "ranks"))
TABLES = tuple(f"{stem}.csv" for stem in (*RESULTS, "sensitivity_curves", "sensitivity_pairs"))


def check(keys: SensitivityKeys, data: Ensemble) -> None:
    """Refuse before a long fit what would be refused after it."""
    methods = _methods(keys)
    if "sobol" not in methods and (keys.groups is not None or keys.second_order):
        warn("sensitivity.groups and sensitivity.second_order do nothing without sobol among sensitivity.methods.")
    if not methods:
        return
    select(as_text(keys.outputs) or [], data.outputs, "output")
    if keys.samples is not None:
        check_count("sensitivity.samples", keys.samples, FEWEST, MOST)
    check_count("sensitivity.filter_samples", keys.filter_samples, FEWEST_FILTERED)
    check_count("sensitivity.nroy_samples", keys.nroy_samples, FEWEST_POINTS)
    check_count("sensitivity.top", keys.top, 1)
    players(as_text(keys.groups), data.space)
    if keys.space is not None:
        data.space.updated(as_space(keys.space))
    if "fast" in methods:
        curve_points(keys.fast_samples, len(data.inputs))


def check_targets(keys: SensitivityKeys, observations: Observations | None, limits: Observations | None) -> None:
    """`all` leaves out a method that lacks what it needs. One asked for by name is refused."""
    named = as_texts(keys.methods)
    if "filtering" in named and not (limits or observations):
        raise EmulatorError("Monte Carlo filtering needs limits=FILE or observations=FILE.")
    if "nroy" in named and not observations:
        raise EmulatorError("Sensitivity within the NROY region needs observations=FILE.")


@contextmanager
def _warning_once_of_range() -> Iterator[None]:
    """Every method would count its own rows outside the training range. The one that names most inputs will do."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", EmulatorWarning)
        yield
    ranged = [one for one in caught if str(one.message).startswith("The emulator extrapolates")]
    others = [one for one in caught if one not in ranged]
    longest = sorted(ranged, key=lambda one: len(str(one.message)))[-1:]
    for one in (*others, *longest):
        warnings.warn_explicit(one.message, one.category, one.filename, one.lineno)


@_warning_once_of_range()
def analyse(
    keys: SensitivityKeys,
    emulator: Emulator,
    observations: Observations | None,
    limits: Observations | None,
    match: xr.Dataset | None,
    seed: int,
    rule: RuleOptions = RuleOptions(),  # noqa: B008 - a tuple
) -> dict[str, xr.Dataset]:
    """The results, by the stems of their files. `match` is the history match of the `observations`, by `rule`."""
    check_targets(keys, observations, limits)
    methods = _methods(keys)
    found = {}
    where: dict[str, Any] = {"outputs": as_text(keys.outputs), "space": keys.space}
    limits = limits or observations
    if "one_at_a_time" in methods:
        found["one_at_a_time"] = one_at_a_time(emulator, **where)
    if "fast" in methods:
        found["fast"] = fast(emulator, keys.fast_samples, seed=seed, **where)
    if "sobol" in methods:
        indices = partial(sobol, emulator, keys.samples, second_order=keys.second_order, seed=seed, **where)
        found["sobol"] = indices()
        if keys.groups is not None:
            found["sobol_groups"] = indices(groups=as_text(keys.groups))
    if "morris" in methods:
        found["morris"] = morris(emulator, seed=seed, **where)
    if "filtering" in methods and limits and (not limits.fields or "filtering" in as_texts(keys.methods)):
        found["filtering"] = monte_carlo_filter(emulator, limits, keys.filter_samples, space=keys.space, seed=seed)
    if "nroy" in methods and match is not None:
        if (count := match.sizes["point"]) < FEWEST_POINTS:
            warn(
                f"Left out sensitivity within the NROY region: it has {counted(count, 'point')}, "
                f"and {FEWEST_POINTS} are needed."
            )
        else:
            uniform = match.attrs.get("candidates") == "uniform"
            inside = _plausible(emulator, observations, rule) if uniform and observations else None
            found["nroy"] = nroy_sensitivity(
                emulator, match, keys.nroy_samples, inside=inside, outputs=where["outputs"], seed=seed
            )
    if ranked := [one for name, one in found.items() if name in MEASURES and one[MEASURES[name][0]].notnull().any()]:
        found["ranks"] = rank_inputs(ranked, keys.top)
    return {f"sensitivity_{name}": result for name, result in found.items()}


def tables(results: Mapping[str, Any]) -> dict[str, pd.DataFrame]:
    """Of those results that `analyse` gave."""
    found = {}
    for stem in filter(results.__contains__, RESULTS):
        result = results[stem]
        if stem == "sensitivity_ranks":
            frame = result["rank"].to_pandas().join(result[["best_rank", "largest", "inactive"]].to_dataframe())
            found[f"{stem}.csv"] = frame.rename_axis(columns=None).reset_index()
            continue
        found[f"{stem}.csv"] = _long(result, "output", "input")
        if "step" in result.dims:
            found["sensitivity_curves.csv"] = _long(result, "output", "input", "step")
        if "other" in result.dims and stem == "sensitivity_sobol":
            found["sensitivity_pairs.csv"] = _long(result, "output", "input", "other").dropna(subset="second")
    return found


def _long(result: xr.Dataset, *dims: str) -> pd.DataFrame:
    names = [name for name, variable in result.data_vars.items() if variable.dims == dims]
    return result[names].to_dataframe(dims).reset_index()


def _methods(keys: SensitivityKeys) -> list[str]:
    named = as_texts(keys.methods)
    for name in named:
        check_choice("sensitivity method", name, ("all", *METHODS))
    return list(METHODS) if "all" in named else named


def _plausible(emulator: Emulator, observations: Observations, rule: RuleOptions) -> Callable[..., np.ndarray]:
    """The match's verdict on any rows."""
    region = Region.of(emulator, observations, rule)

    @torch.no_grad()
    def inside(rows: np.ndarray) -> np.ndarray:
        x = emulator.tensor(rows)
        return (region.judge(region.cutoff, None, x[:: len(x) // PILOT_ROWS + 1])(x) <= region.cutoff).cpu().numpy()

    return inside

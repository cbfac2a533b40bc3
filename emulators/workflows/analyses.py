"""The analyses that `train` and `evaluate` run on an emulator: which are asked for, their checks, and their tables."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr

from emulators.calibration.projection import project
from emulators.data.categories import category_coords, points_table, recorded_categories, words_at
from emulators.data.ensemble import Ensemble
from emulators.data.names import as_list, select
from emulators.data.observations import Observations
from emulators.data.reading import read
from emulators.data.selection import count_runs
from emulators.data.space import Space
from emulators.data.sums import WeightedSum, with_sums
from emulators.design.failure_analysis import analysed_runs, failure_analysis
from emulators.design.run_folders import member_names
from emulators.design.unit_cube import UniformSampler
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, EmulatorWarning, check_choice, check_count, counted, warn
from emulators.history_matching.candidates import MOST_CANDIDATES, PILOT_ROWS
from emulators.history_matching.conflicts import conflicts
from emulators.history_matching.failed_runs import failure_map
from emulators.history_matching.induced_constraints import (
    FEWEST_POINTS,
    POINTS,
    candidate_errors,
    induced_constraints,
    rank_observations,
)
from emulators.history_matching.match import history_match, within_limits
from emulators.history_matching.next_wave import MOST_RUNS, next_wave
from emulators.history_matching.nroy_sampling import sample_nroy
from emulators.history_matching.optical_depth import MOST_INPUTS, projections
from emulators.history_matching.rule import Region, RuleOptions
from emulators.report.calibration import band_table
from emulators.report.rollouts import lead_table
from emulators.report.shapley import importance
from emulators.report.validation import STRICTEST_FIRST
from emulators.sensitivity.analysis import refuse_dependent
from emulators.sensitivity.fast import curve_points, fast
from emulators.sensitivity.groups import partition
from emulators.sensitivity.morris import morris, one_at_a_time
from emulators.sensitivity.ranking import MEASURES, rank_inputs
from emulators.sensitivity.regional import (
    FEWEST_FILTERED,
    FEWEST_POINTS as FEWEST_NROY,
    monte_carlo_filter,
    nroy_sensitivity,
)
from emulators.sensitivity.shapley import MOST_BACKGROUND, check_settings, shapley
from emulators.sensitivity.shapley_effects import ROWS, shapley_effects
from emulators.sensitivity.sobol import FEWEST, MOST, players, sobol
from emulators.validation.budget_residuals import budget_residuals
from emulators.validation.grids import grid_scores
from emulators.validation.scores import CHANGE_SCORES, SCORES, confusion
from emulators.workflows.config import given, overridden, with_keys
from emulators.workflows.rollouts import ROLLOUTS, analysed, describe_rollout, refuse_rollout_keys, with_forcing
from emulators.workflows.sources import holds_grid
from emulators.workflows.study import FailuresKeys, LearnKeys, SensitivityKeys, ShapleyKeys, StudyKeys

CSV_POINTS = 10_000
SHAPLEY_ROWS = 500
"""As many as Natel et al. explain."""
INDEPENDENT_METHODS = ("one_at_a_time", "fast", "sobol", "morris")
SENSITIVITY_RESULTS = tuple(f"sensitivity_{name}" for name in (*MEASURES, "sobol_groups", "ranks"))
SENSITIVITY_TABLES = tuple(f"{stem}.csv" for stem in (*SENSITIVITY_RESULTS, "sensitivity_curves", "sensitivity_pairs"))
RESULTS = (
    *("leave_one_out", "held_back", "k_fold", "holdout", "grid_scores", "history_match", "conflicts", "within_limits"),
    *("failures", "next_wave", "stages", "confusion", "projections", "induced_constraints", "observation_ranking"),
    *("bands", "shapley", "budgets", *ROLLOUTS, *SENSITIVITY_RESULTS),
)
"""The stems of the NetCDF files."""
_ALONG = {
    "budgets.csv": ("budgets", "budget"),
    "ruled_out.csv": ("history_match", "observation"),
    "stages.csv": ("stages", "stage"),
    "induced_constraints.csv": ("induced_constraints", "output"),
    "observation_ranking.csv": ("observation_ranking", "candidate"),
}
"""The tables that hold all of a result's variables along one dimension."""
TABLES = (
    *("scores.csv", "checks.csv", "grid_scores.csv", "conflicts.csv", "nroy_sample.csv", "verdicts.csv", "shapley.csv"),
    *("failure_rules.csv", "failure_runs.csv", "next_wave.csv", "bands.csv", "rollout_scores.csv"),
    *(*_ALONG, *SENSITIVITY_TABLES),
)

Results = dict[str, Any]
"""Datasets, or an array of Shapley values, by the stems of their files."""
Tables = dict[str, pd.DataFrame]


class Constraints(NamedTuple):
    observations: Observations | None
    """To match."""
    limits: Observations | None
    """To test the mean against."""


def wants_analysis(study: StudyKeys) -> bool:
    asked = varies_inputs(study) or study.learn.stages
    return bool(asked) or _wants_failures(study.failures) or _wants_shapley(study.shapley)


def varies_inputs(study: StudyKeys) -> bool:
    """Whether an analysis explores the space of the inputs. With state, those are of a rollout."""
    return any((study.observations, study.limits, study.learn.projection, study.sensitivity.methods))


def read_targets(study: StudyKeys) -> Constraints:
    errors = given(vars(study.observed), study.observed)
    observations = None
    if study.observations:
        observations = Observations.read(study.observations, **errors)
    elif errors:
        raise EmulatorError(f"observed.{next(iter(errors))} needs a field to go with, as observations=FILE.")
    if study.observation_covariance is not None and not observations:
        raise EmulatorError("observation_covariance needs observations=FILE.")
    if study.limits:
        return Constraints(observations, Observations.read(study.limits))
    return Constraints(observations, observations if observations and observations.has_limits else None)


def check_analyses(
    study: StudyKeys, runs: Ensemble, sums: dict[str, WeightedSum], targets: Constraints, *, has_state: bool
) -> Results:
    """Refuse before a long fit what would be refused after it.

    Returns the analyses that need no emulator, since their conditions can only be checked by trying them.
    """
    data, results = with_sums(runs, sums, runs.layout), {}
    _check_shapley(study.shapley, data)
    if not has_state:
        refuse_rollout_keys(study.rollout, "is for an emulator with state")
        _check_learning(study.learn, data)
        check_sensitivity(study.sensitivity, data, targets)
    elif not varies_inputs(study):
        refuse_rollout_keys(study.rollout, "does nothing by itself. Add sensitivity.methods or observations")
    elif study.free.inputs:
        raise EmulatorError("The inputs of an emulator with state cannot be freed.")
    if isinstance(study.analysis.candidates, int):
        check_count("analysis.candidates", study.analysis.candidates, 1, MOST_CANDIDATES)
    if study.analysis.keep is not None:
        check_count("analysis.keep", study.analysis.keep, 0)
    if check_count("analysis.next_wave", study.analysis.next_wave, 0, MOST_RUNS) and not study.observations:
        raise EmulatorError("analysis.next_wave needs observations=FILE.")
    if given(vars(study.free), study.free):
        if not (study.free.inputs and study.free.by and study.observations):
            raise EmulatorError("Freeing inputs needs free.inputs, free.by and observations=FILE.")
        select(study.free.inputs, runs.inputs, "input")
    if study.learn.stages:
        if not isinstance(study.data.path, str):
            raise EmulatorError("learn.stages counts the rows of one table, which data.path must name.")
        results["stages"] = count_runs(study.data.path, study.learn.stages, targets.limits)
    if _wants_failures(study.failures):
        if not study.data.path or study.data.stream or holds_grid(study.data):
            raise EmulatorError("Failure analysis needs the table of runs, failed ones included, as data.path=FILE.")
        analyse_failures = with_keys(failure_analysis, study.data, study.failures)
        results["failures"] = analyse_failures(study.data.path, runs.inputs, runs.outputs, study.data.space or None)
    return results


def explored(study: StudyKeys, emulator: Emulator, targets: Constraints) -> tuple[Emulator, list[str]]:
    """The emulator whose inputs the analyses vary, and a note for the report if that is of a rollout."""
    if not (emulator.state and varies_inputs(study)):
        return emulator, []
    keys = with_forcing(study.rollout, study.data)
    whole = analysed(emulator, keys, [name for target in filter(None, targets) for name in target.names])
    _check_learning(study.learn, whole.typical_runs)
    check_sensitivity(study.sensitivity, whole.typical_runs, targets)
    return whole, [describe_rollout(keys, whole)]


def with_other_runs(study: StudyKeys, trained: Ensemble) -> Ensemble:
    """The training runs, with all the others that the `failures` keys look at, for a match to take account of."""
    if not _wants_failures(study.failures):
        return trained
    options = given(("key", "where", "collapsed", "keep_extremes", "periods", "first_run"), study.data, study.failures)
    with warnings.catch_warnings(action="ignore", category=EmulatorWarning):  # The failure analysis says it all.
        seen = read(study.data.path or [], trained.inputs, trained.outputs, **options)
    return trained.beside(seen)


def matches(study: StudyKeys, emulator: Emulator, targets: Constraints) -> Results:
    """The history match and the test of the mean against limits, which all the ranks share."""
    results = {}
    if targets.observations:
        results["history_match"] = with_keys(history_match, study, study.analysis)(emulator, targets.observations)
    if targets.limits:
        results["within_limits"] = with_keys(within_limits, study, study.analysis)(emulator, targets.limits)
    return results


def of_rows(study: StudyKeys, emulator: Emulator, test: Ensemble | None) -> Results:
    """The analyses of the emulator at its test or training rows."""
    results: Results = {}
    if test is not None and "cell" in test.labels:
        results["grid_scores"] = with_keys(grid_scores, study.analysis)(emulator, test)
    if emulator.budgets:
        results["budgets"] = budget_residuals(emulator, test)
    if _wants_shapley(study.shapley):
        if emulator.state:
            warn("The Shapley values explain single steps, at training rows. They do not explain a rollout.")
        results["shapley"] = _shapley(study, emulator, None if emulator.state else test)
    return results


def analyse(study: StudyKeys, emulator: Emulator, targets: Constraints, results: Results) -> Results:
    """`results`, which hold any `matches`, with all that follow from them."""
    match = results.get("history_match")
    if targets.observations and study.analysis.conflicts and match is not None and "conflicting" not in match:
        results["conflicts"] = conflicts(emulator, targets.observations, **study.rule)
    nroy = _enough_points(study, emulator, targets.observations, match)
    results |= _learning(study, emulator, targets, nroy)
    results |= sensitivity(study.sensitivity, emulator, targets, nroy, study.seed, RuleOptions.among(study.rule))
    if study.analysis.next_wave and targets.observations and not study.free.inputs:
        results |= _next_wave(study, emulator, targets.observations, results.get("failures"))
    return results


def result_tables(results: Results, checks: xr.Dataset) -> Tables:
    scores = {
        name: results[name][[key for key in SCORES | CHANGE_SCORES if key in results[name]]].to_dataframe()
        for name in STRICTEST_FIRST
        if name in results
    }
    tables = {"scores.csv": pd.concat(scores, names=["method"]).reset_index(), "checks.csv": checks.to_dataframe()}
    if leads := {name: lead_table(results[name], every=True) for name in ROLLOUTS if name in results}:
        tables["rollout_scores.csv"] = pd.concat(leads, names=["method"]).reset_index("method")
    if (grid := results.get("grid_scores")) is not None:
        frame = grid[[name for name in SCORES if name in grid]].to_dataframe(["output", "scenario", "biome", "period"])
        tables["grid_scores.csv"] = frame[frame["runs"] > 0].reset_index()
    if (match := results.get("history_match")) is not None:
        tables["nroy_sample.csv"] = points_table(match["points"][:CSV_POINTS])
        if "row" in match.coords:
            tables["verdicts.csv"] = _columns(match, "nroy", "likely_to_fail")
    if (found := results.get("conflicts", match)) is not None and "conflicting" in found:
        table = _columns(found, "compatible", "needed_discrepancy", "tension", "in_tension")
        tables["conflicts.csv"] = table.assign(conflicts=found["conflicting"].sum("conflict").to_numpy())
    if (values := results.get("shapley")) is not None:
        sizes = importance(values).assign_coords({name: values[name].variable for name in ("units", "inputs")})
        tables["shapley.csv"] = sizes.to_dataframe("mean_absolute_value", ["output", "group"]).reset_index()
    if (failures := results.get("failures")) is not None:
        tables["failure_rules.csv"] = _columns(failures, "covers", "explains", "adds")
        tables["failure_runs.csv"] = _columns(failures, "status", "in_rule", "held_out_probability")
    if "next_wave" in results:
        tables["next_wave.csv"] = points_table(results["next_wave"]["points"]).reset_index()
    if "bands" in results:
        tables["bands.csv"] = band_table(results["bands"])
    tables |= {file: _long(results[name], dim) for file, (name, dim) in _ALONG.items() if name in results}
    return tables | sensitivity_tables(results)


def sensitivity_tables(results: Results) -> Tables:
    found = {}
    for stem in filter(results.__contains__, SENSITIVITY_RESULTS):
        result = results[stem]
        if stem == "sensitivity_ranks":
            frame = result["rank"].to_pandas().join(result[["best_rank", "largest", "inactive"]].to_dataframe())
            found[f"{stem}.csv"] = frame.rename_axis(columns=None).reset_index()
            continue
        found[f"{stem}.csv"] = _long(result, "output", "input")
        if "step" in result.dims:
            found["sensitivity_curves.csv"] = _curves(result)
        if "other" in result.dims and stem == "sensitivity_sobol":
            found["sensitivity_pairs.csv"] = _long(result, "output", "input", "other").dropna(subset="second")
    return found


def _curves(result: xr.Dataset) -> pd.DataFrame:
    table = _long(result, "output", "input", "step")
    for name, own in recorded_categories(result).items():
        for key in ("value", "held"):
            table[key] = table[key].astype(object)
            table.loc[table["input"] == name, key] = words_at(own, table.loc[table["input"] == name, key])
    return table.drop(columns="categories", errors="ignore")


def _columns(result: xr.Dataset, *names: str) -> pd.DataFrame:
    return result[[name for name in names if name in result]].to_dataframe().reset_index()


def _long(result: xr.Dataset, *dims: str) -> pd.DataFrame:
    names = [name for name, variable in result.data_vars.items() if variable.dims == dims]
    return result[names].to_dataframe(dims).reset_index()


def _wants_failures(keys: FailuresKeys) -> bool:
    return keys.explain or keys.collapsed is not None or keys.where is not None


def _next_wave(
    study: StudyKeys, emulator: Emulator, observations: Observations, failures: xr.Dataset | None
) -> Results:
    options = study.rule
    if failures is not None:
        options |= {"failures": failures, "away_from": analysed_runs(failures, emulator.space)}
    try:
        design = next_wave(emulator, observations, study.analysis.next_wave, seed=study.seed, **options)
    except EmulatorError as error:  # The match and its report say why, and are worth keeping.
        warn(str(error))
        return {}
    avoided = bool((own := failure_map(emulator)) and own.failing())
    labels = {"member": member_names(len(design), "next"), "input": list(design)}
    labels |= category_coords(emulator.space.categories, list(design))
    attrs = {"section": "learned", "kind": "next_wave", "avoids_failures": int(failures is not None or avoided)}
    return {"next_wave": xr.Dataset({"points": (("member", "input"), emulator.space.matrix(design))}, labels, attrs)}


def _check_learning(keys: LearnKeys, data: Ensemble) -> None:
    scalars = [name for name in data.outputs if name not in data.fields]
    check_count("learn.projected", keys.projected, 0, 5_000_000)
    if (count := len(select(keys.inputs or [], data.inputs, "input"))) > MOST_INPUTS:
        raise EmulatorError(f"learn.inputs names {count} inputs. Choose at most {MOST_INPUTS} to project on.")
    if not isinstance(keys.bands, bool):
        select(keys.bands or [], data.outputs, "output")
    if keys.projection is not None:
        check_choice("scalar output", keys.projection, scalars)
        candidate_errors(keys.candidates, scalars, keys.projection)
    elif keys.candidates is not None:
        raise EmulatorError("learn.candidates needs an output to narrow, as learn.projection=NAME.")


def _enough_points(
    study: StudyKeys, emulator: Emulator, observations: Observations | None, match: xr.Dataset | None
) -> xr.Dataset | None:
    """The match; or, if an analysis that was asked for needs more NROY points than it found, a sample of them."""
    asked = study.learn.projection or study.sensitivity.methods
    from_table = not isinstance(study.analysis.candidates, int)
    if not (asked and observations and match) or match.sizes["point"] >= POINTS or from_table:
        return match
    return sample_nroy(emulator, observations, POINTS, seed=study.seed, **study.rule)


def _learning(study: StudyKeys, emulator: Emulator, targets: Constraints, nroy: xr.Dataset | None) -> Results:
    """What the `learn` keys ask for: what the study has taught, beyond the match itself."""
    observations, limits = targets
    keys, analysis = study.learn, study.analysis
    results = {}
    enough = nroy is not None and nroy.sizes["point"] >= FEWEST_POINTS
    if limits and emulator.validation:
        results["confusion"] = confusion(emulator, limits)
    if observations and keys.projected and isinstance(analysis.candidates, int):
        count = max(1000, min(keys.projected, analysis.candidates))
        results["projections"] = projections(
            emulator, observations, keys.inputs, candidates=count, seed=study.seed, **study.rule
        )
    if observations and enough and len(emulator.outputs) > len(emulator.fields):
        results["induced_constraints"] = induced_constraints(emulator, limits or observations, nroy, seed=study.seed)
    if observations and enough and keys.bands:
        outputs, covariance = None if keys.bands is True else keys.bands, study.observation_covariance
        try:
            results["bands"] = project(
                emulator, observations, outputs, result=nroy, observation_covariance=covariance, seed=study.seed
            )
        except EmulatorError as error:  # A match takes exact observations, which have no likelihood.
            warn(f"No projection was made. {error}")
    if keys.projection is not None and (enough or nroy is None):
        results["observation_ranking"] = rank_observations(
            emulator, keys.projection, nroy, keys.candidates, seed=study.seed
        )
    elif keys.projection is not None:
        warn(f"Observations were not ranked, as that needs {FEWEST_POINTS} NROY points.")
    return results


def check_sensitivity(keys: SensitivityKeys, data: Ensemble, targets: Constraints) -> None:
    """`all` leaves out a method that lacks what it needs. One asked for by name is refused."""
    methods = _methods(keys, data.space)
    if "sobol" not in methods and (keys.groups is not None or keys.second_order):
        warn("sensitivity.groups and sensitivity.second_order do nothing without sobol among sensitivity.methods.")
    if not methods:
        return
    select(keys.outputs or [], data.outputs, "output")
    if keys.samples is not None:
        check_count("sensitivity.samples", keys.samples, FEWEST, MOST)
    check_count("sensitivity.filter_samples", keys.filter_samples, FEWEST_FILTERED)
    check_count("sensitivity.nroy_samples", keys.nroy_samples, FEWEST_NROY)
    check_count("sensitivity.top", keys.top, 1)
    players(keys.groups, data.space)  # type: ignore[arg-type]  # It refuses any other text.
    if "fast" in methods:
        curve_points(keys.fast_samples, len(data.inputs))
    if "filtering" in as_list(keys.methods) and not any(targets):
        raise EmulatorError("Monte Carlo filtering needs limits=FILE or observations=FILE.")
    if "nroy" in as_list(keys.methods) and not targets.observations:
        raise EmulatorError("Sensitivity within the NROY region needs observations=FILE.")


@contextmanager
def _warning_once_of_range() -> Iterator[None]:
    """Every method would count its own rows outside the training range. The one that names most inputs will do."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", EmulatorWarning)
        yield
    ranged = [warning for warning in caught if str(warning.message).startswith("The emulator extrapolates")]
    others = [warning for warning in caught if warning not in ranged]
    longest = sorted(ranged, key=lambda warning: len(str(warning.message)))[-1:]
    for warning in (*others, *longest):
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


@_warning_once_of_range()
def sensitivity(
    keys: SensitivityKeys,
    emulator: Emulator,
    targets: Constraints,
    match: xr.Dataset | None,
    seed: int,
    rule: RuleOptions,
) -> Results:
    """Each sensitivity method that is asked for. `match` is the history match of the observations, by `rule`."""
    methods = _methods(keys, emulator.space)
    if "sobol" in as_list(keys.methods) and "sobol" not in methods:
        warn("Sobol indices need inputs that no constraint ties together, so Shapley effects take their place.")
    found = {}
    where: dict[str, Any] = {"outputs": keys.outputs, "space": keys.space}
    observations, limits = targets.observations, targets.limits or targets.observations
    if "one_at_a_time" in methods:
        found["one_at_a_time"] = one_at_a_time(emulator, **where)
    if "fast" in methods:
        found["fast"] = fast(emulator, keys.fast_samples, seed=seed, **where)
    if "sobol" in methods:
        sobol_indices = partial(with_keys(sobol, keys), seed=seed)
        found["sobol"] = sobol_indices(emulator, keys.samples, groups=None)
        if keys.groups is not None:
            found["sobol_groups"] = sobol_indices(emulator, keys.samples)
    if "shapley_effects" in methods:
        sample = UniformSampler(_varied(keys, emulator.space), seed, emulator.device)
        rows = sample(torch.arange(max(keys.samples or 0, ROWS), device=emulator.device))
        found["shapley_effects"] = shapley_effects(emulator, rows, len(rows), outputs=keys.outputs, seed=seed)
    if "morris" in methods:
        found["morris"] = morris(emulator, seed=seed, **where)
    if "filtering" in methods and limits and (not limits.fields or "filtering" in as_list(keys.methods)):
        found["filtering"] = monte_carlo_filter(emulator, limits, keys.filter_samples, space=keys.space, seed=seed)
    if "nroy" in methods and match is not None:
        if (count := match.sizes["point"]) < FEWEST_NROY:
            warn(
                f"Left out sensitivity within the NROY region: it has {counted(count, 'point')}, "
                f"and {FEWEST_NROY} are needed."
            )
        else:
            inside = None
            if observations and match.attrs.get("candidates") == "uniform":
                inside = partial(_plausible, Region.of(emulator, observations, rule))
            found["nroy"] = nroy_sensitivity(
                emulator, match, keys.nroy_samples, inside=inside, outputs=keys.outputs, seed=seed
            )
    measured = {name: found[name][MEASURES[name][0]] for name in found if name in MEASURES}
    if ranked := [found[name] for name, measure in measured.items() if measure.notnull().any()]:
        found["ranks"] = rank_inputs(ranked, keys.top)
    return {f"sensitivity_{name}": result for name, result in found.items()}


def _varied(keys: SensitivityKeys, space: Space) -> Space:
    return space if keys.space is None else space.updated(keys.space)


def _methods(keys: SensitivityKeys, space: Space) -> list[str]:
    """Under constraints, Shapley effects replace Sobol indices, and in `all` whatever else needs independent inputs."""
    if not (named := as_list(keys.methods)):
        return []
    space = _varied(keys, space)
    named = ["shapley_effects" if name == "sobol" and space.dependent else name for name in named]
    for name in named:
        check_choice("sensitivity method", name, ("all", *MEASURES))
        if name in INDEPENDENT_METHODS:
            refuse_dependent(space, name)
    left_out = INDEPENDENT_METHODS if space.dependent else ("shapley_effects",)
    return [name for name in MEASURES if name in named or ("all" in named and name not in left_out)]


def _plausible(region: Region, rows: np.ndarray) -> np.ndarray:
    x = torch.tensor(rows, device=region.device)
    return region.contains(x, x[:: len(x) // PILOT_ROWS + 1]).cpu().numpy()


def _wants_shapley(keys: ShapleyKeys) -> bool:
    """Whether there are rows to explain."""
    settings = [f"shapley.{name}" for name, value in vars(keys).items() if value is not None]
    if keys.rows is None and keys.groups is None and (key := overridden(*settings)):
        raise EmulatorError(f"{key} does nothing by itself. Add shapley.rows={SHAPLEY_ROWS}, or give shapley.groups.")
    return keys.groups is not None if keys.rows is None else keys.rows != 0


def _check_shapley(keys: ShapleyKeys, data: Ensemble) -> None:
    if _wants_shapley(keys):
        _shapley_rows(keys)
        if isinstance(keys.background, int):
            check_count("shapley.background", keys.background, 1, MOST_BACKGROUND)
        check_settings(keys.method, keys.exact_up_to, keys.permutations)
        select(keys.outputs or [], data.outputs, "output")
        if keys.groups not in (None, "correlated"):
            partition(keys.groups, data.inputs)  # type: ignore[arg-type]  # It refuses any other text.


def _shapley(study: StudyKeys, emulator: Emulator, test: Ensemble | None) -> xr.DataArray:
    """At a table's rows, or at a sample of the test rows, or else of the training rows."""
    explain = partial(with_keys(shapley, study.shapley), emulator, seed=study.seed)
    if not (count := _shapley_rows(study.shapley)):
        return explain(study.shapley.rows)
    pool = emulator.training_data() if test is None else test
    chosen = np.random.default_rng(study.seed).choice(len(pool), min(count, len(pool)), replace=False)
    with warnings.catch_warnings():
        if not isinstance(study.shapley.background, str):
            # Test rows outside the training range were counted when they were scored.
            warnings.filterwarnings("ignore", "The emulator extrapolates")
        return explain(pool.take(np.sort(chosen)))


def _shapley_rows(keys: ShapleyKeys) -> int:
    """0 if the rows are a table."""
    if not isinstance(keys.rows, int | None):
        return 0
    return check_count("shapley.rows", SHAPLEY_ROWS if keys.rows is None else keys.rows, 1)

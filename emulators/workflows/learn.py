"""The `learn` keys: what the study has taught, beyond the match itself."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from emulators.calibration.projection import project
from emulators.data.ensemble import Ensemble
from emulators.data.names import select
from emulators.data.observations import Observations
from emulators.data.selection import count_runs
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_choice, check_count, warn
from emulators.history_matching.induced_constraints import (
    FEWEST_POINTS,
    POINTS,
    candidate_errors,
    induced_constraints,
    rank_observations,
)
from emulators.history_matching.nroy_sampling import sample_nroy
from emulators.history_matching.optical_depth import MOST_INPUTS, projections
from emulators.report.projection import band_table
from emulators.validation.scores import confusion
from emulators.workflows.config import LearnKeys, StudyKeys, as_text, as_texts

RESULTS = ("stages", "confusion", "projections", "induced_constraints", "bands", "observation_ranking")
_ALONG = {"stages": "stage", "induced_constraints": "output", "observation_ranking": "candidate"}
TABLES = tuple(f"{name}.csv" for name in (*_ALONG, "bands"))


def check(keys: LearnKeys, data: Ensemble) -> None:
    """Refuse before a long fit what would be refused after it."""
    scalars = [name for name in data.outputs if name not in data.fields]
    check_count("learn.projected", keys.projected, 0, 5_000_000)
    if (count := len(select(as_text(keys.inputs) or [], data.inputs, "input"))) > MOST_INPUTS:
        raise EmulatorError(f"learn.inputs names {count} inputs. Choose at most {MOST_INPUTS} to project on.")
    if not isinstance(keys.bands, bool):
        select(as_texts(keys.bands or []), data.outputs, "output")
    if keys.projection is not None:
        check_choice("scalar output", keys.projection, scalars)
        candidate_errors(keys.candidates, scalars, keys.projection)
    elif keys.candidates is not None:
        raise EmulatorError("learn.candidates needs an output to narrow, as learn.projection=NAME.")


def stages(study: StudyKeys, limits: Observations | None) -> dict[str, xr.Dataset]:
    if not study.learn.stages:
        return {}
    if not isinstance(study.data.path, str):
        raise EmulatorError("learn.stages counts the rows of one table, which data.path must name.")
    return {"stages": count_runs(study.data.path, study.learn.stages, limits)}


def enough_points(
    study: StudyKeys, emulator: Emulator, observations: Observations | None, match: xr.Dataset | None
) -> xr.Dataset | None:
    """The match; or, if an analysis that was asked for needs more NROY points than it found, a sample of them."""
    asked = study.learn.projection or study.sensitivity.methods
    from_table = isinstance(study.analysis.candidates, str)
    if not (asked and observations and match) or match.sizes["point"] >= POINTS or from_table:
        return match
    return sample_nroy(emulator, observations, POINTS, seed=study.seed, **study.rule)


def analyse(
    study: StudyKeys,
    emulator: Emulator,
    observations: Observations | None,
    limits: Observations | None,
    nroy: xr.Dataset | None,
) -> dict[str, xr.Dataset]:
    keys, analysis = study.learn, study.analysis
    results = {}
    enough = nroy is not None and nroy.sizes["point"] >= FEWEST_POINTS
    if limits:
        results["confusion"] = confusion(emulator, limits)
    if observations and keys.projected and not isinstance(analysis.candidates, str):
        count = max(1000, min(keys.projected, analysis.candidates))
        inputs = as_text(keys.inputs)
        results["projections"] = projections(
            emulator, observations, inputs, candidates=count, seed=study.seed, **study.rule
        )
    if observations and enough and len(emulator.outputs) > len(emulator.fields):
        results["induced_constraints"] = induced_constraints(emulator, limits or observations, nroy, seed=study.seed)
    if observations and enough and keys.bands:
        outputs, covariance = None if keys.bands is True else as_text(keys.bands), study.observation_covariance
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


def tables(results: Mapping[str, Any]) -> dict[str, pd.DataFrame]:
    frames = {"bands.csv": band_table(results["bands"])} if "bands" in results else {}
    for name in _ALONG.keys() & results.keys():
        result, dim = results[name], _ALONG[name]
        along = [key for key, variable in result.data_vars.items() if variable.dims == (dim,)]
        frames[f"{name}.csv"] = result[along].to_dataframe().reset_index()
    return frames

"""The `failures` keys and `analysis.next_wave`: where runs fail, and which to run next."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import pandas as pd
import xarray as xr

from emulators.data.ensemble import Ensemble
from emulators.data.observations import Observations
from emulators.data.reading import read
from emulators.design.failure_analysis import failure_analysis
from emulators.design.run_folders import member_names
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, EmulatorWarning, check_count, warn
from emulators.history_matching.candidates import MOST_CANDIDATES
from emulators.history_matching.failures import failure_map
from emulators.history_matching.nroy_sampling import MOST_RUNS, next_wave
from emulators.workflows.config import FailuresKeys, StudyKeys, as_text
from emulators.workflows.sources import is_grid

RESULTS = ("failures", "next_wave")
TABLES = ("failure_rules.csv", "failure_runs.csv", "next_wave.csv")


def wanted(keys: FailuresKeys) -> bool:
    return keys.explain or keys.collapsed is not None or keys.where is not None


def check(study: StudyKeys) -> None:
    if isinstance(study.analysis.candidates, Real):
        check_count("analysis.candidates", study.analysis.candidates, 1, MOST_CANDIDATES)
    if study.analysis.keep is not None:
        check_count("analysis.keep", study.analysis.keep, 0)
    if check_count("analysis.next_wave", study.analysis.next_wave, 0, MOST_RUNS) and not study.observations:
        raise EmulatorError("analysis.next_wave needs observations=FILE.")
    if wanted(study.failures) and (not study.data.path or study.data.stream or is_grid(study.data)):
        raise EmulatorError("Failure analysis needs the table of runs, failed ones included, as data.path=FILE.")


def failures(study: StudyKeys, trained: Ensemble) -> dict[str, xr.Dataset]:
    if not wanted(study.failures):
        return {}
    data, keys = study.data, study.failures
    options: dict[str, Any] = {key: getattr(data, key) for key in ("key", "keep_extremes", "periods")}
    options |= {"collapsed": keys.collapsed, "where": data.where if keys.where is None else keys.where}
    space = data.space or None
    found = failure_analysis(as_text(data.path), trained.inputs, trained.outputs, space, **options)
    return {"failures": found}


def with_other_runs(study: StudyKeys, trained: Ensemble) -> Ensemble:
    """The training runs, with all the others that the `failures` keys look at, for a match to take account of."""
    keys = study.failures
    if not wanted(keys):
        return trained
    where, data = study.data.where if keys.where is None else keys.where, study.data
    options: dict[str, Any] = {key: getattr(data, key) for key in ("key", "keep_extremes", "periods")}
    with warnings.catch_warnings(action="ignore", category=EmulatorWarning):  # The failure analysis says it all.
        seen = read(
            as_text(data.path), trained.inputs, trained.outputs, where=where, collapsed=keys.collapsed, **options
        )
    return trained.beside(seen)


def propose(
    study: StudyKeys, emulator: Emulator, observations: Observations | None, results: Mapping[str, Any]
) -> dict[str, xr.Dataset]:
    analysis = study.analysis
    if not (analysis.next_wave and observations):
        return {}
    options: dict[str, Any] = study.rule
    if (found := results.get("failures")) is not None:
        options |= {"failures": found, "away_from": found["points"].to_pandas()}
    try:
        design = next_wave(emulator, observations, analysis.next_wave, seed=study.seed, **options)
    except EmulatorError as error:  # The match and its report say why, and are worth keeping.
        warn(str(error))
        return {}
    avoided = bool((own := failure_map(emulator)) and own.failing())
    labels = {"member": member_names(len(design), "next"), "input": list(design)}
    attrs = {"section": "learned", "kind": "next_wave", "avoids_failures": int(found is not None or avoided)}
    return {"next_wave": xr.Dataset({"points": (("member", "input"), design.to_numpy())}, labels, attrs)}


def tables(results: Mapping[str, Any]) -> dict[str, pd.DataFrame]:
    frames = {}
    if (found := results.get("failures")) is not None:
        frames["failure_rules.csv"] = found[["covers", "explains", "adds"]].to_dataframe().reset_index()
        frames["failure_runs.csv"] = found[["status", "in_rule", "held_out_probability"]].to_dataframe().reset_index()
    if (design := results.get("next_wave")) is not None:
        frames["next_wave.csv"] = design["points"].to_pandas().reset_index()
    return frames

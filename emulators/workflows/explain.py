"""The `shapley` keys: which rows to explain, and how."""

import warnings
from dataclasses import asdict
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from emulators.data.ensemble import Ensemble
from emulators.data.names import select
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_count
from emulators.sensitivity.groups import partition
from emulators.sensitivity.shapley import MOST_BACKGROUND, check_settings, shapley
from emulators.workflows.config import Shapley, Study, overridden
from emulators.workflows.values import as_text

ROWS = 500
"""As many as Natel et al. explain."""


def wanted(keys: Shapley) -> bool:
    """Whether there are rows to explain."""
    settings = [f"shapley.{name}" for name, value in vars(keys).items() if value is not None]
    if keys.rows is None and keys.groups is None and (key := overridden(*settings)):
        raise EmulatorError(f"{key} does nothing by itself. Add shapley.rows={ROWS}, or give shapley.groups.")
    return keys.groups is not None if keys.rows is None else keys.rows != 0


def check(keys: Shapley, data: Ensemble) -> None:
    """Refuse before a long fit what would be refused after it."""
    if wanted(keys):
        _count(keys)
        if isinstance(keys.background, Real):
            check_count("shapley.background", keys.background, 1, MOST_BACKGROUND)
        check_settings(keys.method, keys.exact_up_to, keys.permutations)
        select(as_text(keys.outputs) or [], data.outputs, "output")
        if keys.groups not in (None, "correlated"):
            partition(as_text(keys.groups), data.inputs)


def explain(study: Study, emulator: Emulator, test: Ensemble | None) -> xr.DataArray:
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


def _count(keys: Shapley) -> int:
    """0 if the rows are a table."""
    if isinstance(keys.rows, str):
        return 0
    return check_count("shapley.rows", ROWS if keys.rows is None else keys.rows, 1)


def _options(keys: Shapley) -> dict[str, Any]:
    options = {key: value for key, value in asdict(keys).items() if key != "rows"}
    return options | {key: as_text(options[key]) for key in ("groups", "outputs")}

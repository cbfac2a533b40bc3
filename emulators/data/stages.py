"""How many runs are left after each of a study's filters."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from emulators.data.conditions import rows_meeting, words_in
from emulators.data.observations import Observations, Observed, as_observations
from emulators.data.sources import read_table
from emulators.data.table import Source
from emulators.errors import DataError


def count_runs(source: Source, stages: Mapping[str, str], limits: Observations | Observed | None = None) -> xr.Dataset:
    """Count the rows of a table, failed runs included, that meet each condition.

    Args:
        source: A path, DataFrame or Dataset.
        stages: A condition for each stage, by name. One that starts with `and` narrows the stage before it.
        limits: If given, each stage's runs whose outputs are within all these limits are counted too.
    """
    if not isinstance(stages, Mapping) or not stages or not all(isinstance(one, str) for one in stages.values()):
        raise DataError("Give the stages as conditions by name, such as {first: wave == 0, alive: and npp > 1}.")
    table = read_table(source, [word for condition in stages.values() for word in words_in(condition)])
    chosen, before = [], np.ones(len(table.frame), dtype=bool)
    for condition in map(str.strip, stages.values()):
        narrows = condition.startswith("and ")
        before = rows_meeting(table, condition.removeprefix("and "), or_none=True) & (before if narrows else True)
        chosen.append(before)
    counts = {"runs": ("stage", np.sum(chosen, axis=1))}
    if limits is not None:
        limits = as_observations(limits)
        counts["within_limits"] = ("stage", np.sum(chosen & limits.within(table.matrix(limits.names)), axis=1))
    coords = {"stage": list(map(str, stages)), "condition": ("stage", list(stages.values()))}
    return xr.Dataset(counts, coords, {"section": "learned", "kind": "stages"})

"""Telling the kinds of result dataset apart."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import xarray as xr

from emulators.errors import EmulatorError

_STRICTEST_FIRST = ("holdout", "k_fold", "leave_one_out", "held_back")


@dataclass
class Results:
    validations: list[xr.Dataset] = field(default_factory=list)
    """The strictest comes first."""
    match: xr.Dataset | None = None
    limits: xr.Dataset | None = None
    checks: xr.Dataset | None = None

    @classmethod
    def of(cls, datasets: Iterable[xr.Dataset]) -> "Results":
        results = cls()
        for dataset in datasets:
            names = dataset.variables if isinstance(dataset, xr.Dataset) else ()
            kind = next(
                (
                    kind
                    for name, kind in {"nroy": "match", "within": "limits", "reason": "checks"}.items()
                    if name in names
                ),
                None,
            )
            if "pmae" in names and "output" in dataset.dims:
                results.validations.append(dataset)
            elif kind and getattr(results, kind) is None:
                setattr(results, kind, dataset)
            else:
                raise EmulatorError(
                    "A report takes whole validation results, and at most one each of the results of history_match, "
                    "within_limits and Ensemble.checks."
                )
        results.validations.sort(key=lambda result: _STRICTEST_FIRST.index(result.attrs["method"]))
        return results

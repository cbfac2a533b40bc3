"""Telling the kinds of result dataset apart."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import xarray as xr

from emulators.errors import EmulatorError

STRICTEST_FIRST = ("holdout", "k_fold", "held_back", "leave_one_out")
_MARKS = {"nroy": "match", "within": "limits", "reason": "checks", "base_value": "shapley", "map_bias": "grids"}
"""A variable or coordinate that only one kind of result has."""
SECTIONS = (
    "failures",
    "waves",
    "conflicts",
    "learned",
    "sensitivity",
    "importance",
    "screening",
    "optimisation",
    "posterior",
    "projection",
    "constraint",
)
"""A result may name one as `attrs["section"]`. Each has a module with `sentences`, and a template."""


@dataclass
class Results:
    validations: list[xr.Dataset] = field(default_factory=list)
    """The strictest comes first."""
    match: xr.Dataset | None = None
    limits: xr.Dataset | None = None
    checks: xr.Dataset | None = None
    grids: xr.Dataset | None = None
    shapley: xr.DataArray | None = None
    sections: dict[str, list[xr.Dataset]] = field(default_factory=dict)

    @classmethod
    def of(cls, datasets: Iterable[xr.Dataset | xr.DataArray]) -> "Results":
        results = cls()
        for number, dataset in enumerate(datasets, 1):
            whole = isinstance(dataset, xr.DataArray) and set(dataset.dims) == {"row", "group", "output"}
            names = dataset.variables if isinstance(dataset, xr.Dataset) else dataset.coords if whole else ()
            kind = next((kind for name, kind in _MARKS.items() if name in names), None)
            if isinstance(dataset, xr.Dataset) and dataset.attrs.get("section") in SECTIONS:
                results.sections.setdefault(dataset.attrs["section"], []).append(dataset)
            elif isinstance(dataset, xr.Dataset) and "pmae" in names and "output" in dataset.dims:
                results.validations.append(dataset)
            elif kind and getattr(results, kind) is None and whole == (kind == "shapley"):
                setattr(results, kind, dataset)
            else:
                raise EmulatorError(
                    f"A report takes whole results of analyses, and result {number} cannot be drawn. Only validation, "
                    "sensitivity and what was learned may come more than once. Bare points have no section."
                )
        if results.match is not None and "conflicting" in results.match:  # An empty match has looked for its own.
            results.sections.setdefault("conflicts", [results.match])
        results.validations.sort(key=lambda result: STRICTEST_FIRST.index(result.attrs["method"]))
        return results

"""Simulator runs: inputs, outputs, and what the checks found."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from emulators.data.space import Space
from emulators.data.table import Floats
from emulators.errors import DataError, counted, listing, unknown


class Finding(NamedTuple):
    """Something that the checks found in one run."""

    member: str
    reason: str
    detail: str
    left_out: bool
    """Whether the whole run was left out. If not, its sound outputs are used."""


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Runs that passed the checks. Make one with `emulators.read`.

    `x` has shape (runs, inputs), and `y` (runs, outputs) with NaN where a value is missing.
    """

    space: Space
    outputs: list[str]
    members: list[str]
    x: Floats
    y: Floats
    units: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    filtered: int = 0
    """How many rows the user's condition excluded."""

    @property
    def inputs(self) -> list[str]:
        return self.space.names

    @property
    def left_out(self) -> pd.DataFrame:
        """The runs that the checks left out: member, reason and detail."""
        rows = [finding[:3] for finding in self.findings if finding.left_out]
        return pd.DataFrame(rows, columns=["member", "reason", "detail"])

    @property
    def hash(self) -> str:
        """SHA-256 of the names and numbers."""
        digest = hashlib.sha256(json.dumps([self.inputs, self.outputs]).encode())
        for values in (self.x, self.y):
            digest.update(np.where(np.isnan(values), np.nan, values).astype("<f8").tobytes())
        return digest.hexdigest()

    def columns(self, names: Sequence[str]) -> Floats:
        """The named inputs or outputs, as an array of shape (runs, names)."""
        position = {name: i for i, name in enumerate([*self.inputs, *self.outputs])}
        for name in names:
            if name not in position:
                raise DataError(unknown("column", name, position))
        return np.hstack([self.x, self.y])[:, [position[name] for name in names]]

    def take(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> "Ensemble":
        """Some of the runs, chosen by mask or position."""
        members = list(np.array(self.members, dtype=object)[rows])
        return replace(self, members=members, x=self.x[rows], y=self.y[rows], findings=[], filtered=0)

    def checks(self) -> xr.Dataset:
        """Every finding, as a result for the report."""
        columns = zip(*self.findings, strict=True) if self.findings else [()] * 4
        kinds = (str, str, str, bool)
        variables: dict[str, tuple[str, np.ndarray]] = {
            name: ("finding", np.array(column, dtype=kind))
            for name, column, kind in zip(Finding._fields, columns, kinds, strict=True)
        }
        return xr.Dataset(variables, attrs={"runs": len(self), "inputs": len(self.inputs)})

    def to_frame(self) -> pd.DataFrame:
        index = pd.Index(self.members, name="member")
        return pd.DataFrame(np.hstack([self.x, self.y]), index=index, columns=[*self.inputs, *self.outputs])

    def summary(self) -> str:
        """The ensemble's size, then each kind of finding with its members."""
        size = ", ".join(map(counted, (*self.x.shape, len(self.outputs)), ("run", "input", "output")))
        filtered = f" ({counted(self.filtered, 'more row')} did not meet the condition)" if self.filtered else ""
        return "\n".join([f"{size}{filtered}.", *describe(self.findings)])

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        return f"Ensemble: {self.summary()}"


def describe(findings: list[Finding]) -> list[str]:
    """One sentence for each reason."""
    groups: dict[tuple[bool, str], list[str]] = {}
    for member, reason, detail, left_out in findings:
        groups.setdefault((left_out, reason), []).append(f"{member} ({detail})" if detail else member)
    return [
        f"{'Left out' if left_out else 'Kept'} {counted(len(members), 'run')}, {reason}: {listing(members)}."
        for (left_out, reason), members in groups.items()
    ]

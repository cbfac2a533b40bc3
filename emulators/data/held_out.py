"""An emulator's held-out errors: what every fit keeps of the runs that it predicted without having seen them."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from emulators.core.types import Arrays, Floats
from emulators.data.ensemble import Ensemble
from emulators.data.fields import Layout
from emulators.data.folds import spread_sample
from emulators.data.io.serialisation import Entry

MOST_RUNS = 2000


@dataclass(frozen=True, eq=False)
class HeldOutErrors:
    """Arrays of shape (runs, columns), with a column for each scalar and each cell. NaN marks a missing value."""

    members: list[str]
    """Synthetic runs have empty names."""
    x: Floats
    true: Floats
    unit: Floats
    """(columns,). Fields are large, so `scaled` is float32, in these units."""
    scaled: np.ndarray
    """(2, runs, columns): true minus predicted, and the predicted sd."""
    label: str

    @classmethod
    def of(cls, runs: Ensemble, layout: Layout, mean: Floats, sd: Floats, label: str) -> "HeldOutErrors":
        """From predictions of `runs`. Of very many, it keeps a sample."""
        true = runs.on(layout)
        if len(runs) > MOST_RUNS:
            rows = spread_sample(len(runs), MOST_RUNS)
            runs, true, mean, sd = runs.take(rows), true[rows], mean[rows], sd[rows]
        with np.errstate(over="ignore", invalid="ignore"):
            return cls.from_errors(runs.members, runs.x, true, true - mean, sd, label)

    @classmethod
    def from_errors(
        cls, members: list[str], x: Floats, true: Floats, error: Floats, sd: Floats, label: str
    ) -> "HeldOutErrors":
        return cls(members, x, true, *_as_float32(error, sd), label)

    @property
    def real(self) -> np.ndarray:
        """(runs,): which of them the simulator made. A combined or freed emulator also has synthetic ones."""
        return np.array(self.members) != ""

    def take(self, runs: np.ndarray) -> "HeldOutErrors":
        """The runs that a mask marks."""
        if runs.all():
            return self
        members = list(compress(self.members, runs))
        return replace(self, members=members, x=self.x[runs], true=self.true[runs], scaled=self.scaled[:, runs])

    def beside(self, true: Floats, error: Floats, sd: Floats) -> "HeldOutErrors":
        """With further columns."""
        unit, scaled = _as_float32(error, sd)
        unit, scaled = np.append(self.unit, unit), np.dstack([self.scaled, scaled])
        return replace(self, true=np.hstack([self.true, true]), unit=unit, scaled=scaled)

    def first(self, columns: int) -> "HeldOutErrors":
        return replace(self, true=self.true[:, :columns], unit=self.unit[:columns], scaled=self.scaled[..., :columns])

    def at(self, columns: np.ndarray) -> tuple[Floats, Floats]:
        """The errors and the predicted sds of these columns, in the outputs' own units."""
        error, sd = self.scaled[..., columns] * self.unit[columns]
        return error, sd

    def pack(self, data: Ensemble | None, arrays: Arrays) -> Entry:
        """Runs that are just the training runs, `data`, are not stored again."""
        arrays |= {"held_out/unit": self.unit, "held_out/scaled": self.scaled}
        if data and self.members == data.members and np.array_equal(self.x, data.x):
            return {"label": self.label}
        arrays |= {"held_out/x": self.x, "held_out/true": self.true}
        return {"label": self.label, "members": self.members}

    @classmethod
    def unpack(cls, entry: Entry, arrays: Arrays, data: Ensemble | None, outputs: list[str]) -> "HeldOutErrors":
        rest = arrays["held_out/unit"], arrays["held_out/scaled"], entry["label"]
        if "members" in entry or data is None:
            return cls(entry["members"], arrays["held_out/x"], arrays["held_out/true"], *rest)
        return cls(data.members, data.x, data.columns(outputs), *rest)


def _as_float32(error: Floats, sd: Floats) -> tuple[Floats, np.ndarray]:
    """`unit` and `scaled`."""
    unit = np.fmax.reduce(sd, axis=0)
    unit = np.where(unit > 0, unit, 1.0)
    scaled = np.empty((2, *error.shape), np.float32)
    np.divide(error, unit, out=scaled[0])
    np.divide(sd, unit, out=scaled[1])
    return unit, scaled

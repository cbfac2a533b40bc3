"""Products of hinges, as arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from emulators.data.table import Floats


class Terms(NamedTuple):
    """Arrays of shape (..., degree). A factor is `slope * x[input] + offset`, or its positive part if `hinged`.

    A spare factor has slope 0 and offset 1.
    """

    inputs: NDArray[np.intp]
    slopes: Floats
    offsets: Floats
    hinged: NDArray[np.bool_]

    @classmethod
    def ones(cls, *shape: int) -> "Terms":
        return cls(np.zeros(shape, np.intp), np.zeros(shape), np.ones(shape), np.zeros(shape, bool))

    @classmethod
    def joined(cls, parts: Sequence["Terms"]) -> "Terms":
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def take(self, index: Any) -> "Terms":
        return Terms(*(one[index] for one in self))

    def put(self, index: Any, terms: "Terms") -> None:
        for own, other in zip(self, terms, strict=True):
            own[index] = other

    def values(self, x: Floats) -> Floats:
        """(..., rows)"""
        line = x.T[self.inputs] * self.slopes[..., None] + self.offsets[..., None]
        return np.where(self.hinged[..., None], np.maximum(line, 0), line).prod(axis=-2)

    def choices(self) -> np.ndarray:
        """How many things were searched for in each term: an input for each factor, and a knot for each hinge."""
        return np.count_nonzero(self.slopes, axis=-1) + self.hinged.sum(axis=-1)

    def use(self, inputs: int) -> NDArray[np.bool_]:
        """(..., inputs): whether a term has a factor of each input."""
        return ((self.inputs[..., None] == np.arange(inputs)) & (self.slopes[..., None] != 0)).any(axis=-2)

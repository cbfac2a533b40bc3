"""The keys of `emulators importance`."""

from dataclasses import dataclass
from typing import Any

from emulators.workflows.config import Runs


@dataclass
class Convergence:
    check: bool
    sizes: Any
    tolerance: float
    outputs: Any
    select: Any


@dataclass
class Importance:
    data: Runs
    ampsit: str | None
    select: Any
    methods: Any
    settings: dict[str, Any] | None
    folds: int | None
    tune: int
    permutation: bool
    samples: int | None
    second_order: bool
    convergence: Convergence
    workers: int | None
    out: str
    title: str | None
    device: str
    seed: int

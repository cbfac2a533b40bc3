"""The keys of `emulators screen`."""

from dataclasses import dataclass
from typing import Any

from emulators.workflows.importance_keys import Runs


@dataclass
class WeightedRuns(Runs):
    weights: Any


@dataclass
class Screen:
    data: WeightedRuns
    reference: str | None
    transforms: dict[str, str | None] | None
    threshold: float
    most: int | None
    settings: dict[str, Any] | None
    out: str | None
    title: str | None
    seed: int

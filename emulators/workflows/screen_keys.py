"""The keys of `emulators screen`."""

from dataclasses import dataclass
from typing import Any

from emulators.workflows.config import WeightedRuns


@dataclass
class Screen:
    data: WeightedRuns
    reference: str | None
    transforms: dict[str, str | None] | None
    threshold: float
    most: int | None
    settings: dict[str, Any] | None
    out: str
    title: str | None
    seed: int

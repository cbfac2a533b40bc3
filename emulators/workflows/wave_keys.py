"""The keys of `emulators wave`."""

from dataclasses import dataclass
from typing import Any

from emulators.workflows.config import Observed


@dataclass
class Wave:
    step: str
    folder: str
    space: Any
    observations: Any
    outputs: Any
    observed: Observed
    observation_covariance: Any
    confidence: float | None
    cutoff: float | None
    nth: int | None
    model: Any
    transforms: dict[str, str | None] | None
    collapsed: str | None
    seed: int | None
    n: int | None
    method: str | None
    risk: float | None
    template: Any
    namelist: Any
    multipliers: Any
    ignore: Any
    results: Any
    key: str | None
    where: str | None
    replace: bool | None
    out: str | None
    title: str | None
    device: str

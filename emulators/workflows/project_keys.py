"""The keys of `emulators project`."""

from dataclasses import dataclass
from typing import Any

from emulators.workflows.calibrate_keys import Calibrate


@dataclass
class Project(Calibrate):
    outputs: Any
    result: str | None
    sets: int

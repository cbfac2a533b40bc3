"""The keys of `emulators compare`."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Compare:
    runs: Any
    score: str
    outputs: Any
    out: str | None

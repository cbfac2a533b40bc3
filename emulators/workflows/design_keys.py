"""The keys of `emulators design`."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Design:
    space: Any
    n: Any
    method: str
    seed: int
    default_run: bool
    prefix: str
    table: str | None
    template: Any
    namelist: Any
    multipliers: Any
    ignore: Any
    out: str

"""The keys of `emulators collect`."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Collect:
    files: Any
    design: Any
    variables: Any
    places: Any
    levels: Any
    times: Any
    inputs: Any
    key: str | None
    out: str

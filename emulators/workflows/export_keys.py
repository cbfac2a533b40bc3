"""The keys of `emulators export`."""

from dataclasses import dataclass


@dataclass
class Export:
    checkpoint: str
    format: str
    dtype: str
    out: str

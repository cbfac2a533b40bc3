"""The keys of `emulators constrain`."""

from dataclasses import dataclass


@dataclass
class Constrain:
    table: str | None
    x: str
    y: str
    observed: float | None
    observed_sd: float | None
    samples: str | None
    calibration: str | None
    input: str | None
    names: dict[str, str] | None
    units: dict[str, str] | None
    out: str
    title: str | None

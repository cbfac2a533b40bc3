"""The keys of `emulators optimise`."""

from dataclasses import dataclass
from typing import Any


@dataclass
class ProgramKeys:
    command: Any
    template: Any
    namelist: Any
    output: Any
    variables: Any
    stdin: str | None
    env: Any
    multipliers: Any
    ignore: Any


@dataclass
class Check:
    simulator: str | None
    command: Any
    template: Any
    namelist: Any


@dataclass
class Optimise:
    space: Any
    simulator: str | None
    vectorised: bool
    program: ProgramKeys
    sites: str | None
    observations: Any
    outputs: Any
    objective: Any
    maximise: bool
    weights: str | None
    held_out: Any
    check: Check
    regions: Any
    screen: Any
    keep: int | None
    screen_outputs: Any
    screen_by: str
    method: str
    budget: int
    initial: int | None
    batch: int | None
    patience: int | None
    seed: int
    workers: int | None
    time_limit: float | None
    slurm: Any
    retry: bool
    step: str
    results: Any
    key: str | None
    failed: Any
    replace: bool
    out: str
    title: str | None

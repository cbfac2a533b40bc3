"""The keys of `emulators calibrate`."""

from dataclasses import dataclass
from typing import Any

from emulators.workflows.config import Observed


@dataclass
class TrainingRuns:
    path: Any
    inputs: Any
    outputs: Any
    space: Any
    weights: Any
    test: Any


@dataclass
class Sampling:
    steps: Any
    walkers: int | None


@dataclass
class Calibrate:
    checkpoint: Any
    observations: Any
    observed: Observed
    default_run: str | None
    data: TrainingRuns
    model: Any
    derived: Any
    simulator: str | None
    flux_table: str | None
    sites: Any
    streams: Any
    space: Any
    inputs: Any
    fixed: Any
    prior: Any
    prior_sd: Any
    prior_covariance: Any
    observation_covariance: Any
    errors: str
    method: str | None
    each_site: bool
    starts: int
    mcmc: Sampling
    out: str
    title: str | None
    device: str
    seed: int

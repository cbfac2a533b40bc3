"""The `sensitivity` keys of `train` and `evaluate`. Defaults and their meanings are in conf/sensitivity."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Sensitivity:
    methods: Any
    outputs: Any
    space: Any
    samples: int | None
    second_order: bool
    groups: Any
    fast_samples: int | None
    filter_samples: int
    nroy_samples: int
    top: int

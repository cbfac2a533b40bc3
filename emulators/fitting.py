"""From an ensemble to an emulator, for any model."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from emulators.data.ensemble import Ensemble
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, listing
from emulators.models import make_model
from emulators.models.scaling import InputScaler, Scaled, standardise
from emulators.models.transforms import Output


def fit_emulator(
    data: Ensemble,
    specs: Sequence[Output],
    name: str,
    options: Mapping[str, Any],
    seed: int,
    device: torch.device,
    log_dir: Path | None = None,
) -> Emulator:
    """Scale the data, fit the outputs in `specs`, and keep those that succeed."""
    model = make_model(name, options)
    values = data.columns([spec.name for spec in specs])
    has_values = np.isfinite(values).sum(axis=0) > 0
    failures = {spec.name: "no run has a value of it" for spec, has in zip(specs, has_values, strict=True) if not has}
    specs = [spec for spec in specs if spec.name not in failures]
    if specs:
        y, centre, scale = standardise(torch.tensor(values[:, has_values], device=device), specs)
        inner, failed = model.fit(InputScaler(data.space)(torch.tensor(data.x)).to(device), y, seed, log_dir)
        failures |= {specs[i].name: reason for i, reason in failed.items()}
    kept = [i for i, spec in enumerate(specs) if spec.name not in failures]
    if not kept:
        raise EmulatorError(f"No output could be fitted. {describe_failures(failures)}")
    specs = [specs[i] for i in kept]
    predictor = Scaled(inner, data.space, specs, centre[kept], scale[kept])
    return Emulator(predictor, data.space, specs, device, name, asdict(model), seed, data, failures)


def describe_failures(failures: Mapping[str, str]) -> str:
    return f"Not fitted: {listing((f'{name} ({reason})' for name, reason in failures.items()), 5)}."

"""From an ensemble to an emulator, for any model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emulators.data.ensemble import Ensemble
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, listing
from emulators.models import make_model
from emulators.models.base import HeldOut, Problem
from emulators.models.scaling import InputScaler, Scaled, standardise, to_latent
from emulators.models.transforms import Output


def fit_emulator(
    data: Ensemble,
    specs: Sequence[Output],
    name: str,
    options: Mapping[str, Any],
    seed: int,
    device: torch.device,
    *,
    validation: Ensemble | None = None,
    log_dir: Path | None = None,
    resume_dir: Path | None = None,
) -> tuple[Emulator, HeldOut | None]:
    """Scale the data, fit the outputs in `specs`, and keep those that succeed.

    Also returns any predictions that the model made of rows that it held back, in physical units.
    """
    model = make_model(name, options)
    if data.stream and not model.streams:
        raise EmulatorError(f"{name} needs all its rows in memory. Use model=mlp for rows that are streamed.")
    values = data.columns([spec.name for spec in specs])
    has_values = np.isfinite(values).sum(axis=0) > 0
    failures = {spec.name: "no run has a value of it" for spec, has in zip(specs, has_values, strict=True) if not has}
    specs = [spec for spec in specs if spec.name not in failures]
    if specs:
        scaler = InputScaler(data.space).to(device)
        y, centre, scale = standardise(torch.tensor(values[:, has_values], device=device), specs)
        names, position = [spec.name for spec in specs], {output: i for i, output in enumerate(data.outputs)}

        def scaled(x: np.ndarray, y: np.ndarray) -> tuple[Tensor, Tensor]:
            latent = to_latent(torch.tensor(y, device=device), specs)
            return scaler(torch.tensor(x, device=device)), (latent - centre) * torch.where(scale > 0, 1 / scale, 0)

        def stream(seed: int) -> Iterator[tuple[Tensor, Tensor]]:
            for x, y in data.stream.chunks(seed) if data.stream else ():
                yield scaled(x, y[:, [position[output] for output in names]])

        inner, failed, held_out = model.fit(
            Problem(
                scaler(torch.tensor(data.x, device=device)),
                y,
                torch.tensor(data.groups, device=device),
                seed,
                log_dir,
                resume_dir,
                None if validation is None else scaled(validation.columns(data.inputs), validation.columns(names)),
                stream if data.stream else None,
            )
        )
        failures |= {specs[i].name: reason for i, reason in failed.items()}
    kept = [i for i, spec in enumerate(specs) if spec.name not in failures]
    if not kept:
        raise EmulatorError(f"No output could be fitted. {describe_failures(failures)}")
    specs = [specs[i] for i in kept]
    predictor = Scaled(inner, data.space, specs, centre[kept], scale[kept])
    if held_out:
        mean, variance = predictor.physical(held_out.mean, held_out.variance)
        held_out = held_out._replace(mean=mean, variance=variance)
    return Emulator(predictor, data.space, specs, device, name, asdict(model), seed, data, failures), held_out


def describe_failures(failures: Mapping[str, str]) -> str:
    return f"Not fitted: {listing((f'{name} ({reason})' for name, reason in failures.items()), 5)}."

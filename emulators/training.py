"""`fit`: an emulator that comes with its own held-out scores."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from emulators.data.ensemble import Ensemble, first_with_same_inputs
from emulators.data.names import by_name
from emulators.devices import Device, resolve_device
from emulators.emulator import Emulator
from emulators.errors import DataError, check_count, check_type, listing, unknown, warn
from emulators.files import PathLike
from emulators.fitting import describe_failures, fit_emulator
from emulators.models.transforms import Output
from emulators.validation.methods import leave_one_out, record_held_back


def fit(
    data: Ensemble,
    model: str = "gp",
    seed: int = 0,
    *,
    transforms: Mapping[str, str | None] | None = None,
    bounds: Mapping[str, Sequence[float | None]] | None = None,
    components: int | Mapping[str, int | None] | None = None,
    device: Device = "auto",
    validation: Ensemble | None = None,
    log_dir: PathLike | None = None,
    resume_dir: PathLike | None = None,
    **settings: Any,
) -> Emulator:
    """Fit an emulator of every output, and record held-out scores in `emulator.validation`.

    Args:
        data: What `read` returned.
        model: `gp`, `kriging`, `deep_ensemble`, `mlp`, `random_forest` or `auto`.
        seed: For models that draw random numbers. The GPs draw none.
        transforms: `log`, `sqrt` or `logit`, by output name or pattern.
        bounds: (lower, upper) by output name or pattern, with None for an open end.
        components: How many principal components each field gets, or that by name. By default, held-out error decides.
        device: `auto`, `cpu` or `cuda`.
        validation: Other rows, which are scored. On a large table, a net or forest also stops and calibrates by them.
        log_dir: Where Lightning writes its CSV log. By default nothing is written.
        resume_dir: Where a net keeps its progress, so that the same call goes on after an interruption.
        settings: The model's own, such as `kernel="rbf"`.
    """
    if not isinstance(data, Ensemble):
        raise DataError(f"fit takes what emulators.read returns, not a {type(data).__name__}.")
    for key in settings.keys() & {"transform", "bound"}:
        raise DataError(unknown("option", key, ("transforms", "bounds")))
    transforms, bounds = by_name(transforms, data.outputs, "output"), by_name(bounds, data.outputs, "output")
    specs = [
        Output(name, data.units.get(name, ""), transforms.get(name), *_ends(name, bounds.get(name, (None, None))))
        for name in data.outputs
    ]
    if validation is not None:
        _check_apart(data, check_type("validation", validation, Ensemble))
    elif data.stream:
        validation = data.stream.validation
    emulator, held_out = fit_emulator(
        data,
        specs,
        model,
        settings,
        check_count("seed", seed, 0),
        resolve_device(device),
        validation=validation,
        log_dir=None if log_dir is None else Path(log_dir).expanduser(),
        resume_dir=None if resume_dir is None else Path(resume_dir).expanduser(),
        components=_components(data, components),
    )
    values = (data.y[:, part] for part in data.layout.slices.values())
    if broken := [s.name for s, y in zip(specs, values, strict=True) if ((y < s.bounds[0]) | (y > s.bounds[1])).any()]:
        warn(f"Some runs lie outside the bounds given for {listing(broken)}. Predictions will not.")
    if emulator.failures:
        warn(describe_failures(emulator.failures))
    record_held_back(emulator, held_out, validation)
    leave_one_out(emulator)
    return emulator


def _components(data: Ensemble, given: int | Mapping[str, int | None] | None) -> dict[str, int]:
    if given is not None and not data.fields:
        raise DataError("Components are for fields, and every output here is one number a run.")
    each = (
        by_name(given, list(data.fields), "field") if isinstance(given, Mapping) else dict.fromkeys(data.fields, given)
    )
    return {name: check_count(f"components of {name}", count, 1) for name, count in each.items() if count is not None}


def _check_apart(data: Ensemble, validation: Ensemble) -> None:
    first = first_with_same_inputs(np.vstack([data.x, validation.columns(data.inputs)]))[len(data) :]
    # Two cells can share their inputs by chance, so a few such rows are no sign of a mistake.
    if (shared := int((first < len(data)).sum())) > len(validation) / 10:
        raise DataError(f"{shared:,} of the {len(validation):,} validation rows are also training rows.")


def _ends(name: str, pair: Sequence[float | None]) -> tuple[float | None, float | None]:
    try:
        lower, upper = (None if end is None or math.isinf(float(end)) else float(end) for end in pair)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The bounds of {name!r} must be a pair such as [0, 100] or [0, null], not {pair!r}."
        ) from error
    return lower, upper

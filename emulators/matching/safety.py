"""Would the match have thrown away real runs that agree with the observations?"""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.emulator import Emulator
from emulators.errors import warn
from emulators.matching.criterion import Criterion
from emulators.matching.fields import FieldTerm

FEWEST_CELLS = 30
"""A sample of a field must hold this many of the observed cells, or all of them, to stand for it."""


def held_out_check(emulator: Emulator, criterion: Criterion) -> xr.Dataset:
    """Judge each training run twice: by its true outputs, and by its prediction when it was held out.

    It uses k-fold predictions if the emulator has them, and otherwise those that came with the fit.
    """
    if (held_out := emulator.strictest_validation()) is None:
        return xr.Dataset()
    scalars = held_out.sel(output=criterion.observations.names[: len(criterion.outputs)])
    true, mean, sd = (emulator.tensor(scalars[name].to_numpy()) for name in ("true", "predicted", "sd"))
    judged = [(criterion.each(true, torch.zeros_like(true)), criterion.each(mean, sd**2))]
    for term in criterion.fields:
        if (pair := _field(emulator, term, held_out)) is None:
            warn(
                f"The match was not checked against held-out runs: too few of the observed cells of {term.name!r} "
                "are among those that validation kept."
            )
            return xr.Dataset()
        judged.append(pair)
    actual, predicted = (torch.column_stack(parts) for parts in zip(*judged, strict=True))
    meets = (criterion.combined(actual) <= criterion.cutoff) & ~predicted.isnan().any(dim=1)
    lost = (meets & (criterion.combined(predicted) > criterion.cutoff)).cpu().numpy()
    return xr.Dataset(
        {
            "runs_meeting": ((), int(meets.sum()), {"long_name": "real runs whose true outputs pass"}),
            "runs_wrongly_ruled_out": ((), int(lost.sum()), {"long_name": "those that fail when held out"}),
            "wrongly_ruled_out": ("lost_run", held_out["member"].to_numpy()[lost].astype(str)),
        },
        attrs={"held_out": held_out.attrs["label"]},
    )


def _field(emulator: Emulator, term: FieldTerm, held_out: xr.Dataset) -> tuple[Tensor, Tensor] | None:
    """Each run's implausibility, true and as held out, over the observed cells that the result holds."""
    _, kept, observed = np.intersect1d(held_out[f"{term.name}.sampled_cell"], term.cells, return_indices=True)
    if len(kept) < min(FEWEST_CELLS, len(term.cells)):
        return None
    true, mean, sd = (
        emulator.tensor(held_out[f"{term.name}.{key}"].to_numpy()[:, kept]) for key in ("true", "predicted", "sd")
    )
    cells = torch.tensor(observed, device=emulator.device)
    return term.of_cells(true, torch.zeros_like(true), cells), term.of_cells(mean, sd**2, cells)

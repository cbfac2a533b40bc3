"""Would the match have thrown away real runs that agree with the observations?"""

import torch
import xarray as xr

from emulators.emulator import Emulator
from emulators.matching.criterion import Criterion


def held_out_check(emulator: Emulator, criterion: Criterion) -> xr.Dataset:
    """Judge each training run twice: by its true outputs, and by its prediction when it was held out.

    It uses k-fold predictions if the emulator has them, and otherwise those that came with the fit.
    """
    recorded = emulator.validation
    held_out = recorded.get("k_fold", recorded.get("leave_one_out", recorded.get("held_back")))
    if held_out is None:
        return xr.Dataset()
    held_out = held_out.isel(output=criterion.outputs)
    true, mean, sd = (emulator.tensor(held_out[name].to_numpy()) for name in ("true", "predicted", "sd"))
    meets = criterion.combined(criterion.each(true, torch.zeros_like(true))) <= criterion.cutoff
    meets &= mean.isfinite().all(dim=1)
    lost = (meets & (criterion.combined(criterion.each(mean, sd**2)) > criterion.cutoff)).cpu().numpy()
    return xr.Dataset(
        {
            "runs_meeting": ((), int(meets.sum()), {"long_name": "real runs whose true outputs pass"}),
            "runs_wrongly_ruled_out": ((), int(lost.sum()), {"long_name": "those that fail when held out"}),
            "wrongly_ruled_out": ("lost_run", held_out["member"].to_numpy()[lost].astype(str)),
        },
        attrs={"held_out": held_out.attrs["label"]},
    )

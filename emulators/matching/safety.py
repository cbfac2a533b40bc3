"""Would the match have thrown away real runs that agree with the observations?"""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.matching.rule import Rule
from emulators.validation.methods import held_out_errors


def meets(rule: Rule, true: Tensor, variance: Tensor) -> Tensor:
    """Whether runs' own values (runs, terms) pass. `variance` is the emulator's there, which the joint test needs."""
    terms, score = rule.terms, rule.score
    exact = score.largest(terms.misfit(true, torch.zeros_like(true)))
    return torch.maximum(exact, score.joint(terms.misfit(true, variance))) <= score.cutoff


def held_out_check(rule: Rule) -> xr.Dataset:
    """Judge each training run twice: by its true outputs, and by its prediction when it was held out."""
    emulator, terms = rule.emulator, rule.terms
    if (held_out := held_out_errors(emulator)) is None:
        return xr.Dataset()
    true, error, variance = terms.held_out(held_out)
    variance = variance * terms.inflation
    meeting = meets(rule, true, variance) & ~error.isnan().any(dim=1)
    values = rule.score(terms.misfit(true - error, variance))
    values = rule.amended(emulator.tensor(held_out.x), values, ~meeting)
    lost = (meeting & (values > rule.cutoff)).cpu().numpy()
    return xr.Dataset(
        {
            "runs_meeting": ((), int(meeting.sum()), {"long_name": "real runs whose true outputs pass"}),
            "runs_wrongly_ruled_out": ((), int(lost.sum()), {"long_name": "those that fail when held out"}),
            "wrongly_ruled_out": ("lost_run", np.array(held_out.members, dtype=str)[lost]),
        },
        attrs={"held_out": held_out.label},
    )

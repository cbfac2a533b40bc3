"""The held-out errors and scores of a combined or freed emulator, from those of its parts."""

from dataclasses import replace

import numpy as np
import torch

from emulators.composition import Runs, same_runs
from emulators.data.folds import order_by_inputs
from emulators.data.held_out import HeldOutErrors
from emulators.design.unit_cube import UniformSampler
from emulators.emulator import Emulator, Validations
from emulators.validation.cross_validation import held_out_errors
from emulators.validation.scores import score


def with_held_out_errors(whole: Emulator) -> Emulator:
    """Parts that held out the same runs keep each run's errors together. Others' errors are paired at random."""
    each = {i: errors for i, part in enumerate(whole.parts) if (errors := held_out_errors(part.emulator))}
    if not each:
        return whole
    groups = same_runs(whole.parts, {i: (errors.members, errors.x) for i, errors in each.items()}, len(whole.space))
    label = "; ".join(dict.fromkeys(errors.label for errors in each.values()))
    found = [_errors(whole, group, each) for group in groups]
    if len(groups[0].rows) == len(whole.parts) and all(errors.real for errors in each.values()):
        true, error, sd = found[0]
        errors = HeldOutErrors.from_errors(groups[0].members.tolist(), groups[0].x, true, error, sd, label)
    else:
        errors = replace(_paired(whole, groups, found), label=label)
    real = [i for i, group in enumerate(groups) if all(each[part].real for part in group.rows)]
    results = Validations()
    if real:
        true, error, sd = np.concatenate([found[i] for i in real], axis=1)
        members = [member for i in real for member in groups[i].members]
        result = score(true, true - error, sd, members, whole.outputs, whole.units_of(whole.outputs), whole.layout)
        results["held_back"] = result.assign_attrs(method="held_back", label=label)
    return replace(whole, held_out=errors, validation=results)


def _errors(whole: Emulator, runs: Runs, each: dict[int, HeldOutErrors]) -> np.ndarray:
    """(3, runs, columns): true values, errors and predicted sds. They are NaN for the parts of other runs."""
    values = np.full((3, len(runs.x), whole.layout.size), np.nan)
    for i, rows in runs.rows.items():
        own = np.array(whole.parts[i].own)
        values[..., whole.parts[i].columns] = np.stack([each[i].true[:, own], *each[i].at(own)])[:, rows]
    return values


@torch.no_grad()
def _paired(whole: Emulator, groups: list[Runs], found: list[np.ndarray]) -> HeldOutErrors:
    """Synthetic runs: the prediction at a point, plus one run's standardised errors from each group.

    A wrapped function's errors are Gaussian.
    """
    count, random = max(len(group.x) for group in groups), np.random.default_rng(0)
    x = UniformSampler(whole.space, 0, whole.device)(torch.arange(count, device=whole.device))
    mean, variance = (moment.cpu().numpy() for moment in whole.moments(x))
    z, sd = random.standard_normal(mean.shape), np.sqrt(variance)
    for group, (_, error, own_sd) in zip(groups, found, strict=True):
        rows = order_by_inputs(np.nan_to_num(group.x), whole.space)[random.permutation(count) % len(group.x)]
        columns = [column for i in group.rows for column in whole.parts[i].columns]
        z[:, columns] = (error / np.where(own_sd > 0, own_sd, np.inf))[rows][:, columns]
    return HeldOutErrors.from_errors([""] * count, x.cpu().numpy(), mean + z * sd, z * sd, sd, "")

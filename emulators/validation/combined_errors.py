"""The held-out errors and scores of a combined or freed emulator, from those of its parts.

Real runs show how errors go together only where the parts had the same runs. And in a tied run every PFT has the same
value of a freed input, so their errors are more alike than they are once it is freed. So there are synthetic runs too,
in which such parts err independently.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from emulators.composition import Runs, fitted_parts, same_runs
from emulators.data.folds import order_by_inputs
from emulators.data.held_out import HeldOutErrors
from emulators.design.unit_cube import UniformSampler
from emulators.emulator import Component, Emulator, Validations
from emulators.validation.cross_validation import held_out_errors
from emulators.validation.scores import score


def with_held_out_errors(whole: Emulator) -> Emulator:
    """With the real runs that all its parts held out, which are scored, and any synthetic runs that it needs."""
    parts = fitted_parts(whole, or_derived=True)
    each = {i: errors for i, part in enumerate(parts) if (errors := held_out_errors(part.emulator))}
    if not each:
        return whole
    label, results, rows = "; ".join(dict.fromkeys(errors.label for errors in each.values())), Validations(), []
    real = {i: errors.take(errors.real) for i, errors in each.items() if errors.real.any()}
    if groups := _groups(whole, parts, real):
        true, error, sd = values = np.concatenate([_values(whole, parts, group, real) for group in groups], axis=1)
        members = [member for group in groups for member in group.members]
        result = score(true, true - error, sd, members, whole.outputs, whole.units_of(whole.outputs), whole.layout)
        results["held_back"] = result.assign_attrs(method="held_back", label=label)
        if len(groups[0].rows) == len(parts):
            rows.append((members, groups[0].x, values))
    groups = [group for own in _alike(parts, each) for group in _groups(whole, parts, own)]
    if len(groups) > 1 or not rows or not all(errors.real.all() for errors in each.values()):
        x, values = _synthetic(whole, parts, groups, each)
        rows.append(([""] * len(x), x, values))
    names, points, found = zip(*rows, strict=True)
    true, error, sd = np.concatenate(found, axis=1)
    errors = HeldOutErrors.from_errors(
        [name for own in names for name in own], np.vstack(points), true, error, sd, label
    )
    return replace(whole, held_out=errors, validation=results)


def _groups(whole: Emulator, parts: Sequence[Component], each: dict[int, HeldOutErrors]) -> list[Runs]:
    return same_runs(parts, {i: (errors.members, errors.x) for i, errors in each.items()}, len(whole.space))


def _alike(parts: Sequence[Component], each: dict[int, HeldOutErrors]) -> list[dict[int, HeldOutErrors]]:
    """The parts in sets, within which an input of one name is one input of the whole, as it was in the runs."""
    sets: list[tuple[dict[str, int], dict[int, HeldOutErrors]]] = []
    alone = []
    for i, errors in each.items():
        if not errors.real.all():
            alone.append({i: errors})
            continue
        own = dict(zip(parts[i].emulator.inputs, parts[i].inputs, strict=True))
        if not (fitting := [found for found in sets if own | found[0] == found[0] | own]):
            sets += (fitting := [({}, {})])
        fitting[0][0].update(own)
        fitting[0][1][i] = errors
    return [members for _, members in sets] + alone


def _values(whole: Emulator, parts: Sequence[Component], runs: Runs, each: dict[int, HeldOutErrors]) -> np.ndarray:
    """(3, runs, columns): true values, errors and predicted sds. They are NaN for the parts of other runs."""
    values = np.full((3, len(runs.x), whole.layout.size), np.nan)
    for i, rows in runs.rows.items():
        own = np.array(parts[i].own)
        values[..., parts[i].columns] = np.stack([each[i].true[:, own], *each[i].at(own)])[:, rows]
    return values


@torch.no_grad()
def _synthetic(
    whole: Emulator, parts: Sequence[Component], groups: list[Runs], each: dict[int, HeldOutErrors]
) -> tuple[np.ndarray, np.ndarray]:
    """Points, and their `_values`: the prediction there, plus one run's standardised errors from each group.

    A wrapped function's errors are Gaussian.
    """
    count, random = max(len(group.x) for group in groups), np.random.default_rng(0)
    x = UniformSampler(whole.space, 0, whole.device)(torch.arange(count, device=whole.device))
    mean, variance = (moment.cpu().numpy() for moment in whole.moments(x))
    z, sd = random.standard_normal(mean.shape), np.sqrt(variance)
    for group in groups:
        runs = order_by_inputs(np.nan_to_num(group.x), whole.space)[random.permutation(count) % len(group.x)]
        for i, rows in group.rows.items():
            error, own_sd = each[i].at(np.array(parts[i].own))
            z[:, parts[i].columns] = (error / np.where(own_sd > 0, own_sd, np.inf))[rows[runs]]
    return x.cpu().numpy(), np.stack([mean + z * sd, z * sd, sd])

"""Composition: one emulator from parts of others, which is what `combine`, `free` and their checkpoints build."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from emulators.core.types import Floats
from emulators.data.ensemble import SOUND, Ensemble, OtherRuns
from emulators.data.fields import Field, Layout
from emulators.data.space import Space
from emulators.emulator import Component, Emulator
from emulators.models.base import Predictor
from emulators.models.combined import Combined, Piece
from emulators.models.principal_components import Basis, Expanded, reduced_columns
from emulators.models.scaling import Output

LEAST_OVERLAP = 0.5
"""Two sets of runs count as the same if they have more than this share of the smaller in common."""


class Use(NamedTuple):
    """Some columns of an emulator, in ascending order, with the positions of its inputs in a wider space."""

    label: str
    emulator: Emulator
    inputs: list[int]
    columns: list[int]


def compose(model: str, space: Space, uses: Sequence[Use]) -> Emulator:
    """An emulator of all these columns. It has the form of a fitted one: scalars and scores, and then each basis.

    Uses that name the same field are of one emulator, and have different cells. Each has scores of its own.
    """
    sources = list(dict.fromkeys(use.emulator for use in uses))
    specs: list[Output] = []
    fields: dict[str, Field] = {}
    places, width = {}, 0
    for source in sources:
        kept = np.zeros(source.layout.size, dtype=bool)
        kept[np.concatenate([use.columns for use in uses if use.emulator is source])] = True
        places[source], width = width + kept.cumsum() - 1, width + kept.sum()
        own = {name: kept[columns] for name, columns in source.layout.slices.items() if kept[columns].any()}
        specs += [spec for spec in source.specs if spec.name in own]
        fields |= {name: _masked(field, own[name]) for name, field in source.fields.items() if name in own}
    layout = Layout([spec.name for spec in specs], fields)
    parts = [Component(*use, places[use.emulator][use.columns].tolist()) for use in uses]
    return Emulator(
        _predictor(parts, layout),
        space,
        specs,
        sources[0].device,
        model,
        failures={name: why for own in sources for name, why in own.failures.items() if name not in layout.slices},
        parts=parts,
        grids=layout.fields,
    )


def fitted_parts(emulator: Emulator, or_derived: bool = False) -> list[Component]:
    """The fitted emulators and wrapped functions that it is made of, however deep. One of those is its own part.

    Their columns lack what was derived from a combination, unless such a one counts as a part: `or_derived`.
    """
    if not emulator.parts or (or_derived and emulator.derived):
        columns = list(range(emulator.layout.size))
        return [Component("", emulator, list(range(len(emulator.space))), columns, columns)]
    found = []
    for part in emulator.parts:
        places = dict(zip(part.own, part.columns, strict=True))
        for inner in fitted_parts(part.emulator, or_derived):
            used = {own: places[at] for own, at in zip(inner.own, inner.columns, strict=True) if at in places}
            if used:
                inputs = [part.inputs[i] for i in inner.inputs]
                found.append(Component(part.label, inner.emulator, inputs, list(used), list(used.values())))
    return found


def _masked(field: Field, kept: np.ndarray) -> Field:
    if kept.all():
        return field
    weights = field.grid.to_numpy().copy()
    weights.flat[field.cells[~kept]] = np.nan
    return replace(field, grid=field.grid.copy(data=weights))


def _predictor(parts: Sequence[Component], layout: Layout) -> Predictor:
    device, outputs = parts[0].emulator.device, list(layout.slices)
    needed: list[list[int]] = [[] for _ in parts]  # Columns of each part's reduced predictor,
    filled: list[list[int]] = [[] for _ in parts]  # and those of the whole that they fill.
    bases, width = [], 0
    for name in sorted(outputs, key=lambda name: name in layout.fields):
        whole, pieces = layout.slices[name], []
        for i, part in enumerate(parts):
            places = np.array(part.columns)
            if not (here := (places >= whole.start) & (places < whole.stop)).any():
                continue
            basis, scores = reduced_columns(part.emulator.outputs, part.emulator.bases)[name]
            needed[i] += range(scores.start, scores.stop)
            filled[i] += range(width, width := width + scores.stop - scores.start)
            if basis is not None:
                cells = np.array(part.own)[here] - part.emulator.layout.slices[name].start
                pieces.append((basis.at(torch.tensor(cells, device=device)), places[here]))
        if pieces:
            bases.append(_block_diagonal(pieces))
    reduced = Combined(
        [
            Piece(_selected(part.emulator.reduced, own), part.inputs, columns)
            for part, own, columns in zip(parts, needed, filled, strict=True)
        ],
        device,
    )
    return Expanded(reduced, outputs, bases) if bases else reduced


def _selected(reduced: Emulator, columns: list[int]) -> Predictor:
    return reduced.predictor if columns == list(range(len(reduced.specs))) else reduced.predictor.selected(columns)


def _block_diagonal(pieces: Sequence[tuple[Basis, np.ndarray]]) -> Basis:
    """One basis from several, each with the places of its cells."""
    bases, places = zip(*pieces, strict=True)
    order = torch.tensor(np.concatenate(places).argsort(), device=bases[0].centre.device)
    each = {key: torch.cat([getattr(basis, key) for basis in bases])[order] for key in ("centre", "gain", "residual")}
    return Basis(bases[0].spec, loadings=torch.block_diag(*(basis.loadings for basis in bases))[:, order], **each)


class Runs(NamedTuple):
    """Some runs of each of several parts, lined up. `x` is in the whole's space, and NaN where no part has an input."""

    members: np.ndarray
    x: Floats
    rows: dict[int, np.ndarray]
    """By the position of a part, the rows that it has them in."""


def same_runs(parts: Sequence[Component], runs: Mapping[int, tuple[list[str], Floats]], width: int) -> list[Runs]:
    """Group parts by their runs, which are given as members and inputs. A group keeps the runs that all of it has."""
    groups: list[Runs] = []
    for i, (members, x) in runs.items():
        own = Runs(np.array(members, dtype=object), np.full((len(x), width), np.nan), {i: np.arange(len(x))})
        own.x[:, parts[i].inputs] = x
        for g, group in enumerate(groups):
            found = _matches(group, own)
            # With no input in common, a few names that agree are no sign that one set is part of the other.
            size = (max if np.isnan(group.x[0] + own.x[0]).all() else min)(len(x), len(group.x))
            if len(here := np.flatnonzero(found >= 0)) > LEAST_OVERLAP * size:
                rows = {part: at[here] for part, at in group.rows.items()} | {i: found[here]}
                groups[g] = Runs(group.members[here], np.fmax(group.x[here], own.x[found[here]]), rows)
                break
        else:
            groups.append(own)
    return groups


def _matches(runs: Runs, others: Runs) -> np.ndarray:
    """Each run's row among the others, or -1. Runs are known by the inputs that both have, or else by name too."""
    shared = ~np.isnan(runs.x[0] + others.x[0])
    if np.array_equal(runs.members, others.members) and np.array_equal(runs.x[:, shared], others.x[:, shared]):
        return np.arange(len(runs.x))
    keys = [pd.Index([row.tobytes() for row in own.x[:, shared].astype(np.float32)]) for own in (runs, others)]
    if not all(key.is_unique for key in keys):
        keys = [pd.MultiIndex.from_arrays([key, own.members]) for key, own in zip(keys, (runs, others), strict=True)]
    return keys[1].get_indexer(keys[0]) if keys[1].is_unique else np.full(len(runs.x), -1)


def with_common_runs(whole: Emulator) -> Emulator:
    """With the runs that all its parts were fitted to, if they have such, and those of them that went wrong."""
    each = [part.emulator.data for part in whole.parts if part.emulator.data is not None]
    if len(each) < len(whole.parts) or (sound := _joined(whole, each)) is None:
        return whole
    (runs, y), others = sound, None
    lost = [data.others for data in each if data.others]
    if len(lost) == len(each) and (bad := _joined(whole, lost)):
        rows = bad[0].rows
        # The simulator's run went wrong if any part's outputs say so.
        status = np.stack([own.status[rows[i]] for i, own in enumerate(lost)])
        status = status[(status != SOUND).argmax(axis=0), np.arange(status.shape[1])]
        extreme = sorted({name for own in lost for name in own.extreme if name in whole.outputs})
        others = OtherRuns(bad[0].members.tolist(), bad[0].x, bad[1], status, extreme)
    data = replace(
        each[0].take(runs.rows[0]),
        space=whole.space,
        outputs=whole.outputs,
        x=runs.x,
        y=y,
        units={name: units for name, units in whole.units.items() if units},
        fields=whole.fields,
        findings=list(dict.fromkeys(finding for data in each for finding in data.findings)),
        sampled_from=max(data.sampled_from for data in each),
        others=others,
    )
    return replace(whole, data=data)


def _joined(whole: Emulator, each: Sequence[Ensemble | OtherRuns]) -> tuple[Runs, Floats] | None:
    """The runs that all the parts have, with the whole's columns."""
    groups = same_runs(whole.parts, {i: (own.members, own.x) for i, own in enumerate(each)}, len(whole.space))
    if len(groups) > 1:
        return None
    y = np.empty((len(groups[0].x), whole.layout.size))
    for i, part in enumerate(whole.parts):
        columns = np.array(part.emulator.training_data().layout.positions(part.emulator.outputs))
        y[:, part.columns] = each[i].y[np.ix_(groups[0].rows[i], columns[part.own])]
    return groups[0], y

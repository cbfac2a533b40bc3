"""The blocks of a combined or freed emulator, each with its own part of the observations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.data.observations import ObservedField
from emulators.design.failure_model import FailureModel
from emulators.emulator import Component, Emulator
from emulators.history_matching.implausibility import Criterion, Terms


class BlockFailures(NamedTuple):
    """Each block's model of where its runs fail, with the positions of its inputs. The likeliest failure counts."""

    models: list[tuple[FailureModel, list[int]]]

    def probability(self, x: Tensor) -> Tensor:
        return torch.stack([model.probability(x[:, inputs]) for model, inputs in self.models]).amax(dim=0)


def observed_blocks(emulator: Emulator, criterion: Criterion) -> Iterator[tuple[Component, Criterion, Tensor]]:
    """Each part that is observed, a criterion for that part's own emulator, and its values' places among all."""
    observations, columns = criterion.observations, Terms(emulator, criterion, pooled=False).cells
    for part in _leaves(emulator):
        if not (is_own := np.isin(columns, part.columns)).any():
            continue
        scalars, *masks = np.split(is_own, np.cumsum(_widths(criterion))[:-1])
        fields = {}
        for term, mask in zip(criterion.fields, masks, strict=True):
            if mask.any():
                values = np.full((3, len(field := emulator.fields[term.name])), np.nan)
                values[:, term.cells[mask]] = np.stack([term.observed, term.sd, term.discrepancy])[:, mask]
                fields[term.name] = ObservedField(*map(field.fold, values))
        own = observations.select([*(observations.names[i] for i in np.flatnonzero(scalars)), *fields])
        found = Criterion.implausibility(part.emulator, replace(own, fields=fields), criterion.cutoff, 1)
        cells = torch.tensor(np.flatnonzero(is_own), device=emulator.device)
        covariance = None if criterion.covariance is None else criterion.covariance[cells][:, cells]
        yield part, replace(found, covariance=covariance), cells


def _leaves(emulator: Emulator) -> Iterator[Component]:
    """The parts that have no parts themselves. The whole itself predicts each block's derived outputs."""
    for part in emulator.parts:
        place = dict(zip(part.own, part.columns, strict=True))
        for leaf in _leaves(part.emulator) if part.emulator.parts else ():
            own = [own for own, column in zip(leaf.own, leaf.columns, strict=True) if column in place]
            inputs, columns = [part.inputs[i] for i in leaf.inputs], [place[i] for i in leaf.columns if i in place]
            yield Component(f"{part.label}, {leaf.label}", leaf.emulator, inputs, own, columns)
        if not part.emulator.parts:
            yield part
    derived, inputs = set(emulator.positions(list(emulator.derived))), list(range(len(emulator.space)))
    for block in emulator.blocks:
        if columns := sorted(derived.intersection(block.columns)):
            yield Component(f"{block.label}, derived", emulator, inputs, columns, columns)


def joined_terms(emulator: Emulator, criterion: Criterion, blocks: Sequence[tuple[Terms, Tensor]]) -> Terms:
    """The terms of the whole, given each block's terms and cells. So no superobservation spans two blocks."""
    first = torch.arange(sum(_widths(criterion)), device=emulator.device)
    weights = torch.ones_like(first, dtype=torch.float64)
    for terms, cells in blocks:
        group, weights[cells] = terms.pools
        first[cells] = cells.new_zeros(len(terms)).scatter_reduce(0, group, cells, "amin", include_self=False)[group]
    _, *fields = zip(first.split(_widths(criterion)), weights.split(_widths(criterion)), strict=True)
    pools = [() if own.eq(1).all() else (group.unique(return_inverse=True)[1], own) for group, own in fields]
    return Terms(emulator, criterion, pools)


def _widths(criterion: Criterion) -> list[int]:
    """How many values are observed: of scalars, and then of each field."""
    return [len(criterion.outputs), *(len(term.cells) for term in criterion.fields)]

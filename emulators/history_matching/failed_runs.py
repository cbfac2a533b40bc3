"""What runs that crashed, collapsed or blew up say about their part of the space."""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from emulators.core.devices import tile_size
from emulators.core.types import Mask
from emulators.data.checks import ERRATIC
from emulators.data.ensemble import BLOWN_UP, COLLAPSED, CRASHED, SOUND, Ensemble
from emulators.data.folds import order_by_inputs
from emulators.data.space import Space
from emulators.design.failure_model import FailureModel, cross_validated, fit_failures
from emulators.emulator import Emulator
from emulators.history_matching.implausibility import Terms
from emulators.models.scaling import InputEncoder

LIKELY = 0.5
COLLAPSE_SHARE = 0.25
"""The share of a match's risk that may go on sound runs which lie among collapsed ones."""


class FailureMap:
    """Models of where an ensemble's runs go wrong. Each is fitted when first asked for."""

    def __init__(self, data: Ensemble):
        assert data.others
        self.space, self.others = data.space, data.others
        x, status = np.vstack([data.x, self.others.x]), np.append([SOUND] * len(data), self.others.status)
        order = order_by_inputs(x, data.space)  # So that the order of the runs changes no fold.
        self.x, self.status = x[order], status[order]
        self._failing: dict[tuple[str, ...], FailureModel | None] = {}

    def failing(self, harmless: tuple[str, ...] = ()) -> FailureModel | None:
        """The model of every kind of bad run but these."""
        if harmless not in self._failing:
            self._failing[harmless] = self._located(~np.isin(self.status, (SOUND, *harmless)), self.status != "")
        return self._failing[harmless]

    @cached_property
    def blow_up(self) -> FailureModel | None:
        return self._located(self.status == BLOWN_UP, self.status != CRASHED)

    @cached_property
    def collapse(self) -> tuple[FailureModel, np.ndarray, np.ndarray] | None:
        """The model of collapse among runs that finish, and its held-out probabilities for sound and collapsed runs."""
        rows = np.isin(self.status, (SOUND, COLLAPSED))
        if not (bad := self.status[rows] == COLLAPSED).any():
            return None
        model, held_out = fit_failures(self.space, self.x[rows], bad), cross_validated(self.space, self.x[rows], bad)
        held_out = np.where(np.isnan(held_out), model.probability(torch.tensor(self.x[rows])).numpy(), held_out)
        return model, held_out[~bad], held_out[bad]

    def _located(self, bad: Mask, rows: Mask) -> FailureModel | None:
        """A model of the `bad` runs among these `rows`, or None where the bad runs are scattered by chance."""
        model = fit_failures(self.space, self.x[rows], bad[rows]) if bad.any() else None
        return model if model and model.weights.any() else None


_MAPS: WeakKeyDictionary[Ensemble, FailureMap] = WeakKeyDictionary()


def failure_map(emulator: Emulator) -> FailureMap | None:
    """The emulator's failure map, or None if none of its runs went wrong."""
    if (data := emulator.data) is None or data.others is None:
        return None
    if data not in _MAPS:
        _MAPS[data] = FailureMap(data)
    return _MAPS[data]


def design_space(emulator: Emulator) -> Space:
    """The emulator's space. A bound that is only where its sound runs end moves out to take in the others."""
    if (found := failure_map(emulator)) is None:
        return emulator.space
    ends = zip(emulator.space, *emulator.training_data().extent, found.x.min(axis=0), found.x.max(axis=0), strict=True)
    parameters = (
        replace(parameter, lower=float(lowest), upper=float(highest))
        if (parameter.lower, parameter.upper, parameter.scale) == (low, high, "linear")
        else parameter
        for parameter, low, high, lowest, highest in ends
    )
    return Space(parameters, emulator.space.constraints)


@dataclass(frozen=True, eq=False)
class Collapse:
    """Where runs collapse, the collapsed runs speak in place of the emulator, which has not learned from them."""

    model: FailureModel
    threshold: float
    ruled_out: bool
    risk: float
    """The estimated chance that the true parameters are ruled out here."""

    @classmethod
    def of(cls, terms: Terms, risk: float) -> "Collapse | None":
        if (found := failure_map(terms.emulator)) is None or found.collapse is None:
            return None
        model, sound, collapsed = found.collapse
        usual = terms.of_runs(terms.emulator.training_data().y)
        can_meet = _can_meet(terms, terms.of_runs(found.others.y[found.others.status == COLLAPSED]), usual, risk)
        if can_meet and not _can_meet(terms, usual, usual, risk):
            # Only a collapse could give these observations, so wherever one can happen stays.
            return cls(model, min(LIKELY, 0.5 * float(np.quantile(collapsed, risk))), False, 0.0)
        if not model.weights.any():
            return None
        if can_meet:
            return cls(model, LIKELY, False, 0.0)
        threshold = max(LIKELY, float(np.quantile(sound, 1 - COLLAPSE_SHARE * risk, method="higher")))
        lost = (np.count_nonzero(sound > threshold) + 0.5) / (len(sound) + 1)
        return cls(model, threshold, True, min(lost, 2 * COLLAPSE_SHARE * risk))

    def __call__(self, x: Tensor) -> Tensor:
        return self.model.probability(x) > self.threshold


@dataclass(frozen=True, eq=False)
class Extremes:
    """Where runs were left out for their extreme values, the outputs that had them rule nothing out."""

    terms: Tensor
    """(terms,): whether each is of such an output."""
    model: FailureModel | None
    scaler: InputEncoder
    sound: Tensor
    lone: Tensor
    """The scaled inputs of left-out runs that lie on the observations' side of all the `sound` ones."""
    promising: bool
    """Whether such a run's value is of the size of its observation."""

    @classmethod
    def of(cls, terms: Terms) -> "Extremes | None":
        emulator = terms.emulator
        if (found := failure_map(emulator)) is None:
            return None
        names = list(terms.slices)
        silenced = torch.tensor([name in found.others.extreme for name in names])[terms.owner].to(emulator.device)
        if not silenced.any():
            return None
        blown, data = found.others.status == BLOWN_UP, emulator.training_data()
        sound, values = terms.of_runs(data.y), terms.of_runs(found.others.y[blown])
        low, high = _extent(sound)
        reach = 3 * terms.variance.sqrt() + (high - low) / 2
        beyond = ((terms.value > high + reach) & (values > high)) | ((terms.value < low - reach) & (values < low))
        scaler = InputEncoder(emulator.space).to(emulator.device)
        lone = scaler(emulator.tensor(found.others.x[blown]))[(beyond & silenced).any(dim=1)]
        if found.blow_up is None and not len(lone):
            return None
        near = (values - terms.value).abs() < ERRATIC * (terms.value - (low + high) / 2).abs()
        promising = bool((beyond & silenced & near).any())
        return cls(silenced, found.blow_up, scaler, scaler(emulator.tensor(data.x)), lone, promising)

    def __call__(self, x: Tensor) -> Tensor:
        inside = x.new_zeros(len(x), dtype=torch.bool) if self.model is None else self.model.probability(x) > LIKELY
        if not len(self.lone):
            return inside
        # A run or two show no threshold. Theirs is what lies nearest to them, or past every sound run on their side.
        x, (low, high) = self.scaler(x), self.sound.aminmax(dim=0)
        past = ((x < low) & (self.lone < low).any(dim=0)) | ((x > high) & (self.lone > high).any(dim=0))
        tiles = x.split(tile_size(x.device, 8 * len(self.sound)))
        lone, sound = (
            torch.cat([torch.cdist(tile, runs).amin(dim=1) for tile in tiles]) for runs in (self.lone, self.sound)
        )
        return inside | past.any(dim=1) | (lone < sound)


def _extent(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each term's least and greatest known value."""
    return values.nan_to_num(torch.inf).amin(dim=0), values.nan_to_num(-torch.inf).amax(dim=0)


def _can_meet(terms: Terms, values: Tensor, sound: Tensor, risk: float) -> bool:
    """Whether every observation lies within reach of these runs' values. One run alone may vary as sound ones do."""
    known, (low, high) = ~values.isnan(), _extent(values)
    usual = (sound - sound.nanmean(dim=0)).square().nanmean(dim=0).sqrt()
    unseen = (high - low) / 2 + usual / known.sum(dim=0) ** 2
    gap = torch.maximum(low - terms.value, terms.value - high) - unseen
    sds = max(3.0, NormalDist().inv_cdf(1 - risk / 20 / len(terms)))
    return not bool(((gap > sds * terms.variance.sqrt()) & known.any(dim=0)).any())

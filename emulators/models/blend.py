"""Several predictors of the same outputs, as one."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from emulators.models.base import Bracket, Moments, Predictor, Shortcut


class Blend(Predictor):
    """Weighted means of the parts' means and of their standard deviations, since their errors go together."""

    weights: Tensor
    factor: Tensor
    probe: Tensor
    """One row of inputs."""

    def __init__(self, parts: Mapping[str, Predictor], **state: Tensor):
        super().__init__(**state)
        self.parts = nn.ModuleDict(parts)
        self.row_bytes = max(part.row_bytes for part in parts.values())

    def forward(self, x: Tensor) -> Moments:
        return self._blended([part(x) for part in self.parts.values()])

    def rough(self, x: Tensor) -> Moments:
        return self._blended([part.rough(x) for part in self._parts])

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        return (torch.stack([part.mean(x, exact=exact) for part in self._parts]) * self.weights[:, None]).sum(dim=0)

    def prepare(self, x: Tensor) -> Tensor:
        return torch.cat([part.prepare(x) for part in self._parts], dim=1)

    def shortcuts(self, output: int) -> list[Shortcut]:
        """From the parts that have a share in this output: each one's cheapest tight bracket, then its exact one."""
        used, start = [], 0
        for part, share in zip(self._parts, self.weights[:, output].tolist(), strict=True):
            probe = part.prepare(self.probe)
            if share and not (own := part.shortcuts(output)):
                return []
            if share:
                tight = (one for one in sorted(own, key=lambda one: one.cost) if _is_tight(one.bracket(probe)))
                used.append((share, slice(start, start + probe.shape[1]), (next(tight, own[-1]), own[-1])))
            start += probe.shape[1]

        def blended(level: int, x: Tensor) -> Bracket:
            ends = x.new_zeros(4, len(x))
            for share, columns, shortcuts in used:
                bracket = torch.stack(shortcuts[level].bracket(x[:, columns]))
                ends += share * torch.cat([bracket[:2], bracket[2:].clamp_min(0).sqrt()])
            return Bracket(*ends[:2], *(ends[2:] ** 2 * self.factor[output]))

        return [Shortcut(partial(blended, level), sum(own[level].cost for *_, own in used)) for level in (0, 1)]

    @property
    def _parts(self) -> list[Predictor]:
        return [part for part in self.parts.values() if isinstance(part, Predictor)]

    def _blended(self, moments: list[Moments]) -> Moments:
        means, variances = (torch.stack(one) for one in zip(*moments, strict=True))
        sd = (variances.clamp_min(1e-300).sqrt() * self.weights[:, None]).sum(dim=0)
        return (means * self.weights[:, None]).sum(dim=0), sd**2 * self.factor


def _is_tight(bracket: Bracket) -> bool:
    sd = bracket.variance_low.sqrt()
    return bool(bracket.variance_high.sqrt() - sd + bracket.mean_high - bracket.mean_low < 0.05 * sd)

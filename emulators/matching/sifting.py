"""One pass of the sieve over a pool of candidates, which the ranks divide among them."""

from typing import NamedTuple

import numpy as np
import torch

from emulators import ranks
from emulators.devices import shrinking
from emulators.emulator import RangeWatch
from emulators.errors import counted, warn
from emulators.matching.candidates import Candidates
from emulators.matching.rule import Rule


class Sifting(NamedTuple):
    answers: np.ndarray
    """Each row's implausibility, or its verdict if there was no tolerance."""
    counts: np.ndarray
    """(2, observations): the audited rows that each rules out, and that would pass without it."""
    audited: int
    undefined: int


def sift(
    pool: Candidates, rule: Rule, tolerance: float | None, audit: int, description: str, quiet: bool = False
) -> Sifting:
    """A row's verdict, and whether it is audited, depend on its number alone: not on the chunks or the ranks."""

    @shrinking
    @torch.no_grad()
    def sift_share(share: range) -> tuple[Sifting, int, np.ndarray]:
        answers = np.empty(len(share), dtype=bool if tolerance is None else float)
        counts = torch.zeros(2, len(rule.observations), dtype=torch.int64, device=pool.emulator.device)
        undefined, audited, watch = counts.new_zeros(()), 0, RangeWatch(pool.emulator)
        sieve = rule.sieve(rule.cutoff, tolerance, pool.pilot())
        for part, x, sample in pool.stream(share, description, audit, None if quiet else watch):
            sifted = sieve(x, sample)
            found = sifted.implausibility <= rule.cutoff if tolerance is None else sifted.implausibility
            torch.from_numpy(answers[part]).copy_(found)
            counts += torch.stack([sifted.rules_out, sifted.decisive]).sum(dim=1)
            undefined += sifted.undefined.count_nonzero()
            audited += len(sample)
        sifting = Sifting(answers, counts.cpu().numpy(), audited, int(undefined))
        return sifting, int(watch.rows), watch.inputs.cpu().numpy()

    ranks.agree("candidates or observations", lambda: _outline(pool, rule))
    shares, watch = ranks.spread(sift_share, pool.count), RangeWatch(pool.emulator)
    for _, rows, inputs in shares:
        watch.add(rows, inputs)
    watch.warn()
    answers, *tallies = zip(*(share[0] for share in shares), strict=True)
    whole = Sifting(np.concatenate(answers) if len(answers) > 1 else answers[0], *map(sum, tallies))  # type: ignore[arg-type]
    if whole.undefined and not quiet:
        warn(f"The prediction is NaN in {counted(whole.undefined, 'row')}, which cannot be plausible.")
    return whole


def _outline(pool: Candidates, rule: Rule) -> list[object]:
    """Enough to tell two jobs apart, and nothing that two devices would round differently."""
    emulator, observed = pool.emulator, rule.observations
    numbers = (pool.gather(np.array([0, pool.count - 1])), observed.value, observed.sd, observed.lower, observed.upper)
    return [
        *(emulator.model, emulator.seed, emulator.settings, emulator.data and emulator.data.hash),
        *(pool.count, observed.names, rule.risk, rule.criterion.cutoff, rule.criterion.nth),
        *(f"{number:.6g}" for values in numbers for number in values.flat),
    ]

"""Metropolis-within-Gibbs sampling, for an emulator whose blocks share only some of their inputs.

Each block's own inputs are proposed given the shared ones, and accepted or refused apart from the other blocks'. One
prediction serves all the blocks' proposals. Each is still judged by the whole cost, so errors, priors and constraints
that link the blocks are honoured.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.calibration.cost import Cost
from emulators.calibration.hamiltonian import Hamiltonian
from emulators.calibration.mcmc import ChainStep, GaussianMixture, Sampler, Walk, categorical
from emulators.calibration.targets import Predicted

SAMPLING_CHAINS = 64
FEW_INPUTS = 32
"""With more, half as many chains anneal."""
SLOW = 0.1
"""Hamiltonian trajectories are added once a step is worth less than this share of an independent sample."""


def sampler_of(cost: Cost, seed: int, chains: int, gradients: bool) -> Sampler:
    """A sampler of exp(-cost). If the target has blocks, it uses them, and the `gradients` if there are any."""
    prior = cost.prior
    if cost.target.blocks:
        return BlockSampler(cost, seed, chains, gradients)
    return Sampler(cost, len(cost.fits.rows), len(prior.mean), prior.device, seed, chains, prior.region.filled)


class _State(NamedTuple):
    unit: Tensor
    """(fits, chains, inputs)."""
    cost: Tensor
    predicted: Predicted
    """(chains, values)."""


class _Move(NamedTuple):
    """Whether each chain's (fits, chains) was a fresh draw, and whether it was accepted."""

    jump: Tensor
    taken: Tensor


class BlockSampler(Sampler):
    """A `Sampler` whose step moves each block's own inputs in turn, and then the shared ones.

    Many blocks pin the shared inputs down, unless all move together along a ridge that may be curved. Where that makes
    the steps slow and there are `gradients`, each step ends with a Hamiltonian trajectory.

    Each block has a mixture over the shared inputs that it reads, and then its own. The last is over the shared alone.
    """

    def __init__(self, cost: Cost, seed: int, chains: int, gradients: bool):
        self.cost, prior, blocks = cost, cost.prior, cost.target.blocks
        reads = np.array([np.isin(prior.space.names, inputs) for inputs, _ in blocks])
        constrained = np.zeros(len(prior.mean), dtype=bool)
        for part in prior.space.constrained_parts():  # An equation moves one input with the others.
            tied = np.isin(prior.space.names, part.names)
            reads[reads[:, tied].any(axis=1)] |= tied
            constrained |= tied
        shared = reads.sum(axis=0) > 1
        views, self._own = [], []
        for read, (_, rows) in zip(reads, blocks, strict=True):
            if len(own := np.flatnonzero(read & ~shared).tolist()):
                views.append([*np.flatnonzero(read & shared).tolist(), *own])
                values = torch.tensor(np.isin(range(len(cost.observed)), rows), device=prior.device)
                self._own.append((len(views[-1]) - len(own), values))
        """For each block with inputs of its own: how many shared ones it reads, and which values it predicts."""
        views += [np.flatnonzero(shared).tolist()] * bool(shared.any())
        self._fit_of_value = torch.tensor(cost.fits.fit, device=prior.device)
        fits, inputs = len(cost.fits.rows), len(prior.mean)
        chains = chains if inputs <= FEW_INPUTS else max(chains, inputs) // 2
        super().__init__(cost, fits, inputs, prior.device, seed, chains, prior.region.filled, views)
        # Of many constraints, nearly every trajectory would break one. So those inputs are left to the other moves.
        self._sliding = np.flatnonzero(~constrained).tolist() if gradients else []
        self._hamiltonian: Hamiltonian | None = None

    def sample(self, chains: int | None = None, steps: int | None = None) -> Walk:
        """Trajectories are dear, so few chains take them."""
        return super().sample(chains or (SAMPLING_CHAINS if self._hamiltonian else None), steps)

    def _renew(self, proposal: list[GaussianMixture], weights: Tensor) -> None:
        if self._sliding and self._rate < SLOW and not self._hamiltonian:
            self._hamiltonian = Hamiltonian(lambda unit: self.cost(unit.transpose(0, 1)).T, self._sliding, self.beta)
        if self._hamiltonian:
            self._hamiltonian.adapt(self.points, self.beta, SAMPLING_CHAINS)
            self._work = 1 + self._hamiltonian.leaps
        super()._renew(proposal, weights)

    def _steps(self, proposal: list[GaussianMixture], unit: Tensor, cost: Tensor, tuning: bool) -> Iterator[ChainStep]:
        state, spread = _State(unit, cost, self._predict(unit)), 2 * unit.var(dim=1, keepdim=True) + 1e-30
        while True:
            before, moves = state.unit, list[_Move]()
            if self._own:
                state = self._move_own(proposal, state, moves)
            if len(proposal) > len(self._own):
                state = self._move_shared(proposal, state, moves)
            for view, move in enumerate(moves if tuning else []):
                self._tune(view, *move)
            if self._hamiltonian:
                momentum = torch.randn(*cost.shape, len(self._sliding), generator=self._random).to(cost)
                trial, odds = self._hamiltonian.offer(state.unit, momentum, self._uniform(*cost.shape))
                state, taken = self._judged(state, trial, self._predict(trial), odds)
                if tuning:
                    self._hamiltonian.tune(taken)
            share = torch.stack([move.taken for move in moves]).double().mean(dim=0)
            yield ChainStep(state.unit, state.cost, share, (state.unit - before).square() / spread)

    def _move_own(self, proposal: list[GaussianMixture], state: _State, moves: list[_Move]) -> _State:
        trial, offers = state.unit.clone(), []
        for i, (given, _) in enumerate(self._own):
            new, odds, jump = self._offer(i, proposal[i], state.unit, given)
            own, alone = self.views[i][given:], state.unit.clone()
            alone[..., own] = new[..., given:].clamp(0, 1)
            # The model is never run where a constraint is broken, so one such offer would spoil all the others.
            allowed = self.cost.prior.allows(alone)
            trial[..., own] = torch.where(allowed[..., None], new[..., given:], state.unit[..., own])
            offers.append((odds.where(allowed, -torch.inf), jump))
        predicted = self._predict(trial)
        for view, (given, values), (odds, jump) in zip(self.views, self._own, offers, strict=False):
            unit = state.unit.clone()
            unit[..., view[given:]] = trial[..., view[given:]]
            state, taken = self._judged(state, unit, _chosen(values, predicted, state.predicted), odds)
            moves.append(_Move(jump, taken))
        return state

    def _move_shared(self, proposal: list[GaussianMixture], state: _State, moves: list[_Move]) -> _State:
        """Each block's own inputs follow by their regression on the shared ones, or else they would pin those down."""
        trial = state.unit.clone()
        trial[..., self.views[-1]], odds, jump = self._offer(-1, proposal[-1], state.unit, 0)
        # A block's regression follows a long ridge, and that of one component keeps to one of several solutions.
        local = self._uniform(*odds.shape) < 0.5
        for view, (given, _), mixture in zip(self.views, self._own, proposal, strict=False):
            if given:
                y, new = mixture.from_cube(state.unit[..., view]), mixture.from_cube(trial[..., view])
                before = mixture.log_parts(y).log_softmax(dim=1)
                component = self._component(before)
                within = mixture.means_given(new, component, given) - mixture.means_given(y, component, given)
                overall = mixture.regression(new, given) - mixture.regression(y, given)
                new[..., given:] += torch.where(local[..., None], within, overall)[..., given:]
                trial[..., view[given:]] = mixture.to_cube(new)[..., given:]
                # The chance of choosing the same component for the way back, and the Jacobian of normal scores.
                back = (mixture.log_parts(new).log_softmax(dim=1) - before).gather(1, component[:, None])[:, 0]
                odds += back.where(local, 0)
                odds += (y.square() - new.square())[..., given:].sum(dim=-1) * mixture.probit[..., 0] / 2
        state, taken = self._judged(state, trial, self._predict(trial), odds)
        moves.append(_Move(jump, taken))
        return state

    def _offer(self, i: int, mixture: GaussianMixture, unit: Tensor, given: int) -> tuple[Tensor, ...]:
        """For view `i`, its first inputs `given`: a proposal, the log odds of the way back, and the fresh draws."""
        y = mixture.from_cube(unit[..., self.views[i]])
        kind, length = self._uniform(2, *y.shape[:2])
        parts, (jump, size) = mixture.log_parts(y), self._kind(i, kind, length)
        component = self._component(torch.where(jump[:, None], mixture.log_weights_given(y, given), parts))
        new = mixture.step(y, component, size[..., None], torch.randn(y.shape, generator=self._random).to(y), given)
        return mixture.to_cube(new), parts.logsumexp(dim=1) - mixture.log_parts(new).logsumexp(dim=1), jump

    def _component(self, log_chances: Tensor) -> Tensor:
        return categorical(log_chances, self._uniform(len(log_chances), log_chances.shape[2]))

    @torch.no_grad()
    def _predict(self, unit: Tensor) -> Predicted:
        return self.cost.predict(unit.clamp(0, 1).transpose(0, 1))

    def _judged(self, state: _State, unit: Tensor, predicted: Predicted, odds: Tensor) -> tuple[_State, Tensor]:
        cost = self._evaluate(unit, predicted)
        taken = self.beta * (state.cost - cost) + odds > self._uniform(*cost.shape).log()
        unit, cost = torch.where(taken[..., None], unit, state.unit), torch.where(taken, cost, state.cost)
        return _State(unit, cost, _chosen(taken[self._fit_of_value].T, predicted, state.predicted)), taken


def _chosen(where: Tensor, new: Predicted, old: Predicted) -> Predicted:
    return Predicted(torch.where(where, new.mean, old.mean), torch.where(where, new.variance, old.variance))

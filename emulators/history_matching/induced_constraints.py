"""Induced constraints: how a history match narrows outputs, and which new observation would narrow one more."""

from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.core.devices import tile_size
from emulators.core.progress import progress
from emulators.data.folds import spread_sample
from emulators.data.names import by_name, select
from emulators.data.observations import Observations, Observed, as_observations
from emulators.data.reading import Rows, as_matrix
from emulators.design.unit_cube import UniformSampler
from emulators.emulator import Emulator, drawn_space
from emulators.errors import DataError, check_type, listing
from emulators.validation.error_model import runs_at

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
POINTS, FEWEST_POINTS, MOST_TRUTHS = 4000, 50, 2000
SORTED_OUTPUTS = 256
USUAL_ERROR = 0.1
"""An observation with no stated error gets this share of the output's standard deviation over the whole space."""

NroyPoints = xr.Dataset | Rows


def induced_constraints(
    emulator: Emulator, observations: Observations | Observed, nroy: NroyPoints, *, seed: int = 0
) -> xr.Dataset:
    """Induced constraints: the spread of every scalar output among the runs that NROY would give.

    Such runs need not meet the observations, as NROY allows for the emulator's error. For the value that an output
    takes given the observations, use `project`.

    Args:
        emulator: It should predict the unobserved outputs too.
        observations: Those of the match.
        nroy: The result of `history_match` or `sample_nroy`, or rows of NROY points.
        seed: For the points of the whole space, and the emulator's errors.

    Returns:
        A Dataset. `quantiles`, over (region, quantile, output), are of the whole space and of NROY, the emulator's
        error included. Over `output`, `interval_share` is the ratio of their 90 % widths, and `observed` marks those
        of the match. If the emulator has runs and no field is observed, `range_share` is the measure of McNeall et
        al.: the range of the real runs that are within all the limits, over that of all runs.

    Raises:
        DataError: There are fewer than 50 NROY points, or no scalar output; or the observations do not fit.

    Example:
        >>> both = em.from_function(lambda x: x, {"a": (0, 1), "b": (0, 1)}, ["npp", "lai"])
        >>> observed = {"name": ["npp"], "value": [0.5], "sd": [0.05]}
        >>> match = em.history_match(both, observed, 20_000, cutoff=3)
        >>> em.induced_constraints(both, observed, match)["interval_share"].round(1).values.tolist()
        [0.3, 1.0]
    """
    names = _scalars(emulator)
    units = emulator.units_of(names)
    observations = as_observations(observations).predicted([*emulator.outputs, *emulator.failures], {})
    emulator.positions(observations.names, observations.units)
    regions = (_whole_space(emulator, nroy, seed), _points(emulator, nroy))
    levels = emulator.tensor(np.array(QUANTILES))

    def quantiles_at(x: Tensor) -> Tensor:
        """A few outputs at a time, as sorting takes several copies."""
        parts = _runs_at(emulator, x, names, seed).split(SORTED_OUTPUTS, dim=1)
        return torch.cat([part.nanquantile(levels, dim=0) for part in parts], dim=1)

    quantiles = torch.stack(list(map(quantiles_at, regions)))
    whole, narrowed = (quantiles[:, -1] - quantiles[:, 0]).cpu().numpy()
    result = xr.Dataset(
        {
            "quantiles": (("region", "quantile", "output"), quantiles.cpu().numpy()),
            "interval_share": ("output", _share(narrowed, whole)),
            "observed": ("output", np.isin(names, observations.names)),
        },
        {"region": ["whole space", "NROY"], "quantile": list(QUANTILES), "output": names, "units": ("output", units)},
        {"section": "learned", "kind": "induced"},
    )
    if (data := emulator.data) is None or observations.fields:
        return result
    y, meets = data.columns(names), observations.within(data.columns(observations.names))
    every, some = (
        np.fmax.reduce(rows, initial=np.nan) - np.fmin.reduce(rows, initial=np.nan) for rows in (y, y[meets])
    )
    share = _share(some, every) if meets.sum() > 1 else np.full(len(names), np.nan)
    return result.assign(range_share=("output", share), runs_within_limits=int(meets.sum()))


def rank_observations(
    emulator: Emulator,
    projection: str,
    nroy: NroyPoints | None = None,
    errors: Mapping[str, float | None] | Sequence[str] | None = None,
    *,
    seed: int = 0,
) -> xr.Dataset:
    """Rank outputs by how much observing each would narrow the output `projection`, before its value is known.

    Each point in turn plays the truth. The others are weighted by how well they explain its noisy observation,
    and their mean projection is compared with its own.

    Args:
        emulator: It must predict the projection and the candidates.
        projection: The output to be narrowed.
        nroy: What is plausible so far, as for `induced_constraints`. By default, the whole space.
        errors: The candidates' names or patterns, or each one's sd, discrepancy included. By default, all other
            scalar outputs. With no sd, one gets a tenth of its standard deviation over the whole space.
        seed: For the simulated observations.

    Returns:
        A Dataset over `candidate`, best first: `sd_after`, the projection's expected sd; `narrowing`, the share by
        which that is below `sd_before`; its standard error, `narrowing_error`; and the `observation_sd` that was used,
        with `sd_stated` true where you gave it.

    Raises:
        DataError: The projection is a field or does not vary, there is no candidate, a name is unknown, an sd is
            negative, or there are fewer than 50 NROY points.

    Example:
        >>> model = em.from_function(lambda x: x[:, [0, 1, 0]], {"a": (0, 1), "b": (0, 1)}, ["cVeg", "lai", "npp"])
        >>> ranking = em.rank_observations(model, "cVeg")
        >>> ranking["candidate"].values.tolist(), ranking["narrowing"].round(1).values.tolist()
        (['npp', 'lai'], [0.9, 0.0])
    """
    scalars = _scalars(emulator)
    emulator.positions([check_type("projection", projection, str)])
    if projection not in scalars:
        raise DataError(f"The projection must be one number a run, and {projection!r} is a field.")
    stated = candidate_errors(errors, scalars, projection)
    names = list(stated)
    everywhere = _whole_space(emulator, nroy, seed)
    x = everywhere if nroy is None else _points(emulator, nroy)
    chosen = list(dict.fromkeys([projection, *names]))
    columns = [chosen.index(name) for name in names]
    values = _runs_at(emulator, x, chosen, seed)
    values = values[values.isfinite().all(dim=1)]
    if len(values) < FEWEST_POINTS or not (before := values[:, 0].std()) > 0:
        raise DataError(f"{projection!r} does not vary among these points, or is NaN, so nothing can narrow it.")
    spread = np.nanstd(_runs_at(emulator, everywhere, chosen, seed)[:, columns].cpu().numpy(), axis=0)
    sd = np.array([USUAL_ERROR * own if e is None else e for e, own in zip(stated.values(), spread, strict=True)])

    target = (values[:, 0] - values[:, 0].mean()) / before
    noise = emulator.tensor(np.random.default_rng([seed, 1]).normal(size=min(len(values), MOST_TRUTHS)))
    squares = []
    with progress("Ranking observations", len(names)) as update:
        for i, column in enumerate(columns):
            update(i)
            squares.append((_expected(target, values[:, column], float(sd[i]), noise) - target[: len(noise)]) ** 2)
    after, prior = torch.stack(squares), target[: len(noise)] ** 2
    ratio = after.mean(dim=1) / prior.mean()
    ratio_error = (after - ratio[:, None] * prior).std(dim=1) / prior.mean() / len(noise) ** 0.5
    left = ratio.clamp(1e-300, 1).sqrt().cpu().numpy()
    return xr.Dataset(
        {
            "narrowing": ("candidate", 1 - left),
            "narrowing_error": ("candidate", ratio_error.cpu().numpy() / (2 * left)),
            "sd_after": ("candidate", left * float(before)),
            "observation_sd": ("candidate", sd),
            "sd_stated": ("candidate", [error is not None for error in stated.values()]),
            "sd_before": float(before),
        },
        {"candidate": names, "units": ("candidate", emulator.units_of(names))},
        {"section": "learned", "kind": "ranking", "projection": projection, "units": emulator.units[projection]},
    ).isel(candidate=np.argsort(left, kind="stable"))


def candidate_errors(
    errors: Mapping[str, float | None] | Sequence[str] | None, outputs: Sequence[str], projection: str
) -> dict[str, float | None]:
    """Each candidate's sd, or None where the user gave none."""
    stated: dict[str, float | None]
    if isinstance(errors, Mapping):
        stated = by_name(errors, outputs, "scalar output")
    elif errors is None:
        stated = dict.fromkeys(name for name in outputs if name != projection)
    else:
        stated = dict.fromkeys(select(errors, outputs, "scalar output"))
    if bad := [name for name, sd in stated.items() if not (sd is None or (isinstance(sd, Real) and 0 <= sd < np.inf))]:
        raise DataError(f"The sd of the candidate {listing(bad)} must be a number of 0 or more.")
    if not stated:
        raise DataError(f"There is no output to observe besides {projection!r}.")
    return stated


def _expected(target: Tensor, candidate: Tensor, sd: float, noise: Tensor) -> Tensor:
    """The mean of `target` given a noisy observation of `candidate` at each of the first points, from the others."""
    if not (spread := float(candidate.std())) > 0:
        return torch.zeros_like(noise)
    # An exact observation would give all the weight to one neighbour, whose own scatter would then count as error.
    width = max(sd, spread * max(30 / len(candidate), len(candidate) ** -0.5))
    candidate = (candidate - candidate.mean()) / width
    seen, parts = candidate[: len(noise)] + noise * (sd / width), []
    for rows in torch.arange(len(noise), device=noise.device).split(tile_size(noise.device, 4 * len(candidate))):
        logits = (seen[rows, None].float() - candidate.float()).square_().mul_(-0.5).clamp_min_(-60)
        parts.append(logits.scatter_(1, rows[:, None], -torch.inf).softmax(dim=1) @ target.float())
    return torch.cat(parts).double()


def _runs_at(emulator: Emulator, x: Tensor, names: list[str], seed: int) -> Tensor:
    return runs_at(emulator, x, np.array(emulator.positions(names)), seed)


def _points(emulator: Emulator, nroy: NroyPoints) -> Tensor:
    if isinstance(nroy, xr.Dataset) and "points" in nroy:
        nroy = nroy["points"].isel(point=spread_sample(nroy.sizes["point"], POINTS))
    x, _ = as_matrix(nroy, emulator.space)
    if len(x) < FEWEST_POINTS:
        raise DataError(f"This needs at least {FEWEST_POINTS} NROY points, not {len(x)}. sample_nroy finds more.")
    return emulator.tensor(x[np.random.default_rng(0).permutation(spread_sample(len(x), POINTS))])


def _whole_space(emulator: Emulator, nroy: NroyPoints | None, seed: int) -> Tensor:
    sampler = UniformSampler(drawn_space(emulator, nroy), seed, emulator.device)
    return sampler(torch.arange(POINTS, device=emulator.device))


def _scalars(emulator: Emulator) -> list[str]:
    names = [name for name in check_type("emulator", emulator, Emulator).outputs if name not in emulator.fields]
    if not names:
        raise DataError("This needs outputs that are one number a run, and the emulator has only fields.")
    return names


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.full(len(part), np.nan), where=whole > 0)

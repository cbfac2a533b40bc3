"""From an ensemble to an emulator, for any model."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emulators.core import distributed
from emulators.data.ensemble import Ensemble
from emulators.data.fields import side_by_side
from emulators.data.names import by_name
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, EmulatorWarning, check_count, listing
from emulators.models import MODELS, make_model
from emulators.models.base import HeldOut, Model, Problem
from emulators.models.principal_components import Expanded, Reduction, calibration, reduced_outputs
from emulators.models.scaling import InputScaler, Output, Scaled, standardise, to_latent

Fitted = tuple[Emulator, HeldOut | None]


class NothingFitted(EmulatorError):
    """`failures` has the reason for each output, by name."""

    def __init__(self, failures: dict[str, str]):
        super().__init__(failures)  # So that it can be pickled, to come back from another process.
        self.failures = failures

    def __str__(self) -> str:
        return f"No output could be fitted. {describe_failures(self.failures)}"


def output_specs(
    data: Ensemble, transforms: Mapping[str, str | None] | None, bounds: Mapping[str, Sequence[float | None]] | None
) -> list[Output]:
    if not isinstance(data, Ensemble):
        raise DataError(f"fit takes what emulators.read returns, not a {type(data).__name__}.")
    try:
        transforms, bounds = by_name(transforms, data.outputs, "output"), by_name(bounds, data.outputs, "output")
    except DataError as error:  # They may come from a study file, which the user has not seen.
        raise DataError(f"In transforms or bounds: {error}") from error
    return [
        Output(name, data.units.get(name, ""), transforms.get(name), *_ends(name, bounds.get(name, (None, None))))
        for name in data.outputs
    ]


def _ends(name: str, pair: Sequence[float | None]) -> tuple[float | None, float | None]:
    try:
        lower, upper = (None if end is None or math.isinf(float(end)) else float(end) for end in pair)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The bounds of {name!r} must be a pair such as [0, 100] or [0, null], not {pair!r}."
        ) from error
    return lower, upper


def component_counts(data: Ensemble, given: int | Mapping[str, int | None] | None) -> dict[str, int]:
    if given is not None and not data.fields:
        raise DataError("Components are for fields, and every output here is one number a run.")
    fields = list(data.fields)
    each = by_name(given, fields, "field") if isinstance(given, Mapping) else dict.fromkeys(fields, given)
    return {name: check_count(f"components of {name}", count, 1) for name, count in each.items() if count is not None}


def check_stream(data: Ensemble, model: str) -> None:
    if data.stream and not MODELS[model].streams:
        raise EmulatorError(f"{model} needs all its rows in memory. Use model=mlp for rows that are streamed.")


def fit_emulator(
    data: Ensemble,
    specs: Sequence[Output],
    name: str,
    options: Mapping[str, Any],
    seed: int,
    device: torch.device,
    *,
    validation: Ensemble | None = None,
    log_dir: Path | None = None,
    resume_dir: Path | None = None,
    components: Mapping[str, int] | None = None,
    refit: bool = True,
) -> Fitted:
    """Scale the data, fit the outputs in `specs`, and keep those that succeed.

    Also returns any predictions that the model made of rows that it held back, in physical units.
    Unless `refit`, those of a GP are its closed-form leave-one-out, and its variance is not calibrated.
    """
    model = make_model(name, options)
    check_stream(data, name)
    distributed.agree("runs or settings", lambda: (data.hash, specs, model, seed, components))
    if distributed.rank():
        log_dir = resume_dir = None
    pilot = partial(_fit_scalars, name=name, model=model, seed=seed, device=device, refit=refit)
    final = partial(pilot, log_dir=log_dir, resume_dir=resume_dir)
    empty = np.asarray(np.isnan(data.y).all(axis=0))
    failures = {spec.name: "no run has a value of it" for spec in specs if empty[data.layout.slices[spec.name]].all()}
    while specs := [spec for spec in specs if spec.name not in failures]:
        try:
            if any(spec.name in data.fields for spec in specs):
                fields = _Fields(data, specs, device, components or {})
                fields.truncate(pilot)
                emulator, held_out = fields.fit(final, validation)
            else:
                emulator, held_out = final(data, specs, validation=validation)
        except NothingFitted as error:
            failures |= error.failures
        else:
            return replace(emulator, failures=failures | emulator.failures, given_components=components or {}), held_out
    raise NothingFitted(failures)


def _fit_scalars(
    data: Ensemble,
    specs: Sequence[Output],
    *,
    name: str,
    model: Model,
    seed: int,
    device: torch.device,
    refit: bool,
    validation: Ensemble | None = None,
    log_dir: Path | None = None,
    resume_dir: Path | None = None,
) -> Fitted:
    names = [spec.name for spec in specs]
    scaler = InputScaler(data.space).to(device)
    y, centre, scale = standardise(to_latent(torch.tensor(data.columns(names), device=device), specs))

    def scaled(x: np.ndarray, y: np.ndarray) -> tuple[Tensor, Tensor]:
        latent = to_latent(torch.tensor(y, device=device), specs)
        return scaler(torch.tensor(x, device=device)), (latent - centre) * torch.where(scale > 0, 1 / scale, 0)

    def stream(seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        for x, y in data.stream.chunks(seed) if data.stream else ():
            yield scaled(x, y[:, data.layout.positions(names)])

    inner, failed, held_out, choice = model.fit(
        Problem(
            scaler(torch.tensor(data.x, device=device)),
            y,
            torch.tensor(data.groups, device=device),
            seed,
            log_dir,
            resume_dir,
            None if validation is None else scaled(validation.columns(data.inputs), validation.columns(names)),
            stream if data.stream else None,
            data.sampled_from if data.stream else 0,
            refit,
        )
    )
    failures = {names[i]: reason for i, reason in failed.items()}
    if not (kept := [i for i in range(len(specs)) if i not in failed]):
        raise NothingFitted(failures)
    specs = [specs[i] for i in kept]
    predictor = Scaled(inner, data.space, specs, centre[kept], scale[kept])
    if held_out:
        mean, variance = predictor.physical(held_out.mean, held_out.variance)
        held_out = held_out._replace(mean=mean, variance=variance)
    emulator = Emulator(predictor, data.space, specs, device, name, asdict(model), seed, data, failures, choice=choice)
    return emulator, held_out


class _Fields:
    """Fits fields as scalars: the scores of their components, beside the outputs that were scalars already."""

    def __init__(self, data: Ensemble, specs: Sequence[Output], device: torch.device, given: Mapping[str, int]):
        self.data, self.specs, self.given = data, specs, given
        self.tensor = partial(torch.tensor, device=device)
        self.scalars = [spec for spec in specs if spec.name not in data.fields]
        self.reductions = {spec.name: self._reduction(spec) for spec in specs if spec.name in data.fields}

    def _reduction(self, spec: Output) -> Reduction:
        y, groups = self.tensor(self.data.columns([spec.name])), self.tensor(self.data.groups)
        return Reduction(spec, self.data.fields[spec.name], y, groups, self.given.get(spec.name))

    def truncate(self, fit: Callable[..., Fitted]) -> None:
        """Where a field's number of components is not given, a first fit of many shows how few will do."""
        free = {name: reduction for name, reduction in self.reductions.items() if name not in self.given}
        tried = {name: reduction.scores for name, reduction in free.items() if max(reduction.counts) > 1}
        if not tried:
            return
        with warnings.catch_warnings(action="ignore", category=EmulatorWarning):
            _, held_out = self._fit(fit, [], tried, None)
        if held_out is not None:
            for name, part in side_by_side({name: scores.shape[1] for name, scores in tried.items()}).items():
                free[name].truncate(held_out.rows, held_out.mean[:, part])

    def fit(self, fit: Callable[..., Fitted], validation: Ensemble | None) -> Fitted:
        views = {name: reduction.views() for name, reduction in self.reductions.items()}
        scores = {name: reduction.scores @ views[name] for name, reduction in self.reductions.items()}
        truth, table = {}, None
        if validation is not None:
            truth = {name: self.tensor(validation.on(self.data.layout.select([name]))) for name in views}
            found = {name: self.reductions[name].scores_of(y) @ views[name] for name, y in truth.items()}
            table = _table(validation, self.scalars, found)[0]
        reduced, held_out = self._fit(fit, self.scalars, scores, table)
        specs = [spec for spec in self.specs if spec.name not in reduced.failures]
        assert isinstance(reduced.predictor, Scaled)
        expand = partial(Expanded, reduced.predictor, [spec.name for spec in specs])
        draft = expand([one.basis(views[name]) for name, one in self.reductions.items()])

        bases, cells = [], []
        tested = None if table is None or held_out else reduced.moments(self.tensor(table.columns(reduced.inputs)))
        for name, (basis, part) in draft.parts.items():
            reduction = self.reductions[name]
            if held_out:
                rows, *moments, _ = held_out
                mean, variance = reduction.held_out(basis, views[name], rows, *(one[:, part] for one in moments))
                factor, without_each = calibration(mean - reduction.latent[rows], variance)
                cells.append(basis.physical(mean, variance * without_each))
                basis = basis.rescaled(factor)
            elif tested:
                mean, variance = basis.latent(tested[0][:, part], tested[1][:, part])
                basis = basis.rescaled(calibration(mean - basis.spec.to_latent(truth[name]), variance)[0])
            bases.append(basis)
        if held_out:
            means, variances = zip(*cells, strict=True)
            held_out = held_out._replace(
                mean=draft.joined(held_out.mean, means), variance=draft.joined(held_out.variance, variances)
            )
        return replace(reduced, predictor=expand(bases), specs=specs, data=self.data), held_out

    def _fit(
        self, fit: Callable[..., Fitted], scalars: list[Output], scores: dict[str, Tensor], validation: Ensemble | None
    ) -> Fitted:
        """A field fails if any of its scores does."""
        table, specs = _table(self.data, scalars, scores)
        owners = [spec.name for spec in scalars] + [name for name, one in scores.items() for _ in range(one.shape[1])]
        owner = dict(zip(table.outputs, owners, strict=True))
        try:
            emulator, held_out = fit(table, specs, validation=validation)
            if any(owner[name] in scores for name in emulator.failures):
                raise NothingFitted(emulator.failures)
        except NothingFitted as error:
            raise NothingFitted({owner[name]: reason for name, reason in error.failures.items()}) from None
        return emulator, held_out


def _table(data: Ensemble, scalars: list[Output], scores: dict[str, Tensor]) -> tuple[Ensemble, list[Output]]:
    specs = reduced_outputs(scalars, {name: one.shape[1] for name, one in scores.items()})
    y = np.hstack([data.columns([spec.name for spec in scalars]), *(one.cpu().numpy() for one in scores.values())])
    return replace(data, outputs=[spec.name for spec in specs], y=y, fields={}), specs


def describe_failures(failures: Mapping[str, str]) -> str:
    return f"Not fitted: {listing((f'{name} ({reason})' for name, reason in failures.items()), 5)}."

"""Shared and separate parameters: `combine` joins emulators, and `free` gives each PFT its own value of some inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd

from emulators.composition import Use, compose, with_common_runs
from emulators.data.io.table import tidy
from emulators.data.names import Names, select
from emulators.data.space import Parameter, Space
from emulators.data.units import units_conflict
from emulators.emulator import COMBINED, FREED, Emulator
from emulators.errors import DataError, EmulatorError, check_type, listing, unknown, warn
from emulators.validation.combined_errors import with_held_out_errors


def combine(emulators: Sequence[Emulator]) -> Emulator:
    """Combine emulators whose inputs overlap into one, over the union of their inputs.

    Inputs of the same name are shared. Where their ranges differ, the range is the overlap, in which none of the
    emulators extrapolates. Each emulator becomes one of the result's `blocks`, or brings its own. Errors keep their
    correlation between emulators that were fitted to the same runs, and are otherwise independent.

    Args:
        emulators: Of any model, with scalars or fields; or wrapped functions, or combined or freed emulators. They
            share their models with the result, so move them with `to` first.

    Returns:
        An emulator of all their outputs, in the order given.

    Raises:
        DataError: If an output is in two of them, or is also an input; or a shared input has ranges that do not
            overlap, or other units, another scale or another distribution in one than in another.
        EmulatorError: If there are none, or they are on different devices.

    Example:
        >>> trees = em.from_function(lambda x: x.sum(dim=1), {"q10": (1, 3), "height": (0, 9)}, ["forest"])
        >>> grasses = em.from_function(lambda x: x.prod(dim=1), {"q10": (2, 4), "sla": (0, 1)}, ["meadow"])
        >>> both = em.combine([trees, grasses])
        >>> both.inputs, both.space["q10"].lower, [block.inputs for block in both.blocks]
        (['q10', 'height', 'sla'], 2.0, [[0, 1], [0, 2]])
    """
    if not isinstance(emulators, Sequence) or not emulators:
        raise EmulatorError("combine takes a list of emulators, as in combine([trees, grasses]).")
    parameters: dict[str, Parameter] = {}
    for emulator in emulators:
        for new in check_type("emulator", emulator, Emulator).space:
            parameters[new.name] = _shared(parameters[new.name], new) if new.name in parameters else new
    outputs = pd.Index([name for emulator in emulators for name in emulator.outputs])
    if outputs.has_duplicates:
        raise DataError(
            f"More than one of the emulators predicts {listing(outputs[outputs.duplicated()].unique())}. "
            "Give each output a name of its own, or fit it in only one."
        )
    if chained := [name for name in outputs if name in parameters]:
        raise DataError(
            f"{listing(chained)} is an output of one emulator and an input of another, and combine does not feed one "
            "into the next. Rename one of the two."
        )
    if len({emulator.device for emulator in emulators}) > 1:
        raise EmulatorError("The emulators are on different devices. Move them to one with `to`.")
    space = Space(parameters.values(), [text for own in emulators for text in own.space.constraints])
    uses = [
        Use(own.outputs[0], own, [space.names.index(name) for name in own.inputs], list(range(own.layout.size)))
        for own in emulators
    ]
    return _composed(COMBINED, space, uses)


def _composed(model: str, space: Space, uses: Sequence[Use]) -> Emulator:
    whole = with_held_out_errors(with_common_runs(compose(model, space, uses)))
    lost = [use.label for use in uses if use.emulator.data and use.emulator.data.others]
    if lost and not (whole.data and whole.data.others):
        warn(
            f"Some runs failed, blew up or collapsed for {listing(lost)}, and the other emulators do not have those "
            "runs. So a match or a next wave of the combination does not keep away from where that happens."
        )
    return whole


def _shared(first: Parameter, second: Parameter) -> Parameter:
    """One input as two emulators have it."""
    free_to_differ = {"lower", "upper", "default", "group"} | (
        set() if units_conflict(first.units, second.units) else {"units"}
    )
    for key in (field.name for field in fields(Parameter) if field.name not in free_to_differ):
        if getattr(first, key) != getattr(second, key):
            raise DataError(
                f"The shared input {first.name!r} has the {key} {getattr(first, key)!r} in one emulator, and "
                f"{getattr(second, key)!r} in another. Fit both with the same, or rename it if they are two inputs."
            )
    lower, upper = max(first.lower, second.lower), min(first.upper, second.upper)
    if lower > upper:
        raise DataError(
            f"The shared input {first.name!r} is from {first.lower:g} to {first.upper:g} in one emulator, and from "
            f"{second.lower:g} to {second.upper:g} in another. The ranges must overlap."
        )
    defaults = (own.default for own in (first, second) if own.default is not None and lower <= own.default <= upper)
    words = {key: getattr(first, key) or getattr(second, key) for key in ("units", "group")}
    return replace(first, lower=lower, upper=upper, default=next(defaults, None), **words)


def free(
    emulator: Emulator, inputs: Names, by: str | Mapping[str, Mapping[str, Any]], *, labels: Sequence[Any] | None = None
) -> Emulator:
    """Free some inputs of an emulator that was trained with its PFTs tied, so that each PFT has its own value.

    This assumes that a PFT's outputs depend only on the shared inputs and on its own values of the freed ones.

    Args:
        emulator: Any, even a wrapped function. It is left as it is, and becomes the result's `tied`.
        inputs: Names or patterns of the inputs to free. The rest are shared.
        by: The coordinate of its fields that gives each cell's PFT, layer or site, such as "pft". For scalars, that
            name and each one's label, as in `{"pft": {"oak_lai": 7, "grass_lai": 13}}`. An output with no label is
            left out, with a warning.
        labels: Keep only these, in this order. The cells of the others are masked.

    Returns:
        An emulator with inputs such as `slatop[pft=3]` in place of `slatop`, and one of its `blocks` for each label.
        The tied runs are its training runs, and give its held-out errors.

    Raises:
        DataError: If an input, an output or a label is unknown, or no output has the coordinate.

    Example:
        >>> space, sizes = {"q10": (1, 3), "sla": (0, 1)}, torch.tensor([1, 10])
        >>> tied = em.from_function(lambda x: x[:, :1] * x[:, 1:] * sizes, space, ["oak", "grass"])
        >>> freed = em.free(tied, ["sla"], {"pft": {"oak": 7, "grass": 13}})
        >>> freed.inputs
        ['q10', 'sla[pft=7]', 'sla[pft=13]']
        >>> freed.predict([[2, 0.5, 0.25]]).to_frame()[["oak_mean", "grass_mean"]].values.tolist()
        [[1.0, 5.0]]
    """
    freed = select(inputs, check_type("emulator", emulator, Emulator).inputs, "input")
    if not freed:
        raise DataError("Name at least one input to free.")
    dim, owners = _owners(emulator, by)
    found = [label for label in dict.fromkeys(owners) if label]
    kept = found if labels is None else list(dict.fromkeys(map(_label, np.atleast_1d(labels))))
    if stray := [label for label in kept if label not in found]:
        raise DataError(unknown(dim, stray[0], found))
    if not kept:
        raise DataError("`labels` must keep at least one.")
    names = {label: {name: _element(name, f"{dim}={label}") for name in freed} for label in kept}
    elements = (
        replace(parameter, name=name)
        for parameter in emulator.space
        for name in dict.fromkeys(own.get(parameter.name, parameter.name) for own in names.values())
    )
    space = Space(elements, [text for own in names.values() for text in emulator.space.renamed(own).constraints])
    place = {name: i for i, name in enumerate(space.names)}
    uses = [
        Use(
            f"{dim}={label}",
            emulator,
            [place[own.get(name, name)] for name in emulator.inputs],
            np.flatnonzero(owners == label).tolist(),
        )
        for label, own in names.items()
    ]
    _warn_of_split_budgets(emulator, np.where(np.isin(owners, kept), owners, ""))
    return _composed(FREED, space, uses)


def _warn_of_split_budgets(emulator: Emulator, owners: np.ndarray) -> None:
    for budget in (budget for projection, _, _ in emulator.projections for budget in projection.budgets):
        if len(set(owners[emulator.positions([name for name in budget.names if name in emulator.outputs])])) > 1:
            warn(f"The budget {budget.text!r} no longer holds, as its outputs do not all have the same label.")


def _owners(emulator: Emulator, by: str | Mapping[str, Mapping[str, Any]]) -> tuple[str, np.ndarray]:
    """The name of what the inputs are freed by, and each column's label, which is empty if it has none."""
    each = {by: {}} if isinstance(by, str) else by
    if not isinstance(each, Mapping) or [isinstance(own, Mapping) for own in each.values()] != [True]:
        raise DataError("`by` is a coordinate's name, such as 'pft', or labels by output, as in {'pft': {'oak': 7}}.")
    ((dim, given),) = each.items()
    owners = np.full(emulator.layout.size, "", dtype=object)
    for name, field in emulator.fields.items():
        if dim in field.grid.coords or dim in field.dims:
            values = field.grid[dim].variable.set_dims(field.grid.sizes).transpose(*field.dims).to_numpy()
            codes, distinct = pd.factorize(values.ravel()[field.cells])
            owners[emulator.layout.slices[name]] = np.array([*map(_label, distinct), ""], dtype=object)[codes]
    for name, label in given.items():
        owners[emulator.positions([tidy(name)])] = _label(label)
    if not owners.any():
        known = [str(key) for field in emulator.fields.values() for key in field.grid.coords]
        start = unknown("coordinate", dim, known) if known else f"No output has a coordinate {dim!r}."
        raise DataError(f"{start} For scalars, give each one's label, as in by={{{dim!r}: {{'oak': 7}}}}.")
    if lost := [name for name, part in emulator.layout.slices.items() if not owners[part].any()]:
        warn(f"Left out {listing(lost)}, with no {dim}. Give a label in `by`, or derive a total from the result.")
    return dim, owners


def _label(value: Any) -> str:
    """As in the name of a cell, so 3.0 is `3`."""
    text = value.decode() if isinstance(value, bytes) else str(value)
    return text.strip() if isinstance(value, str | bytes) else text.removesuffix(".0")


def _element(name: str, index: str) -> str:
    return f"{name[:-1]},{index}]" if name.endswith("]") and "=" in name else f"{name}[{index}]"

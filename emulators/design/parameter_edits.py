"""Which elements of a parameter file each parameter sets or scales, and the values that a run gives them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from emulators.core.types import Floats, Mask
from emulators.data.io.table import NUMBER, as_number
from emulators.design.parameter_files import FileVariable, ParameterFile, variable_of
from emulators.design.templates import RunValues, Unmoved
from emulators.errors import DataError, listing


@dataclass(frozen=True)
class VariableEdit:
    """The parameters of one variable."""

    variable: FileVariable
    setters: list[str]
    owners: NDArray[np.intp]
    """For each element, the position of its setter, or -1."""
    multipliers: dict[str, Mask]

    @classmethod
    def of(
        cls, file: ParameterFile, variable: FileVariable, names: list[str], scaling: Collection[str]
    ) -> "VariableEdit":
        """A missing element stays missing, unless a parameter names no others."""
        setters, multipliers, present = {}, {}, variable.present
        for name in names:
            chosen = file.elements(variable, name)
            given = variable.values[chosen & present]
            if name in scaling:
                if not given.any():
                    raise DataError(f"{name} is 0 or missing in {file.path}, so a multiplier would not change it.")
                multipliers[name] = chosen & present
                continue
            if name == variable.name and len(distinct := np.unique(given)) > 1:
                dim = variable.dims[-1]
                raise DataError(
                    f"{name} has several values in {file.path} ({listing((f'{v:g}' for v in distinct), 4)}), and one "
                    f"number would replace them all. Make it a multiplier, give it ranges, name an element as in "
                    f"{name}[{dim}={file.labels(variable, dim)[-1]}], or call it {name}[:] to set them all."
                )
            setters[name] = chosen & present if given.size else chosen
        for name, chosen in multipliers.items():
            if clash := [other for other in setters if (setters[other] & chosen).any()]:
                raise DataError(f"{name} scales values that {clash[0]} sets in {file.path}. Make both multipliers.")
        return cls(variable, list(setters), owners_of(setters, variable.values.shape), multipliers)

    @property
    def names(self) -> list[str]:
        return [*self.setters, *self.multipliers]

    def taken(self, values: Floats) -> dict[str, list[float]]:
        """Each parameter's elements, out of the whole variable."""
        masks = {name: self.owners == i for i, name in enumerate(self.setters)} | self.multipliers
        return {name: values[chosen].tolist() for name, chosen in masks.items()}

    def values(self, run: RunValues) -> Floats:
        """The whole variable in a run's file. Raises a `DataError` if its type cannot hold that."""
        moved = np.array([*(not isinstance(run[name], Unmoved) for name in self.setters), False])
        variable, changed = self.variable, np.array(moved[self.owners])
        given = np.array([*(_number(run, name) for name in self.setters), np.nan])
        values = np.where(changed, given[self.owners], variable.values)
        for name, chosen in self.multipliers.items():
            values[chosen] *= _number(run, name)
            changed |= chosen
        if fault := variable.fault(values[changed]):
            raise DataError(f"Member {run['member']} gives {variable.name} the value {fault}.")
        return values


def file_edits(file: ParameterFile, names: Sequence[str], scaling: Collection[str]) -> list[VariableEdit]:
    """One for each of the file's variables that any of the parameters names."""
    grouped: dict[str, list[str]] = {}
    for name in names:
        if (variable := variable_of(name)) in file.variables:
            grouped.setdefault(variable, []).append(name)
    return [VariableEdit.of(file, file.variables[variable], own, scaling) for variable, own in grouped.items()]


def owners_of(chosen: Mapping[str, Mask], shape: tuple[int, ...]) -> NDArray[np.intp]:
    """For each element, the position of the narrowest parameter that has it, or -1: `a[pft=3]` overrides `a`."""
    names, masks = list(chosen), list(chosen.values())
    owners = np.full(shape, -1)
    for i in sorted(range(len(masks)), key=lambda i: -masks[i].sum()):
        for other in np.unique(owners[masks[i] & (owners >= 0)]):
            if (masks[i] & ~masks[other]).any() or masks[i].sum() == masks[other].sum():
                raise DataError(f"{names[other]} and {names[i]} set the same value. Leave one of them out.")
        owners[masks[i]] = i
    return owners


def _number(run: RunValues, name: str) -> float:
    value = run[name]
    if isinstance(value, str) and not re.fullmatch(NUMBER, value):
        raise DataError(f"Member {run['member']} gives {name} the word {value!r}, but the file holds numbers there.")
    return as_number(value) if isinstance(value, str) else value

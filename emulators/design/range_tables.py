"""Reading tables of ranges: numbers, percentages of a base file's values, and lists and tables by PFT."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from emulators.core.files import Paths
from emulators.core.types import Floats
from emulators.data.io.formats import read_table
from emulators.data.io.table import NUMBER, Source, Table, as_number
from emulators.data.names import Names, as_list, named, refuse_repeats
from emulators.design.parameter_files import FileVariable, ParameterFile, base_files, variable_of
from emulators.errors import DataError, check_choice, listing, unknown, warn

_HEADINGS = {
    "name": ("name", "param", "parameter"),
    "min": ("min", "lower"),
    "max": ("max", "upper"),
    "loc": ("loc", "location"),
    "scale": ("scale",),
    "pft_mins": ("pft_mins", "pft mins"),
    "pft_maxs": ("pft_maxs", "pft maxs"),
}
_NOTICEABLE = 1e-3
"""The part of a range by which two tables may differ through rounding."""


@dataclass(frozen=True)
class ElementBounds:
    """What 0 and 1 mean for each element of a variable. Both are NaN for those that do not vary."""

    file: ParameterFile | None
    """None for a single number that is in a namelist or a template."""
    variable: FileVariable
    lower: Floats
    upper: Floats
    log: bool

    def within(self, name: str) -> "ElementBounds":
        """For only the elements that a name such as `slatop[pft=3]` selects."""
        if not self.file:
            element = variable_of(self.variable.name) + name.removeprefix(variable_of(name))
            return replace(self, variable=replace(self.variable, name=element))
        chosen = self.file.elements(self.variable, name) & ~np.isnan(self.lower)
        if not chosen.any():
            raise DataError(f"{name} has no bounds, or is missing in {self.file.path}.")
        return replace(self, lower=np.where(chosen, self.lower, np.nan), upper=np.where(chosen, self.upper, np.nan))


def read_bounds(
    table: Source | None,
    netcdf: Paths,
    json: Paths,
    lower: Source | None,
    upper: Source | None,
    variables: Mapping[str, Names],
) -> tuple[dict[str, list[ElementBounds]], list[ParameterFile], list[str], list[str]]:
    """The attributes of `Ranges`, from the arguments of `Ranges.read`."""
    rows = {} if table is None else _rows(table)
    lows, highs = ({} if source is None else _by_label(source) for source in (lower, upper))
    cells = [{f"{name} under {label}" for name, row in own.items() for label in row} for own in (lows, highs)]
    if odd := sorted(cells[0] ^ cells[1]):
        raise DataError(f"Only one of the tables `lower` and `upper` has a bound for {listing(odd, 3)}. Give both.")
    rows |= {name: dict.fromkeys(_HEADINGS, "") | {"loc": "P"} for name in lows if name not in rows}
    if not rows:
        raise DataError("Ranges need a table with at least one parameter.")
    for name in variables:
        if name not in rows:
            raise DataError(f"variables: {unknown('parameter', name, rows)}")
    targets = {name: as_list(variables.get(name, variable_of(name))) for name in rows}
    in_namelist = [name for name, row in rows.items() if row["loc"].upper() == "N"]
    wanted = {target for name, own in targets.items() if name not in in_namelist for target in own}
    files = [kind.read(path, wanted) for path, kind in base_files(netcdf, json).items()]
    bounds: dict[str, list[ElementBounds]] = {name: [] for name in rows}
    lacking: list[str] = []
    notes: list[str] = []
    for name, row in rows.items():
        for target in targets[name]:
            holders = [file for file in files if target in file.variables and name not in in_namelist]
            if len(holders) > 1:
                raise DataError(f"{target} is in both {holders[0].path} and {holders[1].path}. Give one of them.")
            is_plain = name not in lows and all(re.fullmatch(NUMBER, row[key]) for key in ("min", "max"))
            if not holders and not is_plain and name in in_namelist:
                raise DataError(f"{name} is in the namelist, so its min and max must be numbers.")
            if not holders and (row["loc"].upper() == "P" or not is_plain):
                if name in variables:
                    names = [other for file in files for other in file.names]
                    raise DataError(f"{name} stands for {target}. {unknown('base file variable', target, names)}")
                lacking.append(name)
                continue
            own = _from_row(name, row, target if holders or name in variables else name, next(iter(holders), None))
            own = _overridden(name, own, lows[name], highs[name], notes) if name in lows else own
            if np.isinf([own.lower, own.upper]).any():
                raise DataError(f"{name} has an infinite bound. Give it finite ones.")
            if own.log and ((own.lower <= 0) | (own.upper <= 0))[own.lower != own.upper].any():
                raise DataError(f"{name} has a log scale, which needs bounds above zero.")
            bounds[name].append(own.within(name) if own.file else own)
    if lacking:
        warn(f"The base file lacks {listing(lacking, len(lacking))}, which cannot be written as the ranges stand.")
    if notes:
        warn(f"The tables by PFT disagree with the table of ranges. {' '.join(notes)}")
    return bounds, files, lacking, in_namelist


def _rows(source: Source) -> dict[str, dict[str, str]]:
    """Each parameter's cells, as text."""
    table = read_table(source, [heading for usual in _HEADINGS.values() for heading in usual])
    found = {key: named(table.names, usual) for key, usual in _HEADINGS.items()}
    if absent := [key for key in ("name", "min", "max") if not found[key]]:
        raise DataError(f"{table.label} has no column {listing(absent)}. Ranges need name, min and max.")
    if unused := [name for name in table.names if name not in (*found.values(), table.counter)]:
        warn(f"Ignored {listing(unused)} in {table.label}. The headings that count are {listing(_HEADINGS)}.")
    names = table.row_names(str(found["name"]))
    refuse_repeats(names, "Parameters")
    cells = {key: _cells(table, heading) if heading else [""] * len(names) for key, heading in found.items()}
    for place in cells["loc"]:
        check_choice("loc", place.upper() or "P", ("P", "N"))
    for scale in cells["scale"]:
        check_choice("scale for ranges", scale.lower() or "linear", ("linear", "log"))
    return {name: {key: column[i] for key, column in cells.items()} for i, name in enumerate(names)}


def _cells(table: Table, heading: str) -> list[str]:
    return [cell.replace(",", ".") if table.decimal_comma else cell for cell in table.text(heading)]


def _by_label(source: Source) -> dict[str, dict[str, float]]:
    """For each parameter, the value under each heading. The parameters are in the first column, or the index."""
    table = read_table(source)
    first = named(table.names, _HEADINGS["name"])
    if first is None and table.frame.index.inferred_type == "string":
        names = list(table.frame.index)
    else:
        names = table.row_names(first := first or table.names[0])
    refuse_repeats(names, f"The parameters of {table.label}")
    labels = [label for label in table.names if label != first]
    return {
        name: {label: value for label, value in zip(labels, row, strict=True) if not np.isnan(value)}
        for name, row in zip(names, table.matrix(labels), strict=True)
        if not np.isnan(row).all()
    }


def _from_row(name: str, row: Mapping[str, str], target: str, file: ParameterFile | None) -> ElementBounds:
    variable = file.variables[target] if file else FileVariable(target, (), np.array(np.nan), np.dtype(float))
    varies = variable.present | ~variable.present.any()
    ends = []
    for key, sign in (("min", -1), ("max", 1)):
        cell = row[f"pft_{key}s"] if row[key].lower() == "pft" else row[key]
        numbers = re.split(r"[\s,;]+", cell.strip("[] "))
        if percent := re.fullmatch(rf"{'-' if sign < 0 else '[+]'}?(\d*\.?\d+)\s*(?:%|percent)", cell, re.IGNORECASE):
            end = np.where(variable.present, variable.values * (100 + sign * float(percent[1])) / 100, np.nan)
        elif not cell:
            end = np.array(np.nan)
        elif all(re.fullmatch(NUMBER, number) for number in numbers):
            end = _along(name, variable, np.array([as_number(number) for number in numbers]))
        else:
            raise DataError(f"The {key} of {name} is {cell[:40]!r}. Give a number, a list, 20percent or pft.")
        ends.append(np.where(varies, end, np.nan))
    neither = np.isnan(ends[0] + ends[1])
    lower, upper = (np.where(neither, np.nan, end) for end in ends)
    return ElementBounds(file, variable, lower, upper, row["scale"].lower() == "log")


def _along(name: str, variable: FileVariable, numbers: Floats) -> Floats:
    """A list, shaped to run along the dimension of its length. If there are several, it is that of the PFTs."""
    if len(numbers) == 1:
        return numbers.reshape(())
    sizes = dict(zip(variable.dims, variable.values.shape, strict=True))
    dims = [dim for dim, size in sizes.items() if size == len(numbers)]
    dims = dims if len(dims) == 1 else [dim for dim in dims if "pft" in dim.lower()]
    if len(dims) != 1:
        raise DataError(f"{name} has a list of {len(numbers)} bounds, which must fit just one dimension of {sizes}.")
    return numbers.reshape([-1 if dim == dims[0] else 1 for dim in variable.dims])


def _overridden(
    name: str, bounds: ElementBounds, lows: Mapping[str, float], highs: Mapping[str, float], notes: list[str]
) -> ElementBounds:
    """With the bounds of the tables by PFT, turned if need be, since a design's runs were made by the first table."""
    file, variable = bounds.file, bounds.variable
    assert file
    dims = [dim for dim in variable.dims if all(file.position(variable, dim, label) is not None for label in lows)]
    dims = dims if len(dims) == 1 else [dim for dim in dims if "pft" in dim.lower()]
    if len(dims) != 1:
        strange = [label for label in lows if all(file.position(variable, d, label) is None for d in variable.dims)]
        raise DataError(f"The headings {listing(strange or lows, 3)} do not name elements of {name} in {file.path}.")
    lower, upper = bounds.lower.copy(), bounds.upper.copy()
    turned, moved = False, []
    for label in lows:
        chosen = file.elements(variable, f"{name}[{dims[0]}={label}]")
        old_low, old_high, low, high = lower[chosen], upper[chosen], lows[label], highs[label]
        opposite = (old_high - old_low) * (high - low) < 0
        lower[chosen], upper[chosen] = np.where(opposite, high, low), np.where(opposite, low, high)
        turned |= bool(opposite.any())
        shift = np.maximum(abs(lower[chosen] - old_low), abs(upper[chosen] - old_high))
        if (shift > _NOTICEABLE * abs(old_high - old_low)).any():
            moved.append(label)
    if turned:
        notes.append(f"For {name} they run the other way, and were turned so that 0 and 1 keep their meaning.")
    if moved:
        notes.append(f"For {name} they give other bounds to {listing(moved, 3)}, and those are used.")
    return replace(bounds, lower=lower, upper=upper)

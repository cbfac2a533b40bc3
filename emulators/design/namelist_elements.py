"""Which of a namelist's values a designator such as `depth(3)` stands for.

The program's declarations cannot be seen. So each value gets a box of the elements that it may belong to, which is one
element where the text settles that. A value whose box lies only partly within the designator is a doubt, and is
refused unless a later assignment overrides it.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from emulators.design.namelist_syntax import Assignment, Designator, Triplet, Value
from emulators.errors import DataError, counted

Box = tuple[range, ...]
"""The indices along each dimension, rising."""
Item = tuple[Value, int]
"""A literal, and one of its offsets."""

LOGICAL = re.compile(r"\.?(t|f|true|false)\.?", re.IGNORECASE)
_FAR = 2**40
"""Stands for a bound that only the declaration gives."""
_COMPONENTS = "only the declaration gives the order and the number of its components. Give them there by name"
_START = "only the declaration says where the array starts, and that is not at 1. Give its subscripts there"
_SHAPE = "only the declaration gives the array's shape. Give its subscripts there in full, as in (1:3,2)"
_CROSSWISE = "compilers count differently, along the records or along the component. Give each record by itself"
_NULLS = (
    "compilers count differently where a comment follows a comma or the =, or a comma starts a line. "
    "Put such comments on lines of their own, and commas straight after their values"
)


class Selection(NamedTuple):
    """The values that a designator stands for."""

    items: set[Item]
    effective: set[Item]
    """Those that no later assignment overrides."""


class _Axis(NamedTuple):
    subscript: int | Triplet
    least: int
    most: int
    """The extreme indices that the file or a parameter gives along it. The declared bounds lie outside these."""


@dataclass(frozen=True)
class ValueLookup:
    """The lookup for one parameter's values.

    Attributes:
        name: The parameter.
        wanted: Its designator.
        assignments: All that one group assigns to the variable, its elements and its components.
        named: The designators of all parameters in that variable, which also tell something of its declaration.
        runs_on: Whether `a(1) = 1., 2.` runs on into `a(2)`, where nothing shows that `a(1)` has components.
    """

    name: str
    wanted: Designator
    assignments: Sequence[Assignment]
    named: Sequence[Designator]
    runs_on: bool = True

    def select(self) -> Selection:
        """Raises a `DataError` if any of its values is not given, or cannot be told from the others."""
        box = _section(self._axes(self.wanted))
        selection, given = Selection(set(), set()), set()
        for _, group in itertools.groupby(self.assignments, lambda assignment: assignment.group_start):
            given |= self._select_in(list(group), box, selection)
        closed = all(abs(bound) < _FAR for indices in box for bound in (indices.start, indices.stop))
        as_written = any(assignment.designator == self.wanted for assignment in self.assignments)
        if not given or (closed and not as_written and _covered(box, given) < _size(box)):
            same = [assignment for assignment in self.assignments if assignment.designator.path == self.wanted.path]
            variable = "%".join(self.wanted.path)
            raise DataError(f"{same[0].file} gives {variable} {_count(*same)}, and {self.name} is not among them.")
        return selection

    def ambiguous(self) -> list[Assignment]:
        """The lists that follow a single element, and may either fill its components or run on."""
        if not self.wanted.subscripts[-1] or self.wanted.path in self._derived:
            return []
        return [
            assignment
            for assignment in self.assignments
            if assignment.designator.path == self.wanted.path and assignment.length > 1
            if assignment.designator.subscripts[-1] and _is_element(self._axes(assignment.designator))
        ]

    def _select_in(self, group: list[Assignment], box: Box, selection: Selection) -> set[Box]:
        """Add one group's values to the selection, from the last to the first, and return their boxes."""
        wanted = self.wanted.path
        given: set[Box] = set()
        settled: set[Box] = set()
        taken: set[object] = set()
        for assignment in reversed(group):
            path = assignment.designator.path
            if path[: len(wanted)] != wanted[: len(path)]:
                continue
            doubts = {}
            for item, own, place, doubt in self._located(assignment):
                if len(path) >= len(wanted) and all(map(_within, own, box)):
                    selection.items.add(item)
                    given.add(own[: len(box)])
                    if doubt or (path, own, place) not in taken:
                        selection.effective.add(item)
                    if not doubt:
                        taken.add((path, own, place))
                        if place is None and path == wanted:
                            settled.add(own)
                elif all(shared := (*map(_overlap, own, box), *box[len(own) :])):
                    doubts[shared] = doubt if len(path) >= len(wanted) else _COMPONENTS
            for shared, doubt in doubts.items():
                if _covered(shared, settled) < _size(shared):
                    raise DataError(
                        f"Cannot find {self.name} among the {_count(assignment)} after `{assignment.target} =` in "
                        f"{assignment.file}: {doubt}, or write {{{{ {self.name} }}}} where its value belongs."
                    )
        return given

    def _located(self, assignment: Assignment) -> Iterator[tuple[Item, Box, int | None, str]]:
        """Each item, its box, its place within the element if that has parts, and any doubt about these."""
        designator = assignment.designator
        axes = self._axes(designator)
        section = _section(axes)
        derived = designator.path in self._derived or (not self.runs_on and designator.path == self.wanted.path)
        single, crosswise = _is_element(axes), False
        if not derived and (rank := len(designator.subscripts[-1])) and _is_element(axes[-rank:]):
            # The list runs on towards the array's end, and any dimension but the last may start again.
            axes[-rank:] = [axis._replace(subscript=Triplet(_first(axis.subscript))) for axis in axes[-rank:]]
            section = (*section[:-rank], *[range(-_FAR, _FAR)] * (rank - 1), *_section(axes[-1:]))
            single, crosswise = False, not single
        has_parts = single and (derived or assignment.length > 1)
        for value in assignment.values:
            for offset in value.offsets:
                found = section if single else _COMPONENTS if derived else _element(axes, offset)
                found = _CROSSWISE if crosswise and offset else found
                doubt = found if isinstance(found, str) else _NULLS if value.disputed else ""
                box = section if doubt or isinstance(found, str) else found
                yield (value, offset), box, offset if has_parts else None, doubt

    def _axes(self, designator: Designator) -> list[_Axis]:
        """A part that has no subscripts here gets open ones, if it has any elsewhere."""
        return [
            axis._replace(subscript=own[i]) if own else axis
            for depth, own in enumerate(designator.subscripts, 1)
            for i, axis in enumerate(self._dimensions.get(designator.path[:depth], []))
        ]

    @cached_property
    def _dimensions(self) -> dict[tuple[str, ...], list[_Axis]]:
        """The open axes of each part that is known to be an array."""
        named = _subscripts(self.named)
        dimensions = {}
        for path, written in _subscripts([self.wanted, *(given.designator for given in self.assignments)]).items():
            if len(ranks := sorted(set(map(len, written)))) > 1:
                counts = " and with ".join(map(str, ranks))
                raise DataError(f"{self.name} and {self.assignments[0].file} have {path[-1]} with {counts} subscripts.")
            alike = [subscripts for subscripts in (*written, *named.get(path, [])) if len(subscripts) in ranks]
            stated = [[1, *itertools.chain(*map(_bounds, along))] for along in zip(*alike, strict=True)]
            dimensions[path] = [_Axis(Triplet(), min(indices), max(indices)) for indices in stated]
        return dimensions

    @cached_property
    def _derived(self) -> set[tuple[str, ...]]:
        """A derived type shows by a component's name, values of several types, or more values than elements."""
        paths = [designator.path for designator in (*self.named, *(given.designator for given in self.assignments))]
        return {path[:depth] for path in paths for depth in range(1, len(path))} | {
            assignment.designator.path for assignment in self.assignments if _mixed(assignment) or _overfull(assignment)
        }


def _element(axes: list[_Axis], offset: int) -> Box | str:
    """The element at an offset, with the first subscript moving fastest; or why that cannot be known."""
    indices = []
    last_moving = max(i for i, axis in enumerate(axes) if isinstance(axis.subscript, Triplet))
    for i, (subscript, least, most) in enumerate(axes):
        if isinstance(subscript, int):
            indices.append(subscript)
            continue
        if subscript.first is None and least < 1:
            return _START
        first, last, stride = _first(subscript), subscript.last, subscript.stride
        if last is None or i == last_moving:
            offset, index = 0, first + stride * offset
            if i < last_moving and index > most:
                return _SHAPE
        else:
            offset, step = divmod(offset, max((last - first) // stride + 1, 1))
            index = first + stride * step
        indices.append(index)
    return tuple(range(index, index + 1) for index in indices)


def _section(axes: Sequence[_Axis]) -> Box:
    return tuple(_indices(axis.subscript) for axis in axes)


def _indices(subscript: int | Triplet) -> range:
    if isinstance(subscript, int):
        return range(subscript, subscript + 1)
    first, last, stride = subscript
    if stride < 0:
        return range(1 if first is None else first, (-_FAR if last is None else last) - 1, stride)[::-1]
    start = first if first is not None else -_FAR if stride == 1 else 1
    return range(start, _FAR if last is None else last + 1, stride)


def _first(subscript: int | Triplet) -> int:
    """An array starts at 1, unless something shows otherwise."""
    return subscript if isinstance(subscript, int) else 1 if subscript.first is None else subscript.first


def _bounds(subscript: int | Triplet) -> list[int]:
    return [subscript] if isinstance(subscript, int) else [bound for bound in subscript[:2] if bound is not None]


def _subscripts(designators: Sequence[Designator]) -> dict[tuple[str, ...], list[tuple[int | Triplet, ...]]]:
    """All that each part is written with, by its path."""
    found: dict[tuple[str, ...], list[tuple[int | Triplet, ...]]] = {}
    for designator in designators:
        for depth, subscripts in enumerate(designator.subscripts, 1):
            if subscripts:
                found.setdefault(designator.path[:depth], []).append(subscripts)
    return found


def _count(*assignments: Assignment) -> str:
    return counted(sum(len(value.offsets) for assignment in assignments for value in assignment.values), "value")


def _is_element(axes: Sequence[_Axis]) -> bool:
    return all(isinstance(axis.subscript, int) for axis in axes)


def _overfull(assignment: Assignment) -> bool:
    subscripts = list(itertools.chain(*assignment.designator.subscripts))
    is_section = any(isinstance(subscript, Triplet) for subscript in subscripts)
    return is_section and assignment.length > _size(tuple(map(_indices, subscripts)))


def _mixed(assignment: Assignment) -> bool:
    literals = [value.literal for value in assignment.values if not value.is_placeholder]
    return len({(literal[0] in "'\"", not LOGICAL.fullmatch(literal)) for literal in literals}) > 1


def _size(box: Box) -> int:
    return math.prod(map(len, box))


def _within(inner: range, outer: range) -> bool:
    return all(index in outer for index in (*inner[:2], *inner[-1:]))


def _overlap(first: range, second: range) -> range:
    """The indices of the shorter that lie between the ends of the longer. They include all that the two share."""
    short, long = sorted((first, second), key=len)
    if len(short) <= 1:
        return short if _within(short, long) else range(0)
    start, stop = -((short.start - long[0]) // short.step), (long[-1] - short.start) // short.step + 1
    return short[max(start, 0) : max(stop, 0)]


def _covered(box: Box, parts: set[Box]) -> int:
    """How many of the box's elements are in those parts that lie within it."""
    inside = [part for part in parts if all(map(_within, part, box))]
    if box in inside:
        return _size(box)
    return len({element for part in inside if _size(part) < _FAR // 2 for element in itertools.product(*part)})

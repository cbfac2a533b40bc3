"""The syntax of Fortran namelists: a file's assignments, and where in its text each value stands."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from emulators.design.templates import PLACEHOLDER, count_numbers
from emulators.errors import DataError

_COMMENT = r"[!#][^\r\n]*"
_OPENING = r"[&$](?!end\b)(?P<group>[a-z]\w*)(?![^\s,/!])"
_NEXT_GROUP = re.compile(rf"[ \t]*{_OPENING}", re.IGNORECASE)
_GROUP = re.compile(rf"(?:^|(?<=[\r\ufeff]))[ \t/]*{_OPENING}", re.IGNORECASE | re.MULTILINE)
_TOKEN = re.compile(
    # A bare & ends a group in MITgcm. Where values follow it, it was meant to continue a line, which is an error.
    rf"""(?P<end>/|[&$]end\b|\$(?!\w)|[\r\n][ \t]*&(?=[ \t]*(?:[!#\r\n]|\Z))|&(?=(?:\s|{_COMMENT})*+(?:[&$][a-z]|\Z)))
    |(?P<skip>[\r\n]|[^\S\r\n]+|{_COMMENT})
    |(?P<comma>,)
    |(?P<target>[a-z]\w*(?:\s*\([-+\d\s:,]*\)|\s*%\s*[a-z]\w*)*)\s*=
    |(?P<nulls>\d+)\*(?![^\s,/!&$])
    |(?:(?P<count>\d+)\*)?(?P<value>'(?:[^']|'')*'|"(?:[^"]|"")*"|\([^()]*\)|(?:{PLACEHOLDER}|[^\s,/!&$='"*])+)""",
    re.IGNORECASE | re.VERBOSE,
)
_DISPUTED = re.compile(r"[,=][ \t]*!|\A(?![ \t]*![^,]*,[^,]*\Z).*[\r\n][ \t]*,", re.DOTALL)
"""Separators in which gfortran counts other null values than the standard does: a comment straight after a comma or
the =, and a comma that starts a line, unless a value and a comment end the line above."""
_INDEX = r"[-+]?\d+"
_SUBSCRIPT = rf"(?:{_INDEX}|(?:{_INDEX})?:(?:{_INDEX})?(?::[-+]?0*[1-9]\d*)?)"
_PART = re.compile(rf"([a-z]\w*)(?:\(({_SUBSCRIPT}(?:,{_SUBSCRIPT})*)\))?(?:\(\d*:\d*\))?")


class Triplet(NamedTuple):
    """The subscript `first:last:stride`. A bound that is left out is the declared one."""

    first: int | None = None
    last: int | None = None
    stride: int = 1


class Designator(NamedTuple):
    """A variable or a part of it. `pft(2)%lai(1:3)` has the path (pft, lai), and subscripts for each of the two."""

    path: tuple[str, ...]
    subscripts: tuple[tuple[int | Triplet, ...], ...]

    @classmethod
    def of(cls, text: str) -> "Designator | None":
        """None if the text is not one. Fortran ignores case and spaces."""
        parts = [_PART.fullmatch(part) for part in "".join(text.lower().split()).split("%")]
        found = [part for part in parts if part]
        if len(found) < len(parts):
            return None
        subscripts = (tuple(map(_subscript, part[2].split(","))) if part[2] else () for part in found)
        return cls(tuple(part[1] for part in found), tuple(subscripts))


class Value(NamedTuple):
    """A literal, which stands for several values if it has a repeat count."""

    file: str
    span: tuple[int, int]
    literal: str
    offsets: range
    """Its places in the assignment's list, from 0. Null values have places too."""
    disputed: bool
    """Whether compilers disagree about those places."""

    @property
    def is_placeholder(self) -> bool:
        return "{{" in self.literal


class Assignment(NamedTuple):
    """`target = values`, in a group."""

    file: str
    group: str
    group_start: int
    """Tells apart groups of one name."""
    target: str
    designator: Designator
    values: list[Value]

    @property
    def length(self) -> int:
        """Up to the last value that is not null."""
        return self.values[-1].offsets.stop


def assignments(file: str, text: str) -> list[Assignment]:
    """Those that give any value, in the file's order."""
    found: list[Assignment] = []
    for group, tokens in _groups(file, text):
        offset, gap_start, expected, disputed = 0, 0, False, False
        for token in tokens:
            if token["target"]:
                if not (designator := Designator.of(token["target"])):
                    raise _unreadable(file, text, group, token.start())
                found.append(Assignment(file, group["group"].lower(), group.start(), token["target"], designator, []))
                offset, gap_start, expected, disputed = 0, token.end() - 1, True, False
            elif token["comma"]:
                offset += expected  # Two commas pass over an element.
                expected = True
            elif token["value"] or token["nulls"]:
                if not gap_start:
                    raise _unreadable(file, text, group, token.start())
                gap = re.sub(_COMMENT, lambda comment: comment[0][0], text[gap_start : token.start()])
                disputed |= bool(_DISPUTED.search(gap))
                count = int(token["count"] or token["nulls"] or 1) + count_numbers(token["value"] or "") - 1
                if token["value"]:
                    offsets = range(offset, offset + count)
                    found[-1].values.append(Value(file, token.span(), token["value"], offsets, disputed))
                offset, gap_start, expected = offset + count, token.end(), False
    return [assignment for assignment in found if assignment.values]


def meaning(file: str, text: str) -> list[object]:
    """What a program can read from the text, whatever its comments and its layout."""
    between, position = [], 0
    for group, tokens in _groups(file, text):
        between += [text[position : group.start()], f"&{group['group'].lower()}"]
        position = tokens[-1].end()
    lines = (line.strip() for piece in (*between, text[position:]) for line in piece.splitlines())
    return [
        *(line for line in lines if line and line[0] not in "!#"),
        *((given.group, given.designator, [value[2:] for value in given.values]) for given in assignments(file, text)),
    ]


def _groups(file: str, text: str) -> Iterator[tuple[re.Match[str], list[re.Match[str]]]]:
    """Each group's opening and its tokens. It opens at the start of a line, or straight after another group."""
    position = 0
    while group := _NEXT_GROUP.match(text, position) or _GROUP.search(text, position):
        tokens: list[re.Match[str]] = []
        position = group.end()
        while not (tokens and tokens[-1]["end"]):
            if not (token := _TOKEN.match(text, position)):
                raise _unreadable(file, text, group, position)
            tokens.append(token)
            position = token.end()
        yield group, tokens


def _unreadable(file: str, text: str, group: re.Match[str], position: int) -> DataError:
    fault = "it does not end with /"
    if position < len(text) and not _NEXT_GROUP.match(text, position):
        fault = f"line {len(text[: position + 1].splitlines())} has {text[position:].split(maxsplit=1)[0][:30]!r}"
    return DataError(f"Cannot read the group &{group['group']} of {file}: {fault}.")


def _subscript(text: str) -> int | Triplet:
    if ":" not in text:
        return int(text)
    first, last, stride, *_ = [*text.split(":"), ""]
    return Triplet(int(first) if first else None, int(last) if last else None, int(stride or 1))

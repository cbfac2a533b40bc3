"""The syntax of Fortran namelists: a file's assignments, and where in its text each value stands.

Two kinds of file list assignments with no &group: CIME's `user_nl_clm` and its like, and Rose's `rose-app.conf`.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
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
_SECTION = re.compile(r"^\[[ \t]*(?P<off>!*)(?P<group>[^\r\n]*?)[ \t]*\][ \t]*\r?$", re.MULTILINE)
_ROSE_UNREAD = re.compile(r"^!.*(?:\n(?:[ \t#].*|\r?$))*|^[ \t]*#.*|^[ \t]+=", re.MULTILINE)
"""An ignored setting with its further lines, a comment, and the = that may start a continuation line."""
_OPAQUE = re.compile(rf"(?P<value>(?:{PLACEHOLDER}|[^\s,])+)|(?P<end>)(?P<comma>)(?P<target>)(?P<nulls>)(?P<count>)")
"""A value that only the workflow can read, such as `$DATA/file`, with the groups of a `_TOKEN`."""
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


class _NamelistGroup(NamedTuple):
    name: str
    start: int
    tokens: list[re.Match[str]]


def is_user_nl(file: str) -> bool:
    return PurePath(file).name.startswith("user_nl_")


def is_rose(file: str) -> bool:
    return PurePath(file).match("rose-app*.conf")


def assignments(file: str, text: str) -> list[Assignment]:
    """Those that give any value, in the file's order. Rose's ignored settings and sections are left out."""
    if is_rose(file):
        text = _ROSE_UNREAD.sub(lambda unread: re.sub(r"[^\r\n]", " ", unread[0]), text)
        return _assignments(file, text, _sections(text))
    groups = list(_groups(file, text))
    if is_user_nl(file) and not groups:
        groups = [
            _NamelistGroup(PurePath(file).name.lower(), 0, _tokens(text, int(text.startswith("\ufeff")), len(text)))
        ]
    return _assignments(file, text, groups)


def _assignments(file: str, text: str, groups: Iterable[_NamelistGroup]) -> list[Assignment]:
    found: list[Assignment] = []
    for group, start, tokens in groups:
        offset, gap_start, expected, disputed = 0, 0, False, False
        for token in tokens:
            if token["target"]:
                if not (designator := Designator.of(token["target"])):
                    raise _unreadable(file, text, group, token.start())
                found.append(Assignment(file, group, start, token["target"], designator, []))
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
    groups = list(_groups(file, text))
    for group, start, tokens in groups:
        between += [text[position:start], f"&{group}"]
        position = tokens[-1].end()
    lines = (line.strip() for piece in (*between, text[position:]) for line in piece.splitlines())
    return [
        *(line for line in lines if line and line[0] not in "!#"),
        *(
            (given.group, given.designator, [value[2:] for value in given.values])
            for given in _assignments(file, text, groups)
        ),
    ]


def _groups(file: str, text: str) -> Iterator[_NamelistGroup]:
    """A group opens at the start of a line, or straight after another group."""
    position = 0
    while group := _NEXT_GROUP.match(text, position) or _GROUP.search(text, position):
        tokens: list[re.Match[str]] = []
        position = group.end()
        while not (tokens and tokens[-1]["end"]):
            if not (token := _TOKEN.match(text, position)):
                raise _unreadable(file, text, group["group"], position)
            tokens.append(token)
            position = token.end()
        yield _NamelistGroup(group["group"].lower(), group.start(), tokens)


def _sections(text: str) -> Iterator[_NamelistGroup]:
    """Rose writes a group for each section such as `[namelist:jules_soil]` or `[namelist:jules_output_profile(1)]`."""
    headings = list(_SECTION.finditer(text))
    for heading, end in zip(headings, [*(later.start() for later in headings[1:]), len(text)], strict=False):
        kind, _, name = heading["group"].partition(":")
        if kind == "namelist" and not heading["off"]:
            yield _NamelistGroup(name.lower(), heading.start(), _tokens(text, heading.end(), end))


def _tokens(text: str, position: int, end: int) -> list[re.Match[str]]:
    """Of assignments with nothing to close them."""
    tokens = []
    while position < end:
        token = _TOKEN.match(text, position, end)
        token = token if token and not token["end"] else _OPAQUE.match(text, position, end)
        assert token
        tokens.append(token)
        position = max(token.end(), position + 1)
    return tokens


def _unreadable(file: str, text: str, group: str, position: int) -> DataError:
    fault = "it does not end with /"
    if position < len(text) and not _NEXT_GROUP.match(text, position):
        fault = f"line {len(text[: position + 1].splitlines())} has {text[position:].split(maxsplit=1)[0][:30]!r}"
    return DataError(f"Cannot read the group &{group} of {file}: {fault}.")


def _subscript(text: str) -> int | Triplet:
    if ":" not in text:
        return int(text)
    first, last, stride, *_ = [*text.split(":"), ""]
    return Triplet(int(first) if first else None, int(last) if last else None, int(stride or 1))

"""Which file belongs to which member. Names and numbers decide, never the order of a listing."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from emulators.data.names import refuse_repeats
from emulators.data.table import tidy
from emulators.errors import DataError, counted, listing, unknown, warn
from emulators.files import PathLike

Files: TypeAlias = PathLike | Sequence[PathLike] | Mapping[str, PathLike | Sequence[PathLike]]
MEMBER = "{member}"
_PIECES = re.compile(r"\d+|[^\W\d_]+|.")
_WILDCARDS = {"*": r"[^/]*", "?": r"[^/]"}


def pair_files(files: Files, members: Sequence[str]) -> dict[str, list[Path]]:
    """The files of each member that has any."""
    refuse_repeats(members, "Members")
    named = set(members)
    if isinstance(files, Mapping):
        for name in files:
            if tidy(name) not in named:
                raise DataError(unknown("member", name, members))
        return {
            tidy(name): [path for one in _patterns(given) for path in _matching(one) or [one]]
            for name, given in files.items()
            if given
        }
    labels = _labels(files, members)
    numbered = _by_number(members)
    words = set(map(_word, members))
    by_name = set(labels.values())
    found: dict[str, list[Path]] = {}
    strays = []
    for path, label in labels.items():
        member = label if label in named else numbered.get(_number(label, words))
        if member is None or (member != label and member in by_name and not label.isdecimal()):
            strays.append(path)
        else:
            found.setdefault(member, []).append(path)
    if not found:
        raise DataError(
            f"No file has the name or number of a member: the files are {listing(labels, 3)}, and the members "
            f"{listing(members, 3)}. Mark the member's place in the path, as in runs/{MEMBER}/output.nc."
        )
    _refuse_shift(numbered, set(found), {_number(labels[path], words) for path in strays})
    if strays:
        warn(f"Passed over {counted(len(strays), 'file')} of no member of the design: {listing(strays, 3)}.")
    return found


def _patterns(files: PathLike | Sequence[PathLike]) -> list[Path]:
    given = [files] if isinstance(files, str | os.PathLike) else files
    if not isinstance(given, Sequence) or not all(isinstance(item, str | os.PathLike) for item in given):
        raise DataError(f"Give the files as a pattern such as runs/{MEMBER}/output.nc, a list, or paths by member.")
    return [Path(item).expanduser() for item in given]


def _labels(files: PathLike | Sequence[PathLike], members: Sequence[str]) -> dict[Path, str]:
    """Each file, and the part of its path that stands for its member."""
    patterns = _patterns(files)
    marked = {path: label for one in patterns if MEMBER in str(one) for path, label in _marked(one, members).items()}
    plain = sorted({path for one in patterns if MEMBER not in str(one) for path in _matching(one)})
    if not (marked or plain):
        raise DataError(f"There is no file that matches {listing(patterns, 3)}.")
    return marked | dict(zip(plain, _differences(plain, members), strict=True))


def _matching(pattern: Path) -> list[Path]:
    if pattern.is_file():
        return [pattern]
    # Brackets are more often part of a folder's name than a set of letters.
    text = str(pattern).replace("[", "[[]") + ("/*" if pattern.is_dir() else "")
    return [path for path in map(Path, sorted(glob.glob(text))) if not path.is_dir()]  # noqa: PTH207


def _marked(pattern: Path, members: Sequence[str]) -> dict[Path, str]:
    """Beside a wildcard, the member may start or end in several places. It never splits a word or a number."""
    parts = [
        "".join(_WILDCARDS.get(letter) or re.escape(letter) for letter in part)
        for part in tidy(pattern.as_posix()).split(MEMBER)
    ]
    names = "|".join(map(re.escape, sorted(members, key=len, reverse=True)))
    whole = r"(?!(?<=\d)\d)(?!(?<=[^\W\d_])[^\W\d_])"
    forms = [
        re.compile(f"{parts[0]}{whole}(?P<member>{form}){whole}" + "(?P=member)".join(parts[1:]))
        for form in (names, r"\d+", r"[^/]+")
    ]
    labels = {}
    for path in _matching(Path(str(pattern).replace(MEMBER, "*"))):
        if match := next(filter(None, (form.fullmatch(tidy(path.as_posix())) for form in forms)), None):
            labels[path] = match["member"]
    return labels


def _differences(paths: Sequence[Path], members: Sequence[str]) -> list[str]:
    """The member that each path names, or else the words and numbers in which it differs from the others."""
    texts = [tidy(path.as_posix()) for path in paths]
    pieces = [_PIECES.findall(text) for text in texts]
    head = len(os.path.commonprefix(pieces))  # noqa: RUF071
    tail = len(os.path.commonprefix([one[head:][::-1] for one in pieces]))  # noqa: RUF071
    labels, named = [], set(members)
    for one in pieces:
        end = len(one) - tail
        spans = ((i, j) for i in range(end) for j in range(max(i, head) + 1, len(one) + 1))
        # A bare number counts only if it is all that differs, as a date may hold any.
        names = [text for i, j in spans if (text := "".join(one[i:j])) in named and not text.isdecimal()]
        longest = max(names, key=len, default="")
        labels.append(longest if longest and all(name in longest for name in names) else "".join(one[head:end]))
    return labels


def _numbers(text: str) -> list[int]:
    """A spreadsheet may write run 7 as 7.0."""
    return [int(digits) for digits in re.findall(r"\d{1,18}", re.sub(r"^(\d+)\.0*$", r"\1", text))]


def _word(text: str) -> str:
    return re.sub(r"[\d\W_]", "", text)


def _number(label: str, words: set[str]) -> int:
    """A label's one number, or -1. `old7` is not `run7`, so a word counts against it unless members have none."""
    numbers = set(_numbers(label))
    return numbers.pop() if len(numbers) == 1 and (_word(label) in {"", *words} or "" in words) else -1


def _by_number(members: Sequence[str]) -> dict[int, str]:
    """Members by the last number in their names, if that tells them apart."""
    pairs = [(numbers[-1], member) for member in members if (numbers := _numbers(member))]
    return dict(pairs) if len(dict(pairs)) == len(pairs) else {}


def _refuse_shift(numbered: Mapping[int, str], found: set[str], strays: set[int]) -> None:
    """Files counted from 0 beside members counted from 1, or the reverse, would pair every run wrongly."""
    low, high = min(numbered, default=-1), max(numbered, default=-1)
    if (low == 1 and 0 in strays and numbered[high] not in found) or (
        low == 0 and high + 1 in strays and numbered[0] not in found
    ):
        raise DataError(
            f"The members are numbered from {low} and the files from {1 - low}, so each run would get another's file. "
            "Give the design a member column with the files' numbers."
        )

"""Finding the layout of a delimited or whitespace table, so that pandas can parse it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

import pandas as pd

from emulators.data.io.table import ROW_NAMES, thousands
from emulators.errors import DataError

WHITESPACE = " "
SEPARATORS = ("\t", ";", ",", "|", WHITESPACE)
LINES_EXAMINED = 200
FORMULA = r"'*(?:[=@\t\r]|[-+](?![\d.]+$))"
"""The start of a cell that a spreadsheet would run. We write a quote before it, and take that off on reading."""

_NUMBER = re.compile(r"[-+−]?((\d+[.,]?\d*|[.,]\d+)([eEdD][-+]?\d+)?|inf|nan)", re.IGNORECASE)


class Parsed(NamedTuple):
    frame: pd.DataFrame
    decimal_comma: bool
    cut_short: dict[str, str]
    """Each line that has too few cells, and the last column that it reaches."""


def parse_text(text: str, label: str, as_text: Collection[str]) -> Parsed:
    """Columns named in `as_text` are not converted. Nor are any, if the decimal mark is a comma."""
    # Each copy of a large text takes as long as a fifth of its parsing.
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    head = [line[0] for line in islice(re.finditer(r"(?m)^.*", text), LINES_EXAMINED)]
    separator, width = _separator(head, label)
    start, names = _header(head, separator, width, label)
    rows = [_cells(line, separator) for line in head[start + 1 :] if line.strip()]
    if len(names) == width - 1:
        names = _name_extra_column(names, [row for row in rows if len(row) == width], as_text, label)
    named = max(i for i, name in enumerate(names) if name) + 1
    if names[0]:
        _refuse_shifted(names, [row[: named + 1] for row in rows if len(row) > named], as_text, label)
    decimal_comma = _has_decimal_commas([cell for row in rows for cell in row if _NUMBER.fullmatch(cell)], separator)
    body = text[sum(len(line) + 1 for line in head[: start + 1]) :]
    if "#" in body:
        body = re.sub(r"(?m)^[ \t]*#(?!\d|N/A|(DIV/0|VALUE|REF|NUM|NULL)!|NAME\?).*$", "", body)
    try:
        frame = pd.read_csv(
            # A first row of our own fixes the width: pandas would turn extra cells into an index.
            io.BytesIO((separator.join(["0"] * len(names)) + "\n" * (start + 1) + body).encode()),
            sep=r"\s+" if separator == WHITESPACE else separator,
            header=None,
            dtype={i: str for i, name in enumerate(names) if decimal_comma or name.casefold() in as_text},
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=separator != "\t",
            low_memory=False,
        ).iloc[1:]
    except pd.errors.ParserError as error:
        cause = str(error).split("error:")[-1].strip()
        raise DataError(f"{label} is not a regular table. {cause}.") from error
    frame = frame.dropna(how="all").reset_index(drop=True)
    cut_short = {}
    if frame[named - 1].isna().any():
        for number, line in enumerate(body.split("\n"), start + 2):
            if any(cells := _cells(line, separator)) and len(cells) < named:
                cut_short[f"Line {number} of {label}"] = names[len(cells) - 1]
    if cut_short and separator == WHITESPACE:
        raise DataError(
            f"{next(iter(cut_short))} has fewer than {named} values, and spaces do not show which is missing. "
            "Write NA in its place."
        )
    if "'" in text:
        guard = re.compile(f"^'(?={FORMULA})")
        frame, names = frame.replace(guard, "", regex=True), [guard.sub("", name) for name in names]
    unused = [i for i, name in enumerate(names) if not name and frame[i].isna().all()]
    frame.columns = [name or (f"column {i + 1}" if i else ROW_NAMES) for i, name in enumerate(names)]
    return Parsed(frame.drop(columns=frame.columns[unused]), decimal_comma, cut_short)


def _has_decimal_commas(numbers: list[str], separator: str) -> bool:
    """`1,500` alone shows nothing, except between semicolons in a file that has no decimal points."""

    def marks_decimals(mark: str) -> bool:
        return any(mark in cell and not re.fullmatch(thousands(mark), cell) for cell in numbers)

    return marks_decimals(",") or (separator == ";" and not marks_decimals(".") and "," in "".join(numbers))


def _cells(line: str, separator: str) -> list[str]:
    if separator == WHITESPACE:
        line = " ".join(line.split())
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _separator(head: list[str], label: str) -> tuple[str, int]:
    """The separator that frees the most numbers, and the usual count of cells in a row."""
    lines = [line for line in head if line.strip() and not line.lstrip().startswith("#")]
    if not lines:
        raise DataError(f"{label} is empty.")
    layouts = []
    for separator in SEPARATORS:
        rows = [_cells(line, separator) for line in lines]
        numeric = [row for row in rows if any(map(_NUMBER.fullmatch, row))]
        # Decimal commas split rows more than they split any heading.
        widest_heading = max((len(row) for row in rows[:20] if _is_heading(row)), default=0)
        widths = Counter(map(len, numeric or rows))
        width = max(widths, key=lambda w: (widths[w], w))
        fits = width > 1 and widest_heading >= max(2, width - 1)
        numbers = sum(_NUMBER.fullmatch(cell) is not None for row in numeric for cell in row)
        explicit = separator != WHITESPACE and sum(len(row) > 1 for row in rows) >= 0.8 * len(rows)
        layouts.append(((fits and explicit, fits, numbers), separator, width))
    _, separator, width = max(layouts, key=lambda layout: layout[0])
    return separator, width


def _is_heading(cells: list[str]) -> bool:
    """Mostly words. A few headings may be numbers, such as years."""
    filled = [cell for cell in cells if cell]
    return bool(filled) and _NUMBER.fullmatch(filled[0]) is None and any(not _NUMBER.fullmatch(c) for c in filled)


def _header(head: list[str], separator: str, width: int, label: str) -> tuple[int, list[str]]:
    """The line that holds the column names, below any title or comments, and those names."""
    found: list[tuple[int, list[str]]] = []
    for number, line in enumerate(head):
        comment = line.lstrip().startswith("#")
        cells = _cells(line.lstrip().lstrip("#") if comment else line, separator)
        filled = _filled(cells)
        if (
            not comment
            and any(map(_NUMBER.fullmatch, cells))
            and len(cells) >= width - 1
            and 2 * filled > min(width, 4)
            and (found or not _is_heading(cells))
        ):
            break
        if _is_heading(cells) and len(cells) >= width - 1 and (filled > 1 or width <= 2):
            found.append((number, cells))
    if not found:
        raise DataError(f"{label} has no row of column names above its numbers. Add one.")
    # numpy.savetxt writes its header as a comment, so a comment serves if nothing else does.
    plain = [entry for entry in found if not head[entry[0]].lstrip().startswith("#")]
    choices = plain or found[-2:][::-1]
    # A row of units, a rule, or a first run of NAs repeats itself, as a header does not.
    widest = min(width, max(_filled(cells) for _, cells in choices))
    choices = [one for one in choices if len(set(one[1]) - {""}) == _filled(one[1]) >= widest - 1] or choices
    if not plain:
        return choices[0]
    if separator == WHITESPACE:
        # A title split at its spaces can have any number of words, and stands above the header.
        return next((entry for entry in choices[::-1] if len(entry[1]) <= width), choices[-1])
    return max(choices, key=lambda entry: (_filled(entry[1]), not any(map(_NUMBER.fullmatch, entry[1]))))


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _name_extra_column(names: list[str], rows: list[list[str]], keys: Collection[str], label: str) -> list[str]:
    """Rows have one cell more than the header: after a trailing separator, or because R wrote row names."""
    if not any(row[-1] for row in rows):
        return [*names, ""]
    if _start_with_names(rows) and not _is_key_heading(names[0], rows, keys):
        return ["", *names]
    raise DataError(f"The header of {label} has {len(names)} names, but its rows have {len(names) + 1} values.")


def _refuse_shifted(names: list[str], rows: list[list[str]], keys: Collection[str], label: str) -> None:
    """A spreadsheet pads the header of R's table on the right, which leaves each name over the wrong column."""
    numbered = not names[-1] and bool(rows) and all(_NUMBER.fullmatch(row[-1]) or row[-1] == "NA" for row in rows)
    if numbered and _start_with_names(rows) and not _is_key_heading(names[0], rows, keys):
        raise DataError(
            f"The last column of {label} has numbers but no name, and the first, under {names[0]!r}, may be row names. "
            "If it is, move the headings one to the right. If not, name the last column."
        )


def _start_with_names(rows: list[list[str]]) -> bool:
    firsts = [row[0] for row in rows]
    return all(one.isdigit() or not _NUMBER.fullmatch(one) for one in firsts) and len(set(firsts)) == len(firsts)


def _is_key_heading(name: str, rows: list[list[str]], keys: Collection[str]) -> bool:
    """Whether the first heading is one for names, which a shift would put over a column of measurements."""
    counted = all(row[0].isdigit() and row[1].isdigit() for row in rows)
    return name.casefold() in keys and not counted and all(_NUMBER.fullmatch(row[1]) for row in rows)


def decode(raw: bytes) -> str:
    from bs4 import UnicodeDammit

    return (raw and UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"]).unicode_markup) or ""

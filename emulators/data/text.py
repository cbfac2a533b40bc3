"""Finding the layout of a delimited or whitespace table, so that pandas can parse it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice

import pandas as pd

from emulators.errors import DataError

WHITESPACE = " "
SEPARATORS = ("\t", ";", ",", "|", WHITESPACE)
LINES_EXAMINED = 200
ROW_NAMES = "row name"
"""What a first column with no heading is called: R's row names, or a pandas index."""

_NUMBER = re.compile(r"[-+−]?((\d+[.,]?\d*|[.,]\d+)([eEdD][-+]?\d+)?|inf|nan)", re.IGNORECASE)


def parse_text(text: str, label: str, as_text: Collection[str]) -> tuple[pd.DataFrame, str]:
    """Return the table in `text` and its separator. Columns named in `as_text` are not converted."""
    stream = io.StringIO(text, newline=None)
    head = [line.rstrip("\n") for line in islice(stream, LINES_EXAMINED)]
    separator, width = _separator(head, label)
    start, names = _header(head, separator, width, label)
    stream.seek(0)
    body = "".join(islice(stream, start + 1, None))
    if "#" in body:
        body = re.sub(r"(?m)^[ \t]*#(?!\d|N/A).*$", "", body)
    try:
        frame = pd.read_csv(
            # A first row of our own fixes the width: pandas would turn extra cells into an index.
            io.StringIO(separator.join(["0"] * len(names)) + "\n" * (start + 1) + body),
            sep=r"\s+" if separator == WHITESPACE else separator,
            header=None,
            dtype={i: str for i, name in enumerate(names) if name.casefold() in as_text},
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=separator != "\t",
            low_memory=False,
        ).iloc[1:]
    except pd.errors.ParserError as error:
        cause = str(error).split("error:")[-1].strip()
        raise DataError(f"{label} is not a regular table. {cause}.") from error
    frame = frame.dropna(how="all").reset_index(drop=True)
    if separator == WHITESPACE and (short := frame.iloc[:, -1].isna()).any():
        raise DataError(
            f"Data row {short.argmax() + 1} of {label} has fewer than {len(names)} values, and spaces do not "
            "show which is missing. Write NA in its place."
        )
    unused = [i for i, name in enumerate(names) if not name and frame[i].isna().all()]
    frame.columns = [name or (f"column {i + 1}" if i else ROW_NAMES) for i, name in enumerate(names)]
    return frame.drop(columns=frame.columns[unused]), separator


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
        filled = sum(map(bool, cells))
        if (
            not comment
            and any(map(_NUMBER.fullmatch, cells))
            and len(cells) >= width - 1
            and (found or not _is_heading(cells))
        ):
            break
        if _is_heading(cells) and len(cells) >= width - 1 and (filled > 1 or width <= 2):
            found.append((number, cells))
    if not found:
        raise DataError(f"{label} has no row of column names above its numbers. Add one.")
    # numpy.savetxt writes its header as a comment, so a comment serves if nothing else does.
    plain = [entry for entry in found if not head[entry[0]].lstrip().startswith("#")]
    number, names = max(plain or found[-1:], key=lambda entry: (len(entry[1]) >= width, sum(map(bool, entry[1]))))
    if len(names) == width - 1:
        rows = [_cells(line, separator) for line in head[number + 1 :] if line.strip()]
        names = ["", *names] if any(row[-1] for row in rows if len(row) == width) else [*names, ""]
    return number, names

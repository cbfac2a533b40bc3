"""Unordered categories: their words in tables, and their positions in arrays and tensors."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from emulators.core.types import Floats
from emulators.data.io.table import MISSING, NUMBER, TYPED, Table, as_number, is_number, tidy
from emulators.errors import DataError, listing

Categories: TypeAlias = Mapping[str, tuple[str, ...]]
"""Those of each input that has any."""

SEPARATOR = "|"
HELD_CATEGORIES = "held_categories"
"""A calibration's coordinate for the categories of its held parameters."""
MOST_FOUND = 100
"""A column with more distinct words is taken for names, dates or notes, unless a space lists them."""
_QUANTITY = re.compile(rf"[<>~±]?\s*({TYPED.pattern}|\d[\d.,]*)(\s.*|%)?")
_NO_WORD = re.compile(rf"{MISSING}|\.?(true|false)\.?")


def word(value: object) -> str:
    """A label as text. A code of 3.0 is "3"."""
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return tidy(int(value) if isinstance(value, float | np.floating) and value.is_integer() else value)


def as_words(values: np.ndarray) -> np.ndarray:
    """Labels as text. A missing one is empty."""
    codes, distinct = pd.factorize(values)
    return np.array([*map(word, distinct), ""], dtype=object)[codes]


def listed_words(categories: str | Iterable[object]) -> tuple[str, ...]:
    """The words of a list, or of a table's cell, which has `|` between them, or else semicolons or commas."""
    if isinstance(categories, str):
        cells = categories.split(SEPARATOR) if SEPARATOR in categories else re.split("[;,]", categories)
        categories = [cell for cell in cells if cell.strip()]
    return tuple(map(word, categories))


def are_words(values: object) -> bool:
    """Whether this is a list of texts of which none is a number, and so cannot be a pair of bounds."""
    if not isinstance(values, list | tuple) or not values:
        return False
    return all(isinstance(value, str) and not is_number(value.strip()) for value in values)


def holds_words(column: pd.Series | np.ndarray) -> bool:
    """Whether a column is text throughout. One number makes it a column of numbers, in which a word is a mistake."""
    if column.dtype.kind not in "OUS":
        return False
    distinct = pd.Series(column).dropna().unique()
    if not all(isinstance(value, str | bytes) for value in distinct):
        return False
    words = [text for text in map(word, distinct) if not _NO_WORD.fullmatch(text)]
    return bool(words) and not any(map(_QUANTITY.fullmatch, words))


def found_categories(name: str, words: Collection[str]) -> tuple[str, ...]:
    """The categories of a column, from its distinct words. They are sorted, so its rows' order is of no account."""
    found = sorted(filter(None, words), key=lambda text: (text.casefold(), text))
    cure = f"If they are categories, list them in the space, as in {{{name!r}: {{'categories': [...]}}}}."
    if len(found) > MOST_FOUND:
        raise DataError(f"The input {name!r} holds over {MOST_FOUND} different texts, such as {found[0]!r}. {cure}")
    if alike := [pair for pair in pairwise(found) if pair[0].casefold() == pair[1].casefold()]:
        raise DataError(f"The input {name!r} holds both {alike[0][0]!r} and {alike[0][1]!r}. Correct one. {cure}")
    return tuple(found)


def alphabetical(categories: Sequence[str]) -> NDArray[np.intp]:
    """Their positions in the order of their words, which is the same however they were listed."""
    return np.argsort(categories)


def spelt(categories: Sequence[str]) -> NDArray[Any]:
    """What a table holds for each category: numbered options as numbers, and any others as text."""
    if all(re.fullmatch(NUMBER, name) and word(as_number(name)) == name for name in categories):
        return np.array(pd.to_numeric(list(categories)))
    return np.array(categories, dtype=object)


def words_at(categories: Sequence[str], positions: ArrayLike) -> NDArray[Any]:
    """What a table holds for these positions. A missing one stays missing."""
    at = np.asarray(positions, dtype=float)
    values = np.asarray(spelt(categories)[np.nan_to_num(at).round().astype(np.intp)])
    return np.where(np.isnan(at), np.nan, values.astype(object)) if np.isnan(at).any() else values


def positions_of(name: str, categories: Sequence[str], values: ArrayLike) -> Floats:
    """The position of each word, or NaN where there is none. A word that is not a category is refused."""
    codes, distinct = pd.factorize(np.asarray(values))
    known = {category: float(i) for i, category in enumerate(categories)} | {"": np.nan}
    numbered = {as_number(text): position for text, position in known.items() if re.fullmatch(NUMBER, text)}

    def position(text: str) -> float:
        if text in known:
            return known[text]
        if re.fullmatch(NUMBER, text) and as_number(text) in numbered:
            return numbered[as_number(text)]
        raise DataError(f"{name!r} has no category {text!r}. Its categories are {listing(categories, 30)}.")

    return np.array([*map(position, map(word, distinct)), np.nan])[codes]


def input_matrix(table: Table, names: Sequence[str], categories: Categories) -> Floats:
    """As `Table.matrix`, with the position of each category."""
    x = np.empty((len(table.frame), len(names)), order="F")
    for i, name in enumerate(names):
        known = categories.get(name)
        x[:, i] = positions_of(name, known, table.column(name)) if known else table.numbers(name)
    return x


def with_words(table: pd.DataFrame, categories: Categories) -> pd.DataFrame:
    """A table of numbers as a user is given it, with each category in place of its position."""
    return table.assign(**{name: words_at(own, table[name]) for name, own in categories.items() if name in table})


def category_coords(
    categories: Categories, names: Sequence[str], dim: str = "input", key: str = "categories"
) -> dict[str, Any]:
    """The coordinate by which a result records the categories of these inputs, if they have any."""
    cells = ["".join(text + SEPARATOR for text in categories.get(name, ())) for name in names]
    return {key: (dim, cells)} if any(cells) else {}


def recorded_categories(result: xr.Dataset | xr.DataArray, key: str = "categories") -> dict[str, tuple[str, ...]]:
    """The inverse of `category_coords`."""
    if key not in result.coords:
        return {}
    cells = result[key].to_series()
    return {name: listed_words(cell) for name, cell in cells.items() if cell}


def named_values(values: xr.DataArray, key: str = "categories") -> pd.Series:
    """A result's value for each input, with words for its categories."""
    series, categories = values.to_series(), recorded_categories(values, key)
    shown = [words_at(categories[name], [own])[0] if name in categories else own for name, own in series.items()]
    return pd.Series(shown, series.index, object) if categories else series


def points_table(points: xr.DataArray) -> pd.DataFrame:
    """A result's points (rows, input) as a table, with words for its categories."""
    return with_words(pd.DataFrame(points.to_pandas()), recorded_categories(points))


class OneHot(NamedTuple):
    """A one-hot coding: a column for each category, in alphabetical order. Two categories share one."""

    owners: NDArray[np.intp]
    """The input that each column comes from."""
    codes: NDArray[np.intp]
    """The position that each column marks, or -1 for an input with no categories, which is kept as it is."""

    @classmethod
    def of(cls, categories: Iterable[Sequence[str]]) -> "OneHot":
        """From those of each input in turn."""
        each = [alphabetical(own)[len(own) == 2 :].tolist() or [-1] for own in categories]
        return cls(np.repeat(np.arange(len(each)), list(map(len, each))), np.concatenate(each))

    def __call__(self, x: Floats) -> Floats:
        values = x.take(self.owners, axis=1)
        return np.where((self.codes < 0) | np.isnan(values), values, values == self.codes)

    def summed(self, values: Floats) -> Floats:
        """From (columns, ...) to (inputs, ...)."""
        return np.add.reduceat(values, np.unique(self.owners, return_index=True)[1])


class Vocabulary:
    """Gives numbers to the words of inputs that are read a piece at a time, and positions once all have been met."""

    def __init__(self, known: Categories):
        self.categories = dict(known)
        self._met: dict[str, list[str]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self.categories or name in self._met

    def add(self, name: str) -> None:
        """An input whose categories are yet to be found."""
        self._met.setdefault(name, [])

    def numbers(self, name: str, values: np.ndarray) -> Floats:
        if name in self._met:
            self._met[name] += [text for text in as_words(pd.unique(values)) if text and text not in self._met[name]]
            self.categories[name] = found_categories(name, self._met[name])
        return positions_of(name, self._met.get(name) or self.categories[name], values)

    def settle(self, x: Floats, names: Sequence[str]) -> None:
        """In place, from those numbers to positions among `categories`."""
        for name, met in self._met.items():
            if not holds_words(np.array(met, dtype=object)):
                raise DataError(f"The input {name!r} holds both words and numbers: {listing(met)}. Correct them.")
            column = x[:, names.index(name)]
            known = ~np.isnan(column)
            column[known] = positions_of(name, self.categories[name], met)[column[known].astype(np.intp)]

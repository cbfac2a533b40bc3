"""Unordered categories: their words in tables, and their positions in arrays and tensors."""

import re
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from emulators.core.types import Floats
from emulators.data.io.table import NUMBER, as_number, is_number, tidy
from emulators.errors import DataError, listing

SEPARATOR = "|"


def word(value: object) -> str:
    """A category's name. A number is spelt in one way, so that `2`, `2.0` and `"2.0"` are the same option."""
    text = tidy(value.decode() if isinstance(value, bytes) else value)
    if isinstance(value, bool) or not (isinstance(value, Real) or re.fullmatch(r"[-+]?\d+\.\d*", text)):
        return text
    number = float(text)
    return str(int(number)) if number.is_integer() else repr(number)


def as_words(categories: str | Iterable[object]) -> tuple[str, ...]:
    """The words of a list, or of a table's cell, which has `|` between them, or else semicolons or commas."""
    if isinstance(categories, str):
        cells = categories.split(SEPARATOR) if SEPARATOR in categories else re.split("[;,]", categories)
        categories = filter(str.strip, cells)
    return tuple(map(word, categories))


def are_words(values: object) -> bool:
    """Whether this is a list of texts of which none is a number, and so cannot be a pair of bounds."""
    if not isinstance(values, list | tuple) or not values:
        return False
    return all(isinstance(value, str) and not is_number(value.strip()) for value in values)


def spelt(categories: Sequence[str]) -> NDArray[Any]:
    """What a table holds for each category: numbered options as numbers, and any others as text."""
    if all(re.fullmatch(NUMBER, name) and word(as_number(name)) == name for name in categories):
        return np.array(pd.to_numeric(list(categories)))
    return np.array(categories, dtype=object)


def words_at(categories: Sequence[str], positions: ArrayLike) -> NDArray[Any]:
    """What a table holds for these positions. A missing one stays missing."""
    at = np.asarray(positions, dtype=float)
    values = spelt(categories)[np.nan_to_num(at).round().astype(np.intp)]
    return np.where(np.isnan(at), np.nan, values) if np.isnan(at).any() else values


def positions_of(name: str, categories: Sequence[str], values: Iterable[object]) -> Floats:
    """The position of each word, or NaN where there is none. A word that is not a category is refused."""
    codes, found = pd.factorize(pd.Series(values))
    known = {category: float(i) for i, category in enumerate(categories)} | {"": np.nan}
    if unseen := [text for text in map(word, found) if text not in known]:
        raise DataError(f"{name!r} has no category {unseen[0]!r}. Its categories are {listing(categories, 30)}.")
    return np.array([*(known[word(value)] for value in found), np.nan])[codes]

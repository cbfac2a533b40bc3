"""Whether two spellings name the same physical units.

Pint knows the names, prefixes and sizes of units. It does not read the notation of CF files (`W m-2`) or the
substances that land models write into theirs (`gC`), so a spelling is first split into words and powers here.
"""

import math
import re
import unicodedata
from collections import Counter
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, cast

if TYPE_CHECKING:
    from pint import UnitRegistry

_SUBSTANCE = r"(?:CO2|CH4|N2O|H2O|DM|C|N|P)"
_AMOUNT = r"(?:[numμkMGTP]?(?:g|mol)|[kMG]?t|mm)"
_RESPELLINGS = (
    ("−", "-"),
    (r"^\[(.*)\]$", r"\1"),
    (r"(?i)^(-|none|unitless|dimensionless|fraction)$", "1"),
    (r"(?i)^c$|(°|\bdeg(rees?)?)[ _.]?(c|cel[sc]ius)\b|\bcel[sc]ius\b", "degC"),
    (r"(?i)^k$|(°|\bdeg(rees?)?)[ _.]?(k|kelvin)\b|\bkelvins?\b", "K"),
    (r"(?<=[^\d\s])(?:\^|\*\*)(?:[({]([-+]?\d+)[)}]|([-+]?\d+))", r"\1\2"),
    (r"\b10(?:\^|\*\*)([-+]?\d+)", r"1e\1"),
    (r"\bper\b", "/"),
    (rf"\b({_AMOUNT})[ _]?(?:\(({_SUBSTANCE})\)|({_SUBSTANCE})(?![A-Za-z]))", r"\1{\2\3}"),
)
_TERM = re.compile(
    r"(?P<gap>[ .*·]*)(?:(?P<mark>[/()])|(?P<number>\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)(?![-+])"
    r"|(?P<word>[^\W\d]+|[%°])(?:\{(?P<substance>\w+)\})?(?P<power>[-+]?\d)?)(?!\d)"
)
_SYNONYMS = {"y": "year", "mon": "month", "mb": "mbar", "ppmv": "ppm"}
"""What the field means by words that Pint lacks, or reads otherwise: its `mb` is a millibarn."""


class _Term(NamedTuple):
    word: str
    substance: str
    power: int


_CELSIUS = _Term("degC", "", 1)


def same_units(a: str, b: str) -> bool:
    """Whether a number in units `a` is the same number in units `b`.

    Units that differ by a factor or an offset do not agree, nor do amounts of different substances (`kgC`, `kgN`,
    `kg`) or ratios of different kinds (`kg/kg`, `m3/m3`). A word that is no known unit agrees only with itself.
    An empty string agrees only with another, so a caller decides what unstated units mean.

    Example:
        >>> same_units("gC/m^2/s", "g C m-2 s-1"), same_units("hPa", "mbar"), same_units("kgC m-2", "gC m-2")
        (True, True, False)
    """
    if a.replace(" ", "") == b.replace(" ", ""):
        return True
    first, second = _terms(a), _terms(b)
    if not first or not second:
        return False
    if _run_together(first) == _run_together(second):
        return True
    (size, kind, ratio), (other_size, other_kind, other_ratio) = _meaning(first), _meaning(second)
    alike = ratio == other_ratio or not (ratio and other_ratio)
    return kind == other_kind and alike and math.isclose(size, other_size, rel_tol=1e-9)


def units_conflict(a: object, b: object) -> bool:
    """Whether both units are stated, and are not the same. None and an empty string state nothing."""
    first, second = ("" if units is None else str(units).strip() for units in (a, b))
    return bool(first and second) and not same_units(first, second)


def _terms(units: str) -> list[_Term]:
    """The factors of a spelling. There are none if it is no product, or could be read two ways, as `kg/m2 s` can."""
    text = unicodedata.normalize("NFKC", re.sub(r"[⁻⁰¹²³⁴-⁹]+", r"^\g<0>", units)).strip()
    for pattern, plain in _RESPELLINGS:
        text = re.sub(pattern, plain, text)
    terms: list[_Term] = []
    groups, sign, previous, end = [1], 1, "", 0
    while part := _TERM.match(text, end):
        if part["mark"] == "/":
            sign = -1
        elif part["mark"] == "(":
            groups, sign = [*groups, groups[-1] * sign], 1
        elif part["mark"] == ")":
            groups, sign = groups[:-1] or [1], 1
        else:
            power = int(part["power"] or 1)
            # What is written hard against a divisor divides too: `kg/m2s`.
            if sign < 0 and previous != "/" and (part["gap"] or power < 0):
                if power > 0:
                    return []
                sign = 1
            terms.append(_Term(part["word"] or part["number"], part["substance"] or "", groups[-1] * sign * power))
        previous, end = part["mark"], part.end()
    return terms if end == len(text) else []


def _run_together(terms: list[_Term]) -> str:
    """`W/m2` as `Wm-2`, which files also hold, and in which no library can tell the words apart."""
    return "".join(f"{word}{substance}{'' if power == 1 else power}" for word, substance, power in terms if word != "1")


def _meaning(terms: list[_Term]) -> tuple[float, dict[str, float], set[str]]:
    """The size in base units, the power of each dimension, and the dimensions that cancel in a pure ratio."""
    registry, size = _registry(), 1.0
    powers: Counter[str] = Counter()
    for word, substance, power in terms:
        if substance:
            powers[f"of {substance}"] += power
        if word[0].isdigit():
            size *= (float(word) or math.nan) ** power
        elif terms == [_CELSIUS] or not (name := _known_as(word)):
            powers[word] += power
        else:
            # Within a product, as in `degC/yr`, a temperature is a difference, and its zero does not count.
            size *= cast(float, registry.get_root_units(name)[0]) ** power
            powers.update({base: power * count for base, count in registry.get_dimensionality(name).items()})
    kind: dict[str, float] = {base: power for base, power in powers.items() if power}
    return size, kind, set() if kind else set(powers)


def _known_as(word: str) -> str | None:
    from pint import PintError

    try:
        return _registry().get_name(_SYNONYMS.get(word, word))
    except PintError:
        return None


@cache
def _registry() -> "UnitRegistry":
    from pint import UnitRegistry

    return UnitRegistry()

"""The distributions that a parameter may have. Each is held as text, such as `normal(2, 0.5)`."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from emulators.core.types import Floats
from emulators.errors import unknown

FAMILIES = {
    "uniform": (),
    "normal": ("mean", "sd"),
    "lognormal": ("mu", "sigma"),
    "beta": ("alpha", "beta", "lower", "upper"),
    "triangular": ("lower", "mode", "upper"),
}
"""Each one's arguments. With ends of their own, the last two are truncated and not squeezed when bounds narrow."""
ARGUMENTS = ("mean", "sd", "std", "mu", "sigma", "meanlog", "sdlog", "median", "alpha", "beta", "a", "b", "mode")
"""The keys or columns that may stand beside `distribution`."""
EDGE = 1e-12
_SYNONYMS = {
    **dict.fromkeys(("norm", "gaussian", "truncnorm", "truncatednormal"), "normal"),
    **dict.fromkeys(("triang", "triangle"), "triangular"),
    **{"lognorm": "lognormal", "std": "sd", "meanlog": "mu", "sdlog": "sigma", "a": "alpha", "b": "beta"},
}
_USAGE = {
    "uniform": "no arguments but the parameter's own bounds",
    "normal": "a mean and an sd above 0, as in normal(2, 0.5)",
    "lognormal": "the mu and sigma of the logarithm, as in lognormal(0, 0.5); or by name, the value's mean and sd, "
    "or its median and sigma",
    "beta": "alpha and beta above 0, as in beta(2, 5)",
    "triangular": "a mode between its bounds, as in triangular(0.3)",
}


def as_distribution(given: Any, lower: float, upper: float, default: float | None = None) -> str:
    """The full text of a distribution, from text, a dict with its `name` and arguments, or a frozen one of scipy's.

    The `default` stands for a normal's mean or a triangle's mode, where that is not given.

    Raises:
        ValueError: With the cause and the cure.
    """
    if given is None or (isinstance(given, str) and not given.strip()):
        return ""
    keys = dict(given) if isinstance(given, Mapping) else {"name": given}
    name = keys.pop("name", "")
    family, listed, named = _from_scipy(name, lower, upper) if hasattr(name, "dist") else _parts(str(name))
    if family == "loguniform":
        raise ValueError("for a log-uniform parameter, set its scale to log, and give it no distribution.")
    if family not in FAMILIES:
        raise ValueError(unknown("distribution", family, FAMILIES))
    order = ("mode",) if family == "triangular" and len(listed) < 3 else FAMILIES[family]
    order = ("lower", "upper") if family == "uniform" else order
    pairs = [*zip(order, listed, strict=False), *named, *keys.items()]
    try:
        stated = {_SYNONYMS.get(key, key): float(value) for key, value in pairs}
        full = _standard(family, stated, lower, upper, default)
        sound = len(listed) <= len(order) and len(stated) == len(pairs) and full.keys() == {*FAMILIES[family]}
    except (ValueError, TypeError, ZeroDivisionError):
        sound = False
    if not (sound and _is_valid(full)):
        arguments = ", ".join([*map(str, listed), *(f"{key}={value}" for key, value in (*named, *keys.items()))])
        raise ValueError(f"a {family} distribution takes {_USAGE[family]}; not {family}({arguments}).")
    numbers = ", ".join(repr(full[key]).removesuffix(".0") for key in FAMILIES[family])
    return f"{family}({numbers})" if numbers else family


def names_distribution(text: str) -> bool:
    return _parts(text)[0] in FAMILIES


def frozen(distribution: str) -> Any:
    """As scipy has it, before any truncation."""
    from scipy import stats

    match _parts(distribution)[:2]:
        case "normal", [mean, sd]:
            return stats.norm(float(mean), float(sd))
        case "lognormal", [mu, sigma]:
            return stats.lognorm(float(sigma), scale=math.exp(float(mu)))
        case "beta", numbers:
            alpha, beta, lower, upper = map(float, numbers)
            return stats.beta(alpha, beta, lower, upper - lower)
        case _, numbers:
            lower, mode, upper = map(float, numbers)
            return stats.triang((mode - lower) / (upper - lower), lower, upper - lower)


def support(distribution: str) -> tuple[float, float]:
    """The least and greatest values that it can give, before any truncation."""
    family, numbers, _ = _parts(distribution)
    arguments = dict(zip(FAMILIES.get(family, ()), map(float, numbers), strict=True))
    return arguments.get("lower", 0 if family == "lognormal" else -math.inf), arguments.get("upper", math.inf)


def negative_log_density(distribution: str, x: Any) -> Any:
    """Of a tensor, but for a constant. Gradients flow, and it stays finite at the ends."""
    family, numbers, _ = _parts(distribution)
    match family, [*map(float, numbers)]:
        case "normal", [mean, sd]:
            return ((x - mean) / sd) ** 2 / 2
        case "lognormal", [mu, sigma]:
            logarithm = x.clamp_min(EDGE * math.exp(mu - 3 * sigma)).log()
            return ((logarithm - mu) / sigma) ** 2 / 2 + logarithm - mu
        case "beta", [alpha, beta, lower, upper]:
            share = ((x - lower) / (upper - lower)).clamp(EDGE, 1 - EDGE)
            return (1 - alpha) * share.log() + (1 - beta) * (1 - share).log()
        case _, [lower, mode, upper]:
            slopes = [(x - end) / (mode - end) for end in (lower, upper) if end != mode]
            return -slopes[0].minimum(slopes[-1]).clamp_min(EDGE).log()


def mass_between(distribution: str, lower: float, upper: float) -> float:
    """The probability within the bounds."""
    return float(np.ptp(frozen(distribution).cdf([lower, upper])))


def truncated_quantiles(distribution: str, lower: float, upper: float, levels: Floats) -> Floats:
    """The quantile function of a distribution that is cut off at the bounds."""
    whole = frozen(distribution)
    below, above = whole.cdf([lower, upper])
    return whole.ppf(below + levels * (above - below)).clip(lower, upper)


def _parts(text: str) -> tuple[str, list[Any], list[Any]]:
    """The family, the arguments in order, and those given by name."""
    name, _, rest = text.strip().lower().removesuffix(")").partition("(")
    name = re.sub(r"[-_ ]", "", name)
    # Between semicolons, a comma is a decimal mark.
    arguments = rest.replace(",", ".").split(";") if ";" in rest else rest.split(",")
    items = [[side.strip() for side in item.split("=", 1)] for item in arguments if rest.strip()]
    return _SYNONYMS.get(name, name), [i[0] for i in items if len(i) == 1], [i for i in items if len(i) == 2]


def _from_scipy(given: Any, lower: float, upper: float) -> tuple[str, list[Any], list[Any]]:
    names = [*(given.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
    own = {"loc": 0, "scale": 1} | dict(zip(names, given.args, strict=False)) | given.kwds
    match given.dist.name:
        case "truncnorm" | "uniform" if not np.allclose(given.support(), (lower, upper), 0, 1e-9 * (upper - lower)):
            first, last = given.support()
            raise ValueError(f"its {given.dist.name} runs from {first:g} to {last:g}, so give those as its bounds.")
        case "uniform":
            return "uniform", [], []
        case "norm" | "truncnorm":
            return "normal", [own["loc"], own["scale"]], []
        case "lognorm" if own["loc"] == 0:
            return "lognormal", [], [("median", own["scale"]), ("sigma", own["s"])]
        case "beta":
            return "beta", [own["a"], own["b"], *given.support()], []
        case "triang":
            return "triangular", [own["loc"], own["loc"] + own["c"] * own["scale"], own["loc"] + own["scale"]], []
    raise ValueError(
        "of scipy's distributions, it can have norm, truncnorm, lognorm with a loc of 0, beta, triang or uniform."
    )


def _standard(
    family: str, stated: dict[str, float], lower: float, upper: float, default: float | None
) -> dict[str, float]:
    """The family's own arguments, from others that say the same."""
    match family, sorted(stated):
        case "uniform", ["lower", "upper"] if (stated["lower"], stated["upper"]) == (lower, upper):
            return {}
        case "normal", ["sd" | "sigma" as key] if default is not None:
            return {"mean": default, "sd": stated[key]}
        case "triangular", [] if default is not None:
            stated = {"mode": default}
        case "normal", ["loc", "scale"]:
            return {"mean": stated["loc"], "sd": stated["scale"]}
        case "normal", ["mu", "sigma"]:
            return {"mean": stated["mu"], "sd": stated["sigma"]}
        case "normal", ["mean", "sigma"]:
            return {"mean": stated["mean"], "sd": stated["sigma"]}
        case "lognormal", ["mean", "sd"] if stated["sd"] > 0:
            variance = math.log1p((stated["sd"] / stated["mean"]) ** 2)
            return {"mu": math.log(stated["mean"]) - variance / 2, "sigma": math.sqrt(variance)}
        case "lognormal", ["median", "sigma"]:
            return {"mu": math.log(stated["median"]), "sigma": stated["sigma"]}
        case "beta", ["mean", "sd"] if stated["sd"] > 0:
            mean, sd = (stated["mean"] - lower) / (upper - lower), stated["sd"] / (upper - lower)
            size = mean * (1 - mean) / sd**2 - 1
            stated = {"alpha": mean * size, "beta": (1 - mean) * size}
    return {"lower": lower, "upper": upper} | stated if "lower" in FAMILIES[family] else stated


def _is_valid(arguments: dict[str, float]) -> bool:
    lower, upper = arguments.get("lower", 0), arguments.get("upper", 1)
    positive = all(arguments.get(key, 1) > 0 for key in ("sd", "sigma", "alpha", "beta"))
    ordered = lower < upper and lower <= arguments.get("mode", lower) <= upper
    return positive and ordered and all(map(math.isfinite, arguments.values()))

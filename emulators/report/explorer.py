"""The data and script of the page's explorer. Arrays travel as bytes, so thousands of outputs stay small."""

import base64
import math
from importlib import resources
from typing import Any

import numpy as np

from emulators.report.importance_plots import COLOURS, colours, is_map
from emulators.report.importance_views import SCORES, View

MOST_BYTES = 3_000_000
"""Of numbers in one explorer. Past this it drops the interactions, and then takes every second position, and so on."""
_SHARES = ("importance", "consensus", "disagreement", "permutation", "first", "total", "second")


def explorer(found: list[View]) -> dict[str, Any]:
    found, cuts = _within_limit(found)
    first = found[0]
    data = {
        "inputs": first.inputs,
        "methods": first.methods,
        "drawn": len(COLOURS),
        "scores": list(SCORES.items()),
        "views": [_view(view) for view in found],
    }
    script = resources.files("emulators.report").joinpath("explorer.js").read_text(encoding="utf-8")
    return {"data": data, "cuts": cuts, "script": script}


def _bytes(view: View) -> int:
    """Four for a score, and one for a share."""
    return sum(one.size * (4 if name in SCORES else name in _SHARES) for name, one in view.data.items())


def _within_limit(found: list[View]) -> tuple[list[View], list[str]]:
    found = list(found)
    cuts = []
    while sum(map(_bytes, found)) > MOST_BYTES:
        largest = max(range(len(found)), key=lambda i: _bytes(found[i]))
        view = found[largest]
        dim = max(view.dims, key=lambda dim: view.data.sizes[dim])
        if "second" in view.data:
            data, cut = view.data.drop_vars("second"), f"the interactions of {view.name}"
        elif (size := view.data.sizes[dim]) == 1:
            if len(found) == 1:
                break
            cuts.append(found.pop().name)
            continue
        elif view.scalars:
            data, cut = view.data.isel(output=slice(math.ceil(size / 2))), "the later scalar outputs"
        else:
            data, cut = view.data.isel({dim: slice(None, None, 2)}), f"part of {view.name} along {dim}"
        found[largest] = View(view.name, data, view.scalars)
        cuts.append(cut)
    return found, list(dict.fromkeys(cuts))


def _view(view: View) -> dict[str, Any]:
    arrays = {name: _share(view.flat(name)) for name in _SHARES if name in view.data}
    arrays |= {name: {"bytes": _text(view.flat(name).astype("<f4"))} for name in SCORES if name in view.data}
    along = view.time or view.level or next((dim for dim in view.dims[::-1] if not view.scalars), None)
    cells = np.flatnonzero(view.varying).tolist() or [0]
    # The first cell of a map is at its edge, with little beside it to plot.
    start = np.unravel_index(cells[len(cells) // 2 if is_map(view) else 0], [view.data.sizes[dim] for dim in view.dims])
    return {
        "name": view.name,
        "dims": [
            {"name": str(d), "labels": view.labels(d), "start": int(i)} for d, i in zip(view.dims, start, strict=True)
        ],
        "along": view.dims.index(along) if along else -1,
        "order": view.order,
        "colours": colours(view),
        "arrays": arrays,
    }


def _share(values: np.ndarray) -> dict[str, Any]:
    """One byte each, on a square-root scale that keeps small shares apart. 255 is NaN."""
    top = float(np.nanmax(values, initial=0)) or 1.0
    codes = np.nan_to_num(np.round(254 * np.sqrt(values.clip(0) / top)), nan=255)
    return {"bytes": _text(codes.astype(np.uint8)), "top": top}


def _text(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()

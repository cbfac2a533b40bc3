"""The section on importance by several methods: which inputs lead, how well each method fits, and the explorer."""

import base64
import math
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np

from emulators.errors import counted, listing
from emulators.report import (
    Results,
    importance_plots as plots,  # noqa: F401 - the template draws with it
)
from emulators.report.importance_plots import COLOURS, SCORES, View, colours, first_varying, is_map, views

MOST_DESCRIBED, MOST_DRAWN, MOST_DISPUTES = 6, 4, 10
SOUND_FIT, MINOR, CLEAR_LEAD = 0.5, 0.05, 0.1
"""The R² from which a fit counts, a share that is negligible, and a margin between shares that is not."""
MOST_BYTES = 3_000_000
"""Of numbers in one explorer. Past this it drops the interactions, and then takes every second position, and so on."""
_SHARES = ("importance", "consensus", "disagreement", "permutation", "first", "total", "second")


def importance_sentences(found: Results) -> Iterator[str]:
    for result in found["importance"]:
        if "runs" in result.dims:
            yield str(result.attrs["verdict"])
            continue
        outputs = views(result)
        each = first_varying(outputs, MOST_DESCRIBED + 1)
        yield from map(_leaders, each[:MOST_DESCRIBED])
        if len(each) > MOST_DESCRIBED:
            yield "The tables and the explorer have the other outputs."
        yield from filter(None, (tell(outputs) for tell in (_minor, _fits, _disputed, _constant, _unscored)))


def _share(value: float) -> str:
    return f"{100 * value:.0f} %"


def _top(view: View) -> str:
    shares = view.mean["consensus"].to_numpy()
    top = [i for i in view.order[:3] if shares[i] >= MINOR or i == view.order[0]]
    return listing(f"{view.inputs[i]} ({_share(shares[i])})" for i in top) if np.isfinite(shares).any() else ""


def _leaders(view: View) -> str:
    if not (top := _top(view)):
        return f"No method predicts {view.name} better than its mean does, so its inputs cannot be ranked."
    if not view.dims:
        best = float(view.data["r2"].max())
        doubt = f" Distrust that, as its best held-out R² is only {best:.2f}." * (best < SOUND_FIT)
        return f"What matters most for {view.name} is {top}.{doubt}"
    line = f"What matters most for {view.name}, on average over {counted(int(view.varying.sum()), 'value')}, is {top}."
    firsts = np.bincount(_ranked_shares(view).argmax(axis=0), minlength=len(view.inputs))
    turns = [f"{view.inputs[i]} for {firsts[i]:,}" for i in np.argsort(-firsts)[:3] if firsts[i]]
    if len(turns) > 1:
        line += f" First place goes to {listing(turns)}."
    for dim in (d for d in view.places if view.data[d].dtype.kind in "OUST" and 1 < view.data.sizes[d] <= 4):
        parts = {label: _top(View(label, view.data.isel({dim: i}))) for i, label in enumerate(view.labels(dim))}
        line += "".join(f" At {label}: {top}." for label, top in parts.items() if top)
    return line


def _ranked_shares(view: View) -> np.ndarray:
    """The consensus (inputs, cells), in the cells that have one."""
    shares = view.flat("consensus")
    return shares[:, np.isfinite(shares).all(axis=0)]


def _together(found: list[View], measure: str) -> np.ndarray:
    """Over the cells of every output that varies."""
    return np.concatenate([view.flat(measure)[..., view.varying] for view in found], axis=-1)


def _minor(found: list[View]) -> str:
    """A field's mean can hide an input that leads now and then, so its largest shares count too."""
    largest = np.zeros(len(found[0].inputs))
    for view in found:
        if (shares := _ranked_shares(view)).size:
            field = np.maximum(shares.mean(axis=1), np.quantile(shares, 0.99, axis=1) / 2)
            largest = np.maximum(largest, shares.max(axis=1) if view.scalars else field)
    minor = np.array(found[0].inputs)[(largest < MINOR) & largest.any()]
    scope = "" if all(view.scalars for view in found) else " on average"
    return (
        f"Of little account, with under {_share(MINOR)} of each output{scope}: {listing(minor)}." if len(minor) else ""
    )


def _fits(found: list[View]) -> str:
    r2, names = np.nan_to_num(_together(found, "r2"), nan=-np.inf), found[0].estimators
    if not r2.size:
        return ""
    medians, kind = np.median(r2, axis=1), "median held-out R²" if r2.shape[1] > 1 else "held-out R²"
    best, worst = (f"{medians[i]:.2f} for {names[i]}" for i in np.argsort(-medians, kind="stable")[[0, -1]])
    line = f"The {kind} is {best}." if len(names) == 1 else f"The {kind} runs from {best} down to {worst}."
    if poor := int((r2.max(axis=0) < SOUND_FIT).sum()):
        line += (
            f" No method reaches {SOUND_FIT} for {poor:,} of {counted(r2.shape[1], 'value')}, so distrust those shares."
        )
    return line


def _disputes(view: View) -> tuple[np.ndarray, np.ndarray]:
    """Each sound method's leading input, or -1; and the most by which one of them prefers its own to another's."""
    shares, sound = np.nan_to_num(view.flat("importance")), view.flat("r2") >= SOUND_FIT
    leaders = shares.argmax(axis=1)
    others = np.take_along_axis(shares, leaders[None], axis=1)
    margins = (shares.max(axis=1)[:, None] - others) * (sound[:, None] & sound[None])
    return np.where(sound, leaders, -1), margins.max(axis=(0, 1))


def _disputed(found: list[View]) -> str:
    leaders, margins = (np.concatenate(parts, axis=-1) for parts in zip(*map(_disputes, found), strict=True))
    compared, disputed = int(((leaders >= 0).sum(axis=0) > 1).sum()), int((margins > CLEAR_LEAD).sum())
    if not compared:
        return ""
    if not disputed:
        return "The methods that fit well agree on the leading input, but for any near ties."
    return f"The methods that fit well disagree on the leading input for {disputed:,} of {counted(compared, 'value')}."


def _constant(found: list[View]) -> str:
    parts = []
    for view in (view for view in found if "constant" in view.data):
        constant = view.data["constant"] == 1
        if view.scalars:
            parts += np.array(view.labels("output"))[constant.to_numpy()].tolist()
        elif count := int(constant.sum()):
            hits = {dim: np.flatnonzero(constant.any([d for d in view.dims if d != dim])) for dim in view.dims}
            at = {dim: int(hit[0]) for dim, hit in hits.items() if len(hit) == 1 < view.data.sizes[dim]}
            parts.append(f"{counted(count, 'value')} of {view.name}" + (f" (at {view.where(at)})" if at else ""))
    return f"The same in every run, and so not ranked: {listing(parts)}." if parts else ""


def _unscored(found: list[View]) -> str:
    count = sum(int(((view.flat("constant") == 0) & ~view.varying).sum()) for view in found if "constant" in view.data)
    if not count:
        return ""
    return f"Not ranked, as too few runs have a value or differ from the rest: {counted(count, 'value')}."


def leader_rows(found: list[View], most: int) -> list[dict[str, Any]]:
    rows = []
    for view in found:
        columns = [
            view.data[name] if view.scalars else view.mean[name].expand_dims(output=1) for name in ("consensus", "r2")
        ]
        shares, r2 = (column.transpose("output", ...).to_numpy() for column in columns)
        for name, own, scores in zip(view.labels("output") if view.scalars else [view.name], shares, r2, strict=True):
            top = [f"{view.inputs[i]} {_share(own[i])}" for i in np.argsort(-own)[:4] if own[i] >= 0.005]
            rows.append({"name": name, "top": ", ".join(top) or "–", "r2": scores})
    return rows[:most]


def dispute_rows(found: list[View]) -> list[dict[str, Any]]:
    """The values for which sound methods differ most on the leading input."""
    rows = []
    for view in found:
        leaders, margins = _disputes(view)
        for cell in (cell for cell in np.argsort(-margins)[:MOST_DISPUTES] if margins[cell] > CLEAR_LEAD):
            at = np.unravel_index(cell, [view.data.sizes[dim] for dim in view.dims])
            where = view.where(dict(zip(view.dims, map(int, at), strict=True)))
            camps = [
                f"{view.inputs[i]} ({listing(np.array(view.estimators)[leaders[:, cell] == i])})"
                for i in view.order
                if i in leaders[:, cell]
            ]
            name = where if view.scalars else f"{view.name}: {where}"
            rows.append({"name": name, "camps": "; ".join(camps), "margin": margins[cell]})
    return sorted(rows, key=lambda row: -row["margin"])[:MOST_DISPUTES]


def explorer(found: list[View]) -> dict[str, Any]:
    found, cuts = _within_limit(found)
    first = found[0]
    data = {
        "inputs": first.inputs,
        "estimators": first.estimators,
        "drawn": len(COLOURS),
        "scores": list(SCORES.items()),
        "views": [_view(view) for view in found],
    }
    script = resources.files("emulators.report").joinpath("explorer.js").read_text(encoding="utf-8")
    return {"data": data, "cuts": cuts, "script": script}


def _bytes(view: View) -> int:
    """Four for a score, and one for a share."""
    return sum(array.size * (4 if name in SCORES else name in _SHARES) for name, array in view.data.items())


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
    arrays = {name: _share_array(view.flat(name)) for name in _SHARES if name in view.data}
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


def _share_array(values: np.ndarray) -> dict[str, Any]:
    """One byte each, on a square-root scale that keeps small shares apart. 255 is NaN."""
    top = float(np.nanmax(values, initial=0)) or 1.0
    codes = np.nan_to_num(np.round(254 * np.sqrt(values.clip(0) / top)), nan=255)
    return {"bytes": _text(codes.astype(np.uint8)), "top": top}


def _text(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()

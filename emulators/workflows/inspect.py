"""`emulators inspect`: what a checkpoint holds, without importing torch."""

import json
from dataclasses import dataclass

import numpy as np

from emulators.checkpoint.file import Manifest, read_checkpoint
from emulators.core.types import Arrays
from emulators.errors import counted
from emulators.workflows.printing import rollout_table, score_table, table


@dataclass
class InspectKeys:
    checkpoint: str
    json: bool


def run(keys: InspectKeys) -> None:
    manifest, arrays = read_checkpoint(keys.checkpoint)
    if keys.json:
        print(json.dumps(manifest, indent=1))
        return
    if title := manifest["config"].get("title"):
        print(title)
    settings = ", ".join(f"{key}={value}" for key, value in manifest["settings"].items() if value is not None)
    print(f"Model: {manifest['model']}" + (f" ({settings})" if settings else ""))
    if "choice" in manifest:
        print(manifest["choice"]["reason"])
    print(f"Data: {_data(manifest)}")
    print(
        f"Format {manifest['format']}, saved with {', '.join(' '.join(item) for item in manifest['versions'].items())}"
    )
    for side in ("inputs", "outputs"):
        entries = list(map(_with_words, manifest[side]))
        headings = dict.fromkeys(key for entry in entries for key in entry)
        columns = {key: [entry.get(key, "") for entry in entries] for key in headings}
        print(table(side.capitalize(), columns))
    if parts := manifest.get("parts"):
        sources = [manifest["sources"][part["source"]] for part in parts]
        columns = {
            "label": [part["label"] for part in parts],
            "model": [source["model"] for source in sources],
            "inputs": [str(len(part["inputs"])) for part in parts],
            "columns": [f"{len(arrays[f'parts/{i}']):,}" for i in range(len(parts))],
            "data": [_data(source) for source in sources],
        }
        print(table("Parts", columns))
    if manifest.get("components") and manifest["data"]:
        print(_fields(manifest, arrays))
    if sums := manifest.get("derived"):
        parts, units = zip(*((", ".join(entry["parts"]), entry["units"]) for entry in sums.values()), strict=True)
        print(table("Derived outputs", {"name": list(sums), "units": units, "from": parts}))
    for text in manifest.get("budgets", {}).get("texts", ()):
        print(f"Budget: {text}")
    for name, reason in manifest["failures"].items():
        print(f"Not fitted: {name} ({reason})")
    if "state" in manifest:
        _show_state(manifest, arrays)
        return
    for result in manifest["validation"].values():
        print(score_table(result))


def _show_state(manifest: Manifest, arrays: Arrays) -> None:
    """Scores that are pooled over lead times hide drift, so they are left out."""
    from emulators.data.io.serialisation import unpack

    print(f"State: {', '.join(manifest['state'])}, in steps of {counted(manifest['step'], 'year')}")
    for result in manifest["validation"].values():
        if result["attrs"]["method"] == "rollout":
            print(rollout_table(unpack(result, arrays)))


def _with_words(entry: Manifest) -> Manifest:
    """An input with categories has those in place of its bounds."""
    if not (categories := entry.get("categories")):
        return entry
    default = None if entry["default"] is None else categories[int(entry["default"])]
    return entry | {"lower": None, "upper": None, "default": default, "scale": "", "categories": ", ".join(categories)}


def _data(manifest: Manifest) -> str:
    if not (data := manifest["data"]):
        return "different runs for different parts"
    size = counted(data["sampled_from"] or len(data["members"]), "row" if "labels" in data else "run")
    left_out = sum(rows for *_, dropped, rows in data["findings"] if dropped)
    return f"{size}, and {left_out} left out; SHA-256 {data['hash'][:16]}…"


def _fields(manifest: Manifest, arrays: Arrays) -> str:
    rows = []
    for name, components in manifest["components"].items():
        entry = manifest["data"]["fields"][name]["arrays"][name]
        weights = arrays[entry["array"]]
        dims = ", ".join(f"{dim} {size}" for dim, size in zip(entry["dims"], weights.shape, strict=True))
        weighted = "no" if np.nanmin(weights) == np.nanmax(weights) else "yes"
        rows.append((name, dims, f"{np.count_nonzero(~np.isnan(weights)):,}", weighted, str(components)))
    headings = ("name", "dimensions", "unmasked cells", "weighted", "components")
    return table("Fields", dict(zip(headings, zip(*rows, strict=True), strict=True)))

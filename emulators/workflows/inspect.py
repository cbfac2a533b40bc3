"""`emulators inspect`: what a checkpoint holds, without importing torch."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from omegaconf import DictConfig

from emulators.checkpoint import Arrays, Manifest, read_checkpoint
from emulators.errors import counted
from emulators.workflows.config import Inspect, typed

MOST_ROWS = 60


def run(config: DictConfig) -> None:
    job = typed(config, Inspect)
    manifest, arrays = read_checkpoint(job.checkpoint)
    if job.json:
        print(json.dumps(manifest, indent=1))
        return
    data = manifest["data"]
    runs = data["sampled_from"] or len(data["members"])
    left_out = sum(rows for *_, dropped, rows in data["findings"] if dropped)
    if title := manifest["config"].get("title"):
        print(title)
    settings = ", ".join(f"{key}={value}" for key, value in manifest["settings"].items() if value is not None)
    print(f"Model: {manifest['model']}" + (f" ({settings})" if settings else ""))
    print(f"Data: {counted(runs, 'run')}, and {left_out} left out; SHA-256 {data['hash'][:16]}…")
    print(
        f"Format {manifest['format']}, saved with {', '.join(' '.join(item) for item in manifest['versions'].items())}"
    )
    for title in ("inputs", "outputs"):
        columns = {key: [entry[key] for entry in manifest[title]] for key in manifest[title][0]}
        print(table(title.capitalize(), columns))
    if manifest.get("components"):
        print(_fields(manifest, arrays))
    for name, reason in manifest["failures"].items():
        print(f"Not fitted: {name} ({reason})")
    for result in manifest["validation"].values():
        print(score_table(result))


def score_table(result: Mapping[str, Any]) -> str:
    """From the dict form of a validation result."""
    headings = {"pmae": "PMAE %", "r2": "R²", "rmse": "RMSE", "crps": "CRPS", "coverage": "95 % coverage"}
    columns = {heading: result["data_vars"][name]["data"] for name, heading in headings.items()}
    return table(f"Scores ({result['attrs']['label']})", {"output": result["coords"]["output"]["data"], **columns})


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


def table(title: str, columns: Mapping[str, Sequence[Any]]) -> str:
    cells = [
        [
            heading,
            *(f"{value:.4g}" if isinstance(value, float) else value or "" for value in values[:MOST_ROWS]),
        ]
        for heading, values in columns.items()
        if any(value not in (None, "") for value in values)
    ]
    widths = [max(map(len, column)) for column in cells]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*cells, strict=True)]
    more = len(next(iter(columns.values()))) - MOST_ROWS
    return "\n".join([f"\n{title}", *lines, *([f"  and {more:,} more"] if more > 0 else [])])

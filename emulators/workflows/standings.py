"""Ranking checkpoints by their recorded scores, like with like. It needs no torch."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from emulators.checkpoint import read_checkpoint
from emulators.data.packing import unpack

UNITLESS = ("pmae", "nrmse", "r2")
WITH_UNITS = ("rmse", "mae", "crps")


class Trial(NamedTuple):
    """What two scores must share to be compared."""

    kind: str
    outputs: tuple[str, ...]
    rows: str
    """A digest of the true values that were predicted."""


@dataclass
class Entry:
    checkpoint: Path
    job: str
    settings: str
    model: str
    data_hash: str
    results: list[xr.Dataset]
    """The strictest first. Test rows are left out: they would no longer test a model that was chosen on them."""

    @classmethod
    def read(cls, checkpoint: Path, job: str = "", settings: str = "") -> "Entry":
        manifest, arrays = read_checkpoint(checkpoint)
        recorded = manifest["validation"]
        results = [unpack(recorded[key], arrays) for key in ("k_fold", "held_back", "leave_one_out") if key in recorded]
        return cls(checkpoint, job, settings, manifest["model"], manifest["data"]["hash"], results)

    def trials(self, outputs: Sequence[str] | None) -> dict[Trial, xr.Dataset]:
        """Each kind of validation that gives a score of these outputs, or else of all its own."""
        found: dict[Trial, xr.Dataset] = {}
        for result in self.results:
            own = result["output"].to_numpy().tolist()
            if set(names := sorted(outputs or own)) <= set(own):
                result = result.sel(output=names)
                found.setdefault(self._trial(result), result)
        return found

    def _trial(self, result: xr.Dataset) -> Trial:
        label = result.attrs["label"]
        outputs = tuple(result["output"].to_numpy().tolist())
        if label.startswith("rows held back"):  # Each seed draws its own tenth of the same large table.
            return Trial("rows held back from the fit", outputs, self.data_hash)
        # Every run is predicted by a model that did not learn from it, whether the folds were within the fit or not.
        folds = re.match(r"\d+-fold", label)
        true = np.sort(np.nan_to_num(result["true"].to_numpy(), nan=np.inf), axis=0)
        rows = hashlib.sha256(true.tobytes() + result["runs"].to_numpy().tobytes()).hexdigest()
        return Trial(f"{folds[0]} cross-validation" if folds else label.partition(",")[0], outputs, rows)


class Standing(NamedTuple):
    entry: Entry
    score: float
    result: xr.Dataset


def mean_score(result: xr.Dataset, score: str = "pmae") -> float:
    """Over the outputs that vary and were scored."""
    values = result[score].to_numpy()[~result["constant"].to_numpy() & (result["runs"].to_numpy() > 0)]
    return float(values.mean()) if len(values) else np.nan


def standings(
    entries: Sequence[Entry], score: str, outputs: Sequence[str] | None
) -> Iterator[tuple[Trial, list[Standing]]]:
    """Groups that share a trial, the largest first, and each from the best. An entry with no score is in none."""
    left = [
        {
            trial: Standing(entry, value, result)
            for trial, result in entry.trials(outputs).items()
            if np.isfinite(value := mean_score(result, score))
        }
        for entry in entries
    ]
    while counts := Counter(trial for own in left for trial in own):
        # Of equally common trials, the one met first wins, which is the strictest.
        trial = max(counts, key=lambda one: (counts[one], len(one.outputs)))
        group = [own[trial] for own in left if trial in own]
        yield trial, sorted(group, key=lambda one: -one.score if score == "r2" else one.score)
        left = [own for own in left if trial not in own]

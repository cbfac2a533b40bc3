"""`emulators compare`: rank a sweep's runs by their validation scores, and name the best checkpoint."""

import glob
import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from emulators.checkpoint.file import checksum, read_checkpoint
from emulators.core.files import publishing
from emulators.data.io.serialisation import unpack
from emulators.data.names import select
from emulators.errors import CheckpointError, EmulatorError, check_choice, listing
from emulators.workflows.config import matching_paths
from emulators.workflows.keys import Names, Paths
from emulators.workflows.printing import table
from emulators.workflows.saving import write_csv
from emulators.workflows.sweeps import SWEEP_FILE, read_jobs, shown

FILE = "comparison.csv"
UNITLESS = ("pmae", "nrmse", "r2")
WITH_UNITS = ("rmse", "mae", "crps")


@dataclass
class CompareKeys:
    runs: Paths | None
    score: str
    outputs: Names | None
    out: Path | None


def run(keys: CompareKeys) -> None:
    check_choice("score", keys.score, (*UNITLESS, *WITH_UNITS))
    sources = _sources(keys)
    entries, notes = _read(sources)
    results = [result for entry in entries for result in entry.results]
    known = list(dict.fromkeys(str(name) for result in results for name in result["output"].values))
    outputs = None if keys.outputs is None or not entries else select(keys.outputs, known, "emulated output")
    groups = list(_standings(entries, keys.score, outputs))
    if keys.score in WITH_UNITS and any(len(trial.outputs) > 1 for trial, _ in groups):
        raise EmulatorError(f"{keys.score} has each output's own units, so it has no mean. Add outputs=NAME.")
    ranked = {standing.entry.checkpoint for _, group in groups for standing in group}
    notes += [
        f"{shown(entry.checkpoint)} has no {keys.score} of {listing(outputs or ['any output'])}."
        for entry in entries
        if entry.checkpoint not in ranked
    ]
    if not groups:
        raise EmulatorError("\n".join([f"There is nothing to rank in {listing(map(shown, sources))}.", *notes]))
    frames = [_frame(group, keys.score) for _, group in groups]
    if len(groups) > 1:
        print(f"These runs differ in their outputs, rows or kind of validation, so they form {len(groups)} groups.")
        print("Scores can be compared only within a group. validation.folds=5 gives every model the same kind.")
    for (trial, group), frame in zip(groups, frames, strict=True):
        _show(trial, group, frame, keys.score)
    if notes:
        print("\nNot ranked:", *notes, sep="\n  ")
    if out := keys.out or (sources[0] if len(sources) == 1 and _is_sweep(sources[0]) else None):
        whole = pd.concat(dict(enumerate(frames, 1)), names=["group"]).reset_index("group")
        with publishing(out, [FILE]) as scratch:
            write_csv(whole, scratch / FILE)
        print(f"\nTable: {shown(out / FILE)}")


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


def _standings(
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
        trial = max(counts, key=lambda shared: (counts[shared], len(shared.outputs)))
        group = [own[trial] for own in left if trial in own]
        yield trial, sorted(group, key=lambda standing: -standing.score if score == "r2" else standing.score)
        left = [own for own in left if trial not in own]


def _sources(keys: CompareKeys) -> list[Path]:
    if keys.runs is None:
        return [_latest_sweep()]
    sources = list(map(Path, matching_paths(keys.runs)))
    if missing := [path for path in sources if not path.exists()]:
        raise EmulatorError(f"There is no sweep folder or checkpoint at {missing[0]}.")
    return sources


def _is_sweep(path: Path) -> bool:
    return (path / SWEEP_FILE).is_file()


def _latest_sweep() -> Path:
    """The latest of `train`. One that was refused for a mistyped key has a folder, but no jobs."""
    for path in sorted(Path("multirun").glob(f"*/*/{SWEEP_FILE}"), key=lambda path: -path.stat().st_mtime_ns):
        if any(job.command == "train" for job in read_jobs(path.parent)):
            print(f"The latest sweep is {path.parent}")
            return path.parent
    raise EmulatorError(
        "There is no sweep under multirun/ that trained. Give its folder, or checkpoints, as runs=PATH."
    )


def _read(sources: list[Path]) -> tuple[list[Entry], list[str]]:
    """Every checkpoint that can be read, once; and what became of the others."""
    entries: dict[Path, Entry] = {}
    notes = []

    def add(path: Path, *about: str) -> None:
        try:
            entries.setdefault(path.resolve(), Entry.read(path, *about))
        except CheckpointError as error:
            notes.append(str(error))

    for source in sources:
        if not _is_sweep(source):
            for path in sorted(source.glob("*.safetensors")) if source.is_dir() else [source]:
                add(path)
            continue
        for job in read_jobs(source):
            if job.fault:
                notes.append(str(job))
                continue
            for saved, digest in job.checkpoints.items():
                if found := _find(Path(saved), digest, source):
                    add(found, str(job.number), job.described)
                else:
                    notes.append(f"Job {job.number}: its checkpoint is no longer at {shown(Path(saved))}.")
    return list(entries.values()), notes


def _find(saved: Path, digest: str, sweep: Path) -> Path | None:
    """A later run may have moved it to `earlier/N/`, and the user may have moved the whole project."""
    tails = [Path(*saved.parts[i:-1]) for i in range(1, len(saved.parts))]
    for folder in (saved.parent, *(root / tail for root in sweep.absolute().parents for tail in tails)):
        for path in (folder / saved.name, *folder.glob(f"earlier/*/{glob.escape(saved.name)}")):
            if checksum(path) == digest:
                return path
    return None


def _frame(group: list[Standing], score: str) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "rank": rank,
            "job": entry.job,
            "model": entry.model,
            "settings": entry.settings,
            score: value,
            **{name: mean_score(result, name) for name in ("r2", "coverage") if name != score},
            "checkpoint": shown(entry.checkpoint),
            "validation": result.attrs["label"],
            "outputs": ", ".join(result["output"].values),
        }
        for rank, (entry, value, result) in enumerate(group, 1)
    )


def _show(trial: Trial, group: list[Standing], frame: pd.DataFrame, score: str) -> None:
    columns = frame.drop(columns=["validation", "outputs"]).to_dict("list")
    runs = int(group[0].result["runs"].max())
    print(table(f"Mean {score} of {listing(trial.outputs)}, by {trial.kind} ({runs:,} rows)", columns))
    within = [standing.entry.model for standing in group if "within the fit" in standing.result.attrs["label"]]
    if 0 < len(within) < len(group):
        print(
            f"The folds of {listing(dict.fromkeys(within))} are those within the fit, which flatter a little if they "
            "also guided it. For a close call, sweep again with validation.folds=5."
        )
    print(f"{'Best' if len(group) > 1 else 'Only'} checkpoint: {shown(group[0].entry.checkpoint)}")

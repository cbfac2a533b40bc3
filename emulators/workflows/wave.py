"""`emulators wave`: one step of a study that is kept in a folder."""

from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import xarray as xr

from emulators.core.files import publishing
from emulators.data.observations import Observations
from emulators.design.run_sources import RunSettings
from emulators.errors import EmulatorError, check_choice, counted, listing
from emulators.history_matching.waves.study import Study
from emulators.report.history_matching import status_sentences, wave_table
from emulators.report.page import write_report
from emulators.workflows.config import given, matching_paths, named_model, with_keys
from emulators.workflows.keys import Matrix, ModelChoice, Names, ObservedKeys, Paths, Ranges, RunFolderKeys, Sources
from emulators.workflows.saving import write_csv

_FOR_FOLDERS = (*vars(RunSettings()), "out")
_FOR_RESULTS = ("results", "key", "where", "replace")
STEPS = {
    "start": (
        *("space", "observations", "outputs", "confidence", "cutoff", "nth", "observation_covariance"),
        *("model", "transforms", "collapsed", "seed", "replace"),
    ),
    "propose": ("n", "method", "risk", "replace", *_FOR_FOLDERS),
    "record": _FOR_RESULTS,
    "import": _FOR_RESULTS,
    "match": (),
    "status": (),
    "report": ("out", "title"),
}
"""The keys that each step takes."""
_NEEDED = ("space", "observations", "results")


@dataclass
class WaveKeys(RunFolderKeys):
    step: str
    folder: str
    space: Ranges | None
    observations: Sources | None
    outputs: Names | None
    observed: ObservedKeys
    observation_covariance: Matrix | None
    confidence: float | None
    cutoff: float | None
    nth: int | None
    model: ModelChoice | None
    transforms: dict[str, str | None] | None
    collapsed: str | None
    seed: int | None
    n: int | None
    method: str | None
    risk: float | None
    results: Paths | None
    key: str | None
    where: str | None
    replace: bool | None
    out: Path | None
    title: str | None
    device: str


def run(keys: WaveKeys) -> None:
    _check_keys(keys)
    keys.model, settings = named_model(keys.model)
    if settings:
        raise EmulatorError(
            f"A study fits its model with the default settings, so leave out model.{next(iter(settings))}."
        )
    if keys.step == "start":
        observations = with_keys(Observations.read, keys.observed)(keys.observations)
        study = with_keys(Study.start, keys)(observations=observations, outputs=keys.outputs or None)
        sizes = counted(len(study.space), "parameter"), counted(len(study.observations), "observation")
        print(f"{study.folder} holds a study of {' and '.join(sizes)}.")
    else:
        study = Study(keys.folder, keys.device)
    if keys.step == "propose":
        _propose(study, keys)
    elif keys.step in ("record", "import"):
        _record(study, keys)
    elif keys.step == "report":
        _report(study, keys)
        return
    status = study.match() if keys.step == "match" else study.status()
    if keys.step in ("match", "status") and status.sizes["wave"]:
        _show(status)
    print(status.attrs["next"])


def _check_keys(keys: WaveKeys) -> None:
    """A key of another step would be ignored, so it is refused."""
    check_choice("step", keys.step, STEPS)
    for key in given({key for names in STEPS.values() for key in names}, keys):
        if key not in STEPS[keys.step]:
            steps = " or ".join(step for step, names in STEPS.items() if key in names)
            raise EmulatorError(f"{key} is for step={steps}, not step={keys.step}.")
    if keys.step != "start" and given(vars(keys.observed), keys.observed):
        raise EmulatorError(f"observed is for step=start, not step={keys.step}.")
    if missing := [key for key in STEPS[keys.step] if key in _NEEDED and getattr(keys, key) is None]:
        raise EmulatorError(f"step={keys.step} needs {' and '.join(missing)}, as in {missing[0]}=PATH.")
    if keys.step == "propose" and not with_keys(RunSettings, keys)().has_files and (idle := given(_FOR_FOLDERS, keys)):
        raise EmulatorError(
            f"{next(iter(idle))} is for run folders, which need a template, a namelist or a parameter file."
        )


def _propose(study: Study, keys: WaveKeys) -> None:
    design = with_keys(study.propose, keys)()
    wave = design.attrs["wave"]
    path = study.folder / f"wave-{wave}" / "design.csv"
    with study.locked(), publishing(path.parent, [path.name]) as scratch:  # The user may have added results to it.
        write_csv(design, scratch / path.name)
    print(f"Wave {wave} has {counted(len(design), 'run')}: {path}")
    if with_keys(RunSettings, keys)().has_files:
        print(f"Their folders are in {with_keys(study.write_runs, keys)(folder=keys.out)[0].parent}")


def _record(study: Study, keys: WaveKeys) -> None:
    sources = matching_paths(keys.results)
    copy = study.folder / "runs.csv"
    with study.locked():  # Or the copy could lack the runs that another command records meanwhile.
        edited = copy.exists() and not (copy.is_file() and copy.read_bytes() == _recorded_runs(study))
        counts = with_keys(study.record if keys.step == "record" else study.import_runs, keys)(sources)
        print(counts.sentence)
        with publishing(study.folder, [copy.name] if edited else []) as scratch:
            (scratch / copy.name).write_bytes(_recorded_runs(study))
    if counts.without_output:
        failed = counted(counts.without_output, "run")
        print(f"In the whole study, {failed} with no output count as failed, unless values come later.")


def _recorded_runs(study: Study) -> bytes:
    runs = study.runs()
    awaited = study.status()["waiting"].to_numpy()
    text = BytesIO()
    write_csv(runs[~runs["member"].isin(awaited)], text)
    return text.getvalue()


def _show(status: xr.Dataset) -> None:
    print(wave_table(status).to_string(index=False))
    if status.sizes["waiting_run"]:
        print(f"Awaited: {listing(status['waiting'].to_numpy())}.")
    print("\n".join(status_sentences(status)))


def _report(study: Study, keys: WaveKeys) -> None:
    path = keys.out or study.folder / "report.html"
    check_choice("report file ending", path.suffix, (".html", ".htm"))
    title = keys.title or f"History match: {study.folder.resolve().name}"
    with publishing(path.parent, [path.name]) as scratch:
        summary = write_report(scratch / path.name, *study.results(), title=title)
    print(*summary, f"Wrote {path}", sep="\n")

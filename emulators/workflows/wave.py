"""`emulators wave`: one step of a study that is kept in a folder."""

from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import xarray as xr
from omegaconf import DictConfig

from emulators.core.files import publishing
from emulators.data.observations import Observations
from emulators.errors import EmulatorError, check_choice, counted, listing
from emulators.history_matching.waves.study import Study
from emulators.report.page import write_report
from emulators.report.waves import sentences, table
from emulators.workflows.config import ObservedKeys, as_source, as_text, matching_paths, named_model, typed
from emulators.workflows.saving import write_csv


@dataclass
class WaveKeys:
    step: str
    folder: str
    space: Any
    observations: Any
    outputs: Any
    observed: ObservedKeys
    observation_covariance: Any
    confidence: float | None
    cutoff: float | None
    nth: int | None
    model: Any
    transforms: dict[str, str | None] | None
    collapsed: str | None
    seed: int | None
    n: int | None
    method: str | None
    risk: float | None
    template: Any
    namelist: Any
    multipliers: Any
    ignore: Any
    results: Any
    key: str | None
    where: str | None
    replace: bool | None
    out: str | None
    title: str | None
    device: str


_RULES = (
    "outputs",
    "confidence",
    "cutoff",
    "nth",
    "observation_covariance",
    "model",
    "transforms",
    "collapsed",
    "seed",
    "replace",
)
_DESIGN = ("n", "method", "risk", "replace")
_FILES = ("template", "namelist", "multipliers", "ignore")
_READING = ("key", "where", "replace")
KEYS = {
    "start": ("space", "observations", *_RULES),
    "propose": (*_DESIGN, *_FILES, "out"),
    "record": ("results", *_READING),
    "import": ("results", *_READING),
    "match": (),
    "status": (),
    "report": ("out", "title"),
}
_NEEDED = ("space", "observations", "results")


def run(config: DictConfig) -> None:
    job = typed(config, WaveKeys)
    _check_keys(job)
    job.model, settings = named_model(job.model)
    if settings:
        raise EmulatorError(
            f"A study fits its model with the default settings, so leave out model.{next(iter(settings))}."
        )
    if job.step == "start":
        options = _given(job, _RULES) | ({"outputs": as_text(job.outputs)} if job.outputs else {})
        observations = Observations.read(as_text(job.observations), **vars(job.observed))
        study = Study.start(job.folder, as_source(job.space), observations, **options, device=job.device)
        sizes = counted(len(study.space), "parameter"), counted(len(study.observations), "observation")
        print(f"{study.folder} holds a study of {' and '.join(sizes)}.")
    else:
        study = Study(job.folder, job.device)
    if job.step == "propose":
        _propose(study, job)
    elif job.step in ("record", "import"):
        _record(study, job)
    elif job.step == "report":
        _report(study, job)
        return
    status = study.match() if job.step == "match" else study.status()
    if job.step in ("match", "status") and status.sizes["wave"]:
        _show(status)
    print(status.attrs["next"])


def _check_keys(job: WaveKeys) -> None:
    """A key of another step would be ignored, so it is refused."""
    check_choice("step", job.step, KEYS)
    for key in _given(job, tuple(key for keys in KEYS.values() for key in keys)):
        if key not in KEYS[job.step]:
            steps = " or ".join(step for step, keys in KEYS.items() if key in keys)
            raise EmulatorError(f"{key} is for step={steps}, not step={job.step}.")
    if job.step != "start" and any(error is not None for error in vars(job.observed).values()):
        raise EmulatorError(f"observed is for step=start, not step={job.step}.")
    if missing := [key for key in KEYS[job.step] if key in _NEEDED and getattr(job, key) is None]:
        raise EmulatorError(f"step={job.step} needs {' and '.join(missing)}, as in {missing[0]}=PATH.")
    if job.step == "propose" and not (job.template or job.namelist) and (idle := _given(job, (*_FILES, "out"))):
        raise EmulatorError(f"{next(iter(idle))} is for run folders, which need a template or a namelist.")


def _given(job: WaveKeys, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: getattr(job, key) for key in keys if getattr(job, key) is not None}


def _propose(study: Study, job: WaveKeys) -> None:
    design = study.propose(**_given(job, _DESIGN))
    wave = design.attrs["wave"]
    path = study.folder / f"wave-{wave}" / "design.csv"
    with study.locked(), publishing(path.parent, [path.name]) as scratch:  # The user may have added results to it.
        write_csv(design, scratch / path.name)
    print(f"Wave {wave} has {counted(len(design), 'run')}: {path}")
    if files := as_text(_given(job, _FILES)):
        print(f"Their folders are in {study.write_runs(**files, folder=job.out)[0].parent}")


def _record(study: Study, job: WaveKeys) -> None:
    sources = matching_paths(job.results)
    copy = study.folder / "runs.csv"
    edited = copy.exists() and not (copy.is_file() and copy.read_bytes() == _recorded_runs(study))
    counts = (study.record if job.step == "record" else study.import_runs)(sources, **_given(job, _READING))
    print(counts.sentence)
    if counts.without_output:
        failed = counted(counts.without_output, "run")
        print(f"In the whole study, {failed} with no output count as failed, unless values come later.")
    text = _recorded_runs(study)
    with study.locked(), publishing(study.folder, [copy.name] if edited else []) as scratch:
        (scratch / copy.name).write_bytes(text)


def _recorded_runs(study: Study) -> bytes:
    runs = study.runs()
    awaited = study.status()["waiting"].to_numpy()
    text = BytesIO()
    write_csv(runs[~runs["member"].isin(awaited)], text)
    return text.getvalue()


def _show(status: xr.Dataset) -> None:
    print(table(status).to_string(index=False))
    if status.sizes["waiting_run"]:
        print(f"Awaited: {listing(status['waiting'].to_numpy())}.")
    print("\n".join(sentences([status])))


def _report(study: Study, job: WaveKeys) -> None:
    path = Path(job.out).expanduser() if job.out else study.folder / "report.html"
    check_choice("report file ending", path.suffix, (".html", ".htm"))
    title = job.title or f"History match: {study.folder.resolve().name}"
    with publishing(path.parent, [path.name]) as scratch:
        summary = write_report(scratch / path.name, *study.results(), title=title)
    print(*summary, f"Wrote {path}", sep="\n")

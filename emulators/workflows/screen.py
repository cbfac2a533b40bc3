"""`emulators screen`: score the parameters, and write a space in which only the sensitive ones vary."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from emulators.core.files import publishing
from emulators.data.space import as_space
from emulators.errors import EmulatorError, listing
from emulators.sensitivity.screening import reduced_space, screen
from emulators.workflows.config import WeightedRunsKeys, paths, typed
from emulators.workflows.printing import noting, show_summary
from emulators.workflows.saving import write_results
from emulators.workflows.sources import read_ensemble


@dataclass
class ScreenKeys:
    data: WeightedRunsKeys
    reference: str | None
    transforms: dict[str, str | None] | None
    threshold: float
    most: int | None
    settings: dict[str, Any] | None
    out: str
    title: str | None
    seed: int


SPACE = "parameters.csv"
FILES = ("report.html", "screening.nc", "screening.csv", "checks.csv", SPACE)


def run(config: DictConfig) -> None:
    job = typed(config, ScreenKeys)
    out = Path(job.out).expanduser()
    if not job.data.path:
        raise EmulatorError("Give the runs as data.path=FILE, and the parameters as data.space=FILE.")
    for given in (job.data.space, *paths(job.data.path)):
        if isinstance(given, str) and Path(given).expanduser().resolve() in [(out / name).resolve() for name in FILES]:
            raise EmulatorError(f"A result would take the place of {given}. Give out= another folder.")
    with noting() as notes:
        data = read_ensemble(job.data)
        print(f"Read {data.summary().splitlines()[0]}")
        options = {key: getattr(job, key) for key in ("reference", "transforms", "threshold", "most", "settings")}
        result = screen(data, seed=job.seed, **options)
        tables = {
            "screening.csv": result.sortby("rank").to_dataframe(["output", "input"]).reset_index(),
            "checks.csv": data.checks().to_dataframe(),
        }
        if selected := bool(result["selected"].any()):
            space = reduced_space(data.space if job.data.space is None else as_space(job.data.space), result)
            tables[SPACE] = space.to_frame().astype({"default": float})
    title = job.title or f"Screening for {listing(data.outputs, 4)}"
    drawn = [data.checks(), result]
    with publishing(out, FILES) as scratch:
        summary = write_results(scratch, title, stored={"screening": result}, tables=tables, drawn=drawn, notes=notes)
    show_summary(summary, out)
    print(f"Reduced space: {out / SPACE}" if selected else f"No parameter was selected, so there is no {SPACE}.")

"""`emulators screen`: score the parameters, and write a space in which only the sensitive ones vary."""

from dataclasses import dataclass
from pathlib import Path

from emulators.data.reading import read
from emulators.data.space import as_space
from emulators.errors import EmulatorError, listing
from emulators.sensitivity.screening import reduced_space, screen
from emulators.workflows.config import paths, with_keys
from emulators.workflows.keys import Settings, WeightedRunsKeys
from emulators.workflows.printing import noting, show_summary
from emulators.workflows.saving import write_results
from emulators.workflows.sweeps import publishing_results

SPACE = "parameters.csv"
FILES = ("report.html", "screening.nc", "screening.csv", "checks.csv", SPACE)


@dataclass
class ScreenKeys:
    data: WeightedRunsKeys
    reference: str | None
    transforms: dict[str, str | None] | None
    threshold: float
    most: int | None
    settings: Settings | None
    out: Path
    title: str | None
    seed: int


def run(keys: ScreenKeys) -> None:
    if not keys.data.path:
        raise EmulatorError("Give the runs as data.path=FILE, and the parameters as data.space=FILE.")
    results = [(keys.out / name).resolve() for name in FILES]
    table = keys.data.space.get("table") if isinstance(keys.data.space, dict) else keys.data.space
    for given in (table, *paths(keys.data.path)):
        if isinstance(given, str) and Path(given).expanduser().resolve() in results:
            raise EmulatorError(f"A result would take the place of {given}. Give out= another folder.")
    with noting() as notes:
        data = with_keys(read, keys.data)(keys.data.path)
        print(f"Read {data.summary().splitlines()[0]}")
        result = with_keys(screen, keys)(data)
        tables = {
            "screening.csv": result.sortby("rank").to_dataframe(["output", "input"]).reset_index(),
            "checks.csv": data.checks().to_dataframe(),
        }
        if selected := bool(result["selected"].any()):
            space = reduced_space(data.space if keys.data.space is None else as_space(keys.data.space), result)
            tables[SPACE] = space.to_frame().astype({"default": float})
    title = keys.title or f"Screening for {listing(data.outputs, 4)}"
    drawn = [data.checks(), result]
    with publishing_results(keys.out, FILES) as scratch:
        summary = write_results(scratch, title, stored={"screening": result}, tables=tables, drawn=drawn, notes=notes)
    show_summary(summary, keys.out)
    print(f"Reduced space: {keys.out / SPACE}" if selected else f"No parameter was selected, so there is no {SPACE}.")

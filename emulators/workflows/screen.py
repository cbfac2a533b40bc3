"""`emulators screen`: score the parameters, and write a space in which only the sensitive ones vary."""

from pathlib import Path

from omegaconf import DictConfig

from emulators.data.reading import read
from emulators.data.space import as_space
from emulators.errors import EmulatorError, listing
from emulators.ranking.screening import reduced_space, screen
from emulators.report.page import write_report
from emulators.workflows.config import as_text, typed
from emulators.workflows.notes import noting
from emulators.workflows.saving import publishing, write_csv, write_netcdf
from emulators.workflows.screen_keys import Screen
from emulators.workflows.sweeps import own_path

SPACE = "parameters.csv"
FILES = ("report.html", "screening.nc", "screening.csv", "checks.csv", SPACE)


def run(config: DictConfig) -> None:
    own_path(config, "out", "results/screen")
    job = typed(config, Screen)
    out = Path(str(job.out)).expanduser()
    keys = vars(job.data) | {key: as_text(getattr(job.data, key)) for key in ("path", "inputs", "outputs")}
    if not (path := keys.pop("path")):
        raise EmulatorError("Give the runs as data.path=FILE, and the parameters as data.space=FILE.")
    for given in (job.data.space, *(path if isinstance(path, list) else [path])):
        if isinstance(given, str) and Path(given).expanduser().resolve() in [(out / name).resolve() for name in FILES]:
            raise EmulatorError(f"A result would take the place of {given}. Give out= another folder.")
    with noting() as notes:
        data = read(path, **keys)
        print(f"Read {data.summary().splitlines()[0]}")
        options = {key: getattr(job, key) for key in ("reference", "transforms", "threshold", "most", "settings")}
        result = screen(data, seed=job.seed, **options)
        selected = int(result["selected"].sum())
        with publishing(out, FILES) as scratch:
            write_netcdf(result, scratch / "screening.nc")
            table = result.sortby("rank").to_dataframe(["output", "input"])
            write_csv(table.reset_index(), scratch / "screening.csv")
            write_csv(data.checks().to_dataframe(), scratch / "checks.csv")
            if selected:
                space = reduced_space(data.space if job.data.space is None else as_space(job.data.space), result)
                write_csv(space.to_frame().astype({"default": float}), scratch / SPACE)
            title = job.title or f"Screening for {listing(data.outputs, 4)}"
            summary = write_report(scratch / "report.html", data.checks(), result, title=title, notes=notes)
    print("", *summary, f"\nReport: {out / 'report.html'}", sep="\n")
    print(f"Reduced space: {out / SPACE}" if selected else f"No parameter was selected, so there is no {SPACE}.")

"""What `train` and `evaluate` share: a study's emulators and synthetic files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from emulators.core.files import publishing
from emulators.errors import EmulatorError, check_choice
from emulators.workflows.config import StudyKeys, overridden
from emulators.workflows.saving import write_csv, write_netcdf

SYNTHETIC_FILES = ("ensemble.csv", "parameters.csv", "observations.csv")
OWN_KEYS = ("outputs", "model", "transforms", "bounds", "components", "tune", "derived")
"""What each of a study's emulators may set for itself."""


def each_emulator(study: StudyKeys) -> dict[str, StudyKeys]:
    """A study of one emulator for each of `study.emulators`, with a checkpoint and a folder of its own."""
    if study.emulators is None:
        return {"": study}
    entries = {name: entry for name, entry in study.emulators.items() if entry is not None}
    if not entries:
        raise EmulatorError("The study is left with no emulators.")
    checkpoint = Path(str(study.checkpoint))
    studies = {}
    for name, entry in entries.items():
        if not re.fullmatch(r"\w[\w-]*", name) or name in ("synthetic", "earlier") or not isinstance(entry, Mapping):
            raise EmulatorError(
                f"Each of emulators needs a name that can be a new folder's, and its own settings, as in "
                f"{{stocks: {{outputs: [cVeg], model: mlp}}}}. {name!r} is {entry!r}."
            )
        for key in entry:
            check_choice(f"setting of emulators.{name} called", key, OWN_KEYS)
        studies[name] = replace(
            study,
            **{key: value for key, value in entry.items() if key != "outputs"},
            data=replace(study.data, outputs=entry.get("outputs", study.data.outputs)),
            emulators=None,
            checkpoint=str(checkpoint.with_stem(f"{checkpoint.stem}-{name}")),
            out=study.out and str(Path(study.out, name)),
            title=study.title and f"{study.title}: {name}",
        )
    for key in OWN_KEYS:
        given = overridden("data.outputs" if key == "outputs" else key)
        if given and all(key in entry for entry in entries.values()):
            raise EmulatorError(
                f"Each emulator of this study has its own {key}, so {given} would be ignored. "
                f"Set emulators.NAME.{key}, where NAME is one of {', '.join(entries)}."
            )
    return studies


def make_synthetic_files(study: StudyKeys) -> None:
    """Run the built-in land model, and write its files to `out/synthetic`, where a study reads them as any others."""
    folder = Path(study.out or "results", "synthetic").expanduser()
    if study.data.synthetic_runs:
        from emulators.design.sampling import latin_hypercube
        from emulators.simulators.demo import synthetic_study
        from emulators.simulators.land import SPACE

        ensemble, observations = synthetic_study(latin_hypercube(SPACE, study.data.synthetic_runs, study.seed))
        with publishing(folder, SYNTHETIC_FILES) as scratch:
            for name, frame in zip(SYNTHETIC_FILES, (ensemble, SPACE.to_frame(), observations), strict=True):
                write_csv(frame, scratch / name)
    if study.data.synthetic_cells:
        from emulators.simulators.scenarios import forest_runs

        runs = {f"{name}.nc": run for name, run in forest_runs(study.data.synthetic_cells).items()}
        with publishing(folder, runs) as scratch:
            for name, run in runs.items():
                write_netcdf(run, scratch / name)

"""What `train` and `evaluate` share: their config, and the files that it names."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from emulators.data.ensemble import Ensemble
from emulators.data.reading import read
from emulators.workflows.config import Data, Study
from emulators.workflows.saving import publishing, write_csv

SYNTHETIC_FILES = ("ensemble.csv", "parameters.csv", "observations.csv")


def own_path(config: DictConfig, key: str, default: str) -> None:
    """Fill in a path to write to. In a sweep, add the job's number unless the path itself is swept."""
    raw = config[key] or default
    hydra = HydraConfig.get()
    if hydra.mode == RunMode.MULTIRUN:
        swept = OverridesParser.create().parse_overrides([word for word in sys.argv[1:] if word.startswith(f"{key}=")])
        if not any(override.is_sweep_override() for override in swept):
            path = Path(str(raw))
            raw = str(path / str(hydra.job.num) if key == "out" else path.with_stem(f"{path.stem}-{hydra.job.num}"))
    config[key] = raw


def read_runs(data: Data, **overrides: Any) -> Ensemble:
    options = asdict(data) | overrides
    path, _ = options.pop("path"), options.pop("synthetic_runs")
    for key in ("inputs", "outputs"):
        options[key] = options[key] if isinstance(options[key], list | None) else str(options[key])
    return read([str(one) for one in path] if isinstance(path, list) else str(path), **options)


def make_synthetic_files(study: Study) -> None:
    """Run the built-in land model, and write its files to `out/synthetic`, where the demo reads them as any others."""
    from emulators.design.sampling import latin_hypercube
    from emulators.simulators.demo import synthetic_study
    from emulators.simulators.land import SPACE

    ensemble, observations = synthetic_study(latin_hypercube(SPACE, study.data.synthetic_runs, study.seed))
    with publishing(Path(study.out or "results", "synthetic").expanduser(), SYNTHETIC_FILES) as scratch:
        for name, frame in zip(SYNTHETIC_FILES, (ensemble, SPACE.to_frame(), observations), strict=True):
            write_csv(frame, scratch / name)

"""What a study is about: its parameters, observations and rules, as kept in `study.json`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from emulators.data.conditions import rows_meeting
from emulators.data.names import Names, by_name, refuse_repeats
from emulators.data.observations import Observations, Observed, as_observations
from emulators.data.reading import listed_names
from emulators.data.sources import read_table
from emulators.data.space import Parameter, Space, SpaceLike, as_space
from emulators.errors import DataError, EmulatorError, check_count, check_type, listing
from emulators.files import atomic
from emulators.matching.criterion import check_rule
from emulators.models import make_model
from emulators.models.transforms import Output

FORMAT = 1
FILE = "study.json"


@dataclass(frozen=True)
class Settings:
    parameters: list[dict[str, Any]]
    outputs: list[str]
    observed: list[dict[str, Any]]
    cutoff: float
    nth: int
    model: str
    transforms: dict[str, str | None]
    collapsed: str | None
    seed: int

    @classmethod
    def of(
        cls,
        space: SpaceLike,
        observations: Observations | Observed,
        outputs: Names | None,
        cutoff: float,
        nth: int,
        model: str,
        transforms: Mapping[str, str | None] | None,
        collapsed: str | None,
        seed: int,
    ) -> "Settings":
        """Whatever is wrong is raised here, before any run is spent."""
        space, observations = as_space(space), as_observations(observations)
        if observations.fields:
            raise DataError(
                f"A study folder holds outputs that are one number a run, and {listing(observations.fields)} is a "
                "field. Use fit and next_wave for it."
            )
        check_rule(observations, cutoff, nth)
        make_model(model, {})
        extra = listed_names("outputs", outputs) if outputs else []
        if patterns := [name for name in extra if {"*", "?"} & set(name)]:
            raise DataError(f"A study starts before its results, so name each output in full, not {patterns[0]!r}.")
        names = sorted({*observations.names, *extra})
        refuse_repeats(["member", *space.names, *names], "The member key, the parameters and the outputs")
        transforms = by_name(transforms, names, "output")
        for name, transform in transforms.items():
            Output(name, transform=transform)
        rows = observations.to_frame()[["name", "value", "sd", "discrepancy", "units"]].sort_values("name")
        settings = cls(
            [asdict(parameter) for parameter in space],
            names,
            rows.to_dict("records"),
            float(cutoff),
            int(nth),
            model,
            transforms,
            check_type("collapsed", collapsed, str) if collapsed else None,
            check_count("seed", seed, 0),
        )
        settings.has_collapsed(np.ones((1, len(space) + len(names))))
        return settings

    @classmethod
    def read(cls, folder: Path) -> "Settings":
        path = folder / FILE
        if not path.is_file():
            raise EmulatorError(f"{folder} is not a study folder: it has no {FILE}. Start the study first.")
        try:
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
            if (version := stored.pop("format")) > FORMAT:
                raise EmulatorError(
                    f"{folder} has format {version}, and this release reads up to {FORMAT}. Upgrade it."
                )
            settings = cls(**stored)
            check_rule(settings.observations, settings.cutoff, settings.nth)
            settings.has_collapsed(np.ones((1, len(settings.columns))))
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise EmulatorError(f"{path} is damaged ({error}). Restore it from a copy.") from error
        return settings

    def write(self, folder: Path) -> None:
        with atomic(folder / FILE) as scratch:
            text = json.dumps({"format": FORMAT, **asdict(self)}, indent=1, ensure_ascii=False)
            scratch.write_text(f"{text}\n", encoding="utf-8")

    def differences(self, other: "Settings") -> list[str]:
        own, theirs = (asdict(one) | {"parameters": one.space} for one in (self, other))
        return [key.replace("observed", "observations") for key in own if own[key] != theirs[key]]

    @cached_property
    def space(self) -> Space:
        return Space(Parameter(**entry) for entry in self.parameters)

    @cached_property
    def observations(self) -> Observations:
        return Observations.read(pd.DataFrame(self.observed))

    @property
    def units(self) -> dict[str, str]:
        return {row["name"]: row["units"] for row in self.observed if row["units"]}

    @property
    def columns(self) -> Sequence[str]:
        return [*self.space.names, *self.outputs]

    def has_collapsed(self, values: np.ndarray) -> np.ndarray:
        """Which rows of `columns` meet the user's condition."""
        if not self.collapsed:
            return np.zeros(len(values), dtype=bool)
        return rows_meeting(read_table(pd.DataFrame(values, columns=self.columns)), self.collapsed, or_none=True)

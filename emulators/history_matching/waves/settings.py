"""A study's settings: its parameters, observations and rules, with the fields and covariances attached to them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.files import read_json, write_json
from emulators.core.folders import read_netcdf, write_netcdf
from emulators.data.categories import with_words
from emulators.data.fields import Field, Layout, field_results, nested
from emulators.data.io.formats import read_table
from emulators.data.names import Names, by_name, refuse_repeats
from emulators.data.observations import Observations, Observed, ObservedField, as_observations
from emulators.data.reading import listed_names
from emulators.data.selection import rows_meeting
from emulators.data.space import Space, SpaceLike, as_space
from emulators.data.uncertainties import Covariance, read_covariance
from emulators.errors import DataError, EmulatorError, check_count, check_type
from emulators.history_matching.rule import RuleOptions
from emulators.models import make_model
from emulators.models.scaling import Output

FORMAT = 2
"""Format 2 adds a confidence, observed fields and a covariance. Every study of format 1 is `widened`."""
FILE = "study.json"


@dataclass(frozen=True, eq=False)
class Attachments:
    """The observed fields and the covariance, which `study.json` leaves to a NetCDF file."""

    fields: dict[str, ObservedField] = field(default_factory=dict)
    covariance: pd.DataFrame | None = None

    @classmethod
    def of(cls, observations: Observations, covariance: Covariance | None) -> "Attachments":
        fields = dict(sorted(observations.fields.items()))
        if covariance is None:
            return cls(fields)
        labels = [name for name in observations.names if name not in fields]
        for name, observed in observations.fields.items():
            labels += Field(observed.value).names(name)
        matrix = pd.DataFrame(read_covariance(covariance, labels, "the observation covariance"), labels, labels)
        return cls(fields, matrix.sort_index().sort_index(axis=1))

    @property
    def file(self) -> str:
        """Named by its contents, so that new observations never overwrite those that `study.json` still names."""
        if not self.fields and self.covariance is None:
            return ""
        digest = hashlib.sha256()
        for name, observed in self.fields.items():
            digest.update(repr((Field(observed.value).names(name), observed.value.attrs.get("units"))).encode())
            digest.update(np.nan_to_num(np.array(observed, dtype="<f8")).tobytes())
        if self.covariance is not None:
            digest.update(self.covariance.to_numpy("<f8").tobytes())
        return f"observed-{digest.hexdigest()[:16]}.nc"

    def write(self, path: Path) -> None:
        # An output's name need not be one that NetCDF allows.
        datasets = (xr.Dataset(observed._asdict()).drop_encoding() for observed in self.fields.values())
        parts = [nested(dataset, f"field{i}") for i, dataset in enumerate(datasets)]
        whole = xr.merge(parts, compat="no_conflicts", combine_attrs="override")
        whole["name"] = ("field", np.array(list(self.fields), dtype=str))
        if self.covariance is not None:
            labels = self.covariance.index.to_numpy(str)
            whole["covariance"] = xr.DataArray(self.covariance.to_numpy(), {"label": labels}, ("label", "other"))
        write_netcdf(whole, path, atomically=True)

    @classmethod
    def read(cls, path: Path) -> "Attachments":
        whole, covariance = read_netcdf(path, "Restore it from a copy."), None
        if "covariance" in whole:
            labels = whole["label"].to_numpy().tolist()
            covariance = pd.DataFrame(whole["covariance"].to_numpy(), labels, labels)
        parts = field_results(whole, "value")
        names = enumerate(whole["name"].to_numpy().tolist())
        fields = {name: ObservedField(*(parts[f"field{i}"][key] for key in ObservedField._fields)) for i, name in names}
        return cls(fields, covariance)


@dataclass(frozen=True)
class Settings:
    """What `study.json` holds. The fields' names and order are part of the format."""

    parameters: list[dict[str, Any]]
    outputs: list[str]
    observed: list[dict[str, Any]]
    """The scalar observations."""
    cutoff: float | None
    nth: int | None
    model: str
    transforms: dict[str, str | None]
    collapsed: str | None
    seed: int
    confidence: float | None = None
    widened: bool = True
    """Whether each emulator's sd is widened before the cutoff applies, as `wave.check_outputs` finds."""
    attached: str = ""
    """The file of the `attachments`."""
    attachments: Attachments = field(default_factory=Attachments, compare=False)

    @classmethod
    def of(
        cls,
        space: SpaceLike,
        observations: Observations | Observed,
        outputs: Names | None,
        rule: RuleOptions,
        model: str,
        transforms: Mapping[str, str | None] | None,
        collapsed: str | None,
        seed: int,
    ) -> "Settings":
        """Checked settings. Whatever is wrong is raised here, before any run is spent."""
        space, observations = as_space(space), as_observations(observations)
        rule = rule.checked(observations)
        attachments = Attachments.of(observations, rule.observation_covariance)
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
            space.to_records(),
            names,
            rows[~rows["name"].isin(observations.fields)].to_dict("records"),
            rule.cutoff,
            rule.nth,
            model,
            transforms,
            check_type("collapsed", collapsed, str) if collapsed else None,
            check_count("seed", seed, 0),
            rule.confidence,
            False,
            attachments.file,
            attachments,
        )
        settings.try_collapsed()
        return settings

    @classmethod
    def read(cls, folder: Path) -> "Settings":
        path = folder / FILE
        if not path.is_file():
            raise EmulatorError(f"{folder} is not a study folder: it has no {FILE}. Start the study first.")
        stored = read_json(path, "Restore it from a copy.", FORMAT)
        try:
            attached = stored.get("attached")
            settings = cls(**stored, attachments=Attachments.read(folder / attached) if attached else Attachments())
            settings.rule.checked(settings.observations)
            settings.try_collapsed()
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise EmulatorError(f"{path} is damaged ({error}). Restore it from a copy.") from error
        return settings

    def write(self, folder: Path) -> None:
        if self.attached and not (folder / self.attached).exists():
            self.attachments.write(folder / self.attached)
        write_json({"format": FORMAT, **self._stored}, folder / FILE)

    def differences(self, other: "Settings") -> list[str]:
        own, theirs = (side._stored | {"parameters": side.space} for side in (self, other))
        words = {"observed": "observations", "attached": "observations", "widened": "rules"}
        return list(dict.fromkeys(words.get(key, key) for key in own if own[key] != theirs[key]))

    @property
    def _stored(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.compare}

    @property
    def rule(self) -> RuleOptions:
        return RuleOptions(self.confidence, self.cutoff, self.nth, self.attachments.covariance)

    @cached_property
    def space(self) -> Space:
        return Space.from_records(self.parameters)

    @cached_property
    def observations(self) -> Observations:
        maps = [
            xr.Dataset({name: value, f"{name}_sd": sd, f"{name}_discrepancy": discrepancy})
            for name, (value, sd, discrepancy) in self.attachments.fields.items()
        ]
        return Observations.read([pd.DataFrame(self.observed)] * bool(self.observed) + maps)

    @cached_property
    def layout(self) -> Layout:
        """A field is recorded on the whole grid of its observation."""
        grids = {name: xr.ones_like(observed.value) for name, observed in self.attachments.fields.items()}
        return Layout(self.outputs, {name: Field(grid.drop_attrs(deep=False)) for name, grid in grids.items()})

    @property
    def units(self) -> dict[str, str]:
        observed = self.observations
        return {name: units for name, units in zip(observed.names, observed.units, strict=True) if units}

    @cached_property
    def recorded(self) -> list[str]:
        """A name for each scalar and each cell."""
        return self.layout.names

    @property
    def columns(self) -> Sequence[str]:
        return [*self.space.names, *self.recorded]

    def try_collapsed(self) -> None:
        """Refuses a condition that cannot be read."""
        self.has_collapsed(np.append(self.space.upper, np.ones(len(self.recorded)))[None])

    def has_collapsed(self, values: np.ndarray) -> np.ndarray:
        """Which rows of `columns` meet the user's condition, which may name the parameters and the scalars."""
        if not self.collapsed:
            return np.zeros(len(values), dtype=bool)
        named = [name for name in (*self.space.names, *self.outputs) if name not in self.layout.fields]
        table = read_table(with_words(pd.DataFrame(values, columns=self.columns)[named], self.space.categories))
        return rows_meeting(table, self.collapsed, or_none=True)

"""The parts of a study's observations that are too large for `study.json`: fields, and a covariance matrix."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.covariances import Covariance, read_covariance
from emulators.data.fields import Field, field_results, nested
from emulators.data.observations import Observations
from emulators.data.observed_fields import ObservedField
from emulators.waves import disk


@dataclass(frozen=True, eq=False)
class Attachments:
    fields: dict[str, ObservedField] = field(default_factory=dict)
    covariance: pd.DataFrame | None = None

    @classmethod
    def of(cls, observations: Observations, covariance: Covariance | None) -> "Attachments":
        fields = dict(sorted(observations.fields.items()))
        if covariance is None:
            return cls(fields)
        labels = [name for name in observations.names if name not in fields]
        labels += [label for name, one in observations.fields.items() for label in Field(one.value).names(name)]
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
        parts = [
            nested(xr.Dataset(one._asdict()).drop_encoding(), f"field{i}") for i, one in enumerate(self.fields.values())
        ]
        whole = xr.merge(parts, compat="no_conflicts", combine_attrs="override")
        whole["name"] = ("field", np.array(list(self.fields), dtype=str))
        if self.covariance is not None:
            labels = self.covariance.index.to_numpy(str)
            whole["covariance"] = xr.DataArray(self.covariance.to_numpy(), {"label": labels}, ("label", "other"))
        disk.write(whole, path)

    @classmethod
    def read(cls, path: Path) -> "Attachments":
        whole, covariance = disk.read(path, "Restore it from a copy."), None
        if "covariance" in whole:
            labels = whole["label"].to_numpy().tolist()
            covariance = pd.DataFrame(whole["covariance"].to_numpy(), labels, labels)
        parts = field_results(whole, "value")
        names = enumerate(whole["name"].to_numpy().tolist())
        fields = {name: ObservedField(*(parts[f"field{i}"][key] for key in ObservedField._fields)) for i, name in names}
        return cls(fields, covariance)

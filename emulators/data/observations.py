"""What was measured in the real world, and how well."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from emulators.data.checks import is_fill
from emulators.data.names import refuse_repeats
from emulators.data.sources import read_table
from emulators.data.table import Floats, Source
from emulators.errors import DataError, counted, listing, warn

SDS_IN_LIMITS = 4
"""McNeall et al. (section 2.5) take a pair of limits to span four standard deviations."""

_NUMBERS = ("value", "sd", "discrepancy", "lower", "upper")


@dataclass(frozen=True, eq=False)
class Observations:
    """One observation for each named output. `sd` and `discrepancy` are standard deviations in its units."""

    names: list[str]
    value: Floats
    sd: Floats
    discrepancy: Floats
    lower: Floats
    upper: Floats
    units: list[str]
    has_limits: bool
    """Whether every row gave its own limits. Other rows get value ± 2 sd."""
    skipped: list[str]
    """The rows that had no value."""

    @classmethod
    def read(cls, source: Source) -> "Observations":
        """Read columns name, value, sd or name, lower, upper; and optionally discrepancy and units."""
        table = read_table(source, ("name", "units")).with_columns(("name", "units", *_NUMBERS))
        if not ({"value", "sd"} <= set(table.names) or {"lower", "upper"} <= set(table.names)):
            raise DataError(
                f"Observations need columns name, value and sd, or name, lower and upper, but {table.label} has "
                f"{listing(table.names)}."
            )
        names = np.array(table.text("name"), dtype=object)
        refuse_repeats(names, "Observed outputs")
        value, sd, discrepancy, lower, upper = (
            table.numbers(key) if key in table.names else np.full(len(names), np.nan) for key in _NUMBERS
        )

        def refuse(rows: np.ndarray, fault: str) -> None:
            if rows.any():
                raise DataError(f"In {table.label}, the observation of {listing(names[rows])} {fault}.")

        limited = ~np.isnan(lower) & ~np.isnan(upper)
        refuse(np.isnan(lower) != np.isnan(upper), "needs both limits (write inf or -inf for an open end)")
        refuse(lower >= upper, "needs its lower limit below its upper limit")
        value = np.where(is_fill(value[None])[0] & (np.abs(value) > 100), np.nan, value)
        refuse(np.isinf(value) | np.isinf(sd) | np.isinf(discrepancy), "is not finite")
        width = np.where(np.isinf(upper - lower), np.nan, upper - lower)
        value = np.where(np.isnan(value), lower + width / 2, value)
        sd = np.where(np.isnan(sd), width / SDS_IN_LIMITS, sd)
        discrepancy = np.where(np.isnan(discrepancy), 0.0, discrepancy)
        refuse(~np.isnan(value) & np.isnan(sd), "has no sd (write 0 if it is exact)")
        known = ~np.isnan(value) | limited
        refuse(known & ((sd < 0) | (discrepancy < 0)), "has a negative standard deviation")
        if not known.any():
            raise DataError(f"There is no observation with a value in {table.label}.")
        if skipped := list(names[~known]):
            warn(f"Skipped {counted(len(skipped), 'observation')} with no value: {listing(skipped)}.")
        lower = np.where(limited, lower, value - SDS_IN_LIMITS / 2 * sd)
        upper = np.where(limited, upper, value + SDS_IN_LIMITS / 2 * sd)
        units = np.array(table.text("units") if "units" in table.names else [""] * len(names), dtype=object)
        return cls(
            list(names[known]),
            value[known],
            sd[known],
            discrepancy[known],
            lower[known],
            upper[known],
            list(units[known]),
            bool(limited[known].all()),
            skipped,
        )

    @property
    def variance(self) -> Floats:
        """The part of the implausibility's variance that is not the emulator's."""
        return self.sd**2 + self.discrepancy**2

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"name": self.names, **{key: getattr(self, key) for key in (*_NUMBERS, "units")}})

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return self.to_frame().to_string(index=False)

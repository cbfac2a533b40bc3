"""A Python function or an emulator as a simulator."""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from emulators.core.types import Floats
from emulators.data.space import Space
from emulators.errors import DataError, listing, unknown
from emulators.runs.outputs import Run, RunFailed, as_output, each_row

if TYPE_CHECKING:
    from emulators.emulator import Emulator


@dataclass(frozen=True)
class Function:
    """Called with one run's parameters, or if `vectorised` with (runs, parameters)."""

    call: Callable[[Floats], Any]
    vectorised: bool

    def __call__(self, x: Floats, folder: Path | None = None) -> xr.Dataset:
        return as_output(each_row(self.call(x[None].copy()), 1)[0] if self.vectorised else self.call(x.copy()))

    def each(self, runs: Mapping[str, Floats]) -> Iterator[tuple[Run, str]]:
        """Each run, made in this process, and its traceback if it raised."""
        if self.vectorised and len(runs) > 1:
            start = time.perf_counter()
            try:
                rows = each_row(self.call(np.array(list(runs.values()))), len(runs))
            except Exception:
                pass  # Calling it row by row will find the runs that are to blame.
            else:
                seconds = (time.perf_counter() - start) / len(runs)
                for (member, x), row in zip(runs.items(), rows, strict=True):
                    run, trace = outcome(member, x, partial(as_output, row))
                    yield run._replace(seconds=seconds), trace
                return
        for member, x in runs.items():
            yield outcome(member, x, partial(self, x))


def outcome(member: str, x: Floats, simulate: Callable[[], xr.Dataset]) -> tuple[Run, str]:
    """Whatever the user's code raises is that run's failure, and does not end the study."""
    start, output, failure, trace = time.perf_counter(), None, "", ""
    try:
        output = simulate()
    except RunFailed as error:
        failure = str(error)
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = " ".join(str(error).split())[:300]
        failure = f"It raised {type(error).__name__} at line {place.lineno} of {Path(place.filename).name}"
        failure, trace = f"{failure}: {message}" if message else f"{failure}.", traceback.format_exc()
        if isinstance(error, TypeError) and place.filename == __file__:
            failure = f"It must take one array, with every parameter in the order of the space: {message}"
    return Run(member, x, output, failure, time.perf_counter() - start), trace


def predicting(emulator: "Emulator", space: Space) -> Function:
    """The emulator's mean. Inputs that the space leaves out stay at their defaults."""
    if foreign := [name for name in space.free if name not in emulator.space]:
        raise DataError(unknown("input of the emulator called", foreign[0], emulator.inputs))
    rest = {parameter.name: parameter.default for parameter in emulator.space if parameter.name not in space}
    if lacking := [name for name, default in rest.items() if default is None]:
        raise DataError(f"The space leaves out {listing(lacking)}, for which the emulator has no default.")
    rest = {name: emulator.space[name].shown([default])[0] for name, default in rest.items()}
    return Function(lambda x: emulator.predict(space.table(x).assign(**rest)).mean, True)

"""Collecting the warnings that a report shows."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from emulators.errors import EmulatorWarning


@contextmanager
def noting() -> Iterator[list[str]]:
    """Show warnings as usual, once each, and collect ours for the report."""
    notes: list[str] = []
    show = warnings.showwarning

    def note(message: Warning | str, category: type[Warning], *rest: object) -> None:
        if str(message) not in notes:
            show(message, category, *rest)  # type: ignore[arg-type]
            if category is EmulatorWarning:
                notes.append(str(message))

    with warnings.catch_warnings():
        warnings.showwarning = note  # type: ignore[assignment]
        yield notes

"""Progress bars for long work. They appear on a terminal only, and only after a second."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

PATIENCE_SECONDS = 1.0


@cache
def _console() -> "Console":
    """One console for all bars, so that nested ones stack."""
    from rich.console import Console

    return Console(stderr=True)


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the amount of work done so far."""
    due = time.monotonic() + PATIENCE_SECONDS
    bar = None

    def update(done: int) -> None:
        nonlocal bar
        if bar is None and time.monotonic() >= due and sys.stderr.isatty():
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=_console(), transient=True, redirect_stdout=False))
            bar.add_task(description, total=total, completed=done)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield update

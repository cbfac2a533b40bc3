"""Which logs a fit writes. This is apart from `trainer`, so that choosing does not import Lightning."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from emulators.errors import optional

TENSORBOARD = ContextVar("tensorboard", default=False)


@contextmanager
def tensorboard(wanted: bool = True) -> Iterator[None]:
    """Fits that have a `log_dir` also write TensorBoard's files there."""
    if wanted:
        optional("tensorboard", "tensorboard")
    token = TENSORBOARD.set(wanted)
    try:
        yield
    finally:
        TENSORBOARD.reset(token)

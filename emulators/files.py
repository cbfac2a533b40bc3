"""Writing files so that a crash or a full disk leaves the earlier ones whole."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from emulators.errors import EmulatorError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only once it is complete."""
    target = Path(path).expanduser()
    scratch = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    except OSError as error:
        raise EmulatorError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()

"""The lock by which processes take turns to change a folder."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from emulators.errors import EmulatorError, warn

_NO_LOCKS = (errno.ENOLCK, errno.ENOTSUP)
"""What some network file systems answer."""
_held: ContextVar[frozenset[Path]] = ContextVar("held", default=frozenset())


@contextmanager
def locked(folder: Path, wait: bool = True, *, name: str = ".lock", required: bool = True) -> Iterator[None]:
    """One writer at a time. The system frees the lock of a process that dies.

    A holder does not wait for itself. Unless the lock is `required`, work goes on where the file system has none.
    """
    from filelock import FileLock, Timeout  # It imports asyncio, which loading a checkpoint can do without.

    path = folder.resolve() / name
    if wait and path in _held.get():
        yield
        return
    lock = FileLock(path)
    try:
        try:
            lock.acquire(timeout=5 if wait else 0.5)
        except Timeout:
            if not wait:
                raise EmulatorError(
                    f"Another process is working in {folder}. Let it finish, or choose another folder."
                ) from None
            warn(f"Waiting for another process that is working in {folder}.")
            lock.acquire()
    except (OSError, NotImplementedError) as error:
        if required or getattr(error, "errno", None) not in _NO_LOCKS:
            raise EmulatorError(f"Cannot write in {folder}, as its lock cannot be taken: {error}.") from error
        warn(f"The file system of {folder} has no locks, so let only one command at a time write there.")
    token = _held.set(_held.get() | {path})
    try:
        yield
    finally:
        _held.reset(token)
        # Left behind, it would shut out the folder's other users. filelock retries if it locks a deleted file.
        with suppress(OSError):
            if not path.stat().st_size:
                path.unlink()
        lock.release()

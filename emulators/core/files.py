"""Atomic writes, so that a crash or a full disk leaves the earlier files whole, and the JSON records of a folder."""

import filecmp
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from emulators.core.locks import locked
from emulators.errors import EmulatorError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike] | None


def as_paths(given: Paths) -> list[Path]:
    """One path, several or none, as a list."""
    return [Path(path).expanduser() for path in ([given] if isinstance(given, str | os.PathLike) else given or [])]


@contextmanager
def reporting(verb: str, path: Path | None = None) -> Iterator[None]:
    """Turn an `OSError` into an `EmulatorError` that reads "Cannot VERB PATH: the system's reason"."""
    try:
        yield
    except OSError as error:
        raise EmulatorError(
            f"Cannot {verb} {path or error.filename or 'a file'}: {error.strerror or error}."
        ) from error


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only once it is complete."""
    target = Path(path).expanduser()
    scratch = target.parent / f".{uuid.uuid4().hex}.part"
    with reporting("write", target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            _flush(scratch)
            scratch.replace(target)
        finally:
            with suppress(OSError):
                scratch.unlink()


@contextmanager
def publishing(folder: Path, owned: Collection[str], displaced: Callable[[], Iterable[str]] = tuple) -> Iterator[Path]:
    """Yield a scratch folder, whose files move into `folder` once all are complete.

    If that would change or outdate any file named in `owned`, those first move to `earlier/N/`. They leave in
    that order and arrive in the reverse. So, whenever a kill comes, a manifest named last covers all that is there.
    The moves are made under the folder's lock. Only then is `displaced` asked for any other files that must leave.
    """
    if taken := [name for name in owned if (folder / name).is_dir()]:
        raise EmulatorError(f"{folder / taken[0]} is a folder, and this needs the name of a file.")
    with reporting("write in", folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
            scratch = Path(name)
            yield scratch
            for path in scratch.iterdir():
                _flush(path)
            with locked(folder, required=False):
                _move_in(scratch, folder, [*dict.fromkeys([*owned, *displaced()])])


def _move_in(scratch: Path, folder: Path, owned: list[str]) -> None:
    old = [name for name in owned if (folder / name).exists()]
    if len(filecmp.cmpfiles(folder, scratch, old, shallow=False)[0]) < len(old):
        earlier = next_folder(folder / "earlier")
        for name in old:
            (folder / name).rename(earlier / name)
        print(f"Moved the earlier {old[0] if len(old) == 1 else 'results'} to {earlier}")
    place = {name: number for number, name in enumerate(owned)}
    for path in sorted(scratch.iterdir(), key=lambda path: -place.get(path.name, len(place))):
        path.replace(folder / path.name)


def read_json(path: Path, mend: str, newest: int | None = None) -> dict[str, Any]:
    """Read a JSON object, or raise an `EmulatorError` that ends with the sentence `mend`.

    With `newest`, the object must have a "format" no later than that, and is returned without it.
    """
    try:
        record = {**json.loads(path.read_text(encoding="utf-8-sig"))}
        if newest is not None and (number := record.pop("format")) > newest:
            raise EmulatorError(f"{path} has format {number}, and this release reads up to {newest}. Upgrade it.")
    except OSError as error:
        raise EmulatorError(f"Cannot read {path}: {error.strerror or error}. {mend}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise EmulatorError(f"{path} is damaged, cut short or another kind of file ({error}). {mend}") from error
    return record


def write_json(record: Mapping[str, Any], path: Path, indent: int | None = 1, ensure_ascii: bool = False) -> None:
    """Write a JSON object atomically, in UTF-8."""
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(record, indent=indent, ensure_ascii=ensure_ascii) + "\n", encoding="utf-8")


def _flush(path: Path) -> None:
    """A network file system may report a full disk only now."""
    with path.open("rb+") as written:
        os.fsync(written.fileno())


def next_folder(parent: Path, prefix: str = "") -> Path:
    """A new folder PREFIX1, PREFIX2 and so on. Making it claims its number, so jobs side by side get one each."""
    parent.mkdir(exist_ok=True)
    number = 1
    while True:
        with suppress(FileExistsError):
            (path := parent / f"{prefix}{number}").mkdir()
            return path
        number += 1

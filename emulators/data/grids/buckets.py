"""Records sorted into numbered heaps, which go to temporary files once they are large."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from emulators.core.files import PathLike
from emulators.data.calendars import Ints
from emulators.errors import EmulatorError

MOST_HELD_BYTES = 2**26


class Buckets:
    """The files go when this does, or at `close`."""

    def __init__(self, dtype: np.dtype, folder: PathLike | None):
        self.dtype = dtype
        self._parent = Path(tempfile.gettempdir() if folder is None else folder).expanduser()
        self._held: dict[int, list[np.ndarray]] = {}
        self._held_bytes = 0
        self._filed: set[int] = set()
        with self._writing():
            self._parent.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix=".emulators-", dir=self._parent))
        self.close = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    @property
    def numbers(self) -> list[int]:
        return sorted({*self._held, *self._filed})

    def add(self, numbers: Ints, records: np.ndarray) -> None:
        low = numbers.min()
        order = np.argsort((numbers - low).astype(np.min_scalar_type(numbers.max() - low)), kind="stable")
        starts = np.flatnonzero(np.diff(numbers[order], prepend=low - 1))
        heaps = np.split(records.take(order), starts[1:])
        for number, heap in zip(numbers[order[starts]].tolist(), heaps, strict=True):
            self._held.setdefault(number, []).append(heap)
        self._held_bytes += records.nbytes
        if self._held_bytes > MOST_HELD_BYTES:
            self.flush()

    def flush(self) -> None:
        with self._writing():
            for number, heaps in self._held.items():
                with (self._folder / str(number)).open("ab") as file:
                    file.writelines(heap.tobytes() for heap in heaps)
        self._filed |= set(self._held)
        self._held, self._held_bytes = {}, 0

    def replace(self, number: int, records: np.ndarray) -> None:
        self._held.pop(number, None)
        self._filed.add(number)
        with self._writing():
            (self._folder / str(number)).write_bytes(records.tobytes())

    def __getitem__(self, number: int) -> np.ndarray:
        heaps = self._held.get(number, [])
        if number in self._filed:
            try:
                heaps = [np.fromfile(self._folder / str(number), self.dtype), *heaps]
            except OSError as error:
                raise EmulatorError(f"The temporary files in {self._folder} have gone. Read the rows again.") from error
        return heaps[0] if len(heaps) == 1 else np.concatenate([np.empty(0, self.dtype), *heaps])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise EmulatorError(
                f"Cannot write temporary files in {self._parent}: {error.strerror or error}."
            ) from error

"""Sharing work among the processes that torchrun or Slurm started.

Every rank runs the same code on the same data, and ends with the same result. Outside `together`,
each function here acts for one process alone, and needs no torch.
"""

import atexit
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from emulators.errors import EmulatorError, EmulatorWarning, warn

T = TypeVar("T")

JOINING = timedelta(minutes=10)
"""The longest wait for a rank to start, or to take its next training step."""
WAITING = timedelta(days=30)
"""For a rank that is still at its own work. One that has died is noticed at once, as its connections close."""


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0


class _Group(NamedTuple):
    place: Place
    connections: list[Any]
    """Holds the one reference to a Gloo group, which closes when that is dropped."""


_ALONE = _Group(Place(), [])
_group = ContextVar("group", default=_ALONE)


def launched() -> Place:
    """Where the launcher put this process.

    Only MASTER_ADDR says that processes are meant to meet: the tasks of an `srun` may as well be separate jobs.
    SLURM_NTASKS is no guide, since a batch script has it too, and runs once.
    """
    torchrun, srun = ("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    for names in (torchrun, srun):
        if all(os.environ.get(name) for name in ("MASTER_ADDR", *names[:2])):
            values = [os.environ.get(name, "0") for name in names]
            if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
                raise EmulatorError(f"{names[0]}={values[0]} is not a rank among {names[1]}={values[1]} processes.")
            return Place(*map(int, values))
    return Place()


def rank() -> int:
    return _group.get().place.rank


def size() -> int:
    return _group.get().place.size


@contextmanager
def together() -> Iterator[int]:
    """Share fits and candidates with the other processes of a `torchrun` or `srun`.

    Every rank must make the same calls inside, and each gets the whole result. With no launcher, it changes nothing.

    Yields:
        This process's rank, from 0.

    Raises:
        EmulatorError: If the ranks cannot meet, or another one stops.

    Example:
        >>> with em.together() as rank:
        ...     rank
        0
    """
    place = launched()
    if place.size == 1 or size() > 1:
        yield rank()
        return
    from torch import distributed

    _join(place)
    connections = [distributed.new_group(backend="gloo", timeout=WAITING)]
    try:
        with _within(_Group(place, connections)):
            yield place.rank
            gathered(None)  # No rank reports success before all have it.
    except RuntimeError as error:
        if "gloo/transport" not in str(error):
            raise
        raise EmulatorError(f"Rank {place.rank} stopped because another did. That one's message says why.") from error
    finally:
        distributed.destroy_process_group(connections.pop())


def _join(place: Place) -> None:
    """Make the default group, which carries the nets' gradients, unless the caller has."""
    import torch
    from torch import distributed

    if distributed.is_initialized():
        return
    gpu = ""
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(place.local_rank % gpus)
        gpu = str(torch.cuda.get_device_properties(place.local_rank % gpus).uuid)
    # Jobs that share a node need ports of their own.
    os.environ.setdefault("MASTER_PORT", str(15_000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 10_000))
    try:
        store, *_ = next(distributed.rendezvous("env://", place.rank, place.size, timeout=JOINING))
        store = distributed.PrefixStore("emulators", store)
        store.set(f"gpu{place.rank}", gpu)
        # NCCL needs a GPU for each rank. The count here cannot tell, as Slurm may show each task only its own.
        nccl = len({store.get(f"gpu{other}") for other in range(place.size)} - {b""}) == place.size
        backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
        distributed.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=JOINING)
    except (distributed.DistError, ValueError) as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise EmulatorError(
            f"The {place.size} ranks could not meet at {address}. Check MASTER_ADDR and MASTER_PORT. "
            f"{str(error).splitlines()[0]}"
        ) from error
    if not nccl:  # NCCL would wait here for ranks that have died.
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


@contextmanager
def _within(group: _Group) -> Iterator[None]:
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


@contextmanager
def alone() -> Iterator[None]:
    """For work that the other ranks take no part in."""
    with _within(_ALONE):
        yield


def gathered(value: T) -> list[T]:
    """Each rank's value, in order. Tensors must be on the host."""
    if size() == 1:
        return [value]
    from torch import distributed

    values = [value] * size()
    distributed.all_gather_object(values, value, _group.get().connections[0])
    return values


def from_first(work: Callable[[], T]) -> T:
    """What rank 0 gets from `work`. The others wait for it."""
    first = rank() == 0
    with alone():
        value = work() if first else None
    return gathered(value)[0]  # type: ignore[return-value]


def spread(work: Callable[[range], T], count: int) -> list[T]:
    """Give each rank an unbroken share of `range(count)`, and every rank all the results and warnings, in order."""
    if size() == 1:
        return [work(range(count))]
    # Rounded up, so that rank 0, which keeps the logs, is never idle.
    share = range(*(-(-count * i // size()) for i in (rank(), rank() + 1)))
    with alone(), warnings.catch_warnings(record=True, action="always", category=EmulatorWarning) as caught:
        own = [work(share)] if share else []
    notes = [str(note.message) for note in caught or () if note.category is EmulatorWarning]
    everyone = gathered((own, notes))
    for _, notes in everyone:
        for note in notes:
            warn(note)
    return [result for results, _ in everyone for result in results]


def agree(what: str, describe: Callable[[], object]) -> None:
    """Refuse to pool the work of ranks that were given different things to do."""
    if size() > 1 and len(set(gathered(repr(describe())))) > 1:
        raise EmulatorError(f"The {size()} ranks share one job, but were given different {what}.")

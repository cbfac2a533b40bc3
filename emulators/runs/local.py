"""Worker processes on this machine. If the study is killed, each finishes and records its run, and then ends."""

import json
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait

from emulators.core.types import Floats
from emulators.errors import EmulatorError
from emulators.runs.attempts import Attempts

# multiprocessing would run the user's script again in each worker, and would tie the workers' lives to it.
_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import emulators.runs.local as it; it.serve()"


class Workers:
    def __init__(self, attempts: Attempts, count: int):
        self._packed, self._count = attempts.packed(), count
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}

    def make(self, runs: Mapping[str, Floats]) -> Iterator[str]:
        """Yield each member when its attempt is over."""
        queue = list(runs.items())[::-1]
        busy: dict[Connection, str] = {}
        new = [self._start() for _ in range(min(self._count, len(queue)) - len(self._processes))]
        try:
            for worker in new:
                worker.send(self._packed)
            while queue or busy:
                for worker in [worker for worker in self._processes if worker not in busy][: len(queue)]:
                    worker.send(queue[-1])
                    busy[worker] = queue.pop()[0]
                ready = wait(list(busy))
                for worker in [worker for worker in busy if worker in ready]:
                    if fault := worker.recv():
                        raise EmulatorError(f"A worker could not make {busy[worker]}. {fault}")
                    yield busy.pop(worker)
        except (EOFError, OSError) as error:
            raise EmulatorError("A worker process was killed. Finished runs are recorded.") from error

    def close(self) -> None:
        """Stops any run in flight, without a record."""
        for worker, process in self._processes.items():
            process.terminate()
            worker.close()
        for process in self._processes.values():
            process.wait()

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        self._processes[ours] = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _START, json.dumps(list(map(str, sys.path))), str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()
        return ours


def serve() -> None:
    """A worker's whole life."""
    study = Connection(int(sys.argv[2]))
    del sys.argv[1:]
    os.register_at_fork(after_in_child=study.close)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with suppress(EOFError, ConnectionError):
        packed, attempts = study.recv(), None
        while True:
            run, fault = study.recv(), ""
            try:
                attempts = attempts or Attempts.unpacked(packed)
                attempts.make(*run)
            except Exception as error:
                fault = "".join(traceback.format_exception_only(error)).strip()
            study.send(fault)

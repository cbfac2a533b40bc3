"""Commands that write in one folder at the same time lose nothing, and leave no mix of their results."""

import errno
import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import emulators as em
from emulators.core.files import publishing
from emulators.core.locks import locked

OWNED = ["a", "b", "c", "d", "e"]
PUBLISHER = f"""
import sys
from pathlib import Path
from emulators.core.files import publishing

mark, names = sys.argv[1:]
while folder := input():
    with publishing(Path(folder), {OWNED}) as scratch:
        for name in names:
            (scratch / name).write_text(mark)
        print("ready", file=sys.stderr)
        input()
    print("done", file=sys.stderr)
"""


def publish(folder, mark, names):
    with publishing(folder, OWNED) as scratch:
        for name in names:
            (scratch / name).write_text(mark)


def results(folder):
    """The files of the folder and of each earlier one, with their text."""
    places = [folder, *folder.glob("earlier/*")]
    return [sorted((path.name, path.read_text()) for path in place.iterdir() if path.is_file()) for place in places]


@pytest.mark.parametrize(("pairs", "files"), [(100, ("abc", "abcd", "bcde")), (100, ("a", "a", "a"))])
def test_pairs_of_processes_keep_every_result_whole(pairs, files, tmp_path):
    written = dict(zip(("old", "first", "second"), files, strict=True))
    whole = sorted([(name, mark) for name in names] for mark, names in written.items())
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL, "text": True}
    with ExitStack() as stack:
        both = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", PUBLISHER, mark, written[mark]], **pipes))
            for mark in ("first", "second")
        ]

        def ask(line):
            for process in both:
                print(line, file=process.stdin, flush=True)
            return [process.stderr.readline().strip() for process in both]

        for pair in range(pairs):
            publish(folder := tmp_path / str(pair), "old", written["old"])
            assert ask(folder) + ask("go") == ["ready", "ready", "done", "done"]
            assert sorted(results(folder)) == whole
        ask("")


def test_a_holder_can_publish_and_another_waits_for_it(tmp_path):
    with ThreadPoolExecutor() as pool:
        with locked(tmp_path):
            other = pool.submit(publish, tmp_path, "other", "ab")
            publish(tmp_path / "earlier" / "..", "holder", "a")
            with pytest.raises(TimeoutError):
                other.result(timeout=0.2)
        other.result()
    assert results(tmp_path) == [[("a", "other"), ("b", "other")], [("a", "holder")]]


def test_a_lock_file_with_text_is_not_ours_to_delete(tmp_path):
    (tmp_path / ".lock").write_text("mine")
    publish(tmp_path, "new", "a")
    assert results(tmp_path) == [[(".lock", "mine"), ("a", "new")]]


def test_a_file_system_without_locks_costs_no_finished_result(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(em.EmulatorWarning, match="has no locks"):
        publish(tmp_path, "new", "a")
    assert results(tmp_path) == [[("a", "new")]]
    with pytest.raises(em.EmulatorError, match="lock cannot be taken"), locked(tmp_path):
        pass

"""An external program as a simulator."""

import math
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import numpy as np
import xarray as xr

from emulators.core.files import PathLike, Paths
from emulators.core.types import Floats
from emulators.data.names import Names, as_list
from emulators.data.space import Space
from emulators.design.run_folders import RunFolders, read_runs, run_values
from emulators.design.run_sources import RunSettings
from emulators.design.templates import PLACEHOLDER, Slot, filled, template_slots
from emulators.errors import DataError, EmulatorError, listing
from emulators.runs.outputs import RunFailed, as_output, read_output

PRINTED = "stdout.txt"
_SCRIPTS = (".py", ".r", ".sh", ".jl", ".m", ".pl", ".jar")
SHELLS = r"(ba|da|z|k|c|tc|fi|a)?sh"
_SHELL_SYNTAX = re.compile(r"\d?>>?(&\d)?|&>|<|\|\|?|&&?|;")


@dataclass(frozen=True)
class Program(RunSettings):
    """An external program as the simulator of `optimise`.

    It is started once for each run, in a folder of its own, and never through a shell.

    Attributes:
        command: The program and its arguments, which may hold `{{ parameter }}` and `{{ member }}`.
        template: Files or folders to copy for each run, with their placeholders filled in.
        namelist: Fortran namelists, or folders of them, in which each parameter's value is changed.
        output: The files that it writes, as names or patterns within the run's folder; or a function from that
            folder to the result. By default, what it prints.
        variables: Which of the output's variables to keep, or the names of columns that have no headings.
        stdin: A file of the run's folder to give it as its input.
        env: Environment variables to add.
        netcdf, json, ranges, multipliers, append, leave_out, ignore: As in `write_runs`.

    Example:
        This program prints its parameter, which is then the value to minimise.

        >>> echo = em.Program("echo {{ a }}")
        >>> result = em.optimise(echo, {"a": (1, 2)}, budget=6)
        >>> 1 <= result["best_value"].item() < 1.5
        True
    """

    command: str | Sequence[PathLike | float]
    _: KW_ONLY
    output: Paths | Callable[[Path], object] = None
    variables: Names | None = None
    stdin: str | None = None
    env: Mapping[str, object] | None = None

    def prepared(self, space: Space, folder: Path) -> "Launcher":
        """Check everything that can be checked before a run. The runs' folders will be in `folder`."""
        words = _words(self.command)
        ignore = as_list(self.ignore)
        slots = [template_slots(word, f"the argument {word!r}", space.names, ignore) for word in words]
        _refuse_shell(words, slots)
        placed = {name for own in slots for slot in own for name in slot.names}
        files = None
        if placed - {"member"} and self.ranges:
            raise EmulatorError("With ranges, the values go in the files. Take the parameters out of the command.")
        # The last is not a whole number, so it shows a variable that can hold no others.
        corners = [space.lower, space.upper, space.lower + (space.upper - space.lower) / math.pi]
        trial = space.table(np.array(corners)).assign(member=["lower", "upper", "between"])
        if self.has_files:
            files = RunFolders.plan(trial, folder, self, space, placed | {*space.held}, compare=False)
        elif lacking := [name for name in space.free if name not in placed]:
            raise DataError(
                f"The program has no place for {listing(lacking)}, which would not vary. Give it a template or a "
                f"namelist, or write {{{{ {lacking[0]} }}}} among its arguments."
            )
        arguments = list(zip(words, slots, strict=True))
        for run in read_runs(trial, space):
            for text, places in arguments:
                filled(text, places, run)  # A format that cannot be met raises here.
        copied = set(files.places.sources.paths if files else ())
        if self.stdin and Path(self.stdin) not in copied:
            raise EmulatorError(f"stdin is {self.stdin}, which is not among the files that each run copies.")
        for pattern in self.patterns():
            if Path(pattern).is_absolute() or ".." in Path(pattern).parts:
                raise EmulatorError(f"The output {pattern} must lie in the run's own folder, or runs would share it.")
            depth = len(Path(pattern).parts)
            if not depth:
                raise EmulatorError(f"The output {pattern!r} names no file. Give a name or a pattern, such as out.csv.")
            if stale := [name for name in copied if name.match(pattern) and len(name.parts) == depth]:
                raise EmulatorError(f"The template holds {stale[0]}, which could pass for a run's output. Remove it.")
        return Launcher(self, space, arguments, _resolved(words, copied), files)

    def patterns(self) -> list[str]:
        if callable(self.output):
            return []
        given = self.output or PRINTED
        return [os.fspath(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]

    def read(self, folder: Path) -> xr.Dataset:
        """The output of a run that is over."""
        if callable(self.output):
            return as_output(self.output(folder))
        paths = []
        for pattern in self.patterns():
            pattern = re.sub(r"\{\{\s*member\s*\}\}", folder.name, pattern)
            if not (found := [folder / pattern] if (folder / pattern).exists() else sorted(folder.glob(pattern))):
                raise RunFailed(f"It wrote no {pattern}.")
            paths += found
        try:
            return as_output(read_output(paths, self.variables))
        except DataError as error:
            raise RunFailed(f"Its output is of no use. {error}".replace(f"{folder}{os.sep}", "")) from error


@dataclass(frozen=True)
class Launcher:
    """A program that has been checked against the parameters."""

    program: Program
    space: Space
    arguments: list[tuple[str, list[Slot]]]
    resolved: dict[int, str]
    """Where the program is, and any argument that is a script or another program, by position."""
    files: RunFolders | None

    def __call__(self, x: Floats, folder: Path) -> xr.Dataset:
        """Build the run's folder, run the program in it, and read the output. It inherits this process's log."""
        run = {"member": folder.name, **{own.name: run_values(own, x[[i]])[0] for i, own in enumerate(self.space)}}
        folder.parent.mkdir(exist_ok=True)
        if self.files:
            self.files.build(run, folder)
        else:
            folder.mkdir()
        words = [self.resolved.get(i) or filled(*argument, run) for i, argument in enumerate(self.arguments)]
        added = {str(name): str(value) for name, value in (self.program.env or {}).items()}
        with ExitStack() as stack:
            given = stack.enter_context((folder / self.program.stdin).open()) if self.program.stdin else None
            printed = None if self.program.output else stack.enter_context((folder / PRINTED).open("w"))
            try:
                status = subprocess.call(
                    words, cwd=folder, env=os.environ | {"PWD": str(folder)} | added, stdin=given, stdout=printed
                )
            except OSError as error:
                raise RunFailed(f"It cannot be started: {error.strerror}. Does a script lack its #! line?") from error
        if status:
            raise RunFailed(ending(status))
        return self.program.read(folder)


def ending(status: int) -> str:
    """An exit status in words."""
    if status < 0:
        return f"It was ended by signal {-status} ({signal.strsignal(-status)})."
    return f"It exited with status {status}."


def _words(command: str | Sequence[PathLike | float]) -> list[str]:
    """One string is split at its spaces and quotes, and nothing in it is expanded."""
    try:
        if isinstance(command, str):
            command = shlex.split(
                re.sub(PLACEHOLDER, lambda found: re.sub(r"(?<={{) +| +(?=}})", "", found[0]), command)
            )
        words = [str(word) for word in ([command] if isinstance(command, os.PathLike) else command)]
    except (TypeError, ValueError) as error:
        raise EmulatorError(f"Cannot read the command {command!r}: {error}. Give a list of words.") from error
    if not words:
        raise EmulatorError("The command is empty. Give the program and its arguments, as a list.")
    return words


def _refuse_shell(words: list[str], slots: list[list[Slot]]) -> None:
    if syntax := next(filter(_SHELL_SYNTAX.fullmatch, words), None):
        raise EmulatorError(
            f"The command has {syntax}, but no shell reads it. What the program prints is kept, and stdin gives it "
            "a file to read. For more, put a script in the template."
        )
    shells = [i for i, word in enumerate(words) if re.fullmatch(SHELLS, Path(word).name)]
    scripts = [i + 1 for i, word in enumerate(words[:-1]) if shells and i > shells[0] and re.fullmatch(r"-\w*c", word)]
    if slots[0] or any(slots[i] for i in scripts[:1]):
        raise EmulatorError(
            "A placeholder cannot be in the program's name, or in text for a shell to run. Put a script in the "
            "template, and give it the values as arguments."
        )


def _resolved(words: list[str], copied: set[Path]) -> dict[int, str]:
    """Other arguments are left to mean files of the run's own folder, or else runs might write to the same one."""
    resolved = {0: _found(words[0], copied)}
    for i, word in enumerate(words[1:], 1):
        runnable = Path(word).suffix.lower() in _SCRIPTS or (os.sep in word and os.access(word, os.X_OK))
        if runnable and Path(word) not in copied and os.path.isfile(word):  # noqa: PTH113  It never raises.
            resolved[i] = str(Path(word).absolute())
    return resolved


def _found(name: str, copied: set[Path]) -> str:
    """A program in the template is run from its copy. Any other is looked for from here, or on the PATH."""
    if Path(name) in copied:
        return f"./{Path(name)}"
    if path := shutil.which(os.fspath(Path(name).expanduser()) if name.startswith("~") else name):
        return str(Path(path).absolute())
    if Path(name).is_file():
        raise EmulatorError(f"{name} cannot be run. Make it executable, and write it as ./{Path(name)}.")
    raise EmulatorError(f"There is no program {name}: not on the PATH, in this folder or in the template.")

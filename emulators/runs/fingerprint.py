"""The fingerprint by which a folder knows its simulator again, and the refusal of one that has changed."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from emulators.core.files import read_json, reporting, write_json
from emulators.design.placement import LARGEST_TEXT
from emulators.design.run_sources import RunSources, is_namelist
from emulators.errors import EmulatorError, listing, warn
from emulators.runs.program import SHELLS, Launcher
from emulators.runs.reach import Location, Reach
from emulators.runs.records import BY_FILES, FINGERPRINT
from emulators.runs.source_files import file_digest, imports, local_modules

FORMAT = 1
ITSELF = "the code of the simulator"
_STARTERS = re.compile(rf"{SHELLS}|(python|pypy|julia|perl)[\d.]*|Rscript|java|env|time|nice|srun|mpi(run|exec)\S*")
"""Programs of the system, which start the user's own."""
_SETTINGS = (".cfg", ".ini", ".ins", ".toml", ".yaml", ".yml")
_LITTER = re.compile(r"__pycache__|\.ipynb_checkpoints|\.DS_Store|.*~|\..*\.sw[a-p]|\.?#.*")


@dataclass
class Fingerprint:
    """A simulator's parts, each by a label for messages.

    Whatever adds or removes a part also changes another, so only those that two fingerprints share are compared.
    """

    name: str
    parts: dict[str, Any]
    reach: Reach | None = None
    stamps: dict[Path, tuple[int, int] | None] = field(default_factory=dict)
    """The size and time of each file that every run reads afresh."""

    @classmethod
    def of(cls, simulator: Any) -> "Fingerprint":
        """Of a function, an emulator, a `Launcher`, or None for runs that are made by hand."""
        if simulator is None:
            return cls(BY_FILES, {ITSELF: BY_FILES})
        with reporting("read"):
            if isinstance(simulator, Launcher):
                return cls._of_program(simulator)
            reach = Reach({ITSELF: simulator}, simulator)
        return cls(getattr(simulator, "__qualname__", type(simulator).__qualname__), reach.at_first(), reach)

    @classmethod
    def of_files(cls, given: RunSources, texts: Mapping[Path, str] | None = None) -> "Fingerprint":
        """Of the files that each run's folder gets. `texts` are those that have been read already."""
        sources = {name: path for name, path in given.paths.items() if not any(map(_LITTER.fullmatch, name.parts))}
        # The keys of the settings are listed too, as a part that only one of two fingerprints has is not compared.
        fingerprint = cls(BY_FILES, {"the list of its files": [*sorted(map(str, sources)), *given.settings]})
        fingerprint.parts |= {f"its {key}": value for key, value in given.settings.items()}
        for name, path in sources.items():
            label = f"the file {name}"
            part = [Location(str(path.resolve()))] if path.is_symlink() else []
            if not path.is_file():
                fingerprint.parts[label] = part
            elif path.is_symlink() and path.stat().st_size > LARGEST_TEXT and not os.access(path, os.X_OK):
                fingerprint.parts[label] = [part, path.stat().st_size]  # Forcing, which may be vast.
            else:
                fingerprint.parts[label] = file_digest(path, name in given.namelists, (texts or {}).get(name))
                if name not in (texts or {}) and not path.is_symlink():
                    fingerprint.stamps[path] = _stamp(path)
        return fingerprint

    @classmethod
    def _of_program(cls, launcher: Launcher) -> "Fingerprint":
        program, files = launcher.program, launcher.files
        fingerprint = cls.of_files(RunSources())
        if files:
            texts = {name: text for name, (text, _) in files.places.texts.items()}
            fingerprint = cls.of_files(files.places.sources, texts)
        words = [Path(word).name if i in launcher.resolved else word for i, (word, _) in enumerate(launcher.arguments)]
        settings = {key: getattr(program, key) for key in ("output", "variables", "stdin", "multipliers", "ignore")}
        settings["env"] = sorted((str(key), str(value)) for key, value in (program.env or {}).items())
        reach = Reach({ITSELF: "a program", "the command": [word.split("=") for word in words], **settings})
        fingerprint.name, fingerprint.reach = words[0], reach
        fingerprint.parts |= reach.at_first()
        for label, path in _named_files(launcher):
            fingerprint.parts[label], fingerprint.stamps[path] = file_digest(path, is_namelist(path)), _stamp(path)
        return fingerprint

    def touched(self) -> bool:
        """Whether any of its files has been written since."""
        return any(_stamp(path) != stamp for path, stamp in self.stamps.items())

    def changes(self, folder: Path) -> list[str]:
        """The labels of the parts that differ from those that the folder has stored."""
        mend = "Delete it, if the simulator is the one that made the runs."
        stored = read_json(folder / FINGERPRINT, mend, FORMAT).get("parts", {})
        own = self._digests(folder)
        return [label for label in own if label in stored and not {*own[label].split()} & {*stored[label].split()}]

    def save(self, folder: Path) -> None:
        write_json({"format": FORMAT, "parts": self._digests(folder)}, folder / FINGERPRINT, ensure_ascii=True)

    def _digests(self, folder: Path) -> dict[str, str]:
        """A part with paths has several, of which one is enough, so that a study or its simulator may be moved."""
        anchors = (None, folder, self.reach.folder if self.reach else Path.cwd())
        digests = {}
        for label, part in self.parts.items():
            digests[label] = " ".join(dict.fromkeys(_digest(part, i, anchor) for i, anchor in enumerate(anchors)))
        return digests


def refuse_changes(changes: list[str], folder: Path, accept: bool) -> None:
    """Raise unless there are none, or the user accepts them."""
    if changes and not accept:
        raise EmulatorError(
            f"The simulator has changed since it made runs in {folder}. What differs: {listing(changes, 4)}. "
            "To start afresh, choose another folder. To keep those runs and go on, undo the change, or give "
            "accept_changes=True if it cannot alter their results."
        )
    if changes:
        warn(f"The runs in {folder} are kept, although the simulator has changed: {listing(changes, 4)}.")


def _digest(part: Any, number: int, anchor: Path | None) -> str:
    def shown(location: Location) -> tuple[int, str]:
        with suppress(ValueError):  # It may be on another drive.
            return number, os.path.relpath(location.path, anchor) if anchor else location.path
        return number, location.path

    return hashlib.sha256(json.dumps(part, default=shown).encode()).hexdigest()[:16]


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return path.stat().st_size, path.stat().st_mtime_ns
    return None


def _named_files(launcher: Launcher) -> Iterator[tuple[str, Path]]:
    """The programs, scripts and files of settings in a command, and the local modules that Python would import."""
    words = [word for word, _ in launcher.arguments]
    copied = launcher.files.places.sources.paths if launcher.files else {}
    search = str((launcher.program.env or {}).get("PYTHONPATH", os.environ.get("PYTHONPATH", "")))
    folders = [Path(folder) for folder in search.split(os.pathsep) if folder]
    modules = []
    for i, word in enumerate(words):
        after_starter = any(_STARTERS.fullmatch(Path(earlier).name) for earlier in words[:i])
        given = Path(word.rpartition("=")[2])
        if i and words[i - 1] == "-m":
            modules += [word, f"{word}.__main__"]
            continue
        if Path(word) in copied:
            path = copied[Path(word)]
        elif found := launcher.resolved.get(i) or (after_starter and shutil.which(word)):
            path = Path(found)
        elif given.is_absolute() and (is_namelist(given) or given.suffix in _SETTINGS):
            path = given
        else:
            continue
        if os.path.isfile(path) and os.access(path, os.R_OK) and not _STARTERS.fullmatch(path.name):  # noqa: PTH113
            if Path(word) not in copied:
                yield f"{path.name} (word {i + 1} of the command)", path
            modules += imports(path)
            folders.insert(0, path.resolve().parent)
    for name, path in local_modules(modules, folders).items():
        if path not in copied.values():
            yield f"the module {name}", path

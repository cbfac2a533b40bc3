"""One folder for each run of a design, made from the user's own files. No folder that exists is ever changed."""

import filecmp
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from emulators.core.files import PathLike, reporting
from emulators.data.io.formats import read_table
from emulators.data.io.table import Source, without_summary
from emulators.data.names import Names, as_list, refuse_repeats, select
from emulators.data.space import SpaceLike, as_space
from emulators.design.namelists import namelist_slots
from emulators.design.templates import RunValues, Slot, filled, template_slots
from emulators.errors import DataError, EmulatorError, counted, listing, unknown, warn

Paths = PathLike | Sequence[PathLike] | None
LARGEST_TEXT = 2**25
"""A file of more bytes is copied without a search for placeholders."""
_UNFINISHED = ".unfinished-run-"
_CODEC = ("utf-8", "surrogateescape")
"""Gives back the very bytes of a file in any 8-bit encoding."""


def write_runs(
    table: Source,
    folder: PathLike,
    template: Paths = None,
    namelist: Paths = None,
    *,
    space: SpaceLike | None = None,
    multipliers: Names | None = None,
    ignore: Names | None = None,
) -> list[Path]:
    """Write a run folder, `folder/MEMBER/`, for each row of `table`. A repeat adds only those missing.

    Args:
        table: A column for each parameter, and the runs' names in `member`. With none they are run0001 and so on.
        folder: Where to write them.
        template: Files or folders to copy, with each `{{ parameter }}` and `{{ member }}` filled in.
        namelist: Fortran namelists, or folders with *.nml files, in which each parameter's value is changed. An
            array whose values are listed without subscripts is taken to start at 1.
        space: Says which columns are parameters, and which are multipliers or switches.
        multipliers: Names or patterns of further parameters that scale the namelist's values.
        ignore: Patterns of placeholders to leave for another program.

    Returns:
        Each run's folder, in the table's order.

    Raises:
        DataError: The table is at fault, a file is missing, the files have no place for a parameter, or only the
            program's declarations could say which of a namelist's values it is.
        EmulatorError: A run's folder exists with other settings, or cannot be written.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("soil.cfg").write_text("depth = {{ depth }}")
        >>> folders = em.write_runs(pd.DataFrame({"depth": [0.5, 2.5]}), "runs", template="soil.cfg")
        >>> folders[1].name, (folders[1] / "soil.cfg").read_text()
        ('run0002', 'depth = 2.5')
    """
    return RunFolders.plan(table, folder, template, namelist, space, multipliers, ignore).write()


def member_names(count: int, prefix: str = "run", first: int = 1) -> list[str]:
    """run0001, run0002 and so on."""
    return [f"{prefix}{number:04d}" for number in range(first, first + count)]


@dataclass(frozen=True)
class RunFolders:
    """Runs that have been checked against the user's files, and against the folders that are there."""

    folder: Path
    runs: list[RunValues]
    sources: dict[Path, Path]
    """Where each file, link and subfolder of a run comes from. A folder is before its contents."""
    namelists: set[Path]
    texts: dict[Path, tuple[str, list[Slot]]]
    """The files that differ from run to run."""

    @classmethod
    def plan(
        cls,
        table: Source,
        folder: PathLike,
        template: Paths,
        namelist: Paths,
        space: SpaceLike | None,
        multipliers: Names | None,
        ignore: Names | None,
        elsewhere: Collection[str] = (),
        compare: bool = True,
    ) -> "RunFolders":
        """Raise whatever is wrong, and write nothing.

        Parameters that are given `elsewhere` need no place in the files. Unless `compare`, the run folders that exist
        are not looked at.
        """
        folder = Path(folder).expanduser()
        space = None if space is None else as_space(space)
        runs = read_runs(table, space)
        names = [name for name in runs[0] if name != "member"]
        switches = {parameter.name for parameter in space or () if parameter.scale == "switch"}
        scaling = set(select(multipliers or [], names, "parameter")) - switches
        scaling |= {parameter.name for parameter in space or () if parameter.kind == "multiplier"}
        perhaps_scaling = {parameter.name for parameter in space or () if parameter.default == 1} - scaling - switches
        with reporting("read"):
            sources, namelists = run_sources(template, namelist, folder)
            texts = _texts(sources, namelists, names, scaling, perhaps_scaling, as_list(ignore), elsewhere)
            plan = cls(folder, runs, sources, namelists, texts)
            if compare:
                plan._compare()
        return plan

    def missing(self) -> list[RunValues]:
        return [run for run in self.runs if not _holds_anything(self.folder / run["member"])]

    def write(self) -> list[Path]:
        """Each folder is built under a hidden name, and renamed once it is whole."""
        with reporting("write"):
            self.folder.mkdir(parents=True, exist_ok=True)
            for stale in list(self.folder.glob(f"{_UNFINISHED}*")):
                # Moved first, so that a command still at work in it fails instead of publishing part of a run.
                with suppress(OSError):
                    shutil.rmtree(stale.rename(self._scratch()))
            for run in self.missing():
                scratch = self._scratch()
                try:
                    self.build(run, scratch)
                    scratch.rename(self.folder / run["member"])
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)
        return [self.folder / run["member"] for run in self.runs]

    def _scratch(self) -> Path:
        return self.folder / f"{_UNFINISHED}{uuid.uuid4().hex}"

    def _content(self, name: Path, run: RunValues) -> bytes:
        return filled(*self.texts[name], run).encode(*_CODEC)

    def build(self, run: RunValues, folder: Path) -> None:
        folder.mkdir()
        for name, source in self.sources.items():
            if name in self.texts:
                (folder / name).write_bytes(self._content(name, run))
                shutil.copymode(source, folder / name)
            elif source.is_symlink():
                inside = Path(os.path.normpath(name.parent / source.readlink())) in self.sources
                (folder / name).symlink_to(source.readlink() if inside else source.resolve())
            elif source.is_dir():
                (folder / name).mkdir()
            else:
                shutil.copy(source, folder / name)

    def _compare(self) -> None:
        copies = {name: source for name, source in self.sources.items() if name not in self.texts and _is_plain(source)}
        other, changed = [], []
        for run in self.runs:
            contents = {name: self._content(name, run) for name in self.texts}
            own = self.folder / run["member"]
            if _holds_anything(own):
                other += [
                    own / name
                    for name, content in contents.items()
                    if not (own / name).is_file() or (own / name).read_bytes() != content
                ][:1]
                changed += [
                    own / name
                    for name, source in copies.items()
                    if not ((own / name).is_file() and filecmp.cmp(source, own / name))
                ]
        if other:
            raise EmulatorError(
                f"{self.folder} already has {counted(len(other), 'run folder')} with other settings than these: see "
                f"{listing(other, 2)}. They may hold results, so nothing was written. Choose another folder."
            )
        if changed:
            warn(f"These differ from the template, and were left as they are: {listing(changed, 3)}.")


def read_runs(source: Source, space: SpaceLike | None = None) -> list[RunValues]:
    """Each row's member and parameters, with switches rounded."""
    space = None if space is None else as_space(space)
    table = without_summary(read_table(source).spelt_as(space.names if space else []))
    key = table.member_key()
    names = space.names if space else [name for name in table.names if name not in (key, table.counter)]
    if "member" in names:
        raise DataError("A parameter cannot be called 'member', which names the runs.")
    table.refuse_short_lines()
    if not (len(table.frame) and names):
        raise DataError(f"There are no runs in {table.label}.")
    members = table.row_names(key) if key and key not in (table.counter, *names) else member_names(len(table.frame))
    if odd := [repr(member) for member in members if not re.fullmatch(r"\w([\w.+ -]{0,200}\w)?", member)]:
        raise DataError(f"A member names its folder, so it takes letters, digits, _ and -; not {listing(odd, 3)}.")
    refuse_repeats((member.casefold() for member in members), "Members")
    x = table.matrix(names)
    for row, column in np.argwhere(~np.isfinite(x))[:1]:
        raise DataError(f"Member {members[row]} has no finite value of {names[column]} in {table.label}.")
    switches = np.flatnonzero([parameter.scale == "switch" for parameter in space or ()])
    x[:, switches] = x[:, switches].round()
    return [
        {"member": member, **dict(zip(names, row, strict=True))}
        for member, row in zip(members, x.tolist(), strict=True)
    ]


def run_sources(template: Paths, namelist: Paths, out: Path) -> tuple[dict[Path, Path], set[Path]]:
    """Each source by its name in a run folder, and which are namelists. One inside a template keeps its place."""
    sources: dict[Path, Path] = {}
    namelists = set()
    for kind, given in (("template", template), ("namelist", namelist)):
        for path in [given] if isinstance(given, str | os.PathLike) else given or []:
            root = Path(path).expanduser()
            if not root.exists():
                raise DataError(f"There is no {kind} {root}.")
            if out.resolve().is_relative_to(root.resolve()):
                raise EmulatorError(f"{out} is inside the {kind} {root}, which each run copies. Choose another folder.")
            found = dict(_contents(root.resolve(), Path())) if root.is_dir() else {Path(root.name): root.resolve()}
            placed = {source.resolve(): name for name, source in sources.items()}
            for name, source in found.items():
                name = placed.get(source.resolve(), name)
                earlier = sources.setdefault(name, source)
                if earlier.resolve() != source.resolve() and not (earlier.is_dir() and source.is_dir()):
                    raise DataError(f"{earlier} and {source} would have the same name in a run folder.")
                if kind == "namelist" and source.is_file() and (root.is_file() or is_namelist(name)):
                    namelists.add(name)
    if not sources:
        raise EmulatorError("Run folders need a template or a namelist, with at least one file.")
    return sources, namelists


def _contents(folder: Path, name: Path) -> Iterator[tuple[Path, Path]]:
    for path in sorted(folder.iterdir()):
        if path.name not in (".git", ".svn"):
            yield name / path.name, path
            if path.is_dir() and not path.is_symlink():
                yield from _contents(path, name / path.name)


def _texts(
    sources: dict[Path, Path],
    namelists: set[Path],
    names: list[str],
    scaling: Collection[str],
    perhaps_scaling: Collection[str],
    ignore: list[str],
    elsewhere: Collection[str],
) -> dict[Path, tuple[str, list[Slot]]]:
    texts = {}
    for name, source in sources.items():
        if name in namelists or (_is_plain(source) and source.stat().st_size <= LARGEST_TEXT):
            if b"\0" not in (content := source.read_bytes()):
                texts[name] = content.decode(*_CODEC)
            elif name in namelists or content[:2] in (b"\xff\xfe", b"\xfe\xff"):
                raise DataError(f"{source} is not plain text. Save it as UTF-8.")
    slots = {name: template_slots(text, str(name), names, ignore) for name, text in texts.items()}
    labelled = {str(name): text for name, text in texts.items() if name in namelists}
    found, variables = namelist_slots(labelled, names, scaling, perhaps_scaling)
    for label, own in found.items():
        slots[Path(label)] = sorted([*slots[Path(label)], *own], key=lambda slot: slot.start)
    placed = {parameter for own in slots.values() for slot in own for parameter in slot.names}
    if lacking := [name for name in names if name not in placed and name not in elsewhere]:
        mend = f"Write {{{{ {lacking[0]} }}}} where its value belongs."
        if variables:
            mend = unknown("namelist variable", lacking[0], variables)
        elif namelists:
            mend = f"No &group sets a value. {mend}"
        raise DataError(f"The run files have no place for {listing(lacking)}, which would not vary. {mend}")
    return {name: (texts[name], own) for name, own in slots.items() if own}


def is_namelist(name: Path) -> bool:
    return name.suffix.lower() in (".nml", ".nl", ".namelist") or name.name.lower().startswith("namelist")


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)

"""The place of each parameter in a run's files: placeholders, namelists' values and parameter files' elements."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from emulators.data.names import Names, as_list, select
from emulators.data.space import Space
from emulators.design.namelist_syntax import Designator, assignments, is_rose, is_user_nl
from emulators.design.namelists import appended, namelist_slots, new_literal
from emulators.design.one_at_a_time import left_alone
from emulators.design.parameter_edits import VariableEdit, file_edits
from emulators.design.parameter_files import ParameterFile, variable_of
from emulators.design.ranges import Interpolation
from emulators.design.run_sources import RunSettings, RunSources
from emulators.design.templates import RunValues, Slot, Unmoved, quoted, template_slots
from emulators.errors import DataError, listing, unknown

LARGEST_TEXT = 2**25
"""A file of more bytes is copied without a search for placeholders."""
CODEC = ("utf-8", "surrogateescape")
"""Gives back the very bytes of a file in any 8-bit encoding."""
_LAND_MODEL = re.compile(r"user_nl_(clm|ctsm|elm).*")


@dataclass(frozen=True)
class Placement:
    """Parameters that have been checked against the user's files. Each file goes by its name in a run folder."""

    sources: RunSources
    line: Interpolation | None
    """From a run's coordinates to its physical values, if there are ranges."""
    names: list[str]
    """Of the physical values."""
    scaling: set[str]
    append: set[str]
    """Those that belong in `user_nl_clm`, even if a parameter file has a variable of the same name."""
    bases: dict[Path, ParameterFile]
    edits: dict[Path, list[VariableEdit]]
    texts: dict[Path, tuple[str, list[Slot]]] = field(default_factory=dict)
    """The text files that differ from run to run."""

    @classmethod
    def in_parameter_files(
        cls, files: RunSettings, run: RunValues, space: Space | None, folder: Path | None = None
    ) -> "Placement":
        """For runs like `run`, with their folders in `folder`. No text file is looked at."""
        sources = files.sources(folder)
        names = [name for name in run if name != "member"]
        left_out, append = _chosen(files.leave_out, names), _chosen(files.append, names)
        words = _words(run)
        switches = {parameter.name for parameter in space or () if parameter.scale == "switch"}
        scaling = _chosen(files.multipliers, names) - switches - words
        scaling |= {parameter.name for parameter in space or () if parameter.kind == "multiplier"}
        names, line = [name for name in names if name not in left_out], None
        if ranges := sources.ranges:
            if scaling:
                raise DataError(f"With ranges, {listing(sorted(scaling))} cannot be a multiplier. Give it percentages.")
            choices = [name for name in names if name in words or (space and name in space.categories)]
            line = ranges.interpolation([name for name in names if name not in choices])
            names = [*line.names, *choices]
            listed = {*ranges.in_namelist, *append}
            owners = zip(line.names, line.owners, strict=True)
            append |= {name for name, owner in owners if {owner, ranges.row_of(owner)} & listed}
        in_bases = [name for name in names if name not in append]
        wanted = set(map(variable_of, in_bases))
        bases = {name: kind.read(sources.paths[name], wanted) for name, kind in sources.bases.items()}
        edits = {name: file_edits(base, in_bases, scaling) for name, base in bases.items()}
        return cls(sources, line, names, scaling, append, bases, edits)

    @classmethod
    def of(
        cls, files: RunSettings, run: RunValues, space: Space | None, folder: Path, elsewhere: Collection[str] = ()
    ) -> "Placement":
        """In the text files too. Only parameters that are given `elsewhere` may have no place."""
        places = cls.in_parameter_files(files, run, space, folder)
        sources, names, scaling = places.sources, places.names, places.scaling
        texts = _texts(sources)
        slots = {name: template_slots(text, str(name), names, as_list(files.ignore)) for name, text in texts.items()}
        labelled = {str(name): text for name, text in texts.items() if name in sources.namelists}
        suspects = {own.name for own in space or () if own.default == 1 and own.scale != "switch" and not places.line}
        found, variables = namelist_slots(labelled, names, scaling, suspects - scaling, _words(run))
        for label, own in found.items():
            slots[Path(label)] += own
        placed = {name for own in slots.values() for slot in own for name in slot.names}
        placed |= {name for own in places.edits.values() for edit in own for name in edit.names}
        lacking = [name for name in names if name not in placed]
        if fragment := _land_namelist(sources):
            given = {*elsewhere} - {*(space.held if space else ())}
            new = [name for name in lacking if name in places.append or not (places.bases or name in given)]
            new = [name for name in new if name not in scaling and Designator.of(name)]
            slots[fragment] += _user_nl_slots(fragment, texts[fragment], new, places.bases, folder)
            lacking = [name for name in lacking if name not in new]
        if lacking := [name for name in lacking if name not in elsewhere]:
            raise places._no_place(lacking, variables)
        ordered = {name: sorted(own, key=lambda slot: slot.start) for name, own in slots.items() if own}
        return replace(places, texts={name: (texts[name], own) for name, own in ordered.items()})

    def physical(self, run: RunValues) -> RunValues:
        """No one coordinate need give the base file's values, so a one-at-a-time run leaves the rest unwritten."""
        line, ranges = self.line, self.sources.ranges
        if not (line and ranges):
            return run
        values = line.physical(np.array([[run[name] for name in line.coordinates]]))[0].tolist()
        others = {*left_alone(run["member"], [name for name in run if name != "member"])} & {*line.coordinates}
        if all(run[name] == 0.5 or math.isclose(run[name], ranges.resting(name)) for name in others):
            for i in np.flatnonzero([owner in others for owner in line.owners]):
                values[i] = Unmoved(values[i] if np.isnan(line.base[i]) else line.base[i])
        return {**run, **dict(zip(line.names, values, strict=True))}

    def _no_place(self, lacking: list[str], variables: list[str]) -> DataError:
        first, user_nl = lacking[0], _land_namelist(self.sources)
        mend = f"Write {{{{ {first} }}}} where its value belongs."
        if user_nl and first in self.scaling and (first in self.append or not self.bases):
            mend = f"{first} is a multiplier, so {user_nl} must list the value that it scales."
        elif first in self.append and not user_nl:
            mend = f"{first} belongs in a namelist. Give one, as in namelist=user_nl_clm, or list it in `leave_out`."
        elif self.bases:
            known = [*variables, *(name for base in self.bases.values() for name in base.names)]
            mend = unknown("variable", variable_of(first), known)
            mend += " List in `append` those that belong in user_nl_clm, and in `leave_out` any that belong nowhere."
        elif variables:
            mend = unknown("namelist variable", first, variables)
        elif self.sources.namelists:
            mend = f"No &group sets a value. {mend}"
        if any(is_rose(name.name) for name in self.sources.namelists):
            mend += " Rose ignores a setting or a section that starts with !, so those do not count."
        listed = list(dict.fromkeys(map(variable_of, lacking)))
        return DataError(
            f"The run files have no place for {listing(listed, len(listed))}, which would not vary. {mend}"
        )


def is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _words(run: RunValues) -> set[str]:
    return {name for name, value in run.items() if isinstance(value, str)}


def _chosen(wanted: Names | None, names: Sequence[str]) -> set[str]:
    """`slatop` also chooses `slatop[pft=3]`, unless it is a parameter itself."""
    variables = {name: name if variable_of(name) in names else variable_of(name) for name in names}
    chosen = set(select(wanted or [], list(dict.fromkeys((*names, *variables.values()))), "parameter"))
    return {name for name in names if name in chosen or variables[name] in chosen}


def _texts(sources: RunSources) -> dict[Path, str]:
    texts = {}
    for name, source in sources.paths.items():
        searched = name not in sources.bases and is_plain(source) and source.stat().st_size <= LARGEST_TEXT
        if searched or name in sources.namelists:
            if b"\0" not in (content := source.read_bytes()):
                texts[name] = content.decode(*CODEC)
            elif name in sources.namelists or content[:2] in (b"\xff\xfe", b"\xfe\xff"):
                raise DataError(f"{source} is not plain text. Save it as UTF-8.")
    return texts


def _land_namelist(sources: RunSources) -> Path | None:
    """The `user_nl_` file that takes new variables: the land model's, or else the only one."""
    fragments = [name for name in sources.namelists if is_user_nl(name.name)]
    fragments = [name for name in fragments if _LAND_MODEL.fullmatch(name.name)] or fragments
    return fragments[0] if len(fragments) == 1 else None


def _user_nl_slots(file: Path, text: str, new: list[str], bases: dict[Path, ParameterFile], folder: Path) -> list[Slot]:
    """Slots that add the `new` parameters, and point `paramfile` at the run's own file unless a placeholder does."""
    fills: dict[str, Callable[[RunValues], str]] = {name: partial(new_literal, name) for name in new}
    slots = []
    keys = {name: "fates_paramfile" if "fates_pftname" in base.names else "paramfile" for name, base in bases.items()}
    for name, key in keys.items() if _LAND_MODEL.fullmatch(file.name) else ():
        own = [given for given in assignments(str(file), text) if given.designator.path == (key,)]
        old = [value for given in own for value in given.values]
        if any(value.is_placeholder for value in old):
            continue
        if list(keys.values()).count(key) > 1:
            raise DataError(f"Several files could be the {key} of {file}. Write its path there, with {{{{ member }}}}.")
        fill = partial(_own_path, folder.resolve(), name)
        slots += [Slot(*value.span, (), fill) for value in old]
        fills |= {} if old else {key: fill}
    return [*slots, appended(text, fills)] if fills else slots


def _own_path(folder: Path, name: Path, run: RunValues) -> str:
    return quoted(str(folder / run["member"] / name))

"""ML-AMPSIT's files: `X.txt`, a `VARIABLE_REGION_levLEVEL_STEP.txt` for each output, and `configAMPSIT.json`."""

import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.files import PathLike
from emulators.core.types import Floats
from emulators.data.collect.collecting import MOST_VALUES, Collected
from emulators.data.ensemble import Ensemble
from emulators.data.io import reading_from
from emulators.data.io.table import Table, tidy
from emulators.data.io.text import decode
from emulators.data.io.truncation import refuse_truncated
from emulators.data.names import refuse_repeats
from emulators.data.space import Space
from emulators.errors import DataError, check_count, counted, listing, warn

CONFIG, DESIGN = "configAMPSIT.json", "X.txt"
LARGEST_FILE = 2**26
_OUTPUT = re.compile(r"(.+_.+)_lev(\d{1,9})_(\d{1,9})\.txt")
_MOST_BASES = 10
Texts = dict[str, Callable[[], str]]


def read_ampsit(
    source: PathLike, config: PathLike | Mapping[str, Any] | None = None, *, keep_extremes: bool = False
) -> Ensemble:
    """Read an ensemble from the files of an ML-AMPSIT study.

    Args:
        source: Its `configAMPSIT.json`; or the folder of its text files, or a zip of that.
        config: For a folder or a zip, the JSON file or its keys. By default, a `configAMPSIT.json` among the files.
            With none, everything is read, and the parameters are called x1, x2 and so on.
        keep_extremes: Keep finite values however far out they lie.

    Returns:
        The runs that passed the checks. Each variable is a field over `region`, `level` and `step`, or has no `level`
        if `is_3d` says so. Members count from 1.

    Raises:
        DataError: If `X.txt` or the output files are missing, or do not agree with each other or with the config.

    Example:
        >>> np.savetxt("X.txt", [[0.1, 5], [0.2, 7], [0.4, 6]])
        >>> np.savetxt("T2_land_lev1_1.txt", [281, 282, 284])
        >>> data = em.read_ampsit(".")
        >>> data.inputs, data.outputs, data.y.ravel().tolist()
        (['x1', 'x2'], ['T2'], [281.0, 282.0, 284.0])
    """
    if not isinstance(source, str | os.PathLike):
        raise DataError(f"Expected the path of {CONFIG}, a folder or a zip, not {type(source).__name__}.")
    if not isinstance(config, str | os.PathLike | Mapping | None):
        raise DataError(f"config must be the path of {CONFIG}, or its keys, not {type(config).__name__}.")
    path = Path(source).expanduser()
    if config is None and (path / CONFIG).is_file() and not (path / DESIGN).exists():
        path /= CONFIG
    if path.suffix.lower() == ".json":
        if config is not None:
            raise DataError("With config=, the source is the folder of text files, or its zip.")
        config = _load(path)
        path = _data_path(config, path)
    settings = dict(config) if isinstance(config, Mapping) else {} if config is None else _load(Path(config))
    with _texts(path) as texts:
        if config is None and CONFIG in texts:
            settings = _parse(texts[CONFIG](), CONFIG)
        design, rows = _design(texts, settings)
        outputs = _outputs(texts, settings, rows, len(design))
    dataset = xr.Dataset({name: ("member", design[name].to_numpy()) for name in design})
    refuse_repeats([*design, *outputs, "member", "region", "level", "step"], "Parameters, variables and dimensions")
    dataset = dataset.assign(outputs).assign_coords(member=np.arange(1, len(design) + 1))
    found = Collected(dataset, list(design), list(outputs), [])
    return found.ensemble(_space(settings, list(design)), str(path), keep_extremes)


def _parse(text: str, label: object) -> dict[str, Any]:
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        hint = " Write the paths in it with / and not \\." if "escape" in str(error) else ""
        raise DataError(f"{label} is not valid JSON: {error}.{hint}") from error
    if not isinstance(settings, dict):
        raise DataError(f"{label} must hold keys such as parameter_names and MATRIX.")
    return settings


def _load(path: Path, depth: int = 0) -> dict[str, Any]:
    """With the keys of its `base_config`. A path counts from the file that gives it."""
    with reading_from(path):
        settings = _parse(decode(path.expanduser().read_bytes()), path)
    for key in ("base_config", "data_pathname", "output_pathname"):
        if settings.get(key):
            settings[key] = path.parent / Path(str(settings[key]).replace("\\", "/")).expanduser()
    if depth > _MOST_BASES:
        raise DataError(f"The base_config of {path} leads in a circle.")
    return (_load(settings["base_config"], depth + 1) if settings.get("base_config") else {}) | settings


def _data_path(settings: dict[str, Any], config: Path) -> Path:
    """Early versions keep the text files in `output_pathname`. The paper's come as data.zip, in place of data/."""
    folder = settings.get("data_pathname") or settings.get("output_pathname") or config.parent
    for path in (folder, Path(f"{folder}.zip")):
        if path.is_file() or (path / DESIGN).exists():
            return path
    raise DataError(
        f"There is no {DESIGN} in {folder}, where {config} says that the data are. Correct its data_pathname, "
        "or give the folder as the source and this file as the config."
    )


@contextmanager
def _texts(path: Path) -> Iterator[Texts]:
    """The files beside X.txt, by name. Nothing is unpacked to disk."""

    def text(name: str, opener: Callable[[], Any]) -> str:
        with opener() as stream:
            raw = stream.read(LARGEST_FILE + 1)
        if len(raw) > LARGEST_FILE:
            raise DataError(f"{name} in {path} is larger than the limit of {LARGEST_FILE // 2**20} MB.")
        return decode(raw)

    with reading_from(path):
        if path.is_dir():
            if not (path / DESIGN).is_file():
                raise DataError(f"There is no {DESIGN} in {path}.")
            yield {tidy(file.name): partial(text, file.name, partial(file.open, "rb")) for file in path.iterdir()}
            return
        with zipfile.ZipFile(path) as archive:
            inside = {PurePosixPath(name.replace("\\", "/")): name for name in archive.namelist()}
            if len(homes := [file.parent for file in inside if file.name == DESIGN]) != 1:
                raise DataError(f"{path} must hold one {DESIGN}, and it holds {len(homes)}.")
            beside = {tidy(file.name): name for file, name in inside.items() if file.parent == homes[0]}
            yield {short: partial(text, short, partial(archive.open, name)) for short, name in beside.items()}


def _rows(text: str, label: str) -> list[list[str]]:
    """Commas part the values, unless something else does. Then they are decimal marks."""
    lines = [line.strip(" ") for line in text.replace('"', "").splitlines()]
    lines = [line for line in lines if line.strip(",;| \t") and not re.match(r"#(?!N/A|[A-Z/0]+[!?])", line)]
    body = "\n".join(lines)
    mark = next((mark for mark in ";|\t" if mark in body), None)
    mark = mark or ("," if "," in body and not re.search(r"\d,\d\S* +[-+]?\d", body) else None)

    def cells(line: str) -> list[str]:
        return [cell.strip() for cell in line.removesuffix(mark or "").split(mark)]

    refuse_truncated(text, label, cells)
    return list(map(cells, lines))


def _numbers(cells: list[str], label: str, column: str) -> Floats:
    try:
        return np.array(cells, dtype=float)
    except ValueError:
        return Table(pd.DataFrame({column: cells}), label, decimal_comma="," in "".join(cells)).numbers(column)


def _names(settings: dict[str, Any], key: str) -> list[str]:
    names = settings.get(key, [])
    if not isinstance(names, list | tuple) or (key in settings and not names):
        raise DataError(f"{key} must be a list of names, not {names!r}.")
    refuse_repeats(map(tidy, names), f"The {key}")
    return list(map(tidy, names))


def _design(texts: Texts, settings: dict[str, Any]) -> tuple[pd.DataFrame, int]:
    """The first `totalsim` runs, and the number that there are."""
    rows = _rows(texts[DESIGN](), DESIGN)
    names = _names(settings, "parameter_names")
    headed = bool(rows) and all(re.match(r"(?i)(?!nan?$)[^\W\d]", cell) for cell in rows[0])
    header = list(map(tidy, rows.pop(0))) if headed else names
    if not rows:
        raise DataError(f"{DESIGN} has no runs.")
    header = header or [f"x{i + 1}" for i in range(len(rows[0]))]
    if names and sorted(header) != sorted(names):
        raise DataError(f"{DESIGN} is headed {listing(header)}, and parameter_names has {listing(names)}.")
    refuse_repeats(header, f"The headings of {DESIGN}")
    for number, row in enumerate(rows, 1):
        if len(row) != len(header):
            raise DataError(
                f"Row {number} of {DESIGN} has {counted(len(row), 'value')}, not one for each of {listing(header)}."
            )
    columns = {name: _numbers([row[i] for row in rows], DESIGN, name) for i, name in enumerate(header)}
    runs = check_count(f"With this {DESIGN}, totalsim", settings.get("totalsim", len(rows)), 1, len(rows))
    return pd.DataFrame(columns)[names or header][:runs], len(rows)


def _space(settings: dict[str, Any], names: list[str]) -> Space | None:
    key = next((key for key in ("parameter_bounds", "MATRIX") if key in settings), None)
    if key is None:
        return None
    words = ("default", "percent") if key == "MATRIX" else ("lower", "upper")
    try:
        pairs = np.array(settings[key], dtype=float).reshape(len(settings[key]), 2).tolist()
        return Space({name: dict(zip(words, pair, strict=True)) for name, pair in zip(names, pairs, strict=True)})
    except (TypeError, ValueError) as error:
        raise DataError(f"{key} needs a row of [{', '.join(words)}] for each of {listing(names)}.") from error


def _outputs(texts: Texts, settings: dict[str, Any], rows: int, runs: int) -> dict[str, xr.DataArray]:
    variables, regions = _names(settings, "variables"), _names(settings, "regions")
    files = {(m[1], int(m[2]), int(m[3])): m[0] for m in map(_OUTPUT.fullmatch, texts) if m and m[0][0] != "."}
    if not files:
        raise DataError(f"There is no file with a name such as V_land_lev1_1.txt beside {DESIGN}.")
    stems = sorted({stem for stem, _, _ in files})
    if not regions:
        ends = (stem[len(name) + 1 :] for stem in stems for name in variables if stem.startswith(f"{name}_"))
        regions = sorted({stem.rpartition("_")[2] for stem in stems}.intersection(ends) if variables else ())
        regions = regions or sorted({stem.rpartition("_")[2] for stem in stems})
    variables = variables or sorted({s.removesuffix(f"_{r}") for s in stems for r in regions if s.endswith(f"_{r}")})
    tall = settings.get("is_3d", [1] * len(variables))
    if not isinstance(tall, list) or len(tall) != len(variables):
        raise DataError(f"is_3d needs a 1 or a 0 for each of {listing(variables)}.")
    levels = _axis(settings, ("verticalmax",) if any(tall) else (), {level for _, level, _ in files})
    steps = _axis(settings, ("totaltimesteps", "totalhours"), {step for _, _, step in files})
    if runs * len(variables) * len(regions) * len(levels) * len(steps) > MOST_VALUES:
        raise DataError(f"These files span more than the limit of {MOST_VALUES:,} values.")
    outputs, lacking = {}, []
    for name, has_levels in zip(variables, tall, strict=True):
        for stem in (f"{name}_{region}" for region in regions):
            if stem not in stems and {"variables", "regions"} <= settings.keys():
                raise DataError(f"There is no file for {stem}. There are files for {listing(stems)}.")
        # Above the first level, the files of a surface variable hold whatever was in memory.
        coords: dict[str, Any] = {"region": regions, "level": levels if has_levels else [1], "step": steps}
        cells = [(f"{name}_{region}", level, step) for region, level, step in product(*coords.values())]
        lacking += ["{}_lev{}_{}.txt".format(*cell) for cell in cells if cell not in files]
        columns = [
            _values(texts, files[cell], rows, runs) if cell in files else np.full(runs, np.nan) for cell in cells
        ]
        values = np.stack(columns, axis=1).reshape(runs, *map(len, coords.values()))
        array = xr.DataArray(values, coords, ("member", *coords))
        outputs[name] = array if has_levels else array.isel(level=0, drop=True)
    if lacking:
        warn(f"Masked {counted(len(lacking), 'output')} with no file: {listing(lacking, 3)}.")
    return outputs


def _axis(settings: dict[str, Any], keys: tuple[str, ...], present: set[int]) -> list[int]:
    if (key := next((key for key in keys if key in settings), None)) is None:
        return sorted(present)
    last = check_count(f"With these files, {key}", settings[key], min(present), max(present))
    return sorted(number for number in present if number <= last)


def _values(texts: Texts, name: str, rows: int, runs: int) -> Floats:
    lines = _rows(texts[name](), name)
    cells = [cell for line in lines for cell in line]
    if len(cells) not in (rows, runs) or (len(lines) > 1 and len(cells) > len(lines)):
        raise DataError(
            f"{name} has {counted(len(cells), 'value')} in {counted(len(lines), 'line')}, and {DESIGN} has "
            f"{counted(rows, 'run')}, so they cannot be paired. It needs one value a run, with nan for one that failed."
        )
    return _numbers(cells[:runs], name, "values")

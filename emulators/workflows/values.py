"""The values of keys, in the several forms that users write them."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def as_text(value: Any) -> Any:
    """YAML reads a file or a scenario called 2050 as a number."""
    if isinstance(value, dict):
        return {str(key): as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_text(item) for item in value]
    return None if value is None else str(value)


def as_texts(value: Any) -> list[str]:
    """From null, one item or a list."""
    if value is None:
        return []
    return [str(item) for item in (value if isinstance(value, list) else [value])]


def as_source(value: Any) -> Any:
    """A file's name as text. Contents that are written out in its place keep their numbers."""
    return value if isinstance(value, dict) else as_text(value)


def paths(source: Any) -> Iterator[str]:
    """Every path of a source, which may hold lists and scenarios."""
    if isinstance(source, dict | list):
        for item in source.values() if isinstance(source, dict) else source:
            yield from paths(item)
    else:
        yield str(source)


def matching_paths(source: Any) -> list[str]:
    """From paths or patterns. One that matches nothing stays, for its reader to refuse."""
    found = []
    for given in paths(source):
        path = Path(given).expanduser()
        matches = [] if path.exists() else sorted(glob.glob(str(path)))  # noqa: PTH207
        found += matches or [str(path)]
    return found


def named_model(model: Any) -> tuple[str | None, dict[str, Any]]:
    """A model's name, and the settings that differ from null, which stands for the model's own default."""
    given = model if isinstance(model, dict) else {"name": model}
    settings = {key: value for key, value in given.items() if value is not None}
    return settings.pop("name", None), settings

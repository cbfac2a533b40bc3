"""The user's source files: digests that pass over comments, and the local modules that Python source imports."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import re
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from emulators.design.namelist_syntax import meaning
from emulators.design.placement import LARGEST_TEXT
from emulators.errors import DataError

_INSTALLED = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
_MODULE_ENDINGS = ("/__init__.py", ".py", *importlib.machinery.EXTENSION_SUFFIXES)
_HASH_COMMENTS = (".sh", ".bash", ".csh", ".ksh", ".r", ".jl", ".pl")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@cache
def is_local(file: str) -> bool:
    """Whether it is the user's own, and not part of Python or of an installed library."""
    path = Path(file).resolve()
    return not ({"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, _INSTALLED)))


def file_digest(path: Path, is_namelist: bool = False, text: str | None = None) -> str:
    """The same for two files that differ only in comments, where their language is known.

    Give the `text` if that has been read already.
    """
    if text is None:
        if path.stat().st_size > LARGEST_TEXT:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        text = path.read_bytes().decode("utf-8", "surrogateescape")
    shebang = text.partition("\n")[0] if text.startswith("#!") else ""
    if is_namelist:
        with suppress(DataError):
            text = repr(meaning(path.name, text))
    elif (path.suffix == ".py" or "python" in shebang) and (tree := _parsed(text.encode("utf-8", "surrogateescape"))):
        text = shebang + ast.unparse(tree)
    elif (path.suffix.lower() in _HASH_COMMENTS or re.search(r"sh\b", shebang)) and "<<" not in text:
        text = re.sub(r"(?m)^[ \t]*(#+( .*)?)?\r?\n", "", text)  # In a here-document such a line may be data.
    return hashlib.sha256(text.encode("utf-8", "surrogateescape")).hexdigest()


def local_modules(names: Iterable[str], folders: Sequence[Path] = ()) -> dict[str, Path]:
    """The files of these modules and of all that they import, if they are local. Nothing is imported.

    They are looked for in the `folders`, and then where this process would look.
    """
    found: dict[str, Path] = {}
    due = dict.fromkeys(names)
    tried = set()
    while due:
        name, _ = due.popitem()
        tried.add(name)
        more = [name.rpartition(".")[0]]
        if name and (path := _module_file(name, folders)):
            found[name] = path
            more += imports(path, name if path.stem == "__init__" else name.rpartition(".")[0])
        due |= dict.fromkeys(other for other in more if other not in tried)
    return dict(sorted(found.items()))


def imports(path: Path, package: str = "") -> list[str]:
    """Whatever a file's imports may mean as modules. There are none unless it is Python source."""
    tree = _parsed(path.read_bytes()) if path.stat().st_size <= LARGEST_TEXT else None
    return [name for node in (ast.walk(tree) if tree else ()) for name in imported_by(node, package)]


def imported_by(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return from_import(node.module or "", [alias.name for alias in node.names], node.level, package)
    return []


def from_import(module: str, names: Sequence[str], level: int, package: str) -> list[str]:
    """In `from module import names`, any of the names may be a module too."""
    try:
        module = importlib.util.resolve_name("." * level + module, package)
    except ImportError:
        return []
    return [module, *(f"{module}.{name}" for name in names)]


def definitions(path: Path, name: str) -> list[ast.AST]:
    """The statements that bind a global name, outside any function."""
    tree = _parsed(path.read_bytes())
    return [node for node in (_top_level(tree) if tree else ()) if name in _bound_by(node)]


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _SCOPES):
            yield child
            yield from _top_level(child)


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.withitem):
        return [part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
    return []


def _parsed(source: bytes) -> ast.Module | None:
    """Without its docstrings. None if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_SCOPES)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _module_file(name: str, folders: Sequence[Path]) -> Path | None:
    top, *rest = name.split(".")
    places = [folder / top for folder in folders]
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            places += map(Path, spec.submodule_search_locations or ())
            places += [Path(spec.origin).with_name(top)] if spec.has_location and spec.origin else []
    files = (Path(f"{place.joinpath(*rest)}{ending}") for place in places for ending in _MODULE_ENDINGS)
    found = next(filter(Path.is_file, files), None)
    return found if found and is_local(str(found)) else None

"""The rules of the tree that the import layers do not check."""

import ast
import re
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions

from helpers.common import ROOT

SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in (ROOT / "emulators").rglob("*.py")}
PACKAGES = {path.parent.relative_to(ROOT) for path in SOURCES}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


def imported(tree):
    """The top-level names of the modules that it imports."""
    nodes = list(ast.walk(tree))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def test_each_class_name_means_one_thing():
    names = Counter(node.name for tree in SOURCES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_library_that_is_imported_is_declared():
    def normal(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    extras = [group for name, group in PROJECT["project"]["optional-dependencies"].items() if name != "dev"]
    declared = {normal(line) for group in (PROJECT["project"]["dependencies"], *extras) for line in group}
    libraries = set().union(*map(imported, SOURCES.values())) - sys.stdlib_module_names - {"emulators"}
    providers = packages_distributions()
    assert [name for name in libraries if declared.isdisjoint(map(normal, providers.get(name, [name])))] == []


def test_the_wheel_holds_every_package():
    assert {".".join(folder.parts) for folder in PACKAGES} <= set(PROJECT["tool"]["setuptools"]["packages"])


def test_tests_mirror_the_package_and_share_only_helpers():
    tests = list((ROOT / "tests").rglob("test_*.py"))
    folders = {"emulators" / path.parent.relative_to(ROOT / "tests") for path in tests}
    assert {package for package in PACKAGES if len(package.parts) <= 2} <= folders <= PACKAGES
    names = {path.stem for path in tests} | {"conftest"}
    assert [path.name for path in tests if imported(ast.parse(path.read_text("utf-8"))) & names] == []

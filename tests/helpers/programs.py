"""Building and running programs in other languages."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

JNA = Path(os.environ.get("JNA_JAR", "/usr/share/java/jna.jar"))


def run(*command, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def need(*tools):
    """Commands, or the paths of files."""
    if missing := [
        str(tool) for tool in tools if not (tool.exists() if isinstance(tool, Path) else shutil.which(tool))
    ]:
        pytest.skip(f"needs {', '.join(missing)}")


def cmake(source, build, *options):
    run("cmake", "-S", source, "-B", build, *options, FC="gfortran")
    run("cmake", "--build", build)


def java(sources, library_folder, classes, *arguments):
    """Compile the sources for Java 11 with every warning as an error, and run the last."""
    need("javac", "java", JNA)
    run("javac", "--release", "11", "-Xlint:all,-path,-options", "-Werror", "-cp", JNA, "-d", classes, *sources)
    options = ["-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8", f"-Djna.library.path={library_folder}"]
    return run("java", *options, "-cp", f"{JNA}{os.pathsep}{classes}", sources[-1].stem, *arguments)

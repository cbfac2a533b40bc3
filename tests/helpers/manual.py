"""What a page of the manual shows, for tests to run. A page is a path from the project's root."""

import re
import shlex

from helpers.common import ROOT


def blocks(page, language=r"\w*"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def commands(page):
    """The words after `emulators` in each command."""
    lines = (line for block in blocks(page) for line in block.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("emulators ")]

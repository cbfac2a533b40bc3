"""The same as `emulators train`, with the configs in this folder."""

import sys
from pathlib import Path

from emulators.workflows.launch import launch

if __name__ == "__main__":
    launch("train", sys.argv[1:], Path(__file__).parent / "conf")

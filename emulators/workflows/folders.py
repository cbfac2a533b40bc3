"""Keeping the results of different commands apart. Each writes a `report.html`, and some share other names."""

from pathlib import Path

from emulators.errors import EmulatorError

MARKS = {
    "evaluate": "scores.csv",
    "importance": "importance.nc",
    "screen": "screening.csv",
    "optimise": "optimisation.nc",
    "calibrate": "posterior.nc",
    "project": "prior_sets.csv",
    "constrain": "constraint.nc",
}
"""A file that each command always writes, and no other does."""


def refuse_others_results(command: str, out: Path) -> None:
    """One command's report would be left beside the other's tables."""
    own = "evaluate" if command == "train" else command
    if own not in MARKS:
        return
    for other, mark in MARKS.items():
        if other != own and (out / mark).is_file():
            raise EmulatorError(
                f"{out} holds the results of {other} ({mark}), and those of {command} would mix with them. "
                f"Give out= another folder, such as out={out / command}."
            )

"""`emulators rank`: rank the parameters straight from one-at-a-time runs."""

from dataclasses import dataclass
from pathlib import Path

from emulators.core.files import publishing
from emulators.data.reading import read
from emulators.errors import EmulatorError
from emulators.sensitivity.one_at_a_time_runs import rank_one_at_a_time
from emulators.workflows.config import with_keys
from emulators.workflows.keys import WeightedRunsKeys
from emulators.workflows.printing import table
from emulators.workflows.saving import write_csv


@dataclass
class RankKeys:
    data: WeightedRunsKeys
    out: Path


def run(keys: RankKeys) -> None:
    if not keys.data.path:
        raise EmulatorError("Give the one-at-a-time runs as data.path=FILE.")
    if keys.out.suffix.lower() != ".csv":
        raise EmulatorError(f"out is the table to write, as in out=ranking.csv; not {keys.out}.")
    data = with_keys(read, keys.data)(keys.data.path)
    print(f"Read {data.summary().splitlines()[0]}")
    ranking = rank_one_at_a_time(data)
    with publishing(keys.out.parent, [keys.out.name]) as scratch:
        write_csv(ranking.to_dataframe(["output", "input"]).reset_index(), scratch / keys.out.name)
    leading = ranking[["score", "runs"]].to_dataframe().reset_index()
    print(table("Mean effect, as a share of each output's largest", leading.to_dict("list")))
    print(f"\nEach output's effects: {keys.out}")

"""An emulator with state in the commands: the scores of its rollouts, and the rolled-out outputs that are analysed."""

import re
from collections.abc import Iterable
from dataclasses import replace

from emulators.data.ensemble import Ensemble
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, listing
from emulators.training.rolled_out import rolled_out
from emulators.validation.rollout_scores import rollout_scores
from emulators.workflows.config import given, require_published, with_keys
from emulators.workflows.keys import GRID_KEYS, RolloutKeys
from emulators.workflows.printing import rollout_table

ROLLOUTS = ("test_rollout", "rollout")
"""The scores by lead time among an emulator's validation results, the strictest first."""


def record_test_rollouts(emulator: Emulator, test: Ensemble) -> None:
    if emulator.state:
        emulator.validation["test_rollout"] = rollout_scores(emulator, test)


def show_rollouts(emulator: Emulator) -> None:
    print(rollout_table(next(emulator.validation[name] for name in ROLLOUTS if name in emulator.validation)))


def refuse_rollout_keys(keys: RolloutKeys, reason: str) -> None:
    if stated := given(vars(keys), keys):
        raise EmulatorError(f"rollout.{next(iter(stated))} {reason}.")


def with_forcing(keys: RolloutKeys, data: object) -> RolloutKeys:
    """With no path of its own, the forcing is what `data` names."""
    return keys if keys.path else replace(keys, **given(("path", *GRID_KEYS), data, keys))


def analysed(emulator: Emulator, keys: RolloutKeys, observed: Iterable[str] = ()) -> Emulator:
    """The emulator itself; or if it has state, that of its rollout, which by default has the `observed` outputs."""
    if not emulator.state:
        refuse_rollout_keys(keys, "is for an emulator with state, and this one has none")
        return emulator
    if not keys.path:
        raise EmulatorError("An emulator with state is analysed by its rollouts. Give their forcing as rollout.path.")
    require_published(keys.path)
    named = [found for name in observed if (found := re.fullmatch(r"(.+)_(-?\d+)", name))]
    named = [found for found in named if found[1] in emulator.outputs]
    keys = replace(
        keys,
        outputs=keys.outputs or list(dict.fromkeys(found[1] for found in named)) or None,
        years=keys.years if keys.years is not None else [int(found[2]) for found in named] or None,
    )
    try:
        return with_keys(rolled_out, keys)(emulator, keys.path, **given(GRID_KEYS, keys))
    except DataError as error:
        raise DataError(re.sub(r"`(cell|scenario|years|initial)`", r"rollout.\1", str(error))) from error


def describe_rollout(keys: RolloutKeys, whole: Emulator) -> str:
    """What the analyses are of, for the report."""
    chosen = (f"{name} {value}" for name, value in given(("cell", "scenario"), keys).items())
    forcing = " in ".join(chosen) or "the one cell"
    return (
        f"The analyses are of a rollout with the forcing of {forcing}. They vary {listing(whole.inputs)}, "
        f"and predict {listing(whole.outputs)}."
    )

"""Where a study stands, as a result for the terminal and the report."""

import numpy as np
import xarray as xr

from emulators.errors import counted, listing
from emulators.waves.checking import CHECKS
from emulators.waves.ledger import Ledger
from emulators.waves.matching import has_failed
from emulators.waves.settings import Settings

WORTH_REMOVING = 0.2
"""Another wave is worth its runs if a perfect emulator would rule out this share of what is left."""
PROGRESS = 0.05
"""A wave that cuts both the volume and every emulator's error by less than this share has stalled."""


def status(ledger: Ledger, verdicts: list[xr.Dataset], settings: Settings) -> xr.Dataset:
    def count(flags: np.ndarray, rows: np.ndarray | slice = slice(None)) -> tuple[str, np.ndarray]:
        return "wave", np.bincount(ledger.wave[rows][flags], minlength=ledger.waves)

    awaited = ledger.waves - len(verdicts)

    def of_matched(name: str) -> tuple[str, np.ndarray]:
        return "wave", np.array([float(one.get(name, np.nan)) for one in verdicts] + [np.nan] * awaited)

    result = xr.Dataset(
        {
            "runs": count(np.ones(len(ledger), dtype=bool)),
            "recorded": count(ledger.recorded),
            "failed": count(has_failed(ledger[ledger.recorded], settings), ledger.recorded),
            "matched": ("wave", np.arange(ledger.waves) < len(verdicts)),
            **{name: of_matched(name) for name in ("nroy_fraction", "nroy_fraction_error", "removable", "truth_kept")},
            "waiting": ("waiting_run", ledger.members[~ledger.recorded].astype(str)),
        },
        {"wave": np.arange(ledger.waves)},
        {"section": "waves", **settings.rule.attrs, "next": _next_step(ledger, verdicts)},
    )
    if not verdicts:
        return result
    last = verdicts[-1]
    meets, lost = last["meets"].to_numpy(), (last["meets"] & ~last["nroy"]).to_numpy()
    checks = xr.concat([one[[name for name in CHECKS if name in one]] for one in verdicts], "matched_wave").drop_attrs()
    helps, advice = outlook(verdicts)
    result = result.assign(
        {
            **checks.assign_coords(matched_wave=np.arange(len(verdicts))).data_vars,
            "points": last["points"],
            "meeting": count(meets, ledger.positions(last["member"].to_numpy())),
            "wrongly_ruled_out": ("lost_run", last["member"].to_numpy()[lost].astype(str)),
            "another_wave_helps": helps,
        }
    )
    return result.assign_attrs(advice=advice)


def outlook(verdicts: list[xr.Dataset]) -> tuple[bool, str]:
    """Whether another wave will help, and why."""
    last = verdicts[-1]
    if not last.sizes["point"]:
        return False, f"Another wave will not help. {last.attrs['empty']}"
    removable = float(last["removable"])
    held = last["observation"].to_numpy()[last["held_back"].to_numpy() != ""]
    if removable < WORTH_REMOVING and not len(held):
        return False, (
            f"Another wave will not help much: even a perfect emulator would rule out only about "
            f"{100 * removable:.0f} % of what is left. Only tighter or further observations can narrow it."
        )
    if len(verdicts) > 1 and _stalled(verdicts[-2], last):
        return False, (
            "Another wave like the last will not help: it ruled out almost nothing, and no emulator got better. "
            "Its runs may have failed. Or the simulator is noisy, or needs another model, a transform or far more runs."
        )
    if len(held):
        return True, f"Another wave may help: with more runs, {listing(held)} may pass the check."
    return (
        True,
        f"Another wave should help: better emulators could rule out about {100 * removable:.0f} % of what is left.",
    )


def _stalled(before: xr.Dataset, after: xr.Dataset) -> bool:
    same_volume = after["nroy_fraction"] > (1 - PROGRESS) * before["nroy_fraction"]
    return bool(same_volume and (after["rmse"] >= (1 - PROGRESS) * before["rmse"]).all())


def unused(ledger: Ledger, verdicts: list[xr.Dataset]) -> int:
    """How many recorded runs the last verdict has not seen."""
    return int(ledger.recorded.sum()) - (verdicts[-1].sizes["member"] if verdicts else 0)


def _next_step(ledger: Ledger, verdicts: list[xr.Dataset]) -> str:
    if not ledger.waves:
        return "Next, propose a first wave, or import runs that you have."
    wave = len(verdicts)
    if wave == ledger.waves:
        if late := unused(ledger, verdicts):
            return f"Next, match again, to use {counted(late, 'later result')}."
        if not verdicts[-1].sizes["point"]:
            return "Next, mend the observations, give them to start with replace=true, and match again."
        return "Next, propose another wave." if outlook(verdicts)[0] else "Next, write the report."
    waiting = int((~ledger.recorded[ledger.wave == wave]).sum())
    if waiting == (ledger.wave == wave).sum():
        return f"Next, run wave {wave} and record its results."
    return f"Next, match wave {wave}" + (f", or first record {counted(waiting, 'more run')}." if waiting else ".")

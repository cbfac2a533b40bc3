"""One wave's match: fit, check, rule out, and measure what is left."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import xarray as xr

from emulators.data.checks import check_runs
from emulators.data.ensemble import Ensemble, Finding
from emulators.data.reading import read
from emulators.emulator import Emulator
from emulators.errors import DataError
from emulators.matching.region import Cut, Region, cut_by
from emulators.matching.waves import sample_region
from emulators.models import MODELS
from emulators.training import fit
from emulators.validation.methods import k_fold
from emulators.waves.checking import FEWEST_RUNS, check_outputs, share_removable
from emulators.waves.ledger import Ledger
from emulators.waves.settings import Settings

POINTS = 5000
FOLDS = 5


def has_failed(runs: Ledger, settings: Settings) -> np.ndarray:
    """Which recorded runs gave no output, blew up, or collapsed."""
    if not len(runs):
        return np.zeros(0, dtype=bool)
    # Numbers stand in for the inputs, so that a repeated run is not taken for a failure.
    numbers = np.arange(len(runs), dtype=float)[:, None]
    sound, y, _ = check_runs(list(map(str, numbers)), ["number"], settings.outputs, numbers, runs.y, False)
    return ~sound | settings.has_collapsed(np.hstack([runs.x, y]))


def cut_of(emulator: Emulator, checks: xr.Dataset, settings: Settings, every: bool = False) -> Cut | None:
    """The cut made by the outputs that passed their check, or by `every` one, with their sds widened."""
    passed = checks["observation"].to_numpy()[checks["held_back"].to_numpy() == ""].tolist()
    cut = cut_by(emulator, settings.observations, emulator.outputs if every else passed, settings.cutoff, settings.nth)
    if cut is None:
        return None
    widening = checks["widening"].sel(observation=cut.criterion.observations.names).to_numpy()
    return Cut(emulator, replace(cut.criterion, inflation=emulator.tensor(widening**2)))


def match_wave(runs: Ledger, settings: Settings, before: Region) -> tuple[Emulator, xr.Dataset]:
    """From all the `runs` recorded so far, and the region that the earlier waves left."""
    failed = has_failed(runs, settings)
    if (sound := int((~failed).sum())) < FEWEST_RUNS:
        raise DataError(f"A match needs at least {FEWEST_RUNS} sound runs, and there are {sound}. Record more.")
    data = _ensemble(runs, settings)
    emulator = fit(data, settings.model, settings.seed, transforms=settings.transforms, device=before.device)
    # Leave-one-out scores use hyperparameters from all the runs, which flatters them when runs are few.
    closed_form = MODELS[settings.model].closed_form
    held_out = k_fold(emulator, FOLDS, seed=settings.seed) if closed_form else emulator.validation["held_back"]
    x = emulator.tensor(runs.x)
    inside = before.contains(x).cpu().numpy()
    checks = check_outputs(held_out, inside[runs.positions(held_out["member"].to_numpy())], settings.observations)
    region = replace(before, cuts=[*before.cuts, *filter(None, [cut_of(emulator, checks, settings)])])
    result = sample_region(region, POINTS, settings.seed)

    whole = cut_of(emulator, checks, settings, every=True)
    meets, removable = np.zeros(len(runs), dtype=bool), np.nan
    if whole:
        meets = ~failed & _meets(whole, runs.y, settings.outputs)
        if result.sizes["point"]:
            removable = share_removable(whole, emulator.tensor(result["points"].to_numpy()), settings.seed)
    verdicts = {"failed": failed, "meets": meets, "nroy": region.contains(x).cpu().numpy()}
    result = result.merge(checks, combine_attrs="override").assign(removable=removable)
    result = result.assign({name: ("member", values) for name, values in verdicts.items()})
    return emulator, result.assign_coords(member=runs.members.astype(str))


def _ensemble(runs: Ledger, settings: Settings) -> Ensemble:
    frame = runs.to_frame(settings)
    collapsed = settings.has_collapsed(frame[settings.columns].to_numpy())
    data = read(frame[~collapsed], None, settings.outputs, settings.space, key="member", units=settings.units)
    found = [Finding(member, "collapsed", settings.collapsed or "", True) for member in runs.members[collapsed]]
    return replace(data, findings=[*data.findings, *found])


def _meets(cut: Cut, y: np.ndarray, outputs: Sequence[str]) -> np.ndarray:
    """Whether each run's own outputs pass."""
    true = cut.emulator.tensor(y[:, [outputs.index(name) for name in cut.criterion.observations.names]])
    each = cut.criterion.each(true, torch.zeros_like(true))
    return (cut.criterion.combined(each) <= cut.criterion.cutoff).cpu().numpy()

"""One wave's match: fit, check, rule out, and measure what is left."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import xarray as xr

from emulators.data.checks import FAILED, check_runs
from emulators.data.ensemble import Ensemble, Finding, describe
from emulators.data.reading import read
from emulators.emulator import Emulator
from emulators.errors import DataError, warn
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
    """Which recorded runs gave no output, blew up, or collapsed.

    Later waves crowd together, and would make the spread of earlier ones look like blow-ups. So a run is judged
    among its own wave and those before it, and is sound if earlier sound runs span its values.
    """
    failed = np.zeros(len(runs), dtype=bool)
    for wave in np.unique(runs.wave):
        rows, earlier = np.flatnonzero(runs.wave <= wave), runs.y[(runs.wave < wave) & ~failed]
        # Numbers stand in for the inputs, so that a repeated run is not taken for a failure.
        numbers = rows[:, None].astype(float)
        sound, y, _ = check_runs(list(map(str, rows)), ["number"], settings.outputs, numbers, runs.y[rows], False)
        low, high = (extreme.reduce(earlier, initial=np.nan) for extreme in (np.fmin, np.fmax))
        sound |= (((low <= y) & (y <= high)) | np.isnan(y)).all(axis=1) & ~np.isnan(y).all(axis=1)
        own = runs.wave[rows] == wave
        failed[rows[own]] = (~sound | settings.has_collapsed(np.hstack([runs.x[rows], y])))[own]
    return failed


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
    data = _ensemble(runs, settings, failed)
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


def _ensemble(runs: Ledger, settings: Settings, failed: np.ndarray) -> Ensemble:
    frame = runs.to_frame(settings)
    collapsed = settings.has_collapsed(frame[settings.columns].to_numpy())
    data = read(
        frame[~failed], None, settings.outputs, settings.space, key="member", units=settings.units, keep_extremes=True
    )
    reasons = np.select([collapsed, np.isnan(runs.y).all(axis=1)], ["collapsed", FAILED], "blown up")
    found = [
        Finding(runs.members[i], str(reasons[i]), settings.collapsed or "" if collapsed[i] else "", True)
        for i in np.flatnonzero(failed)
    ]
    if lost := [one for one in found if one.reason != "collapsed"]:
        warn("\n".join(describe(lost)))
    return replace(data, findings=[*data.findings, *found])


def _meets(cut: Cut, y: np.ndarray, outputs: Sequence[str]) -> np.ndarray:
    """Whether each run's own outputs pass."""
    true = cut.emulator.tensor(y[:, [outputs.index(name) for name in cut.criterion.observations.names]])
    each = cut.criterion.each(true, torch.zeros_like(true))
    return (cut.criterion.combined(each) <= cut.criterion.cutoff).cpu().numpy()

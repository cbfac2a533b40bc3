"""One wave's match: fit, check, rule out, and measure what is left."""

from dataclasses import replace

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.data.checks import FAILED, check_with_fields
from emulators.data.ensemble import BLOWN_UP, COLLAPSED, CRASHED, SOUND, Ensemble, Finding, OtherRuns, describe
from emulators.data.reading import checked_ensemble
from emulators.emulator import Emulator
from emulators.errors import DataError, counted, warn
from emulators.matching.confidence import Score
from emulators.matching.region import Region, risk_share
from emulators.matching.rule import Rule
from emulators.matching.safety import meets
from emulators.matching.waves import sample_region
from emulators.models import MODELS
from emulators.training import fit
from emulators.validation.methods import k_fold
from emulators.waves.checking import FEWEST_RUNS, check_outputs, share_removable
from emulators.waves.ledger import Ledger
from emulators.waves.settings import Settings

POINTS = 5000
FOLDS = 5


def statuses(runs: Ledger, settings: Settings) -> tuple[np.ndarray, list[str]]:
    """Each recorded run's status, and the outputs that blew up.

    Later waves crowd together, and would make the spread of earlier ones look like blow-ups. So a run is judged
    among its own wave and those before it, and is sound if earlier sound runs span its values.
    """
    status, extreme = np.full(len(runs), SOUND, dtype=object), list[str]()
    collapsed = settings.has_collapsed(np.hstack([runs.x, runs.y]))
    names, fields = (settings.space.names, settings.outputs), settings.layout.fields
    for wave in np.unique(runs.wave):
        rows, earlier = np.flatnonzero(runs.wave <= wave), runs.y[(runs.wave < wave) & (status == SOUND)]
        y, own = runs.y[rows], runs.wave[rows] == wave
        checked = check_with_fields(list(map(str, rows)), *names, runs.x[rows], y, False, fields, collapsed[rows])
        low, high = (end.reduce(earlier, initial=np.nan) for end in (np.fmin, np.fmax))
        spanned = (((low <= y) & (y <= high)) | np.isnan(y)).all(axis=1) & (checked.status == BLOWN_UP)
        # A repeat of another run has no status of its own.
        status[rows[own]] = np.where(spanned | (checked.status == ""), SOUND, checked.status)[own]
        extreme += checked.extreme if (status[rows[own]] == BLOWN_UP).any() else []
    return status, sorted(set(extreme))


def has_failed(runs: Ledger, settings: Settings) -> np.ndarray:
    """Which recorded runs gave no output, blew up, or collapsed."""
    return statuses(runs, settings)[0] != SOUND


def after_wave(before: Region, wave: int, emulator: Emulator, verdict: xr.Dataset, settings: Settings) -> Region:
    """What is left by the outputs that passed their check. `verdict` has the checks, and any stored calibration."""
    passed = verdict["observation"].to_numpy()[verdict["held_back"].to_numpy() == ""].tolist()
    region = before.cut_by(emulator, settings.observations.select(passed), settings.rule, risk_share(wave))
    if region is before:
        return before
    cut = region.cuts[-1]
    if settings.widened:
        widening = verdict["widening"].sel(observation=cut.observations.names).to_numpy()
        cut = replace(cut, criterion=replace(cut.criterion, inflation=emulator.tensor(widening**2)))
    if "own_cutoff" in verdict:
        parts = {key: torch.tensor(verdict[key].to_numpy()) for key in ("whitening", "gains") if key in verdict}
        score = Score(float(verdict["own_cutoff"]), kept=float(verdict["own_kept"]), **parts)  # type: ignore[arg-type]
        cut = replace(cut, recorded=score)
    return replace(region, cuts=[*before.cuts, cut])


def match_wave(wave: int, runs: Ledger, settings: Settings, before: Region) -> tuple[Emulator, xr.Dataset]:
    """From all the `runs` recorded so far, and the region that the earlier waves left."""
    status, extreme = statuses(runs, settings)
    if (sound := int((status == SOUND).sum())) < FEWEST_RUNS:
        raise DataError(f"A match needs at least {FEWEST_RUNS} sound runs, and there are {sound}. Record more.")
    data = _ensemble(runs, settings, status, extreme)
    emulator = fit(data, settings.model, settings.seed, transforms=settings.transforms, device=before.device)
    if settings.widened and MODELS[settings.model].closed_form:  # Leave-one-out scores would flatter it.
        k_fold(emulator, FOLDS, seed=settings.seed)
    held_out, x = emulator.strictest_validation(), emulator.tensor(runs.x)
    assert held_out is not None
    inside = before.contains(x).cpu().numpy()[runs.positions(held_out["member"].to_numpy())]
    strict = settings.widened or settings.confidence is not None
    checks = check_outputs(held_out, inside, settings.observations, settings.widened, strict)
    region = after_wave(before, wave, emulator, checks, settings)
    result = sample_region(region, POINTS, settings.seed).merge(checks, combine_attrs="override")
    for term in region.cuts[-1].criterion.fields if region is not before else ():
        if term.unemulated:
            warn(f"Most runs lack {counted(term.unemulated, 'observed cell')} of {term.name}, which go unused.")
    if region is not before and settings.confidence:
        score = region.cuts[-1].score.to(torch.device("cpu"))
        result = result.assign(own_cutoff=score.cutoff, own_kept=score.kept)
        if score.whitening is not None and score.gains is not None:
            result["whitening"] = (("term", "whitened"), score.whitening.numpy())
            result["gains"] = ("term", score.gains.numpy())

    fitted = checks["held_back"].where(~checks["observation"].isin(emulator.outputs), "")
    whole = (
        region
        if fitted.equals(checks["held_back"])
        else after_wave(before, wave, emulator, checks.assign(held_back=fitted), settings)
    )
    meeting, removable = np.zeros(len(runs), dtype=bool), np.nan
    if whole is not before:
        meeting = (status == SOUND) & _meeting(whole.cuts[-1], x, _on_cells(runs.y, settings, data))
        if result.sizes["point"]:
            removable = share_removable(whole.cuts[-1], emulator.tensor(result["points"].to_numpy()), settings.seed)
    verdicts = {"failed": status != SOUND, "meets": meeting, "nroy": region.contains(x).cpu().numpy()}
    result = result.assign({name: ("member", values) for name, values in verdicts.items()})
    result = result.assign(removable=removable, truth_kept=region.truth_kept)
    return emulator, result.assign_coords(member=runs.members.astype(str))


def _ensemble(runs: Ledger, settings: Settings, status: np.ndarray, extreme: list[str]) -> Ensemble:
    sound, bad = runs[status == SOUND], status != SOUND
    columns = settings.space.names, settings.outputs, sound.x, sound.y
    data = checked_ensemble(
        sound.members, *columns, settings.units, settings.space, True, "the study", fields=settings.layout.fields
    )
    if not bad.any():
        return data
    found = [
        Finding(
            member, FAILED if kind == CRASHED else kind, settings.collapsed or "" if kind == COLLAPSED else "", True
        )
        for member, kind in zip(runs.members[bad], status[bad], strict=True)
    ]
    if lost := [one for one in found if one.reason != COLLAPSED]:
        warn("\n".join(describe(lost)))
    others = OtherRuns(
        runs.members[bad].tolist(), runs.x[bad], _on_cells(runs.y[bad], settings, data), status[bad], extreme
    )
    return replace(data, findings=[*data.findings, *found], others=others)


def _on_cells(y: np.ndarray, settings: Settings, data: Ensemble) -> np.ndarray:
    """Recorded values, without the cells that `data` masks."""
    parts = ((y[:, part], data.fields.get(name)) for name, part in settings.layout.slices.items())
    return np.hstack([values if field is None else values[:, field.cells] for values, field in parts])


@torch.no_grad()
def _meeting(rule: Rule, x: Tensor, y: np.ndarray) -> np.ndarray:
    """Whether each run's own outputs pass."""
    return meets(rule, rule.terms.of_runs(y), rule.terms.at(x)[1]).cpu().numpy()

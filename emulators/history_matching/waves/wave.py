"""One wave: fit, check each output's emulator, rule out, and report where the study stands."""

from dataclasses import replace

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.data.checks import FAILED, check_with_fields
from emulators.data.ensemble import BLOWN_UP, COLLAPSED, CRASHED, SOUND, Ensemble, Finding, OtherRuns, describe
from emulators.data.observations import Observations
from emulators.data.reading import Unchecked
from emulators.emulator import Emulator
from emulators.errors import DataError, counted, listing, warn
from emulators.history_matching.candidates import prior_points
from emulators.history_matching.conformal_cutoffs import Score
from emulators.history_matching.match import meets
from emulators.history_matching.nroy_sampling import sample_region
from emulators.history_matching.rule import Region, Rule, risk_share
from emulators.history_matching.waves.ledger import Ledger
from emulators.history_matching.waves.settings import Settings
from emulators.models import MODELS
from emulators.training.fit import fit
from emulators.validation.cross_validation import k_fold
from emulators.validation.error_model import VALUES, standardised

POINTS = 5000
FOLDS = 5
FEWEST_RUNS = 10
MOST_MISSED = 0.05
"""Pukelsheim's three-sigma rule, on which the cutoff rests, allows this chance of ruling out the truth."""
AIM = 0.005
"""An emulator's sd is widened until its chance is this low. The losses of all outputs and waves add up."""
WIDENINGS = np.geomspace(1, 10, 60)
LEAST_R2 = 0.2
CHECKS = ("tested_runs", "r2", "rmse", "held_back", "missed", "widening")
WORTH_REMOVING = 0.2
"""Another wave is worth its runs if a perfect emulator would rule out this share of what is left."""
PROGRESS = 0.05
"""A wave that cuts both the volume and every emulator's error by less than this share has stalled."""


def match_wave(wave: int, runs: Ledger, settings: Settings, before: Region) -> tuple[Emulator, xr.Dataset]:
    """A wave's emulator and verdict, from all the `runs` recorded so far and the region that earlier waves left."""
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

    # Real runs are judged on every output that was fitted, even one that is held back.
    whole, fitted = region, checks["held_back"].where(~checks["observation"].isin(emulator.outputs), "")
    if not fitted.equals(checks["held_back"]):
        whole = after_wave(before, wave, emulator, checks.assign(held_back=fitted), settings)
    meeting, removable = np.zeros(len(runs), dtype=bool), np.nan
    if whole is not before:
        rule = whole.cuts[-1]
        with torch.no_grad():
            true = rule.terms.of_runs(_on_cells(runs.y, settings, data))
            meeting = (status == SOUND) & meets(rule, true, rule.terms.at(x)[1]).cpu().numpy()
        if result.sizes["point"]:
            removable = _share_removable(rule, emulator.tensor(result["points"].to_numpy()), settings.seed)
    verdicts = {"failed": status != SOUND, "meets": meeting, "nroy": region.contains(x).cpu().numpy()}
    result = result.assign({name: ("member", values) for name, values in verdicts.items()})
    result = result.assign(removable=removable, truth_kept=region.truth_kept)
    return emulator, result.assign_coords(member=runs.members.astype(str))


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


def check_outputs(
    held_out: xr.Dataset, inside: np.ndarray, observations: Observations, widened: bool, strict: bool = True
) -> xr.Dataset:
    """Test each observed output on held-out runs. Those `inside` the region so far count most, as it is used there.

    `held_back` is the reason that an output must not rule anything out, or is empty. Unless `strict`, the one
    reason is that it could not be fitted. A `widened` study also gets `widening`, a factor for the emulator's sd.
    """
    rows = []
    for name, variance in zip(observations.names, observations.variance, strict=True):
        if name not in held_out["output"]:
            rows.append((0, np.nan, np.nan, "it could not be fitted", np.nan, 1.0))
            continue
        own = held_out.sel(output=name)
        error, sd = (own["predicted"] - own["true"]).to_numpy(), own["sd"].to_numpy()
        scored = np.isfinite(error + sd)
        used = scored & inside if (scored & inside).sum() >= 2 * FEWEST_RUNS else scored
        if used.sum() < FEWEST_RUNS:
            reason = f"fewer than {FEWEST_RUNS} held-out runs can test it"
            rows.append((used.sum(), np.nan, np.nan, reason * strict, np.nan, 1.0))
            continue
        missed, widening = _widening(error[used], sd[used], variance) if widened and not own["constant"] else (0, 1)
        r2, reason = float(own["r2"]), ""
        if missed > MOST_MISSED:
            reason = f"it is too sure of itself, and would rule out the truth {100 * missed:.1f} % of the time"
        elif r2 < LEAST_R2:
            reason = f"it explains little of the runs' variation, with R² of {r2:.2f}"
        rows.append((used.sum(), r2, np.sqrt(np.mean(error[used] ** 2)), reason * strict, missed, widening))
    columns = zip(CHECKS if widened else CHECKS[:-2], zip(*rows, strict=True), strict=False)
    return xr.Dataset(
        {key: ("observation", np.array(values)) for key, values in columns}, {"observation": observations.names}
    )


def _widening(error: np.ndarray, sd: np.ndarray, variance: float) -> tuple[float, float]:
    """The rule of a study of format 1: an output's chance of losing the truth, and the factor that makes it `AIM`."""
    chances = np.array([chance_of_ruling_out(error, (factor * sd) ** 2, variance) for factor in WIDENINGS])
    return chances[0], WIDENINGS[min((chances > AIM).sum(), len(WIDENINGS) - 1)]


def chance_of_ruling_out(error: np.ndarray, emulator_variance: np.ndarray, observed_variance: float) -> float:
    """Were one of these runs the truth, and observed with error, the chance that its implausibility would pass 3."""
    reach = 3 * np.sqrt(emulator_variance + observed_variance)
    if not observed_variance:
        return float(np.mean(np.abs(error) > reach))
    tails = torch.tensor(np.stack([error - reach, -error - reach]) / np.sqrt(observed_variance))
    return float(torch.special.ndtr(tails).sum(dim=0).mean())


@torch.no_grad()
def _share_removable(rule: Rule, points: Tensor, seed: int) -> float:
    """The share of NROY `points` that a perfect emulator is expected to rule out. No number of runs can do more."""
    terms, twins = rule.terms, rule.twins
    mean, variance = (moment.cpu() for moment in terms.at(points[: max(100, VALUES // len(terms))]))
    observed, value = terms.variance.cpu(), terms.value.cpu()
    runs = torch.randint(len(twins.errors), (len(mean),), generator=torch.Generator().manual_seed(seed))
    simulated = mean + twins.errors.error[runs] * (variance + observed).sqrt()
    perfect = rule.score_of(None, twins.without_emulator(observed))
    return float((perfect(standardised(value - simulated, observed)) > perfect.cutoff).double().mean())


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


def _ensemble(runs: Ledger, settings: Settings, status: np.ndarray, extreme: list[str]) -> Ensemble:
    sound, bad = runs[status == SOUND], status != SOUND
    columns = settings.space.names, settings.outputs, sound.x, sound.y
    unchecked = Unchecked("the study", sound.members, *columns, settings.units, settings.layout.fields)
    data = unchecked.checked(settings.space, keep_extremes=True)
    if not bad.any():
        return data
    reasons = {CRASHED: (FAILED, ""), COLLAPSED: (COLLAPSED, settings.collapsed or ""), BLOWN_UP: (BLOWN_UP, "")}
    found = [Finding(member, *reasons[kind], True) for member, kind in zip(runs.members[bad], status[bad], strict=True)]
    if lost := [finding for finding in found if finding.reason != COLLAPSED]:
        warn("\n".join(describe(lost)))
    others = OtherRuns(
        runs.members[bad].tolist(), runs.x[bad], _on_cells(runs.y[bad], settings, data), status[bad], extreme
    )
    return replace(data, findings=[*data.findings, *found], others=others)


def _on_cells(y: np.ndarray, settings: Settings, data: Ensemble) -> np.ndarray:
    """Recorded values, without the cells that `data` masks."""
    parts = ((y[:, part], data.fields.get(name)) for name, part in settings.layout.slices.items())
    return np.hstack([values if field is None else values[:, field.cells] for values, field in parts])


def status(ledger: Ledger, verdicts: list[xr.Dataset], settings: Settings) -> xr.Dataset:
    """The result of `Study.status`."""

    def count(flags: np.ndarray, rows: np.ndarray | slice = slice(None)) -> tuple[str, np.ndarray]:
        return "wave", np.bincount(ledger.wave[rows][flags], minlength=ledger.waves)

    awaited = ledger.waves - len(verdicts)

    def of_matched(name: str) -> tuple[str, np.ndarray]:
        return "wave", np.array([float(verdict.get(name, np.nan)) for verdict in verdicts] + [np.nan] * awaited)

    result = xr.Dataset(
        {
            "runs": count(np.ones(len(ledger), dtype=bool)),
            "recorded": count(ledger.recorded),
            "failed": count(statuses(ledger[ledger.recorded], settings)[0] != SOUND, ledger.recorded),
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
    meeting, lost = last["meets"].to_numpy(), (last["meets"] & ~last["nroy"]).to_numpy()
    parts = [verdict[[name for name in CHECKS if name in verdict]] for verdict in verdicts]
    checks = xr.concat(parts, "matched_wave").drop_attrs()
    helps, advice = outlook(verdicts)
    result = result.assign(
        {
            **checks.assign_coords(matched_wave=np.arange(len(verdicts))).data_vars,
            "points": last["points"],
            **prior_points(settings.space),
            "meeting": count(meeting, ledger.positions(last["member"].to_numpy())),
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
    share = f"about {100 * removable:.0f} % of what is left"
    held = last["observation"].to_numpy()[last["held_back"].to_numpy() != ""]
    if removable < WORTH_REMOVING and not len(held):
        return False, (
            f"Another wave will not help much: even a perfect emulator would rule out only {share}. "
            "Only tighter or further observations can narrow it."
        )
    if len(verdicts) > 1 and _stalled(verdicts[-2], last):
        return False, (
            "Another wave like the last will not help: it ruled out almost nothing, and no emulator got better. "
            "Its runs may have failed. Or the simulator is noisy, or needs another model, a transform or far more runs."
        )
    if len(held):
        return True, f"Another wave may help: with more runs, {listing(held)} may pass the check."
    return True, f"Another wave should help: better emulators could rule out {share}."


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

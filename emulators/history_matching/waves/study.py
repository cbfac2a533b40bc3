"""A history match over several waves, kept in a study folder.

Each step ends in one atomic write, so a killed step leaves the study as it was before or after.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace as changed
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from emulators.checkpoint.storage import load
from emulators.core.devices import Device, resolve_device
from emulators.core.files import PathLike, Paths
from emulators.core.folders import read_netcdf, write_netcdf
from emulators.core.locks import locked
from emulators.data.ensemble import SOUND
from emulators.data.io.table import Source
from emulators.data.names import Names
from emulators.data.observations import Observations, Observed
from emulators.data.space import Space, SpaceLike
from emulators.data.uncertainties import Covariance
from emulators.design.failure_model import fit_failures
from emulators.design.run_folders import member_names, write_runs
from emulators.design.run_sources import RangesLike
from emulators.design.space_filling import make_design
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, check_count, counted, listing, warn
from emulators.history_matching.induced_constraints import FEWEST_POINTS, induced_constraints
from emulators.history_matching.next_wave import design_within
from emulators.history_matching.nroy_sampling import sample_region
from emulators.history_matching.rule import RISK, Region, RuleOptions
from emulators.history_matching.waves.ledger import VERDICTS, Ledger, Recorded, merged, read_batches, with_imported
from emulators.history_matching.waves.settings import FILE, Settings
from emulators.history_matching.waves.wave import after_wave, match_wave, outlook, status, statuses, unused

RUNS_PER_PARAMETER = 10
EMULATOR = "emulator.safetensors"
_SCRATCH = f".{'[0-9a-f]' * 32}.part"
"""What a killed `atomic` leaves. Downloads and copies have names that end so too, and those are the user's."""


class Study:
    """A history match over several waves, kept in a study folder. `Study.start` makes one, and this opens it.

    Each wave is `propose`, your own runs, `record` and `match`. All the state is on disk, so any step can be repeated,
    and from any process.

    Args:
        folder: One that `Study.start` made.
        device: Where to fit the emulators and to judge candidates.

    Raises:
        EmulatorError: The folder is not a study's, is damaged, or is from a later release.

    Example:
        >>> observed = {"name": ["y"], "value": [1.0], "sd": [0.05]}
        >>> study = em.Study.start("study", {"a": (0, 1)}, observed, cutoff=3, model="bayesian_ridge")
        >>> study.record(study.propose(20).eval("y = 2 * a")).new
        20
        >>> round(em.Study("study").match()["nroy_fraction"].item(), 2)
        0.15
    """

    def __init__(self, folder: PathLike, device: Device = "auto"):
        self.folder, self.device = Path(folder).expanduser(), resolve_device(device)
        Settings.read(self.folder)

    @classmethod
    def start(
        cls,
        folder: PathLike,
        space: SpaceLike,
        observations: Observations | Observed,
        *,
        outputs: Names | None = None,
        confidence: float | None = None,
        cutoff: float | None = None,
        nth: int | None = None,
        observation_covariance: Covariance | None = None,
        model: str | None = None,
        transforms: Mapping[str, str | None] | None = None,
        collapsed: str | None = None,
        seed: int = 0,
        replace: bool = False,
        device: Device = "auto",
    ) -> "Study":
        """Make a study, or open one that was started with the same settings.

        Args:
            folder: Where the study is kept.
            space: The parameters and their ranges: a `Space`, or what makes one.
            observations: `Observations`, or what `Observations.read` takes.
            outputs: Outputs to record and emulate besides the observed ones.
            confidence: The least chance that the true parameters pass every wave, however many there are.
            cutoff, nth, observation_covariance: With `confidence`, these give the rule, as in `history_match`.
                If none of the first three is given, a study keeps the rule that it has.
            model: By default `auto`, or the one that the study has.
            transforms: As in `fit`.
            collapsed: A condition, such as `"npp < 1"`, under which a run counts as failed.
            seed: For the designs, the fits and the NROY points.
            replace: Change a study's observations, outputs or rules. Its runs stay, and `match` redoes every wave.
            device: Where to fit the emulators and to judge candidates.

        Returns:
            The study.

        Raises:
            EmulatorError: A setting is wrong, or the folder holds a study with other settings.
        """
        rule = RuleOptions(confidence, cutoff, nth, observation_covariance)
        new = Settings.of(space, observations, outputs, rule, model or "auto", transforms, collapsed, seed)
        folder = Path(folder).expanduser()
        with _locked(folder):
            if (folder / FILE).exists():
                old = Settings.read(folder)
                new = _carried_over(old, new, Ledger.read(folder, old), replace)
                if not rule.attrs or (new.confidence, new.cutoff, new.nth) == (old.confidence, old.cutoff, old.nth):
                    new = changed(new, confidence=old.confidence, cutoff=old.cutoff, nth=old.nth, widened=old.widened)
                    new.rule.checked(new.observations)
                new = changed(new, model=model or old.model, widened=new.widened and not new.attached)
                differences = old.differences(new)
                if "parameters" in differences or (differences and not replace):
                    mend = "Choose another folder" + ("" if "parameters" in differences else ", or add replace=true")
                    raise EmulatorError(f"{folder} holds a study with other {listing(differences)}. {mend}.")
            new.write(folder)
        return cls(folder, device)

    @property
    def space(self) -> Space:
        return Settings.read(self.folder).space

    @property
    def observations(self) -> Observations:
        return Settings.read(self.folder).observations

    def propose(
        self, n: int | None = None, *, method: str = "maximin", risk: float = RISK, replace: bool = False
    ) -> pd.DataFrame:
        """The next wave: `member` and the parameters. Until that wave is matched, this returns the same one.

        Args:
            n: How many runs. By default, ten for each parameter.
            method: For the first wave, as in `make_design`. Later ones are maximin within NROY.
            risk: No run is proposed whose probability of failure is higher.
            replace: Design anew a wave that has no results yet. Its members get new names.

        Returns:
            A row for each run. Its `attrs` has the `wave`.

        Raises:
            EmulatorError: A wave with results is not matched yet, or nothing is plausible.
        """
        with self.locked():
            settings, ledger, verdicts = self._state()
            wave = len(verdicts)
            old, kept = ledger[ledger.wave >= wave], ledger[ledger.wave < wave]
            if wave < ledger.waves - 1 or old.imported.any() or (replace and old.recorded.any()):
                raise EmulatorError(f"Wave {wave} has results. Match it before proposing another.")
            if len(old) and not replace:
                _warn_of_repeat(old, wave, n)
                return _design(old, settings, wave)
            n = RUNS_PER_PARAMETER * len(settings.space) if n is None else n
            if wave:
                x = settings.space.matrix(self._next_design(settings, kept, verdicts, n, risk))
            else:
                x = settings.space.matrix(make_design(settings.space, n, method, settings.seed))
            if not np.array_equal(x, old.x):
                if len(old) and (folder := self._of_wave(wave) / "runs").exists():
                    # Left among the new ones, they would be submitted too.
                    aside = folder.rename(tempfile.mkdtemp(prefix="discarded-", dir=folder.parent))
                    warn(f"Moved the run folders of the discarded design to {aside}.")
                ledger = kept + Ledger.waiting(_new_members(ledger, wave, len(x)), wave, x, len(settings.recorded))
                ledger.write(self.folder, settings)
            return _design(ledger, settings, wave)

    def write_runs(
        self,
        template: Paths = None,
        namelist: Paths = None,
        *,
        folder: PathLike | None = None,
        netcdf: Paths = None,
        json: Paths = None,
        ranges: RangesLike | None = None,
        multipliers: Names | None = None,
        append: Names | None = None,
        leave_out: Names | None = None,
        ignore: Names | None = None,
    ) -> list[Path]:
        """Write the latest wave's run folders, by default in `wave-N/runs/`. A repeat adds only those missing.

        Args:
            template, namelist, netcdf, json, ranges, multipliers, append, leave_out, ignore: As in `em.write_runs`.
            folder: Another place for them.

        Returns:
            Each run's folder.
        """
        with self.locked():
            settings, ledger, _ = self._state()
            if not ledger.waves or ledger.imported[-1]:
                raise EmulatorError("There is no proposed wave to write run folders for. Propose one first.")
            table = _design(ledger, settings, ledger.waves - 1)
            folder = self._of_wave(ledger.waves - 1) / "runs" if folder is None else folder
            return write_runs(
                table,
                folder,
                template,
                namelist,
                netcdf=netcdf,
                json=json,
                ranges=ranges,
                space=settings.space,
                multipliers=multipliers,
                append=append,
                leave_out=leave_out,
                ignore=ignore,
            )

    def record(
        self,
        results: Source | Sequence[Source],
        *,
        key: str | None = None,
        where: str | None = None,
        replace: bool = False,
    ) -> Recorded:
        """Add results of any runs of any waves, matched by member. A row with no outputs is a failed run.

        Args:
            results: Tables, Datasets or files, with each run's name and some or all of its outputs.
            key: The column that names the runs, if it is not `member`.
            where: A condition that picks the rows to record.
            replace: Let a value take the place of a different one that is already recorded.

        Returns:
            Counts of the runs that were `new`, `unchanged` or `replaced`; and the study's totals of those that are
            still `waiting`, and of those `without_output`.

        Raises:
            DataError: A run is unknown, or has other parameters or results than the study has. Nothing is recorded.
        """
        return self._record(results, key, where, replace, importing=False)

    def import_runs(
        self,
        runs: Source | Sequence[Source],
        *,
        key: str | None = None,
        where: str | None = None,
        replace: bool = False,
    ) -> Recorded:
        """Add runs that the study did not propose, with their parameters and results, to the next wave.

        Args:
            runs: Tables, Datasets or files. A design may be listed beside its results.
            key, where, replace: As in `record`. Here `replace` also corrects the parameters of imported runs.

        Returns:
            The counts that `record` gives.
        """
        return self._record(runs, key, where, replace, importing=True)

    def match(self) -> xr.Dataset:
        """Fit and check an emulator for the latest wave with results, rule out what it can, and return the `status`.

        Earlier waves are redone only if their results or the study's rules have changed.

        Returns:
            The Dataset that `status` gives.

        Raises:
            EmulatorError: There are no results, or fewer than ten sound runs.
        """
        with self.locked():
            settings, ledger, verdicts = self._state()
            if not ledger.recorded.any():
                raise EmulatorError("There are no results to match. Record or import some first.")
            last = int(ledger.wave[ledger.recorded].max())
            if len(verdicts) == ledger.waves and unused(ledger, verdicts):
                verdicts.pop()
            if len(verdicts) > last and (late := unused(ledger, verdicts)):
                warn(
                    f"Wave {len(verdicts)} is already designed, so its match will use {counted(late, 'later result')}."
                )
            for wave in range(len(verdicts), last + 1):
                runs = ledger[ledger.recorded & (ledger.wave <= wave)]
                emulator, verdict = match_wave(wave, runs, settings, self._region(settings, verdicts))
                verdict.attrs["fingerprint"] = _fingerprint(settings, runs, verdicts)
                # The verdict goes first and comes back last, so it never stands beside another emulator than its own.
                (path := self._of_wave(wave) / VERDICTS).unlink(missing_ok=True)
                emulator.save(self._of_wave(wave) / EMULATOR)
                write_netcdf(verdict, path, atomically=True)
                verdicts.append(verdict)
                for name, reason in verdict["held_back"].to_series().items():
                    if reason:
                        warn(f"Held back {name} in wave {wave}, so it rules nothing out: {reason}.")
            return status(ledger, verdicts, settings)

    def status(self) -> xr.Dataset:
        """Each wave's counts, checks and NROY fraction, the present NROY points, and what to do next.

        Returns:
            A Dataset with `runs`, `recorded`, `failed`, `matched`, `nroy_fraction` and `truth_kept` over `wave`, and
            the members that are `waiting`. After a match it also has `points` over (point, input), `r2` and `held_back`
            over (matched_wave, observation), and `another_wave_helps`. The attributes `next` and `advice` are in words.
        """
        settings, ledger, verdicts = self._state()
        return status(ledger, verdicts, settings)

    def runs(self) -> pd.DataFrame:
        """The table of all the study's runs.

        Returns:
            Each run's member, parameters and outputs, indexed by wave. Outputs still awaited are NaN.
        """
        settings, ledger, _ = self._state()
        return ledger.to_frame(settings).set_axis(pd.Index(ledger.wave, name="wave"))

    def emulator(self, wave: int | None = None) -> Emulator:
        """The emulator of a matched wave.

        Args:
            wave: Its number, from 0. By default, the latest.

        Returns:
            The emulator, on the study's device.
        """
        last = len(self._matched()[1]) - 1
        return load(self._of_wave(last if wave is None else check_count("wave", wave, 0, last)) / EMULATOR, self.device)

    def region(self) -> Region:
        """What passes every matched wave."""
        return self._region(*self._matched())

    def sample(self, n: int = 10_000, seed: int = 0) -> xr.Dataset:
        """Sample the NROY region that every matched wave leaves.

        Args:
            n: How many uniform points.
            seed: For the draws.

        Returns:
            A Dataset with `points` over (point, input), `nroy_fraction` and `nroy_fraction_error`.
        """
        return sample_region(self.region(), n, seed)

    def results(self) -> list[xr.Dataset]:
        """What `write_report` takes.

        Returns:
            The status; and after a match, the latest emulator's checks and scores, and any induced constraints.
        """
        result = self.status()
        if not result["matched"].any():
            return [result]
        emulator = self.emulator()
        found = [result, emulator.training_data().checks(), *emulator.validation.values()]
        observations = self.observations
        if result.sizes["point"] >= FEWEST_POINTS and set(emulator.outputs) > set(observations.names):
            found.append(induced_constraints(emulator, observations, result))
        return found

    def locked(self) -> AbstractContextManager[None]:
        """Keeps other steps out while the caller writes in the folder. Call no step inside it."""
        return _locked(self.folder)

    def __repr__(self) -> str:
        return f"Study({str(self.folder)!r})"

    def _of_wave(self, wave: int) -> Path:
        return self.folder / f"wave-{wave}"

    def _state(self) -> tuple[Settings, Ledger, list[xr.Dataset]]:
        """The verdicts stop at the first wave that is not matched, or whose results or rules have since changed."""
        settings = Settings.read(self.folder)
        ledger, verdicts = Ledger.read(self.folder, settings), list[xr.Dataset]()
        while len(verdicts) < ledger.waves and (path := self._of_wave(len(verdicts)) / VERDICTS).exists():
            verdict = read_netcdf(path, "Delete it and match again.")
            if "member" not in verdict.coords or (rows := ledger.positions(verdict["member"].to_numpy())).min() < 0:
                break
            if verdict.attrs.get("fingerprint") != _fingerprint(settings, ledger[rows], verdicts):
                break
            verdicts.append(verdict)
        return settings, ledger, verdicts

    def _matched(self) -> tuple[Settings, list[xr.Dataset]]:
        settings, _, verdicts = self._state()
        if not verdicts:
            raise EmulatorError(f"No wave of {self.folder} is matched yet.")
        return settings, verdicts

    def _region(self, settings: Settings, verdicts: list[xr.Dataset]) -> Region:
        region = Region(settings.space, [], self.device)
        for wave, verdict in enumerate(verdicts):
            region = after_wave(region, wave, load(self._of_wave(wave) / EMULATOR, self.device), verdict, settings)
        return region

    def _next_design(
        self, settings: Settings, ledger: Ledger, verdicts: list[xr.Dataset], n: int, risk: float
    ) -> pd.DataFrame:
        helps, advice = outlook(verdicts)
        if not verdicts[-1].sizes["point"]:
            raise EmulatorError(advice)
        if not helps:
            warn(advice)
        if late := unused(ledger, verdicts):
            warn(f"The last match did not see {counted(late, 'later result')}. The next one will.")
        runs = ledger[ledger.recorded]
        region = self._region(settings, verdicts)
        failed = ~np.isin(statuses(runs, settings)[0], (SOUND, *(region.cuts[-1].harmless if region.cuts else ())))
        failures = fit_failures(settings.space, runs.x, failed) if failed.any() else None
        region = changed(region, failures=failures, risk=risk)
        return design_within(region, n, ledger.x, settings.seed + len(verdicts))

    def _record(
        self, source: Source | Sequence[Source], key: str | None, where: str | None, replace: bool, importing: bool
    ) -> Recorded:
        with self.locked():
            settings, ledger, verdicts = self._state()
            batches = read_batches(source, settings, key, where, importing, ledger.members.tolist())
            if importing:
                all_matched = len(verdicts) == ledger.waves
                ledger = with_imported(ledger, batches, ledger.waves if all_matched else ledger.waves - 1, replace)
            elif not len(ledger):
                raise EmulatorError("No wave has been proposed. To bring in runs that you already have, import them.")
            ledger, counts = merged(ledger, batches, settings, replace)
            if counts.new or counts.replaced or (importing and replace):
                ledger.write(self.folder, settings)
            return counts


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Take the folder's lock, and clear away what a killed step left."""
    with locked(folder):
        for left in (*folder.glob(_SCRATCH), *folder.glob(f"wave-*/{_SCRATCH}")):
            left.unlink(missing_ok=True)
        yield


def _fingerprint(settings: Settings, runs: Ledger, earlier: list[xr.Dataset]) -> str:
    """A hash of all that a verdict depends on. Stored studies rely on it, so it is part of the format."""
    rules: list[object] = [settings.observed, settings.cutoff, settings.nth, settings.model, settings.transforms]
    rules.append(settings.collapsed)
    if not settings.widened:
        rules += [settings.confidence, settings.attached]
    before = [verdict.attrs["fingerprint"] for verdict in earlier]
    digest = hashlib.sha256(json.dumps([rules, settings.seed, before, list(runs.members)], sort_keys=True).encode())
    for values in (settings.space.lower, settings.space.upper, runs.x, np.where(np.isnan(runs.y), np.nan, runs.y)):
        digest.update(values.astype("<f8").tobytes())
    return digest.hexdigest()


def _carried_over(old: Settings, new: Settings, ledger: Ledger, replace: bool) -> Settings:
    """The new settings, with the outputs that the study already has. No recorded value may be lost."""
    valued = [name for name, part in old.layout.slices.items() if not np.isnan(ledger.y[:, part]).all()]
    new = changed(new, outputs=sorted({*(valued if replace else old.outputs), *new.outputs}))
    recorded = np.array(old.recorded, dtype=object)[~np.isnan(ledger.y).all(axis=0)]
    if replace and (dropped := sorted(set(recorded) - set(new.recorded))):
        raise EmulatorError(
            f"The study has results for {listing(dropped, 3)}, which the new observations have no place for. Keep each "
            "field on its grid, with NaN where it is not observed; or start another folder, and import this one's runs."
        )
    return new


def _design(ledger: Ledger, settings: Settings, wave: int) -> pd.DataFrame:
    table = ledger[ledger.wave == wave].to_frame(settings)[["member", *settings.space.names]]
    table.attrs["wave"] = wave
    return table


def _warn_of_repeat(runs: Ledger, wave: int, n: int | None) -> None:
    if runs.recorded.any():
        warn(f"This is wave {wave} again, as it is not matched yet. Match it to go on to the next.")
    elif n is not None and check_count("n", n, 1) != len(runs):
        warn(f"Wave {wave} is already proposed, with {counted(len(runs), 'run')}. To design it anew, add replace=true.")


def _new_members(ledger: Ledger, wave: int, count: int) -> list[str]:
    """w1-0001 and so on, or w1v2-0001 after those. Results of a discarded design must never pass for the new one's."""
    found = (re.match(rf"(?i)w{wave}(?:v(\d+))?-", member) for member in ledger.members)
    version = max((int(match[1] or 1) for match in found if match), default=0) + 1
    return member_names(count, f"w{wave}-" if version == 1 else f"w{wave}v{version}-")

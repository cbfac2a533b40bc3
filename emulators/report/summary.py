"""The results in plain words, for the page and the terminal."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from emulators.errors import counted, listing
from emulators.report.densities import Densities
from emulators.report.results import Results
from emulators.report.shapley import leaders


def percent(share: float) -> str:
    """Three figures, and never a rounded 100 for what is not all."""
    value = 100 * float(share)
    return f"{value:.3g} %" if value < 99.95 or value == 100 else f"{value:.10g} %"


def truth_sentence(kept: float, attrs: Mapping[Any, Any]) -> str:
    chance = f"If the stated errors are right, the chance that the true parameters are kept is {100 * kept:.1f} %."
    if "confidence" in attrs or kept >= 0.95:
        return chance
    return f"{chance} A fixed cutoff does not control that chance: leave it out to match at a stated confidence."


def summarise(results: Results, densities: Densities | None) -> list[str]:
    sentences = []
    if results.checks is not None:
        ranked = not results.validations and results.sections.keys() & {"importance", "screening"}
        subject = "The analysis used" if ranked else "The emulator learned from"
        sentences.append(_runs(results.checks, subject, "run" if results.grids is None else "row"))
    if results.validations:
        sentences += dict.fromkeys(one.attrs["choice"] for one in results.validations if "choice" in one.attrs)
        sentences += _accuracy(results.validations[0])
    if results.grids is not None and results.grids["held_out"].any():
        sentences.append(_scenarios(results.grids))
    if results.match is not None:
        sentences += _match(results.match, densities)
    if results.limits is not None:
        sentences.append(
            f"The predicted mean is within all the limits for {percent(results.limits['within_fraction'].item())} of "
            "candidates. That simpler test ignores the emulator's error, so it rules out more than is safe."
        )
    if results.shapley is not None:
        sentences += _drivers(results.shapley)
    return sentences


def _drivers(values: xr.DataArray) -> list[str]:
    led: dict[str, list[str]] = {}
    for row in leaders(values, values.sizes["output"]):
        if row["groups"]:
            led.setdefault(row["groups"][0][0], []).append(row["output"])
    leading = listing((f"{group} (for {listing(outputs, 4)})" for group, outputs in led.items()), 5)
    return [f"By Shapley value, what moves the predictions most is {leading}."] if led else []


def _runs(checks: xr.Dataset, subject: str, noun: str) -> str:
    runs, inputs = counted(checks.attrs["runs"], noun), counted(checks.attrs["inputs"], "input")
    sentence = f"{subject} {runs} of {inputs}."
    counts = checks.to_dataframe().query("left_out").groupby("reason")["rows"].sum()
    if len(counts):
        parts = "; ".join(f"{count:,} {reason}" for reason, count in counts.items())
        sentence += f" The checks left out {counts.sum():,} more: {parts}."
    return sentence


def _accuracy(validation: xr.Dataset) -> list[str]:
    table = validation[["pmae", "r2", "coverage", "runs", "constant"]].to_dataframe()
    constant = table.index[table["constant"]]
    table = table[~table["constant"] & table["pmae"].notna()]
    sentences = []
    if len(table):
        worst = table["pmae"].idxmax()
        sentences.append(
            f"On held-out runs ({validation.attrs['label']}), the average error is {table['pmae'].mean():.2f} % of "
            "the output's range"
            + (f"; the largest is {table['pmae'][worst]:.2f} %, for {worst}" if len(table) > 1 else "")
            + f". The 95 % intervals hold the true value {100 * table['coverage'].mean():.1f} % of the time."
        )
    if len(weak := table.index[table["r2"] < 0.5]):
        sentences.append(f"Take care with {listing(weak)}: the emulator explains less than half of the variation.")
    if "change_r2" in validation:
        sentences += _changes(validation)
    # Below 90 %, and by more than two standard errors below the nominal level.
    floor = np.minimum(0.9, 0.95 - 2 * np.sqrt(0.95 * 0.05 / table["runs"]))
    if len(overconfident := table.index[table["coverage"] < floor]):
        sentences.append(
            f"The intervals are too narrow for {listing(overconfident)}, so a match may rule out too much."
        )
    if len(constant):
        sentences.append(f"The same in every run, and not counted above: {listing(constant)}.")
    return sentences


def _changes(validation: xr.Dataset) -> list[str]:
    r2 = validation["change_r2"].to_series().dropna().sort_values()
    if not len(r2):
        return []
    each = listing(f"{value:.2f} for {name}" for name, value in r2.items())
    sentence = f"The change from the start of a series to its end has an R² of {each}."
    if len(weak := r2.index[r2 < 0.5]):
        sentence += f" Take care with the trend of {listing(weak)}."
    return [sentence]


def _scenarios(scores: xr.Dataset) -> str:
    nrmse = scores["nrmse"].isel(biome=0, period=0).max("output")[1:].to_series()
    held_out = scores["held_out"].to_numpy()[1:]
    sentence = f"In the scenarios held out ({listing(nrmse.index[held_out])}), the NRMSE is at most "
    others = "" if held_out.all() else f", against {nrmse[~held_out].max():.2g} in those trained on"
    return f"{sentence}{nrmse[held_out].max():.2g}{others}."


def _match(match: xr.Dataset, densities: Densities | None) -> list[str]:
    total, names = match.sizes["row"], match["observation"].to_numpy()
    if "responsible" in match:
        shared = "conflicting" in match and bool((match["conflicting"].to_numpy().sum(axis=1) > 1).any())
        blame = "" if shared else f" The observation of {match['responsible'].item()} is most responsible."
        sentences = [f"All {total:,} candidates are ruled out.{blame} {match.attrs.get('empty', '')}".strip()]
    else:
        ruled_out = match["ruled_out"].to_numpy()
        sentences = [
            f"{percent(match['nroy_fraction'].item())} (± {100 * match['nroy_fraction_error'].item():.2g}) "
            f"of {total:,} candidates are not ruled out yet (NROY)."
            + (
                f" The observation of {names[ruled_out.argmax()]} rules out the most, {percent(ruled_out.max())}."
                if ruled_out.any()
                else ""
            )
        ]
    if "truth_kept" in match and "responsible" not in match:
        sentences.append(truth_sentence(match["truth_kept"].item(), match.attrs))
    if collapsed := float(match.get("collapsed_fraction", 0)):
        sentences.append(f"Runs collapse in {percent(collapsed)} of the space, and miss the observations there.")
    if failing := float(match.get("likely_to_fail_fraction", 0)):
        sentences.append(
            f"Runs are likely to fail at {percent(failing / match['nroy_fraction'].item())} of the NROY candidates. "
            "That does not rule them out, but a next wave keeps away from them."
        )
    if (
        densities
        and densities.uniform
        and (leading := [densities.names[i] for i in densities.ranked[:4] if densities.constraint[i] > 0])
    ):
        sentences.append(f"The most constrained inputs are {listing(leading)}.")
    if "runs_meeting" in match:
        meeting, lost = int(match["runs_meeting"]), int(match["runs_wrongly_ruled_out"])
        sentences.append(
            f"Of the {counted(meeting, 'training run')} whose true outputs meet the observations, "
            f"{lost:,} would be ruled out when held out."
            if meeting
            else "No training run meets the observations, so the match could not be checked against one."
        )
    if skipped := int(match["skipped_observations"]):
        sentences.append(f"Skipped for want of a value: {counted(skipped, 'observation')}.")
    if undefined := int(match["undefined"]):
        sentences.append(f"Ruled out because their prediction is NaN: {counted(undefined, 'candidate')}.")
    return sentences


def interval(low: float, middle: float, high: float) -> tuple[str, str]:
    """A median and its interval, in digits enough to show the interval's width to two."""
    size = max(abs(low), abs(high)) / (high - low) if high > low else 1
    digits = 3 + max(0, int(np.log10(size)))
    low, middle, high = (float(f"{one:.{digits}g}") for one in (low, middle, high))
    return f"{middle:.12g}", f"{low:.12g} to {high:.12g}"


def narrower(share: float) -> str:
    return f"{'over 99' if share > 0.99 else round(100 * share)} % narrower than under the prior"

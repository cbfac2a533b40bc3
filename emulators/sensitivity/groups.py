"""Groups of inputs: as the user names them, or clustered by their rank correlation."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

import numpy as np

from emulators.core.types import Floats
from emulators.data.io.table import tidy
from emulators.data.names import Names, refuse_repeats, select
from emulators.errors import DataError, EmulatorError, counted

FEWEST_TO_CORRELATE = 20
"""With fewer rows, unrelated inputs would often pass for correlated ones."""


def partition(groups: Mapping[str, Names], inputs: Sequence[str]) -> dict[str, list[str]]:
    """Each group's inputs, then every other input as a group of its own."""
    if not isinstance(groups, Mapping):
        raise DataError(f"groups must be 'correlated' or a mapping such as {{soil: [clay, sand]}}, not {groups!r}.")
    names = [tidy(name) for name in groups]
    refuse_repeats(names, "Groups")
    owner: dict[str, str] = {}
    for name, wanted in zip(names, groups.values(), strict=True):
        members = select(wanted, inputs, "input") if np.iterable(wanted) else []
        if not name or not members:
            raise DataError(f"A group needs a name and at least one input, but {name!r} is {wanted!r}.")
        for member in members:
            if owner.setdefault(member, name) != name:
                raise DataError(f"Input {member!r} is in two groups, {owner[member]!r} and {name!r}. Keep it in one.")
    for name in inputs:
        if name not in owner and name in names:
            raise DataError(
                f"Group {name!r} has the name of an input that is in no group. Rename it, or add that input."
            )
        owner.setdefault(name, name)
    found: dict[str, list[str]] = {}
    for member, name in owner.items():
        found.setdefault(name, []).append(member)
    return found


def joined(groups: Mapping[str, list[str]], tied: Iterable[Sequence[str]]) -> dict[str, list[str]]:
    """With one group in place of any that share a set of `tied` inputs. It is named after them."""
    merged = dict(groups)
    for names in tied:
        if len(sharing := [name for name, members in merged.items() if {*members} & {*names}]) > 1:
            merged[" + ".join(sharing)] = [member for name in sharing for member in merged.pop(name)]
    return merged


def correlated_groups(x: Floats, inputs: Sequence[str], correlation: float) -> dict[str, list[str]]:
    """Merge groups while the mean absolute Spearman correlation between their inputs is at least `correlation`.

    A group starts with its most typical input, and is named after its inputs.
    """
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.stats import rankdata

    if not (isinstance(correlation, Real) and 0 < correlation <= 1):
        raise EmulatorError(f"correlation must be above 0 and at most 1, not {correlation!r}.")
    if len(x) < FEWEST_TO_CORRELATE:
        raise DataError(
            f"Correlations need at least {FEWEST_TO_CORRELATE} rows, and there are {counted(len(x), 'row')}. "
            "Name the groups instead."
        )
    # Names and rounding settle ties, so that the order of the columns cannot.
    varying = sorted(np.flatnonzero(np.ptp(x, axis=0) > 0), key=inputs.__getitem__)
    if len(varying) < 2:
        return {}
    strength = np.abs(np.corrcoef(rankdata(x[:, varying], axis=0), rowvar=False)).round(12)
    tree = linkage(1 - strength[np.triu_indices(len(varying), 1)], "average")
    clusters = fcluster(tree, 1 - correlation, "distance")
    groups = {}
    for cluster in dict.fromkeys(clusters):
        if len(inside := np.flatnonzero(clusters == cluster)) > 1:
            typical = np.argsort(-strength[np.ix_(inside, inside)].sum(axis=0).round(9), kind="stable")
            members = [inputs[varying[i]] for i in inside[typical]]
            groups[" + ".join(members)] = members
    return groups

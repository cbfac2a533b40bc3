"""Monte Carlo filtering: which inputs decide whether the predicted mean meets some limits."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.data.observations import Observations, Observed
from emulators.data.space import SpaceLike
from emulators.emulator import Emulator, as_limits
from emulators.errors import check_count, listing, warn
from emulators.sensitivity.analysis import SensitivityProblem

FEWEST = 100
FEWEST_EACH_SIDE = 10


def monte_carlo_filter(
    emulator: Emulator,
    limits: Observations | Observed,
    n: int = 32_768,
    *,
    space: SpaceLike | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Compare each input's values where the mean is within limits and where it is not (McNeall et al., section 3.4).

    `limits` is what `Observations.read` takes. An observation with no limits of its own gets its value ± 2 sd.

    Returns:
        The two-sample Kolmogorov-Smirnov statistic `ks` and its `p_value` over (output, input), and each output's
        `within_fraction`. `joint_ks`, `joint_p_value` and `joint_fraction` are for all the limits together.
        A statistic is NaN if fewer than ten points lie on one side.
    """
    from scipy.special import kolmogorov

    limits = as_limits(emulator, limits)
    analysis = SensitivityProblem(emulator, limits.names, space, seed)
    n = check_count("n", n, FEWEST)
    analysis.check_size(n, n * (len(emulator.inputs) + len(limits)))

    x = analysis.place(analysis.sequence(n)[0])
    with torch.no_grad():
        analysis.allow_float32(x)
        y = analysis.predict(x)
    analysis.refuse_undefined(y)
    analysis.watch(x)
    within = (y >= emulator.tensor(limits.lower)) & (y <= emulator.tensor(limits.upper))
    within = torch.column_stack([within, within.all(dim=1)])
    ks = torch.stack([kolmogorov_smirnov(column, within) for column in x.T]).cpu().numpy().T
    passed = within.sum(dim=0).cpu().numpy()
    one_sided = np.minimum(passed, n - passed) < FEWEST_EACH_SIDE
    ks[one_sided] = np.nan
    if names := np.array(limits.names)[one_sided[:-1]].tolist():
        warn(
            f"Monte Carlo filtering says nothing of {listing(names)}: "
            "all or nearly all points fall on one side of the limits."
        )
    p_value = kolmogorov(ks * np.sqrt(passed * (1 - passed / n))[:, None])
    variables = {
        "ks": (("output", "input"), ks[:-1]),
        "p_value": (("output", "input"), p_value[:-1]),
        "within_fraction": ("output", passed[:-1] / n),
        "joint_ks": ("input", ks[-1]),
        "joint_p_value": ("input", p_value[-1]),
        "joint_fraction": passed[-1] / n,
    }
    return analysis.result("filtering", variables, samples=n, predictions=n)


def kolmogorov_smirnov(values: Tensor, within: Tensor) -> Tensor:
    """The largest gap between the distributions of `values` (rows,) inside and outside each column of `within`."""
    ordered, order = values.sort()
    inside = within.T[:, order].cumsum(dim=1, dtype=values.dtype)
    outside = torch.arange(1, len(values) + 1, device=values.device) - inside
    gaps = (inside / inside[:, -1:] - outside / outside[:, -1:]).abs()
    # Among equal values, as a switch has, only the last is a point of the distribution.
    return (gaps[:, :-1] * (ordered.diff() > 0)).amax(dim=1)

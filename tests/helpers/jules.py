"""The published JULES ensemble's yearly series."""

import numpy as np
import pandas as pd

import emulators as em


def jules_series(folder, name):
    """The first 240 runs, and the rest but one that blew up, in GtC."""
    design = pd.read_csv(folder / "jules_series/lhs_u-ao732.txt", sep=r"\s+")[:300].rename_axis("member")
    years, *runs = np.loadtxt(folder / f"jules_series/Annual.{name}.global_sum.txt.gz")
    whole = design.to_xarray().assign({name: (("member", "year"), np.array(runs) / 1e12)}).assign_coords(year=years)
    return (em.read(whole.drop_sel(member=294).isel(member=at), list(design), [name]) for at in np.s_[:240, 240:])

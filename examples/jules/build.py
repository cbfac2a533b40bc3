"""Build the JULES tables from a clone of MetOffice/jules_ppe_gmd.

    python examples/jules/build.py CLONE OUT

The data are McNeall, Robertson and Wiltshire's (BSD-3-Clause, Crown copyright). This needs `rdata`.
"""

import argparse
from pathlib import Path

import pandas as pd
import rdata

PER_YEAR = 365 * 86400 / 1e12  # kg/s to Gt/yr
TOTAL = 1e-12  # kg to Gt
OUTPUTS = {
    "npp": ("npp_nlim_lnd_sum", PER_YEAR),
    "nbp": ("nbp_lnd_sum", PER_YEAR),
    "cSoil": ("cSoil_lnd_sum", TOTAL),
    "cVeg": ("cVeg_lnd_sum", TOTAL),
    "lai": ("lai_lnd_mean", 1),
    **{name: (f"{name}_lnd_sum", PER_YEAR) for name in ("rh", "fLuc", "fHarvest")},
    **{f"{cover}Frac": (f"{cover}Frac_lnd_mean", 1) for cover in ("tree", "baresoil", "shrub", "c3Pft", "c4Pft")},
}
RESULTS = {
    "": ("global_mean_modern_value_wave00_2022-13-09", "ens_select_wave01_mv_file_2023-07-12"),
    "_anom": (
        "global_mean_modern_value_anomaly_wave00_2022-13-09",
        "ens_select_wave01_mv_anom_file_2023-07-12",
    ),
}
# The second wave's runs with numerical trouble, read off the authors' figure of outliers.
OUTLIERS = [f"P0{number}" for number in (529, 572, 576, 590, 609, 638, 730, 741, 747, 798)]
LIMITS = {"npp": (35, 80), "nbp": (0, 100), "cSoil": (750, 3000), "cVeg": (300, 800)}
MATCHED_NBP = (-10, 10)  # The authors history-match nbp to this range, not to its limits.


def find(clone: Path, name: str) -> Path:
    for folder in (clone / "docs" / "data", clone):
        if (folder / name).is_file():
            return folder / name
    raise SystemExit(f"There is no {name} in {clone} or its docs/data folder.")


def read_outputs(path: Path, suffix: str) -> pd.DataFrame:
    contents = rdata.read_rda(path)
    if len(contents) == 1:
        (contents,) = contents.values()
    values, members = (next(v for k, v in contents.items() if k.startswith(start)) for start in ("datmat", "enslist"))
    table = values.to_pandas().set_axis(members)
    return pd.DataFrame({name + suffix: table[column] * factor for name, (column, factor) in OUTPUTS.items()})


def build(clone: Path) -> dict[str, pd.DataFrame]:
    def design(*names: str) -> pd.DataFrame:
        return pd.concat(pd.read_csv(find(clone, f"{name}.txt"), sep=r"\s+") for name in names)

    first, second = design("lhs_u-ao732", "lhs_u-ao732a")[:499], design("lhs_example")[:400]
    waves = [
        pd.concat(read_outputs(find(clone, f"{name}.rdata"), suffix) for name in names)
        for suffix, names in RESULTS.items()
    ]
    outputs = pd.concat(waves, axis=1)
    inputs = pd.concat([first, second]).set_axis(outputs.index)

    wave = pd.Series([0] * len(first) + [1] * len(second), outputs.index)
    scaled = (inputs - first.min()) / (first.max() - first.min())
    functioning = outputs["npp"].notna() & (scaled["f0_io"] < 0.9) & (scaled["b_wl_io"] > 0.15)
    level1a = functioning.where(wave == 0, ~outputs.index.isin(OUTLIERS))
    ensemble = pd.concat([wave.rename("wave"), level1a.astype(int).rename("level1a"), inputs, outputs], axis=1)

    parameters = pd.DataFrame({"lower": inputs.min(), "upper": inputs.max(), "default": 1.0})
    parameters.loc["l_vg_soil", "default"] = parameters.loc["l_vg_soil", "lower"]
    limits, matched = (pd.DataFrame(ends, ["lower", "upper"]).T for ends in (LIMITS, LIMITS | {"nbp": MATCHED_NBP}))
    observations = pd.DataFrame({"value": matched.mean(axis=1), "sd": (matched["upper"] - matched["lower"]) / 4})
    named = {"parameters": parameters, "limits": limits, "observations": observations}
    return {"ensemble": ensemble.rename_axis("member")} | {k: table.rename_axis("name") for k, table in named.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path, help="the clone, or its docs/data folder")
    parser.add_argument("out", type=Path, help="a new folder; the tables go in OUT/jules")
    arguments = parser.parse_args()
    folder = arguments.out / "jules"
    tables = {folder / f"{name}.csv": table for name, table in build(arguments.clone).items()}
    if taken := [path for path in tables if path.exists()]:
        raise SystemExit(f"{taken[0]} exists already. Remove it, or choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, table in tables.items():
        table.to_csv(path, float_format="%.8g")
    print(f"Wrote {folder}. Now run: EMULATORS_DATA={arguments.out} emulators train study=jules")


if __name__ == "__main__":
    main()

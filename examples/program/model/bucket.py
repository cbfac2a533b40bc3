"""A bucket of soil water under synthetic weather. It stands in for a compiled model.

It reads bucket.nml in its working folder, and writes each month's evapotranspiration to et.csv.
"""

import math
import re
import sys
from pathlib import Path

SITES = {"wet": 4.0, "dry": 1.6}
"""Mean rain in mm/day."""

p = {name: float(value) for name, value in re.findall(r"(\w+) *= *([-+.\de]+)", Path("bucket.nml").read_text())}
if p["drainage"] > 0.55:
    sys.exit("ERROR: the drainage scheme is unstable")

lines = ["site,year,month,et"]
for site, mean_rain in SITES.items():
    water = p["capacity"] / 2
    for year in range(2009, 2016):
        for month in range(1, 13):
            phase = 2 * math.pi * (month - 7) / 12
            rain = 30 * mean_rain * (1 - 0.7 * math.cos(phase)) * (1 + 0.3 * math.sin(2.4 * year))
            demand = 30 * p["alpha"] * (2.2 + 1.6 * math.cos(phase))
            water = min(water + rain, p["capacity"])
            et = water * (1 - math.exp(-demand / p["capacity"]))
            water = (water - et) * (1 - p["drainage"])
            lines.append(f"{site},{year},{month},{et / 30:.4f}")
Path("et.csv").write_text("\n".join(lines) + "\n")

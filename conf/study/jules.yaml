# @package _global_
# McNeall, Robertson and Wiltshire's ensemble. examples/jules builds these files; point EMULATORS_DATA at them.
title: JULES-ES-1.0 perturbed-parameter ensemble (McNeall, Robertson and Wiltshire)
out: results/jules
checkpoint: checkpoints/jules.safetensors
data:
  path: ${oc.env:EMULATORS_DATA,../shared/data}/jules/ensemble.csv
  space: ${oc.env:EMULATORS_DATA,../shared/data}/jules/parameters.csv
  outputs: ["npp:c4PftFrac"]
  where: level1a == 1
  units: { npp: GtC/yr, nbp: GtC/yr, rh: GtC/yr, fLuc: GtC/yr, fHarvest: GtC/yr, cSoil: GtC, cVeg: GtC, "*Frac": "%" }
validation:
  shuffle: false
observations: ${oc.env:EMULATORS_DATA,../shared/data}/jules/observations.csv
limits: ${oc.env:EMULATORS_DATA,../shared/data}/jules/limits.csv

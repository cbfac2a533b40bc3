# @package _global_
# McNeall, Robertson and Wiltshire's ensemble. examples/jules builds these files; point EMULATORS_DATA at them.
defaults:
  - override /model: gp # As in the paper. analysis.cutoff=3 gives its rule too.

title: JULES-ES-1.0 perturbed-parameter ensemble (McNeall, Robertson and Wiltshire)
out: results/jules
checkpoint: checkpoints/jules.safetensors
data:
  path: ${oc.env:EMULATORS_DATA,../shared/data}/jules/ensemble.csv
  space: ${oc.env:EMULATORS_DATA,../shared/data}/jules/parameters.csv
  outputs: ["npp:c4PftFrac", "*_anom"]
  where: level1a == 1
  units:
    { "npp*": GtC/yr, "nbp*": GtC/yr, "rh*": GtC/yr, "fLuc*": GtC/yr, "fHarvest*": GtC/yr, "cSoil*": GtC, "cVeg*": GtC, "*Frac*": "%" }
validation:
  shuffle: false
observations: ${oc.env:EMULATORS_DATA,../shared/data}/jules/observations.csv
limits: ${oc.env:EMULATORS_DATA,../shared/data}/jules/limits.csv
failures:
  where: wave == 0
  collapsed: npp < 1
learn:
  stages: # The thresholds are 0.9 and 0.15 of the design's ranges.
    wave 0: wave == 0
    ran: and npp == npp
    low f0_io: and f0_io < 1.07313
    high b_wl_io: and b_wl_io > 0.81296
    wave 1: wave == 1
  projection: cVeg_anom # The ensemble ends in 2014, so the change since 1850 stands in for a projection.
  candidates: ["npp:c4PftFrac"]
sensitivity:
  methods: [one_at_a_time, fast, filtering, nroy]
  outputs: ["npp:c4PftFrac"]
analysis:
  next_wave: 500

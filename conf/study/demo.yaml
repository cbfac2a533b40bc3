# @package _global_
title: "Demo: a synthetic ensemble of the built-in teaching model"
out: results/demo
checkpoint: checkpoints/demo.safetensors
data:
  synthetic_runs: 400
  path: ${out}/synthetic/ensemble.csv
  space: ${out}/synthetic/parameters.csv
  outputs: [npp, nbp, cVeg, cSoil, et]
  units: { npp: GtC/yr, nbp: GtC/yr, cVeg: GtC, cSoil: GtC, et: mm/yr }
transforms: { cVeg: sqrt, cSoil: sqrt }
bounds: { npp: [0, null] }
observations: ${out}/synthetic/observations.csv

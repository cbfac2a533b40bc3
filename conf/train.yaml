defaults:
  - launcher
  - data: default
  - model: gp
  - trainer: default
  - analysis: default
  - _self_
  - study: null

validation:
  folds: 5 # refits; 0 leaves only the closed-form leave-one-out
  shuffle: true # if false, a run's fold is its position modulo the number of folds

transforms: null # by output, as {cVeg: log}
bounds: null # by output, as {cVeg: [0, null]}
checkpoint: null # by default checkpoints/DATA-MODEL.safetensors
observations: null # a table of name, value, sd [, discrepancy] or name, lower, upper
limits: null # a table of name, lower, upper to test the predicted mean against
out: null # the folder for results and the report; by default results
title: null
device: auto
seed: 0

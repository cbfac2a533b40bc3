defaults:
  - launcher
  - _self_
  - study: null

data: # as for train; give a space with defaults, as those that are not sensitive are held there
  path: null
  inputs: null
  outputs: null
  space: null
  key: null
  where: null
  units: null
  keep_extremes: false
  weights: null
  periods: null
  first_run: null
reference: null # a member, such as default: screen each output's RMSE from that run
transforms: null # for skewed outputs, as {cVeg: log}
threshold: 0.01 # the least score of a sensitive parameter
most: null # select no more than this many
settings: null # those of the mars model, as {degree: 3}
out: results/screen # the folder for results and the report
title: null
seed: 0

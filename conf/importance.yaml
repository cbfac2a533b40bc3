defaults:
  - launcher
  - _self_
  - study: null

data: # as for train
  path: null
  inputs: null
  outputs: null
  space: null
  key: null
  where: null
  units: null
  keep_extremes: false
  periods: null
  first_run: null
ampsit: null # in place of data: a configAMPSIT.json, or the folder or zip of its text files
select: null # part of each field, by coordinate, as {region: land, level: [1, 2], step: {first: 10, last: 30, every: 2}}
methods: null # by default lasso, svm, cart, random_forest, xgboost, gp and bayesian_ridge
settings: null # by method, as {random_forest: {trees: 200}}
folds: null # hold out each in turn; by default 70 % of the runs train and 30 % test
tune: 0 # how many settings of each method to try
permutation: false # also each method's permutation importance
samples: null # base rows for Sobol indices; null doubles them from 2048 until the indices converge
second_order: true
convergence:
  check: false # repeat with fewer runs, and say whether there are enough; any key below implies it
  sizes: null # numbers of runs; by default 1/8, 1/4, 1/2, 3/4 and all
  tolerance: 0.05 # how far a share may move from half the runs to all
  outputs: null # by default all
  select: null # by default as above
workers: null # processes
out: results/importance # the folder for results and the report
title: null
device: auto
seed: 0

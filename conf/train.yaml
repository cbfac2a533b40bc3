defaults:
  - launcher
  - data: default
  - model: default
  - trainer: default
  - analysis: default
  - sensitivity: default
  - rollout: default
  - _self_
  - study: null
  - sweep: null

split: # of a grid or a stream
  validation: null # shares of the cells, unless a column gives each one's side; by default 0.1, or 0 of under ten cells
  test: null
  held_out_scenarios: [] # seen only in the test; with no test cells, they are the test
  seed: 0
validation:
  folds: null # refits; by default 5 for model=gp or kriging on a plain table, and otherwise 0
  shuffle: true # if false, a run's fold is its position modulo the number of folds
shapley:
  rows: null # how many test or training rows to explain, or a table; by default 500 if groups are given, or else none
  background: 100 # how many training rows, or a table
  groups: null # correlated, or as {soil: [clay, sand]}; by default the space's
  method: players # or sums
  outputs: null
  correlation: 0.7
  exact_up_to: 12
  permutations: 1000
failures:
  explain: false # find the thresholds that explain failed runs; either key below implies it
  collapsed: null # a condition met by runs that finished but are of no use, as npp < 1
  where: null # the rows to look at; by default data.where
learn:
  stages: null # conditions by name, whose rows are counted
  projected: 100000 # candidates for the optical-depth and least-implausibility plots; 0 leaves them out
  inputs: null # of those plots; by default the five that matter most
  bands: true # the constrained projection: of all outputs, of those named, or false
  projection: null # an output to be narrowed, by which to rank further observations
  candidates: null # those observations: names, or their sd by name; by default all other outputs
free: # match again with some inputs freed for each PFT, and draw the next wave from that; see docs/clm.md
  inputs: null # names or patterns
  by: null # the outputs' coordinate that gives each cell's PFT, or labels by output, as {pft: {oak_lai: 7}}
  labels: null # the PFTs to keep; by default all
runs: # a folder for each run of analysis.next_wave; these are the keys of `emulators design`
  folder: null # by default OUT/runs
  template: null
  namelist: null
  netcdf: null
  json: null
  ranges: null
  multipliers: null
  append: null
  leave_out: null
  ignore: null

transforms: null # by output, as {cVeg: log}
bounds: null # by output, as {cVeg: [0, null]}
budgets: null # equations that every prediction closes, as ["Total = VegC + SoilC"]; see docs/budgets.md
state: null # a grid's outputs that feed the next step, as [VegC, SoilC]; see docs/state.md
lags: null # with state, further inputs: those of so many steps before, as {temp: [1, 2]}
running_means: null # likewise, means over so many steps, as {prec: 10}
horizon: null # with state, the steps in the longest rollout that a net trains on
components: null # for each field, or by name; by default held-out error decides
tune: null # true, a number of trials, or ranges by setting, as {depth: [2, 4]}; see docs/tuning.md
derived: null # sums of outputs or cells by name, as {change: {late: 1, early: -1}}; see docs/derived.md
emulators: null # several from one study, as {NAME: {outputs: [...], model: {...}}}
checkpoint: null # by default checkpoints/DATA-MODEL.safetensors
observations: null # a table of name, value, sd [, discrepancy] or name, lower, upper; a NetCDF file; or a list
observed: # the errors of observed fields: a number or a variable's name, or these by field
  sd: null
  discrepancy: null
  output: null # for a table whose rows are cells: their field,
  along: null # and the columns of their coordinates
observation_covariance: null # a table with the observations' names down its first column and across its top
limits: null # a table of name, lower, upper to test the predicted mean against
out: null # the folder for results and the report; by default results
title: null
device: auto
seed: 0

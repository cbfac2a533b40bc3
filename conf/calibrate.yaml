defaults:
  - launcher
  - rollout: default
  - _self_
  - study: null
  - model: null

checkpoint: null # the emulator, or one for each site as {SITE: FILE}; with data.path, where to save the new one
derived: null # sums of the emulator's outputs or cells, as in train
observations: null # a table of name, value, sd [, discrepancy]; a NetCDF file; a list of these; or {SITE: ...}
observed: # the errors of observed fields, or the sd of a simulator's streams: a number or a variable's name, or these by name
  sd: null # 0 leaves it to be found from the residuals
  discrepancy: null
  output: null # for a table whose rows are cells: their field,
  along: null # and the columns of their coordinates
default_run: null # a NetCDF file of the simulator's outputs at its defaults, to measure the gain from
data: # runs to fit an emulator to first, in place of a checkpoint
  path: null
  inputs: null
  outputs: null
  space: null
  weights: null
  test: null # other runs, to score it on
model: auto
simulator: null # file.py:function or module:function, in torch, in place of a checkpoint; it needs space, and a table of observations or one for each site
flux_table: null # monthly weather, GPP and ET at flux sites: calibrates the built-in land model instead
sites: null # of that table; by default all
streams: null # of a simulator; by default all
space: null # a simulator's parameters, or other bounds
inputs: null # the parameters to calibrate, as names or patterns; by default all
fixed: null # values to hold, as {a: 0.5}
prior: null # means by name; by default each default, or the middle of the range
prior_sd: null # by name; by default 40 % of the range, and inf is flat (.inf in a YAML file)
prior_covariance: null # a table with names down its first column and across its top
observation_covariance: null # likewise, or one for each site
errors: checked # against the residuals; or stated
method: null # how the optimum is found: hessian; or sampled, the default where there is no gradient
each_site: true # also calibrate each site alone
starts: 8
mcmc:
  steps: 0 # of each chain; 0 runs them until they converge
  walkers: null
out: results/calibration # the folder for results and the report
title: null
device: auto
seed: 0

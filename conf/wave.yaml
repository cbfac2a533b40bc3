defaults:
  - launcher
  - _self_
  - model: null

step: status # start, propose, record, import, match, status or report
folder: ??? # the study folder

# start
space: null # the parameters' table
observations: null
outputs: null # to record and emulate besides the observed ones
observed: # the errors of observed fields: a number or a variable's name, or these by field
  sd: null
  discrepancy: null
  output: null # for a table whose rows are cells: their field,
  along: null # and the columns of their coordinates
observation_covariance: null # a table with the observations' names down its first column and across its top
confidence: null # 0.95: the least chance that the true parameters pass every wave
cutoff: null # the papers' rule instead, usually 3
nth: null # likewise, by the n-th largest implausibility
model: null # auto
transforms: null # log, sqrt or logit, by output name
collapsed: null # a condition under which a run counts as failed, such as "npp < 1"
seed: null # 0

# propose
n: null # ten runs for each parameter
method: null # of the first wave: maximin, sobol, lattice or latin_hypercube
risk: null # 0.5: no run is proposed whose probability of failure is higher
template: null # these write a folder for each run, as in design
namelist: null
netcdf: null
json: null
ranges: null
multipliers: null
append: null
leave_out: null
ignore: null

# record and import
results: null # a table, a list of them, or a pattern such as "runs/*/result.csv"
key: null # the column that names each run
where: null
replace: null # true: new values win a conflict; with start, new settings; with propose, a new design

out: null # for propose, where the run folders go; for report, the page
title: null # of the report
device: auto

defaults:
  - launcher
  - _self_
  - study: null

space: null # a table of name, lower, upper and default

# The simulator is one of: simulator, program.command, sites; or none of them, with step=propose.
simulator: null # module:function, file.py:function, or a checkpoint
vectorised: false # the function takes many rows at once
program:
  command: null # the program and its arguments, as a list
  template: null # files or folders to copy for each run, with {{ parameter }} and {{ member }} filled in
  namelist: null # Fortran namelists in which to change each parameter's value
  output: null # the files that it writes in its folder; by default, what it prints
  variables: null # which of their variables to keep
  stdin: null # a file of the run's folder to give it as input
  env: null # environment variables to add
  netcdf: null # this and the rest are as in design
  json: null
  ranges: null
  multipliers: null
  append: null
  leave_out: null
  ignore: null
sites: null # a table of flux sites, at which to run the built-in land model

observations: null # NetCDF, or a table with a row for each time and place; without them, the simulator returns its score
outputs: null # the observed variables to fit; by default all
objective: null # rmse (the default), nse, kge, mae or module:function; a list gives a Pareto set
maximise: false # for a score of your own
weights: null # area, equal, or a variable of the observations; by default area on a grid with latitudes
held_out: null # years that are kept for the check, as 2014:2015
check: # where the held-out years need a run of their own, what differs in it
  simulator: null
  command: null
  template: null
  namelist: null
regions: null # a label in the observations, or boxes as {NAME: [south, north, west, east]}

screen: false # first find the parameters that matter: true for ten runs a parameter, or the number of runs
keep: null # the most parameters to keep; by default their scores decide
screen_outputs: null # the outputs to screen on; by default those that are fitted
screen_by: whole # or rmse: each output's distance from the default run, as in the CLM4 study

method: gp # or asmo
budget: 133 # the most runs, not counting the screening's
initial: null # the size of the first design
batch: null # runs proposed at once; by default one for each worker
patience: null # stop when this many runs in a row bring no gain
seed: 0

workers: null # runs at once; by default one, or on Slurm the whole batch
time_limit: null # seconds for one run
slurm: null # options for each run's job, as {partition: short, mem_gb: 8}
retry: false # make the failed runs again
accept_changes: false # keep the runs in out although the simulator has changed since it made them

step: run # or propose and record in turn, to make the runs yourself
results: null # for record: tables with a member column, or files with a run's name in their path
key: null # the column that names the runs, if not member
failed: null # for record: runs that will give no result
replace: false # for record: let results replace different ones

out: optimisation # gets the runs, the results and report.html; the same command resumes it
title: null

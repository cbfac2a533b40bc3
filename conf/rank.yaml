defaults:
  - launcher
  - _self_

data: # as for train; each run moves one parameter from its default
  path: null
  inputs: null
  outputs: null
  space: null
  key: null
  where: null
  units: null
  keep_extremes: true # one parameter may dwarf the rest
  weights: null
  periods: null
  first_run: null
out: ranking.csv

defaults:
  - launcher
  - _self_

files: ??? # a pattern such as runs/{member}/wrfout_d01_*, a list of paths, or paths by member
design: ??? # a table of the parameters, with a member column; without one, its rows are numbered from 1
variables: ??? # names in the files
places: null # by name, as {land: {x: 100, y: 105, size: 3}, alps: {lat: [45, 48], lon: [5, 16]}}; by default every cell
levels: null # positions from 0: one, a list or {first: 0, last: 9, every: 1}; or these by dimension
times: null # likewise, and dates may stand for positions
inputs: null # the design's columns that are parameters; by default all
key: null # the design's column that names each run
out: ensemble.nc

defaults:
  - launcher
  - _self_

checkpoint: ???
data:
  path: ??? # a table with a column for each input, or gridded sources
  grid: null # by default, true if the path has scenarios or the emulator state, or the emulator had cells and out is .nc or the path a map
  where: null # these five are for a grid, as in train
  units: null
  rename: null
  disturbed: null
  initial_year: null
derived: null # further sums of outputs or cells, as in train
initial: null # with state: that before each cell's first year, as {VegC: 2} or a file; by default the grid's own first state
start: null # with state: the year whose state to start from
out: predictions.csv # or .nc, or .parquet
layout: auto # of a grid: map, or cells for a list of them
resolution: null # of a grid's cells, in degrees, or [lat, lon]; by default only what the source shows
device: auto

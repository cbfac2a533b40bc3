defaults:
  - launcher
  - _self_

checkpoint: ???
data:
  path: ??? # a table with a column for each input
out: predictions.csv # or .nc, or .parquet
device: auto

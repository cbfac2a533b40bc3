path: null # a file, or a list of files to join on the key
inputs: null # names, patterns, first:last ranges and !exclusions; by default the space's parameters
outputs: null
space: null # a table of name, lower, upper; by default the range of the runs
key: null # the column that names each run
where: null # a condition on the rows
units: null # by name, as {npp: GtC/yr}
keep_extremes: false # keep finite values however far out they lie
synthetic_runs: 0 # first run the built-in land model this many times, into OUT/synthetic

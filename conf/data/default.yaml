path: null # a file, or a list of files to join on the key; for a grid, also {SCENARIO: files}
inputs: null # names, patterns, first:last ranges and !exclusions; by default the space's parameters
outputs: null
space: null # a table of name, lower, upper; by default the range of the runs
key: null # the column that names each run
where: null # a condition on the rows
units: null # by name, as {npp: GtC/yr}
keep_extremes: false # keep finite values however far out they lie
weights: null # for the cells of a field: area, or the name of a variable; or these by field
periods: null # means of time series, as {modern: 1995-2014, anom: 1995-2014 minus 1850-1869}
first_run: null # in a NetCDF file whose runs have no names, the position of the design's first, from 0
grid: null # rows are cells; by default, if there are scenarios or places that repeat over years
stream: false # leave the rows on disk, for model=mlp
scratch: null # the folder for a stream's shuffled copy
rename: null # for a grid: new names by old ones
disturbed: null # for a grid: the year of the disturbance, or the column that holds it
initial_year: null # for a grid: the year of the *_init pools
biome: null # for a grid: the column of biomes; biome and veg_class are found unasked
split: null # for a grid: the column that gives each cell's side; split is found unasked
synthetic_runs: 0 # first run the built-in land model this many times, into OUT/synthetic
synthetic_cells: 0 # or run it for this many forest cells, under four made-up scenarios

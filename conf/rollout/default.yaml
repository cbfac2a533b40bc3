# What the analyses of an emulator with state work on: outputs such as VegC_2100, rolled out for one cell's forcing.
path: null # the forcing, as for a grid; in train and evaluate, by default data.path
inputs: null # what to vary, as [clay, "initial(VegC)"] or with ranges by name; by default what the forcing keeps constant
outputs: null # by default those that are observed, or else the state
years: null # by default those that are observed, or else the last
cell: null # its number, or [lon, lat], if there are several
scenario: null # if there are several
initial: null # the state before the first year, as {VegC: 2} or a file; by default the forcing's own first state
start: null # the year whose state to start from
where: null # these five are for reading the forcing, as under data
units: null
rename: null
disturbed: null
initial_year: null

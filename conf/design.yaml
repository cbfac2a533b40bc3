defaults:
  - launcher
  - _self_

space: null # a table of name, and lower and upper or percent
n: null # how many runs; by default, ten for each parameter
method: maximin # or sobol, lattice, latin_hypercube, one_at_a_time
seed: 0
default_run: false # add a member called default, with every parameter at its default
prefix: run # members are run0001, run0002 and so on
table: null # a design that you already have, to make run folders for
template: null # files or folders to copy for each run, with {{ parameter }} and {{ member }} filled in
namelist: null # Fortran namelists, folders of them, user_nl_clm or rose-app.conf, in which to change each parameter's value
netcdf: null # base parameter files, in which a parameter is a variable such as fff, or elements such as slatop[pft=3]
json: null # the same for FATES's JSON parameter file
ranges: null # a table of what 0 and 1 mean, in place of space; or {table: ..., lower: ..., upper: ..., variables: ...}
multipliers: null # parameters that scale the files' values, as names or patterns, besides those that the space marks
append: null # parameters to add to user_nl_clm
leave_out: null # parameters to write nowhere
ignore: null # patterns of {{ placeholders }} to leave for another program
out: design # gets design.csv, and runs/MEMBER/

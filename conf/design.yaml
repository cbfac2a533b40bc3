defaults:
  - launcher
  - _self_

space: null # a table of name, and lower and upper or percent
n: null # how many runs; by default, ten for each parameter
method: maximin # or sobol, lattice, latin_hypercube
seed: 0
default_run: false # add a member called default, with every parameter at its default
prefix: run # members are run0001, run0002 and so on
table: null # a design that you already have, to make run folders for
template: null # files or folders to copy for each run, with {{ parameter }} and {{ member }} filled in
namelist: null # Fortran namelists, or folders of them, in which to change each parameter's value
multipliers: null # parameters that scale the namelist's values, as names or patterns, besides those that the space marks
ignore: null # patterns of {{ placeholders }} to leave for another program
out: design # gets design.csv, and runs/MEMBER/

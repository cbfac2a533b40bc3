candidates: 1000000 # how many to draw, or the path of a table
cutoff: 3.0
nth: 1 # judge by the n-th largest implausibility
space: null # a table of other ranges to draw from
keep: 1000000 # the most NROY points to store; null stores all
next_wave: 0 # how many runs to propose within NROY
periods: 50 # for a grid's scores: a length in years, or [first, last] pairs in a list or by name

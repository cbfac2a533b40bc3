candidates: 1000000 # how many to draw, or the path of a table
confidence: null # the least chance that the true parameters are kept: 0.95, unless cutoff or nth is given
cutoff: null # the papers' rule instead: rule out where the implausibility is above this, usually 3
nth: null # likewise, by the n-th largest implausibility
conflicts: true # look for observations in tension, even if the match is not empty
space: null # a table of other ranges to draw from
keep: 1000000 # the most NROY points to store; null stores all
next_wave: 0 # how many runs to propose within NROY
periods: 50 # for a grid's scores: a length in years, or [first, last] pairs in a list or by name
weights: null # for a grid's scores: area, or a file with one variable, such as each cell's land area
resolution: null # the cells' size in degrees, or [lat, lon]; with weights=area it gives totals

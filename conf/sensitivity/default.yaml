methods: [] # all, or any of one_at_a_time, fast, sobol, morris, filtering, nroy, shapley_effects
outputs: null # names or patterns; null takes all
space: null # a table of other ranges to vary the inputs over
samples: null # base rows for Sobol indices; null doubles them from 4096 until the indices converge
second_order: false # Sobol indices of pairs too, at twice the cost
groups: null # also Sobol indices of groups: {soil: [clay, sand]}, or space for the parameter table's groups
fast_samples: null # points on each FAST curve; null suits the number of inputs
filter_samples: 32768 # points for Monte Carlo filtering
nroy_samples: 16384 # the most NROY points to use
top: 10 # an input that no method ranks this high may be marked inactive

defaults:
  - calibrate
  - _self_

outputs: null # to project, as names or patterns; by default all
result: null # an earlier calibration or history match on the same observations, as its file or folder; by default it calibrates
sets: 100 # how many parameter sets to write, of the prior and of the posterior
out: results/projection

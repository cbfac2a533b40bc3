defaults:
  - launcher
  - _self_

runs: null # sweep folders, checkpoints, folders of them or patterns; by default the latest sweep under multirun/
score: pmae # or nrmse, r2; or, for one output, rmse, mae, crps
outputs: null # names or patterns of those to average the score over; by default all
out: null # the folder for comparison.csv; by default the sweep's own

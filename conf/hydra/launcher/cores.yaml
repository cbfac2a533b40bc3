# Jobs side by side on this machine, which share its cores evenly. Needs the extra joblib.
defaults:
  - joblib

n_jobs: 2 # -1 for one on each core, if the memory allows
batch_size: 1

# The set-up of McNeall et al.
name: kriging
kernel: null # matern52 (the default), matern32 or rbf
trend: null # linear (the default) or constant
nugget: null # zero (the default) or fitted
max_steps: null

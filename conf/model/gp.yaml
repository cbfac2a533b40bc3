name: gp
kernel: null # matern52 (the default), matern32 or rbf
trend: null # constant (the default) or linear
nugget: null # fitted (the default) or zero
max_steps: null

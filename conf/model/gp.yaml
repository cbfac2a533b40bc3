name: gp
kernel: matern52 # or matern32, rbf
trend: constant # or linear
nugget: fitted # or zero
max_steps: 200

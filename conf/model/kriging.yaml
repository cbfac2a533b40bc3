# The set-up of McNeall et al.
name: kriging
kernel: matern52
trend: linear
nugget: zero
max_steps: 200

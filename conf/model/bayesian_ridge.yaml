name: bayesian_ridge
prior: 1.0e-6 # the shape and rate of the gamma priors on the two precisions

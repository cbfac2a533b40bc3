name: bayesian_ridge
prior: null # the shape and rate of the gamma priors on the two precisions; 1.0e-6 by default

# @package _global_
# The search of Natel et al. for their forests: 36 jobs. The values lie around those that they chose; see docs/sweeps.md.
defaults:
  - override /model: random_forest

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.trees: 100, 1000
      model.max_samples: 0.2, 0.5, 1.0
      model.max_features: 0.5, 0.8
      model.min_samples_split: 5, 50, 250
model: # scikit-learn's plain forest, as in the paper
  extra_trees: 0
  trend: constant
  joint: true
shapley:
  groups: null

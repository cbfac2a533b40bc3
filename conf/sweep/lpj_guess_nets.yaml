# @package _global_
# The search of Natel et al. for their nets: 48 jobs. The values lie around those that they chose; see docs/sweeps.md.
defaults:
  - override /model: mlp

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.depth: 2, 3
      model.width: 32, 64, 128
      model.activation: relu, tanh
      model.dropout: 0, 0.2
      model.batch_size: 32, 128
shapley:
  groups: null

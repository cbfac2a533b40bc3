# @package _global_
# Optuna searches a net's settings. Needs the extra optuna.
defaults:
  - override /model: mlp
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 30
    n_jobs: 2 # trials proposed at a time; a launcher runs them side by side
    sampler:
      seed: 0
    params:
      model.depth: range(1, 4)
      model.width: choice(32, 64, 128, 256)
      model.activation: choice(silu, tanh, relu)
      model.learning_rate: tag(log, interval(0.001, 0.05))

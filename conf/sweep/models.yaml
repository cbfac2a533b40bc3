# @package _global_
# Which model suits a table of runs? Every one is refitted on the same five folds.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: gp, kriging, deep_ensemble, random_forest
validation:
  folds: 5

# @package _global_
# lpj_guess_nets for study=forest_carbon, where each job trains a net of the stocks and one of the fluxes.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      emulators.stock_net.model.depth: 2, 3
      emulators.stock_net.model.width: 32, 64, 128
      emulators.stock_net.model.activation: relu, tanh
      emulators.stock_net.model.dropout: 0, 0.2
      emulators.stock_net.model.batch_size: 32, 128
emulators:
  stock_net:
    model:
      batch_size: null
  flux_net:
    model: ${emulators.stock_net.model}
  stock_forest: null
  flux_forest: null
shapley:
  groups: null

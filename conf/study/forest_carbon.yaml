# @package _global_
# The set-up of Natel et al., on the built-in teaching model. The data are synthetic: they are not LPJ-GUESS output.
defaults:
  - override /model: random_forest

title: Synthetic forest regrowth on the built-in teaching model
out: results/forest_carbon
checkpoint: checkpoints/synthetic_forest.safetensors
seed: 42
data:
  synthetic_cells: 3448
  path:
    historical: ${out}/synthetic/historical.nc
    rcp26: ${out}/synthetic/rcp26.nc
    rcp45: ${out}/synthetic/rcp45.nc
    rcp70: ${out}/synthetic/rcp70.nc
    rcp85: ${out}/synthetic/rcp85.nc
  inputs: [
      time_since_disturbance, temp, prec, insol, temp_min, temp_max, mtemp_max, gdd0, co2,
      soilc_init, litterc_init, vegc_init, clay, silt, sand,
    ]
split:
  held_out_scenarios: [rcp45, rcp70]
model: # of the two forests
  trees: 100 # The paper has 1000, which take ten times as long for much the same error.
  max_samples: 0.2
  max_features: 0.8
  min_samples_split: 250
  extra_trees: 0
  trend: constant
  joint: true
emulators:
  stock_net:
    outputs: [VegC, SoilC, LitterC]
    bounds: { "*": [0, null] }
    model: { name: mlp, depth: 2, width: 64, activation: tanh, dropout: 0.2 }
  stock_forest:
    outputs: [VegC, SoilC, LitterC]
  flux_net:
    outputs: [GPP, NPP, Rh]
    model: { name: mlp, depth: 2, width: 128, activation: relu, dropout: 0.2 }
  flux_forest:
    outputs: [GPP, NPP, Rh]
analysis:
  periods: [[1850, 1899], [1900, 2014], [2015, 2069], [2070, 2100]]
shapley:
  groups:
    initial carbon: [vegc_init, soilc_init, litterc_init]
    climate: [temp, insol, temp_min, temp_max, mtemp_max, gdd0]
    time and CO2: [time_since_disturbance, co2]
    soil: [clay, silt, sand]

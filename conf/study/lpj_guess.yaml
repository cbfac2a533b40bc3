# @package _global_
# TRENDY v11 LPJ-GUESS at the cells of Natel et al., with their biomes and split. EMULATORS_DATA says where it is.
defaults:
  - override /model: auto

title: LPJ-GUESS forest carbon at 3,448 cells (TRENDY v11)
out: results/lpj_guess
checkpoint: checkpoints/lpj_guess.safetensors
data:
  path: ${oc.env:EMULATORS_DATA,../shared/data}/lpj_guess/forest_cells.csv
  grid: true
  inputs: [temp, mtemp_min, mtemp_max, prec, prec_driest, sun, cVeg_init, cSoil_init]
  outputs: [cVeg_final, cSoil_final, gpp_final, npp_final]
  units: { "cVeg_*": kgC/m2, "cSoil_*": kgC/m2, "gpp_*": kgC/m2/yr, "npp_*": kgC/m2/yr }
bounds: { "c*_final": [0, null], gpp_final: [0, null] }
shapley:
  background: 40
  groups:
    initial carbon: [cVeg_init, cSoil_init]
    temperature: [temp, mtemp_min, mtemp_max]
    precipitation: [prec, prec_driest]

# @package _global_
# LPJ-GUESS under six forest managements and four RCPs, from Gregor et al. 2022. EMULATORS_DATA says where it is.
title: LPJ-GUESS carbon pools under forest management, 2030–2130
out: results/lpj_management
checkpoint: checkpoints/lpj_management.safetensors
data:
  path: ${oc.env:EMULATORS_DATA,../shared/data}/lpj_management/{management}_{rcp}/*.out.gz
  where: year >= 2030
  inputs: [temp_mean, temp_min, gdd5, prec, management]
  outputs: [VegC, LitterC, SoilC, HarvSlowC, NEE]
  units: { "*C": kgC/m2, NEE: kgC/m2/yr, "temp_*": degC, prec: mm/yr }
split:
  held_out_scenarios: ["*_rcp45"]
state: [VegC, LitterC, SoilC, HarvSlowC]
bounds: { "*C": [0, null] }
budgets:
  - change(VegC) + change(LitterC) + change(SoilC) + change(HarvSlowC) = -NEE

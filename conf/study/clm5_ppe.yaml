# @package _global_
# The ensemble, ranges and base file of Kennedy et al. (github.com/djk2120/CLM5PPE), as they are. See docs/clm.md.
title: CLM5 leaf area by plant type and biome (Kennedy et al.)
out: results/clm5_ppe
checkpoint: checkpoints/clm5_ppe.safetensors
data:
  path:
    - ${oc.env:EMULATORS_DATA,../shared/data}/clm5_ppe/lhc220926.txt
    - ${oc.env:EMULATORS_DATA,../shared/data}/clm5_ppe/lai_amax_pxb_2003-2007.nc
  first_run: 1 # Run 0 of the output is the default, which is not in the design.
  inputs: "FUN_fracfixers:wc2wjb0"
  outputs: TLAI
observations: ${oc.env:EMULATORS_DATA,../shared/data}/clm5_ppe/targets.csv
observed:
  output: TLAI
  along: pxb
free:
  inputs:
    [froot_leaf, kmax, krmax, leaf_long, leafcn, lmr_intercept_atkin, medlynintercept, medlynslope, psi50, slatop, stem_leaf, theta_cj]
  by: pft
  labels: [1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12, 13, 14, 15] # Those with targets. The rest keep the base file's values.
analysis:
  next_wave: 100
runs:
  netcdf: ${oc.env:EMULATORS_DATA,../shared/data}/clm5_ppe/ctsm51_params.c210217_kwo.c210222.nc
  namelist: ${oc.env:EMULATORS_DATA,../shared/data}/clm5_ppe/user_nl_clm
  ranges:
    table: ${oc.env:EMULATORS_DATA,../shared/data}/clm5_ppe/lhc_220926.csv
    lower: ${oc.env:EMULATORS_DATA,../shared/data}/clm5_ppe/PFTparameters-min.csv
    upper: ${oc.env:EMULATORS_DATA,../shared/data}/clm5_ppe/PFTparameters-max.csv
    variables:
      KCN: [kc_nonmyc, kn_nonmyc, akc_active, akn_active, ekc_active, ekn_active]

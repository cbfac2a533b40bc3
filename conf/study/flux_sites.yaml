# @package _global_
# For `emulators calibrate`. FLUXNET2015 (Pastorello et al. 2020), as prepared for CARDAMOM-FluxVal (Yang et al.).
title: The built-in teaching model, calibrated at FLUXNET2015 broadleaf sites
out: results/flux_sites
flux_table: ${oc.env:EMULATORS_DATA,../shared/data}/flux_sites/broadleaf_monthly.csv
inputs: [light_use, t_opt, t_width, lai_max, bucket_depth, stress_onset, priestley_taylor]
starts: 4

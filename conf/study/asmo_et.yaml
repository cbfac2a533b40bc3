# @package _global_
# The steps of the CLM4 study, on the teaching model and real evapotranspiration. Point EMULATORS_DATA at the table.
title: The teaching land model, optimised on ET at FLUXNET2015 broadleaf sites (Pastorello et al. 2020)
out: results/asmo_et
sites: ${oc.env:EMULATORS_DATA,../shared/data}/flux_sites/broadleaf_monthly.csv
outputs: [et]
held_out: "2012:2016"
screen: 480 # at the usual 160 runs, the splines fit ET too poorly to trust
keep: 7
budget: 66

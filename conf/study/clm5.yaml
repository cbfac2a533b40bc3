# @package _global_
# For `emulators calibrate`. The ensemble and the FLUXNET-based map are those of Dagon et al. (2020).
title: CLM5 latent heat, calibrated through a field emulator (Dagon et al.)
out: results/clm5
model: gp
data:
  path: ${oc.env:EMULATORS_DATA,../shared/data}/clm5_fields/train.nc
  test: ${oc.env:EMULATORS_DATA,../shared/data}/clm5_fields/test.nc
  space: { medlynslope: [0, 1], dleaf: [0, 1], kmax: [0, 1], fff: [0, 1], dint: [0, 1], baseflow_scalar: [0, 1] }
  outputs: [latent_heat]
observations: ${oc.env:EMULATORS_DATA,../shared/data}/clm5_fields/observed.nc
observed:
  sd: 0 # The map comes with none.
default_run: ${oc.env:EMULATORS_DATA,../shared/data}/clm5_fields/default_run.nc

# @package _global_
# Di Santo et al.'s WRF/Noah-MP ensemble, for `emulators importance`. Point EMULATORS_DATA at the folder above it.
title: WRF/Noah-MP sea breeze (Di Santo et al.)
out: results/sea_breeze
data:
  path: ${oc.env:EMULATORS_DATA,../shared/data}/sea_breeze/ensemble.nc
  outputs: [v, theta]
  space:
    DLEAF: { default: 0.040, percent: 50 }
    HVT: { default: 1.117, percent: 50 }
    Z0MVT: { default: 0.112, percent: 50 }
    RHOL_NIR: { default: 0.369, percent: 50 }
    CWPVT: { default: 1.923, percent: 50 }
    LAI_MAR: { default: 0.237, percent: 50 }
convergence:
  check: true
  sizes: [10, 20, 30, 50, 80, 100]
  outputs: [v]
  select: { level: 1, step: { first: 12, last: 36 } } # The day that the paper analyses, after its spin-up.

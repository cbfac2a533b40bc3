# @package _global_
# For `emulators constrain`. Booth et al. (2012) ran the ensemble, and Raoult et al. found T_opt with adJULES.
title: CO2 change in HadCM3C, constrained by T_opt (Booth et al.; Raoult et al.)
out: results/emergent
table: ${oc.env:EMULATORS_DATA,../shared/data}/emergent/booth_2012.csv
observed: 35.392
observed_sd: 0.922
names: { x: T_opt, y: CO2 change }
units: { x: °C, y: ppmv }

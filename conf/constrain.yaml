defaults:
  - launcher
  - _self_
  - study: null

table: null # a row for each member of the ensemble
x: x # the column of the predictor
y: y # the column of the projection
observed: null # the predictor's value,
observed_sd: null # and its standard deviation;
samples: null # or a table of samples, in its only column or in one named as x is;
calibration: null # or the posterior.nc that calibrate wrote
input: null # the calibrated parameter that x is; by default that of the same name
names: null # for the report, as {x: T_opt, y: CO2 change}
units: null # likewise
out: results/constraint # the folder for results and the report
title: null

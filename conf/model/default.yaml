defaults:
  - auto
  - _self_

name: null # auto; or gp, if tune or one of the GP's settings is given; or deep_ensemble, with state

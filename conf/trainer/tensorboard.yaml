defaults:
  - default
  - _self_

tensorboard: true

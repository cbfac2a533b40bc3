defaults:
  - mlp
  - _self_

name: deep_ensemble

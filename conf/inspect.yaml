defaults:
  - launcher
  - _self_

checkpoint: ???
json: false # print the whole manifest

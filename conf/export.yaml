defaults:
  - launcher
  - _self_

checkpoint: ???
format: native # C, Fortran, Java and R; or onnx, torchscript (for FTorch), pt2
dtype: float64 # or float32: what an ONNX file takes and gives. The other formats take both.
out: export # a folder

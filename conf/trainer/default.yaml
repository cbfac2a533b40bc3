log: true # write Lightning's CSV log
log_dir: null # by default logs/NAME beside the checkpoint
tensorboard: false # write TensorBoard's files there too
resume: true # keep a net's progress beside the checkpoint, so that the same command goes on after an interruption

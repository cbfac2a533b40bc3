log: true # write Lightning's CSV log
log_dir: null # by default logs/NAME beside the checkpoint

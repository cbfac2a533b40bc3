"""Training: fitting an emulator, tuning its hyperparameters, and deriving further outputs."""

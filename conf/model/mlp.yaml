name: mlp
depth: null # Hidden layers; 3 by default.
width: null # 64 by default.
activation: null # silu (the default), tanh or relu
dropout: null # 0 by default.
members: null # Nets whose mean is the prediction; 1 for mlp, and 8 for deep_ensemble.
warp: null # Learn a curve for each input; true by default.
penalty: null # Strength of the weight penalties. By default, cross-validation chooses it for a small table.
steps: null # These three follow from the number of rows by default.
batch_size: null
learning_rate: null
patience: null # Rounds with no gain on held-out rows before training stops; 10 by default.
mixed_precision: null # By default, for a large table on CUDA.

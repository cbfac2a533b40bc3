name: random_forest
trees: null # 200 by default.
max_features: null # The share of inputs tried at a split; 0.7 by default.
max_samples: null # The share of rows drawn for a tree. By default all, up to 50,000.
min_samples_split: null # By default 5, and more for a large table.
extra_trees: null # The share of trees with random thresholds, all inputs and no repeated rows; 0.5 by default.
trend: null # linear (the default): trees learn what a ridge regression leaves; or constant
joint: null # One forest for all outputs. By default, only past 32 outputs.

name: cart
max_depth: null
min_samples_leaf: null # by default 2, or more in a large table

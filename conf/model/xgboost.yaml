name: xgboost
trees: 150
max_depth: null # by default 3 for a hundred rows, and one more for each tenfold
learning_rate: 0.1
subsample: 0.7

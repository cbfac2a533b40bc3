name: xgboost
trees: null # 150 by default
max_depth: null # by default 3 for a hundred rows, and one more for each tenfold
learning_rate: null # 0.1 by default
subsample: null # 0.7 by default

name: lasso
alpha: null # the L1 penalty, for standardised data; by default cross-validation chooses it
folds: null # 5 by default

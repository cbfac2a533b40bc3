"""Tree models: random forests, CART and gradient boosting."""

name: mars
degree: null # The most factors in a term; 2 by default, and 1 for no interactions.
max_terms: null # The most terms before pruning; 60 by default.
penalty: null # The degrees of freedom that a knot costs. By default it grows with the number of inputs.
tolerance: null # Stop adding terms when a step adds less than this to R²; 0.0001 by default.
knots: null # How many places are tried on each input; 20 by default.
squares: null # true (the default): a term may use an input twice, so pieces can curve; false for Friedman's MARS

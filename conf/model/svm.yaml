name: svm
c: 1.0 # the weight of the errors against the L2 penalty
epsilon: 0.01 # errors below this many standard deviations of the output cost nothing

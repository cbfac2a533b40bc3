name: svm
c: null # the weight of the errors against the L2 penalty; 1.0 by default
epsilon: null # errors below this many standard deviations of the output cost nothing; 0.01 by default

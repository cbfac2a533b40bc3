name: auto
candidates: null # Any of gp, deep_ensemble, mlp and random_forest. By default, those that suit the size of the table.

name: auto
candidates: null # A list of models, or their settings by name. By default, those that suit the size of the table.
kernel: null # This and the rest are for the GP.
trend: null
nugget: null
max_steps: null

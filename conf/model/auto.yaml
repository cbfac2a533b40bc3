name: auto
candidates: null # A list of models, or their settings by name. By default, those that suit the size of the table.
# A setting of the GP chooses the GP.
kernel: null
trend: null
nugget: null
max_steps: null

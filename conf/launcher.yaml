# Hydra's own settings: it writes nothing but a sweep's record, and stays in the user's folder.
defaults:
  - override /hydra/job_logging: none
  - _self_

hydra:
  run:
    dir: .
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f} # to the microsecond, so that two sweeps never share one
    subdir: .
  output_subdir: null
  callbacks:
    sweep:
      _target_: emulators.workflows.sweeps.Sweep
  job:
    chdir: false
  help:
    template: |-
      usage: emulators ${hydra.job.config_name} [KEY=VALUE ...]

      Add -m to sweep over comma-separated values, and --config-dir FOLDER to use your own configs.
      docs/configuration.md explains each key. They are shown here with their present values.

      $CONFIG

# One Slurm job for each, as an array. Needs the extra slurm. Add hydra.launcher.partition and hydra.launcher.account.
defaults:
  - submitit_slurm

name: emulators
timeout_min: 120
cpus_per_task: 4
mem_gb: 16
array_parallelism: 32

"""Sharing work among the processes that torchrun or Slurm started."""

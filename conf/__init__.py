"""Hydra configuration, installed as `emulators.conf`."""

"""Simulators that ship with the package."""

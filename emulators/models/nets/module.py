"""The Lightning module."""

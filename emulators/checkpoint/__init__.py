"""Checkpoints: an emulator in one safetensors file."""

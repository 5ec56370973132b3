"""Checkpoints in and out: safetensors, name tables and the hub."""

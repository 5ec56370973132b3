"""Routed experts that live outside the device: computed on the CPU, or fetched into a small cache."""

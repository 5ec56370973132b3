"""Prefill and decode steps, sampling, and the loops over them."""

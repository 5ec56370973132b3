"""Wiring: the decoder and its cache, the vision tower and the VAE."""

"""Frozen, hashable descriptions of models."""

"""Batch jobs: rows in, results out, resumable."""

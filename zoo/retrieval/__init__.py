"""Embedding texts, and scoring documents against a query."""

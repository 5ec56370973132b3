"""A model as lm-eval sees it."""

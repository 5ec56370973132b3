"""Where a model's weights go, and whether they fit."""

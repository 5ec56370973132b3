"""Open multimodal models in JAX."""

"""A tiny vision model and a tiny VAE that ship with the package, the scenes they know, and how they were trained."""

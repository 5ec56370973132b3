"""The VAE of latent diffusion models, from its layers to its files."""

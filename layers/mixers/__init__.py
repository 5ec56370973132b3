"""The parts of a decoder's layers that pass information between tokens. Importing a mixer's module registers it."""

from zoo.layers.mixers import attention, delta_net, gated_conv, kda, latent_attention  # noqa: F401

"""All the weights of a language model, under the keys that `params` has."""

from flax import nnx

from zoo.configs.model import ModelConfig
from zoo.models.decoder import Decoder
from zoo.models.tower import Tower


class ModelWeights(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.decoder = Decoder(config.decoder)
        self.tower = Tower(config.vision) if config.vision else None

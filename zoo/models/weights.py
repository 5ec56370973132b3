"""All the weights of a language model, under the keys that `params` has."""

from collections.abc import Mapping

from flax import nnx

from zoo.configs.model import ModelConfig
from zoo.configs.quantization import INT8, Format
from zoo.layers.weights import Path, Weight, shape_of
from zoo.models.decoder import Decoder
from zoo.models.tower import Tower


class ModelWeights(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.decoder = Decoder(config.decoder)
        self.tower = Tower(config.vision) if config.vision else None


def quantized_formats(weights: Mapping[Path, Weight], target: Format | None) -> dict[Path, Format]:
    """The format of each weight that `quantize=` changes: the decoder's matrices, but for its routers and gates.

    int4 goes to the bulk, which is the experts if there are any and else the layers. The rest gets int8.
    """
    if target is None:
        return {}
    matrices = [p for p, w in weights.items() if p[0] == "decoder" and w.quantizable and shape_of(w)[-2] > 1]
    bulk = "experts" if any("experts" in path for path in matrices) else "blocks"
    return {path: target if bulk in path else INT8 for path in matrices}

"""transformers' pass over our prompt. Each of its results is compared with ours, and then replaced by ours.

So every layer starts from the same input on both sides: rounding does not add up, and a fault shows in one step.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from zoo.checkpoint.origin import Origin
from zoo.configs.vision import TiledVisionConfig
from zoo.verification.reference.prompts import compare_prompts
from zoo.verification.reference.routing import settle_ties
from zoo.verification.reference.staging import quiet, staged
from zoo.verification.reference.streamed import Streamed
from zoo.verification.report import Step
from zoo.verification.trace import Trace


def compare_language_model(origin: Origin, ours: Trace, advance: Callable[[], object]) -> list[Step]:
    """`advance` is called for each layer."""
    with staged(origin) as folder, quiet(transformers), torch.no_grad():
        steps, arguments = compare_prompts(folder, ours)
        if arguments is None:
            return steps
        theirs = Streamed(folder, sees=ours.image is not None, hears=ours.audio is not None, advance=advance)
        follower = _Follower(ours, steps)
        if isinstance(ours.config.vision, TiledVisionConfig) and ours.image is not None:
            follower.follow_tiles(theirs.model.model)
        elif ours.image is not None and hasattr(getattr(theirs.model.model, "visual", None), "blocks"):
            both = ours.inputs.positions, theirs.model.model.get_rope_index(**arguments)[0]
            steps.append(Step.of_tokens("positions", *(positions[:, 0].T.tolist() for positions in both)))
            follower.follow_tower(theirs.model.model.visual)
        # Other towers are compared as a whole, in the embeddings.
        follower.follow_decoder(theirs.decoder)
        # Given a count, Gemma's last layers would run on those columns alone.
        columns = torch.arange(-ours.values["logits"].shape[1], 0)
        logits = theirs.model(**arguments, use_cache=False, logits_to_keep=columns).logits
        return [*steps, Step.of_vectors("logits", ours.values["logits"], logits.numpy())]


class _Follower:
    """Hooks on the reference's modules, which append to `steps` as it runs."""

    def __init__(self, ours: Trace, steps: list[Step]) -> None:
        self._ours, self._steps, self._note = ours, steps, ""

    def follow_tower(self, tower: Any) -> None:
        values, places = self._ours.values, _places_in_tower(self._ours)
        for index, block in enumerate(tower.blocks):
            patches = values["tower_hidden"][index][0, places]
            self._after(block, f"tower block {index}", patches.reshape(-1, patches.shape[-1]))
        for index, features in values.get("deepstack_features", {}).items():
            self._after(tower.deepstack_merger_list[index], f"deepstack merger {index}", features[0, places])
        self._after(tower.merger, "tower merger", values["tower_features"][0, places])

    def follow_tiles(self, model: Any) -> None:
        values, tower, pictures = self._ours.values, self._ours.config.vision, self._ours.inputs.pictures
        places = np.array([picture.start + np.arange(picture.tokens) for picture in pictures])
        side = tower.patches_a_side // tower.merge_size
        for index, block in enumerate(model.vision_model.encoder.layers):
            by_token = values["tower_hidden"][index][0, places].reshape(len(places), side, side, tower.merge_size, -1)
            self._after(block, f"tower block {index}", by_token.swapaxes(2, 3).reshape(len(places), -1, tower.width))
        self._after(model.connector, "tower merger", values["tower_features"][0, places])

    def follow_decoder(self, decoder: Any) -> None:
        values, norm = self._ours.values, getattr(decoder, "embedding_norm", None) or decoder.norm
        self._before(decoder.layers[0], "embeddings", values["embeddings"])
        # Deepstack features are added between the layers, so a layer's result is taken where the next one gets it.
        for index, following in enumerate([*decoder.layers[1:], norm]):
            self._before(following, f"layer {index}", values["hidden"][index])
        for index, ids in values.get("expert_ids", {}).items():
            (router,) = (
                part
                for name, part in decoder.layers[index].named_modules()
                if name.rpartition(".")[2] in ("gate", "router")
            )
            router.register_forward_hook(functools.partial(self._route, torch.tensor(ids[0]).long()))
        self._after(norm, "final norm", values["final_hidden"])

    def _before(self, module: Any, name: str, ours: np.ndarray) -> None:
        module.register_forward_pre_hook(lambda _, given: (self._replaced(name, ours, given[0]), *given[1:]))

    def _after(self, module: Any, name: str, ours: np.ndarray) -> None:
        module.register_forward_hook(lambda _, given, result: self._replaced(name, ours, result))

    def _replaced(self, name: str, ours: np.ndarray, theirs: torch.Tensor) -> torch.Tensor:
        self._steps.append(Step.of_vectors(name, ours, theirs.numpy(), self._note))
        self._note = ""
        return torch.tensor(ours) if ours.shape == theirs.shape else theirs

    def _route(self, our_ids: torch.Tensor, router: Any, arguments: Any, result: Any) -> Any:
        result, self._note = settle_ties(router, arguments, result, our_ids)
        return result


def _places_in_tower(ours: Trace) -> np.ndarray:
    """The picture's positions in the prompt, in the order of the reference's tower, which goes window by window."""
    (picture,), tower = ours.inputs.pictures, ours.config.vision
    assert tower is not None
    places = np.arange(picture.tokens)
    if tower.window is not None:
        rows, columns = np.divmod(places, np.asarray(picture.patches.grid)[1] // tower.merge_size)
        side = tower.window // tower.merge_size
        places = np.lexsort((places, columns // side, rows // side))
    return picture.start + places

"""A model's LoRA adapter."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any, Self

from zoo.checkpoint.origin import Origin
from zoo.checkpoint.source import TEMPLATE_FILES
from zoo.configs.model import ModelConfig
from zoo.errors import InputError
from zoo.inputs.chat import read_chat_template
from zoo.inputs.processor import Processor
from zoo.layers.weights import Params
from zoo.models.explicit import with_auto_axes
from zoo.training import lora
from zoo.training.adapter_files import open_adapter, read_adapter, write_adapter
from zoo.training.recipe import checked_number


class TakesAdapters:
    """The part of `Model` that is about LoRA. A model that these return shares its base weights with this one."""

    config: ModelConfig
    params: Params
    processor: Processor
    origin: Origin | None

    @with_auto_axes
    def with_lora(
        self, rank: int = 8, *, alpha: float | None = None, targets: str | Sequence[str] = "all-linear", seed: int = 0
    ) -> Self:
        """This model with a new adapter, which changes nothing until it is trained.

        Args:
            alpha: Updates are scaled by alpha / rank. By default twice the rank.
            targets: Patterns over transformers' names of projections, such as "q_proj", "experts" or "visual".
                "all-linear" is every projection in the decoder's layers but the routed experts.
        """
        rank = int(checked_number("rank", rank, whole=True))
        alpha = 2 * rank if alpha is None else checked_number("alpha", alpha)
        seed = int(checked_number("seed", seed, whole=True, positive=False))
        sites = lora.sites_of(self.config, self.params)
        return self._with(lora.attach(self.params, sites, lora.new_updates(sites, targets, rank, alpha, seed)))

    @with_auto_axes
    def with_adapter(
        self, adapter: str | os.PathLike[str], *, revision: str | None = None, subfolder: str | None = None
    ) -> Self:
        """This model with an adapter in PEFT's format, from a folder or the hub."""
        sites = lora.sites_of(self.config, self.params)
        source = open_adapter(adapter, revision=revision, subfolder=subfolder)
        updates = read_adapter(
            source, sites, functools.partial(lora.is_base_weight, self.config, self.params, self.origin)
        )
        trained_with, own = read_chat_template(source.small_files(TEMPLATE_FILES[:1])), self.processor.template
        if trained_with and trained_with.sources[0].strip() != (own and own.sources[0].strip()):
            warnings.warn(
                f"the adapter {source.name} comes with another {TEMPLATE_FILES[0]}, but the model keeps its own; "
                "to use that one, put it in a copy of the model's folder",
                stacklevel=3,
            )
        return self._with(lora.attach(self.params, sites, updates))

    @with_auto_axes
    def save_adapter(
        self, folder: str | os.PathLike[str], *, base_model: str | None = None, overwrite: bool = False
    ) -> None:
        """Write the adapter alone, in PEFT's format. `base_model` tells other tools what to load under it."""
        sites = self._adapted_sites()
        write_adapter(folder, sites, lora.updates_in(self.params, sites), base_model=base_model, overwrite=overwrite)

    @with_auto_axes
    def merged(self) -> Self:
        """This model with its adapter added into its weights, none of which is then quantised."""
        self._adapted_sites()
        return self._with(lora.merge(self.params))

    def _adapted_sites(self) -> dict[str, lora.Site]:
        if not lora.has_adapter(self.params):
            raise InputError("this model has no adapter; with_lora and with_adapter return one that has")
        return lora.sites_of(self.config, self.params)

    def _with(self: Any, params: Params) -> Any:
        return dataclasses.replace(self, params=params)

"""Name tables for checkpoints that keep the decoder or the head under names of their own."""

import dataclasses
import re
from dataclasses import dataclass

from zoo.checkpoint.formats import as_unquantized
from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.model import ModelConfig
from zoo.configs.quantization import Format
from zoo.errors import InputError
from zoo.families.registry import family_of

_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Prefixes:
    """What precedes `layers.0...` and the head's `weight`. None leaves it to the family to find."""

    weight_prefix: str | None = None
    lm_head_prefix: str | None = None

    def __post_init__(self) -> None:
        for name, prefix in vars(self).items():
            if not isinstance(prefix, str | None):
                raise InputError(f"{name} must be a string, not {prefix!r}")

    @property
    def head_name(self) -> str:
        return _HEAD if self.lm_head_prefix is None else f"{_dotted(self.lm_head_prefix)}weight"

    def for_listing(self, config: ModelConfig, listing: Listing) -> ModelConfig:
        """Embedding models are saved without the class that has the head, and so without its prefix too."""
        is_bare = "norm.weight" in listing and not any(name.startswith(self.head_name) for name in listing)
        if config.decoder.tied_head or self.lm_head_prefix is not None or not is_bare:
            return config
        return dataclasses.replace(config, decoder=dataclasses.replace(config.decoder, tied_head=True, headless=True))

    def name_table(self, config: ModelConfig, listing: Listing, fp8: Format | None = None) -> NameTable:
        """The family's table for these tensors, some of which may be quantised."""
        unquantized, formats = as_unquantized(listing, fp8)
        table = self._renamed_table(config, unquantized)
        table.set_formats(formats)
        return table

    def _renamed_table(self, config: ModelConfig, listing: Listing) -> NameTable:
        """Made as if the tensors had their published names, and then renamed."""
        family = family_of(config)
        if self == Prefixes():
            return family.name_table(config, listing)
        published = self._published_names(family.name_table(config, {}), listing)
        table = family.name_table(config, {**listing, **{new: listing[old] for old, new in published.items()}})
        for stored, name in published.items():
            if table.skipped.match(name):
                table.skip(f"{re.escape(stored)}$")
        root = _root(table)
        table.rename("decoder", lambda name: self._stored_name(name, root))
        return table

    def _published_names(self, table: NameTable, listing: Listing) -> dict[str, str]:
        """Stored name -> published name, for the tensors under these prefixes."""
        names = {}
        if self.weight_prefix is not None:
            root, prefix = _root(table), _dotted(self.weight_prefix)
            ends = (table.entries["decoder", part, "weight"][0].name for part in ("embedding", "norm"))
            children = tuple(prefix + child.removeprefix(root) for child in (*ends, "layers.", "mtp."))
            names = {name: root + name.removeprefix(prefix) for name in listing if name.startswith(children)}
        return names | ({self.head_name: _HEAD} if self.head_name in listing else {})

    def _stored_name(self, name: str, root: str) -> str:
        if name.endswith(_HEAD):
            return name if self.lm_head_prefix is None else self.head_name
        return name if self.weight_prefix is None else _dotted(self.weight_prefix) + name.removeprefix(root)


def _root(table: NameTable) -> str:
    return table.entries["decoder", "blocks", 0, "mixer_norm", "weight"][0].name.partition("layers.")[0]


def _dotted(prefix: str) -> str:
    return prefix and f"{prefix.removesuffix('.')}."

"""What a family of language models has to say about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.decoder import BlockConfig, DecoderConfig
from zoo.configs.fields import Fields
from zoo.configs.model import ModelConfig
from zoo.inputs.preprocessor import Preprocessor


@dataclass(frozen=True)
class Family:
    """`model_types` are the values in config.json that mean this family; the first is its name.

    `name_table` follows the spelling of the tensors in a listing, or the published one if the listing is empty.
    `sight` holds the media settings for checkpoints that state none. `in_transformers` means that transformers
    opens the family's checkpoints with code of its own, so that `zoo.verify` has a reference. `draft_head` describes
    the multi-token head that its checkpoints may hold. With `chats_start_as_texts`, a chat begins with the tokens
    that the tokenizer puts before a plain text, though the template does not write them.
    """

    model_types: tuple[str, ...]
    read_config: Callable[[Fields], ModelConfig]
    write_config: Callable[[ModelConfig], dict[str, Any]]
    name_table: Callable[[ModelConfig, Listing], NameTable]
    sight: Preprocessor | None = None
    in_transformers: bool = True
    draft_head: Callable[[DecoderConfig, Listing], tuple[BlockConfig, NameTable]] | None = None
    chats_start_as_texts: bool = False

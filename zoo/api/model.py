"""The language model that users hold."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from zoo.api.adapters import TakesAdapters
from zoo.api.backbone import TakesEmbeddings
from zoo.api.conversation import Conversation
from zoo.api.dtypes import resolve_dtype
from zoo.api.jobs import RunsJobs
from zoo.api.options import prompt_options, split_options
from zoo.api.research import LooksInside
from zoo.api.residence import KnowsItsMemory
from zoo.api.saving import origin_of
from zoo.api.sight import SeesMedia
from zoo.api.summaries import model_card, weight_totals
from zoo.arguments import whole_number
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.together import write_together
from zoo.checkpoint.write import write_checkpoint
from zoo.configs.model import ModelConfig
from zoo.display import byte_size
from zoo.errors import InputError
from zoo.generation import steps
from zoo.generation.checks import check_cache, check_overflow, require_decoder
from zoo.generation.engine import Engine
from zoo.generation.reply import Reply
from zoo.generation.run import Run, row_keys
from zoo.generation.settings import Settings
from zoo.generation.stream import Stream
from zoo.inputs.batch import Inputs, as_token_ids, check_token_ids, is_traced
from zoo.inputs.cells import from_cell, is_table
from zoo.inputs.processor import Processor, check_context
from zoo.inputs.tokenizer import Tokenizer
from zoo.layers.weights import Params
from zoo.models.cache import Cache, empty_cache
from zoo.models.explicit import steps_with_auto_axes, with_auto_axes
from zoo.models.modules import UNSAVABLE, from_language_module, language_module, refuse_replacements
from zoo.models.placing import onto_mesh
from zoo.models.programs import ProgramCache
from zoo.offload.options import Offload
from zoo.training.lora import has_adapter


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model(SeesMedia, TakesEmbeddings, KnowsItsMemory, RunsJobs, LooksInside, TakesAdapters):
    """Made by `zoo.load` or `zoo.random`. It holds no conversation state, so threads may share it.

    Methods that take `params` first are pure, and work inside a caller's `jit`, `scan`, `vmap` and `grad`.
    `dataclasses.replace(model, params=...)` gives the same model with other weights.
    """

    config: ModelConfig
    params: Params
    dtype: jnp.dtype
    processor: Processor
    defaults: Settings
    origin: Origin | None
    programs: ProgramCache = dataclasses.field(default_factory=ProgramCache)
    offload: Offload = dataclasses.field(default_factory=Offload)

    def __post_init__(self) -> None:
        if self.processor.config != self.config:
            object.__setattr__(self, "processor", dataclasses.replace(self.processor, config=self.config))

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.processor.tokenizer

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        return tuple(self.defaults.eos_token_ids)

    @with_auto_axes
    def generate(self, prompt: Any, *, images: Any = None, videos: Any = None, **options: Any) -> Reply:
        """Reply to a string, a list of messages or token ids. The options are `Settings` and `PromptOptions`."""
        return self._run(prompt, images, videos, options, streaming=False).complete()[0]

    def stream(self, prompt: Any, *, images: Any = None, videos: Any = None, **options: Any) -> Stream:
        """As `generate`, yielding pieces of the text. The stream's `reply` has the rest."""
        return Stream(steps_with_auto_axes(self._run(prompt, images, videos, options, streaming=True).follow()))

    @with_auto_axes
    def generate_batch(
        self,
        prompts: Iterable[Any],
        *,
        images: Sequence[Any] | None = None,
        videos: Sequence[Any] | None = None,
        batch_size: int = 32,
        **options: Any,
    ) -> list[Reply]:
        """One reply for each prompt, in order. `images` and `videos` have one entry, or None, for each prompt."""
        if isinstance(prompts, str | Mapping):
            raise InputError("generate_batch takes a list of prompts; use generate for one")
        if is_table(prompts):
            raise InputError("generate_batch takes one column of prompts; for a table's rows, use generate_rows")
        images, videos = from_cell(images), from_cell(videos)
        prompts, batch_size = list(prompts), whole_number("batch_size", batch_size)
        for name, media in (("images", images), ("videos", videos)):
            if media is not None and (not isinstance(media, list | tuple) or len(media) != len(prompts)):
                raise InputError(f"{name} must be a list with one entry for each of the {len(prompts)} prompts")
        rendering, settings = split_options(self.defaults, options)
        rows = []
        for index, prompt in enumerate(prompts):
            try:
                media_of_row = {"images": images and images[index], "videos": videos and videos[index]}
                rows.append(self.processor.prepare(prompt, rendering, **media_of_row))
            except InputError as error:
                raise type(error)(f"prompt {index}: {error}") from None
        keys = row_keys(rows, settings.seed)
        replies: dict[int, Reply] = {}
        # Prompts of similar length go together, so that little is padding.
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        for start in range(0, len(order), batch_size):
            group = order[start : start + batch_size]
            chosen = [rows[index] for index in group]
            run = Run(self._engine, chosen, settings, keys=keys[group], numbers=group, count=len(rows))
            replies.update(zip(group, run.complete(), strict=True))
        return [replies[index] for index in range(len(rows))]

    def chat(
        self, messages: Sequence[Mapping[str, Any]] = (), *, system: str | None = None, **options: Any
    ) -> Conversation:
        """A conversation that starts from these messages, with these options for every turn."""
        opening = [] if system is None else [{"role": "system", "content": system}]
        return Conversation(self._engine, self.processor, self.defaults, [*opening, *messages], options)

    def prepare(self, prompt: Any, *, images: Any = None, videos: Any = None, **options: Any) -> Inputs:
        """A batch of one prompt, for `logits` and `prefill`. The options are `PromptOptions`."""
        return Inputs.from_prompts(
            [self.processor.prepare(prompt, prompt_options(options), images=images, videos=videos)]
        )

    def logits(self, inputs: Any, *, positions: Any = None) -> jax.Array:
        """Float32 [batch, length, vocab] from `Inputs` or token ids [batch, length].

        `positions` [n] or [batch, n] picks columns, from the end if negative, and gives [batch, n, vocab].
        """
        return self.logits_fn(self.params, inputs, positions=positions)

    @with_auto_axes
    def logits_fn(self, params: Params, inputs: Any, *, positions: Any = None) -> jax.Array:
        """The pure form of `logits`."""
        inputs = self._checked_inputs(params, inputs)
        batch, length = inputs.token_ids.shape
        if not is_traced(inputs.valid):
            check_context(np.asarray(inputs.valid).sum(axis=1).max(), self.config.decoder.context_length)
        if positions is not None:
            positions = _checked_columns(positions, batch, length)
        return check_overflow("logits", steps.logits(self.config, params, inputs, positions), self.dtype)

    @with_auto_axes
    def init_cache(self, batch: int = 1, capacity: int = 2048, *, dtype: DTypeLike | None = None) -> Cache:
        """An empty cache with room for `capacity` tokens in each of `batch` rows, and keys and values in `dtype`."""
        sizes = whole_number("batch", batch), whole_number("capacity", capacity)
        stored = None if dtype is None else resolve_dtype(dtype)
        return empty_cache(self.config.decoder, *sizes, self.dtype, stored, self.mesh)

    @with_auto_axes
    def prefill(
        self, params: Params, cache: Cache, inputs: Any, *, donate: bool = False, chunk_size: int | None = None
    ) -> tuple[jax.Array, Cache]:
        """Append `Inputs` or token ids [batch, length]. Returns each row's last logits [batch, vocab] and the cache.

        `donate=True` reuses the memory of the cache passed in, which may then not be used again.
        """
        inputs = self._checked_inputs(params, inputs)
        check_cache(self.config.decoder, cache, inputs.valid)
        chunk = None if chunk_size is None else whole_number("chunk_size", chunk_size)
        logits, cache = steps.prefill(self.config, params, cache, inputs, chunk=chunk, donate=donate)
        return check_overflow("logits", logits, self.dtype, cache), cache

    @with_auto_axes
    def decode_step(
        self, params: Params, cache: Cache, token_ids: Any, *, donate: bool = False
    ) -> tuple[jax.Array, Cache]:
        """Append one token [batch] to each row. Returns logits [batch, vocab] and the cache."""
        require_decoder(params)
        token_ids = as_token_ids(token_ids)
        if token_ids.ndim != 1:
            raise InputError(f"decode_step takes one token id for each row, [batch], not {list(token_ids.shape)}")
        check_token_ids(token_ids, self.config.decoder.vocab_size)
        check_cache(self.config.decoder, cache, np.ones((len(token_ids), 1), bool))
        logits, cache = steps.run_decode_step(self.config, params, cache, token_ids, donate=donate)
        return check_overflow("logits", logits, self.dtype, cache), cache

    def module(self) -> Any:
        """An ordinary Flax module that shares this model's arrays. `module(token_ids or inputs)` gives the logits."""
        return language_module(self.config, self.params)

    def with_module(self, module: Any) -> "Model":
        """The model that `module` now is, after training it or replacing parts of it. This one stays as it was."""
        config, params = from_language_module(self.config, module)
        return dataclasses.replace(self, config=config, params=onto_mesh(params, self.mesh))

    @with_auto_axes
    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False, progress: bool | None = None) -> None:
        """Write a checkpoint with the names it was loaded from, or else its family's published ones."""
        if self.config.vision is not None and len(self.params) < 2:
            raise InputError("only a part of this model was loaded, and saving it would lose the rest")
        refuse_replacements(self.params, UNSAVABLE)
        if has_adapter(self.params):
            raise InputError(
                "this model has an adapter; use save_adapter for that alone, or merged().save for the whole"
            )
        write = write_together if self.mesh is not None and self.mesh.is_multi_process else write_checkpoint
        write(folder, origin_of(self), self._savable_params(), overwrite=overwrite, progress=progress)

    def __repr__(self) -> str:
        count, types, size = weight_totals(self)
        return f"Model({self.config.family}, {count:,} parameters, {types}, {byte_size(size)})"

    def _repr_html_(self) -> str:
        return model_card(self)

    @property
    def _engine(self) -> Engine:
        require_decoder(self.params)
        if self.lm_head_token_ids is not None:
            raise InputError(
                f"generating needs the whole head, and this model's has {len(self.lm_head_token_ids)} chosen rows; "
                "sample from decode_step or lm_head, and map each choice through model.lm_head_token_ids"
            )
        return Engine(self.config, self.params, self.tokenizer)

    def _run(self, prompt: Any, images: Any, videos: Any, options: Mapping[str, Any], *, streaming: bool) -> Run:
        engine, (rendering, settings) = self._engine, split_options(self.defaults, options)
        row = self.processor.prepare(prompt, rendering, images=images, videos=videos)
        return Run(engine, [row], settings, streaming=streaming)

    def _checked_inputs(self, params: Params, inputs: Any) -> Inputs:
        require_decoder(params)
        if isinstance(inputs, str):
            raise InputError("this takes token ids or the result of model.prepare(prompt), not a string")
        if not isinstance(inputs, Inputs):
            inputs = Inputs.from_token_ids(inputs)
        if inputs.pictures and "tower" not in params:
            raise InputError(f"these inputs have pictures, but this {self.config.family} model has no vision tower")
        check_token_ids(inputs.token_ids, self.config.decoder.vocab_size, inputs.valid)
        return inputs


def _checked_columns(positions: Any, batch: int, length: int) -> Any:
    columns = jnp.atleast_1d(jnp.asarray(positions)) if is_traced(positions) else np.atleast_1d(positions)
    if not jnp.issubdtype(columns.dtype, jnp.integer) or columns.shape[:-1] not in ((), (batch,)):
        raise InputError(f"positions must be integers, [n] or [{batch}, n], not {columns.dtype} {list(columns.shape)}")
    if not is_traced(columns) and (outside := columns[(columns < -length) | (columns >= length)]).size:
        raise InputError(f"position {outside[0]} is outside an input of {length} tokens")
    return columns

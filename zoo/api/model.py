"""The language model that users hold."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from zoo.api import jobs
from zoo.api.drafting import with_draft_head
from zoo.api.jobs import Location
from zoo.api.saving import origin_of, savable_params, weight_layouts
from zoo.api.summaries import model_card, weight_totals
from zoo.arguments import check_names, whole_number
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.source import TEMPLATE_FILES
from zoo.checkpoint.write import write_checkpoint, write_together
from zoo.configs.model import ModelConfig
from zoo.data.reader import Rows
from zoo.display import byte_size
from zoo.encoders.encoder import encode
from zoo.engine.conversation import Conversation
from zoo.engine.engine import MOST_PREFIXES, Engine
from zoo.engine.reply import Reply, Stream
from zoo.engine.runner import Runner
from zoo.engine.scoring import Score
from zoo.engine.settings import Settings, prompt_options, split_options
from zoo.engine.warming import warm_up
from zoo.errors import InputError
from zoo.inputs.batch import Inputs, as_token_ids, check_token_ids, is_traced
from zoo.inputs.chat import read_chat_template
from zoo.inputs.messages import MediaPart
from zoo.inputs.processor import Processor, PromptOptions, check_context
from zoo.inputs.prompt import Piece
from zoo.inputs.tokenizer import Tokenizer
from zoo.jobs.job import Summary
from zoo.jobs.rows import Record
from zoo.language_model import from_language_module, language_module
from zoo.layers.modules import UNSAVABLE, refuse_replacements
from zoo.layers.weights import Params
from zoo.memory.offload.cached import CacheCounts, CachedExperts
from zoo.memory.offload.options import Offload
from zoo.memory.plan import MemoryPlan, WeightSizes, Workload
from zoo.models import decoder
from zoo.models.cache import Cache, empty_cache
from zoo.models.dtypes import resolve_dtype
from zoo.models.explicit import with_auto_axes
from zoo.models.offloaded import offloaded_experts
from zoo.models.placing import mesh_of_params, onto_mesh
from zoo.models.probe import column_positions, keys_by_column
from zoo.models.programs import ProgramCache
from zoo.probing.plan import Plan, Values
from zoo.probing.requests import Extent, as_edits, as_records
from zoo.probing.values import PATTERN, Value, values_of
from zoo.pruning import ExpertUse, measure_use, pruned
from zoo.retrieval.batches import as_batch, by_length
from zoo.retrieval.embedding import Embedder
from zoo.retrieval.reranking import Reranker
from zoo.speech import Transcriber, Transcription
from zoo.steps import embedded
from zoo.steps import tokens as steps
from zoo.steps.checks import (
    as_vectors,
    check_cache,
    check_overflow,
    checked_columns,
    checked_mask,
    require_decoder,
)
from zoo.steps.logprobs import token_logprobs
from zoo.steps.session import DecodeSession, SessionSetup
from zoo.training import lora
from zoo.training.adapter_files import open_adapter, read_adapter, write_adapter
from zoo.training.hosts import on_first_process
from zoo.training.lora import has_adapter
from zoo.training.recipe import checked_number


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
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

    # What it is

    def __post_init__(self) -> None:
        if self.processor.config != self.config:
            object.__setattr__(self, "processor", dataclasses.replace(self.processor, config=self.config))

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.processor.tokenizer

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        return tuple(self.defaults.eos_token_ids)

    @property
    def lm_head_token_ids(self) -> tuple[int, ...] | None:
        """The token that each logit stands for, or None if the head covers the vocabulary in order."""
        return self.config.decoder.head_token_ids

    @property
    def mesh(self) -> Mesh | None:
        return mesh_of_params(self.params)

    def __repr__(self) -> str:
        count, types, size = weight_totals(self)
        return f"Model({self.config.family}, {count:,} parameters, {types}, {byte_size(size)})"

    def _repr_html_(self) -> str:
        return model_card(self)

    # Generating

    def generate(
        self, prompt: Any, *, images: Any = None, videos: Any = None, audios: Any = None, **options: Any
    ) -> Reply:
        """Reply to a string, a list of messages or token ids. The options are `Settings` and `PromptOptions`."""
        return self._engine(options).generate(prompt, images=images, videos=videos, audios=audios, **options)

    def stream(
        self, prompt: Any, *, images: Any = None, videos: Any = None, audios: Any = None, **options: Any
    ) -> Stream:
        """As `generate`, yielding pieces of the text. The stream's `reply` has the rest."""
        return self._engine(options).stream(prompt, images=images, videos=videos, audios=audios, **options)

    def generate_batch(
        self,
        prompts: Iterable[Any],
        *,
        images: Sequence[Any] | None = None,
        videos: Sequence[Any] | None = None,
        audios: Sequence[Any] | None = None,
        batch_size: int = 32,
        n: int = 1,
        **options: Any,
    ) -> list[Reply]:
        """`n` replies to each prompt, in order, at most `batch_size` at once.

        `images`, `videos` and `audios` have one entry, or None, for each prompt.
        """
        engine = self._engine(options, planned=True, slots=whole_number("batch_size", batch_size))
        return engine.generate_batch(prompts, images=images, videos=videos, audios=audios, n=n, **options)

    def chat(
        self, messages: Sequence[Mapping[str, Any]] = (), *, system: str | None = None, **options: Any
    ) -> Conversation:
        """A conversation that starts from these messages, with these options for every turn."""
        opening = [] if system is None else [{"role": "system", "content": system}]
        return Conversation(self._engine(options, remembers=1), [*opening, *messages], options)

    def engine(self, *, slots: int | None = None, prefix_bytes: int | None = None, speculate: Any = None) -> Engine:
        """Runs requests side by side as they come, and keeps prefixes and pictures from one call for the next.

        Args:
            slots: The most requests to decode at once. Fewer run while memory is short.
            prefix_bytes: What may be kept on each device. By default a quarter of what is free now.
            speculate: The default of its requests. Only an engine that was given "mtp" has the draft head.
        """
        slots = None if slots is None else whole_number("slots", slots)
        if prefix_bytes is not None:
            prefix_bytes = int(checked_number("prefix_bytes", prefix_bytes, positive=False))
        return self._engine(
            {"speculate": speculate}, planned=True, slots=slots, remembers=MOST_PREFIXES, prefix_bytes=prefix_bytes
        )

    @with_auto_axes
    def warm_up(
        self, max_tokens: int = 4096, *, images: Iterable[Any] = (), progress: bool | None = None, **options: Any
    ) -> None:
        """Compiles what one reply at a time needs, with a prompt and reply of up to `max_tokens` together.

        Args:
            images: Examples of the sizes of pictures to be ready for.
            options: Those of `generate`. `logprobs`, `logits_processor`, `speculate` and grammars change the programs.
        """
        runner, (rendering, settings) = self._engine(options).runner, split_options(self.defaults, options)
        if settings.probed:
            raise InputError("what record and edit compile depends on the prompt, so warm_up cannot take them")
        prompt = "?" if self.tokenizer or not self.config.media_tokens else [self.config.media_tokens.image]
        examples = [self.processor.prepare(prompt, rendering, images=[image]) for image in images]
        warm_up(runner, settings, whole_number("max_tokens", max_tokens), examples, progress)

    def generate_rows(
        self,
        rows: Rows,
        *,
        prompt: str | None = None,
        columns: Mapping[str, str | Sequence[str]] | None = None,
        carry: str | Sequence[str] | None = None,
        **options: Any,
    ) -> Iterator[Record]:
        """Yields a record for each row as it ends, with "text" and "finish_reason" or else with "error".

        `rows` is a JSON Lines, CSV or Parquet file, a pattern or a folder of media, on a disk or in a bucket; a table
        or a data set; or any iterable of dicts. A row has "id", "prompt" or "messages", "images" and the other fields
        of docs/batch.md.

        The options are those of `generate`, with `seed` 0 by default, and:
            prompt: Makes each row's prompt of its columns, as in "Is the {part} damaged?".
            columns: The column that holds a field, as in {"image": "photo", "id": "sku"}.
            carry: Fields that are only copied to the records, although they have the name of an option.
            slots: The most rows to decode at once. By default as many as the memory plan allows.
            system: A system message for the rows that have none.
            media_root: Where relative paths start. By default the file's folder, or else the current one.
            allow_urls: Whether to fetch http(s) URLs that rows name.
            pages: Answer each page of a row's PDF or TIFF file in a record of its own.
            language, segment_seconds: As in `transcribe`, for rows that have "audio" and no prompt.
        """
        return jobs.generate_rows(self, jobs.rows_to_answer(rows, prompt, columns, carry, stored=False), options)

    @with_auto_axes
    def run_job(
        self,
        rows: Rows,
        output: Location,
        *,
        host_index: int | None = None,
        host_count: int | None = None,
        retry_errors: bool = False,
        save_every: float = 30.0,
        progress: bool | None = None,
        prompt: str | None = None,
        columns: Mapping[str, str | Sequence[str]] | None = None,
        carry: str | Sequence[str] | None = None,
        **options: Any,
    ) -> Summary:
        """As `generate_rows`, storing the records. The same call resumes a job that was stopped.

        Args:
            output: A local file; or a folder of parts, if it is a URL or a folder or there are several hosts.
                A name that ends in .csv, .tsv or .parquet gets a table at the end, with the records beside it.
            host_index, host_count: This host's share of the rows. By default JAX's process index and count.
            retry_errors: Try again the rows that have an error record.
            save_every: Seconds between parts, or between flushes of the file to its disk.
            progress: Whether to show a progress bar. By default terminals and notebooks get one.
        """
        source = jobs.rows_to_answer(rows, prompt, columns, carry)
        return jobs.run_job(self, source, output, (host_index, host_count), retry_errors, save_every, progress, options)

    def score(
        self,
        prompt: Any,
        continuations: Iterable[Any],
        *,
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
        edit: Any = None,
        batch_size: int = 8,
        **options: Any,
    ) -> list[Score]:
        """The log-probabilities of each continuation, a string or token ids, as the reply to one prompt.

        A string is tokenised by itself, and no end token is added. The options are `PromptOptions`.
        """
        media = {"images": images, "videos": videos, "audios": audios}
        return self._engine({"speculate": False}).score(
            prompt, continuations, **media, edit=edit, batch_size=batch_size, **options
        )

    # Speech

    def transcribe(
        self,
        audio: Any,
        *,
        language: str | None = None,
        system: str | None = None,
        segment_seconds: float | None = None,
        **options: Any,
    ) -> Transcription:
        """What is said in a recording, which is cut at quiet points. Its segments are decoded side by side.

        Args:
            audio: Anything that `zoo.read_audio` takes.
            language: A name or a code. By default the model finds it, for each segment.
            system: Names and terms that the model should expect.
            segment_seconds: The longest segment, 30 by default.
            options: Those of `generate`. `max_new_tokens` applies to each segment.
        """
        rendering, settings = split_options(self.defaults, options)
        if settings.probed:
            raise InputError("transcribe cannot record or edit values; generate with audios= can")
        transcriber = Transcriber.of(language, segment_seconds)
        cut, engine = transcriber.cut(self.processor, audio, system, rendering), self._engine(options, planned=True)
        return cut.joined(engine.complete(engine.requests_for(cut.prompts, settings, watched=False)))

    # Retrieval

    def embed(self, texts: str | Iterable[str], **options: Any) -> np.ndarray:
        """Float32 [texts, dimensions], or [dimensions] for one string, with the checkpoint's own pooling.

        Args:
            options:
                prompt_name: One of the checkpoint's prompts, such as "query", to put before each text.
                prompt: A text of your own for that place.
                dimensions: Keep only the first of them, before normalising.
                normalize: Whether vectors have unit length. By default as the checkpoint says.
                max_tokens: Longer texts are cut. Without it they are cut at the checkpoint's limit, with a warning.
        """
        embedder = self._embedder(options)
        vectors = self._embed_rows(embedder, embedder.token_rows(texts))
        return vectors[0] if isinstance(texts, str) else vectors

    def prepare_texts(self, texts: str | Iterable[str], **options: Any) -> Inputs:
        """A batch for `embed_fn`. The options are those of `embed`."""
        return as_batch(self._embedder(options).token_rows(texts))

    @with_auto_axes
    def embed_fn(self, params: Params, inputs: Any, **options: Any) -> jax.Array:
        """The pure form of `embed`, from `Inputs` or token ids. It takes `dimensions` and `normalize`."""
        check_names(options, ("dimensions", "normalize"))
        return self._embedder(options).vectors(self.config, params, self._checked_inputs(params, inputs))

    def embed_job(
        self,
        rows: Rows,
        output: Location,
        *,
        host_index: int | None = None,
        host_count: int | None = None,
        save_every: float = 30.0,
        progress: bool | None = None,
        text: str | None = None,
        columns: Mapping[str, str] | None = None,
        carry: str | Sequence[str] | None = None,
        **options: Any,
    ) -> Summary:
        """Writes the vectors of rows with "id" and "text" to a folder of Parquet files. The same call resumes it.

        `text` makes each row's text of its columns, as in "{title}: {body}". The other arguments are those of
        `run_job`, and the options those of `embed`.
        """
        embedder, source = self._embedder(options), jobs.rows_to_embed(rows, text, columns, carry)
        return jobs.embed_job(self, source, output, (host_index, host_count), save_every, progress, embedder)

    def rerank(self, query: str, documents: Iterable[str], **options: Any) -> np.ndarray:
        """Float32 [documents]: how likely Qwen3-Reranker finds it that each answers the query.

        The options are `instruction`, which describes the task, and `max_tokens`, as in `embed`.
        """
        rows = self._reranker(options).token_rows(query, documents)
        margins = by_length(rows, functools.partial(self.rerank_fn, self.params), ())
        return np.asarray(jax.nn.sigmoid(check_overflow("scores", margins, self.dtype)))

    def prepare_pairs(self, query: str, documents: Iterable[str], **options: Any) -> Inputs:
        """A batch for `rerank_fn`. The options are those of `rerank`."""
        return as_batch(self._reranker(options).token_rows(query, documents))

    @with_auto_axes
    def rerank_fn(self, params: Params, inputs: Any) -> jax.Array:
        """The pure form of `rerank`, before its sigmoid: the logit of "yes" less that of "no"."""
        return self._reranker({}).margins(self.config, params, self._checked_inputs(params, inputs))

    # The pure steps

    def prepare(
        self, prompt: Any, *, images: Any = None, videos: Any = None, audios: Any = None, **options: Any
    ) -> Inputs:
        """A batch of one prompt, for `logits` and `prefill`. The options are `PromptOptions`."""
        return Inputs.from_prompts(
            [self.processor.prepare(prompt, prompt_options(options), images=images, videos=videos, audios=audios)]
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
        self._check_rows_fit(inputs.valid)
        if positions is not None:
            positions = checked_columns(positions, batch, length)
        return check_overflow("logits", steps.logits(self.config, params, inputs, positions), self.dtype)

    @with_auto_axes
    def token_logprobs_fn(self, params: Params, inputs: Any) -> jax.Array:
        """Float32 [batch, length - 1]: of each token after the first, given the real ones before it. Padding has 0.

        It is pure, and neither it nor its gradient ever holds the logits of all positions.
        """
        inputs = self._checked_inputs(params, inputs)
        if self.lm_head_token_ids is not None:
            raise InputError("log-probabilities need the whole head; load the model without lm_head_token_ids")
        self._check_rows_fit(inputs.valid)
        return check_overflow("log-probabilities", token_logprobs(self.config, params, inputs), self.dtype)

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

    # The decoder alone, driven by embeddings

    @with_auto_axes
    def token_embedding(self, params: Params, token_ids: Any) -> jax.Array:
        """Ids [...] -> their rows of the embedding, [..., width]."""
        require_decoder(params)
        token_ids = as_token_ids(token_ids)
        if not token_ids.size:
            raise InputError("token_embedding needs at least one token id")
        check_token_ids(token_ids, self.config.decoder.vocab_size)
        return decoder.embed(self.config.decoder, params["decoder"], token_ids)

    @with_auto_axes
    def forward_embeddings(
        self,
        params: Params,
        embeddings: Any,
        *,
        cache: Cache | None = None,
        valid: Any = None,
        donate: bool = False,
        round_bf16_activations: bool = False,
    ) -> tuple[jax.Array, Cache | None]:
        """[batch, length, width] -> the same after the final norm, and the cache with these positions appended.

        Args:
            cache: From `init_cache` or an earlier step. Without one, the pass starts from nothing and keeps nothing.
            valid: [batch, length], marking the real positions. Padding may lie anywhere; its results mean nothing.
            donate: Reuse the memory of the cache passed in, which may then not be used again.
            round_bf16_activations: In a float32 model, round activations to bfloat16's precision.
        """
        require_decoder(params)
        config, rounding = self.config.decoder, self._checked_rounding(round_bf16_activations)
        embeddings = as_vectors("embeddings", embeddings, ("batch", "length"), config.embedding_width, self.dtype)
        valid = checked_mask(valid, embeddings.shape[:2])
        if cache is not None:
            check_cache(config, cache, valid)
        else:
            self._check_rows_fit(valid)
        hidden, cache = embedded.forward(
            config, params["decoder"], embeddings, valid, cache, self.programs, donate=donate, rounding=rounding
        )
        return check_overflow("hidden states", hidden, self.dtype, cache), cache

    @with_auto_axes
    def lm_head(self, params: Params, hidden: Any) -> jax.Array:
        """Hidden states [..., width] -> float32 logits [..., vocab], or one for each of `lm_head_token_ids`."""
        require_decoder(params)
        hidden = as_vectors("hidden states", hidden, None, self.config.decoder.width, self.dtype)
        return check_overflow("logits", decoder.head(self.config.decoder, params["decoder"], hidden), self.dtype)

    @with_auto_axes
    def unembed(self, params: Params, hidden: Any) -> jax.Array:
        """As `lm_head`, for the output of any layer: the final norm comes first. This is the logit lens."""
        require_decoder(params)
        hidden = as_vectors("hidden states", hidden, None, self.config.decoder.width, self.dtype)
        return check_overflow("logits", decoder.unembed(self.config.decoder, params["decoder"], hidden), self.dtype)

    def create_decode_session(
        self,
        *,
        capacity: int = 2048,
        cache_dtype: DTypeLike | None = None,
        cache_buckets: Iterable[int] = (),
        round_bf16_activations: bool = False,
    ) -> DecodeSession:
        """An empty session for one sequence of at most `capacity` positions.

        Args:
            cache_dtype: The type of stored keys and values. By default the model's.
            cache_buckets: Smaller sizes that the cache passes through as it fills. Each compiles its own step.
            round_bf16_activations: As in `forward_embeddings`.
        """
        require_decoder(self.params)
        capacity = whole_number("capacity", capacity)
        if not isinstance(cache_buckets, Iterable):
            raise InputError(f"cache_buckets must be a list of sizes, not {cache_buckets!r}")
        sizes = {min(whole_number("each of cache_buckets", size), capacity) for size in cache_buckets}
        setup = SessionSetup(
            config=self.config.decoder,
            params=self.params["decoder"],
            programs=self.programs,
            dtype=self.dtype,
            cache_dtype=self.dtype if cache_dtype is None else resolve_dtype(cache_dtype),
            buckets=tuple(sorted({*sizes, capacity})),
            rounding=self._checked_rounding(round_bf16_activations),
        )
        return DecodeSession(setup)

    # The encoder alone

    @with_auto_axes
    def encode_image(self, image: Any, **options: Any) -> jax.Array:
        """The features that the decoder would see, [tokens, decoder width]. The options are an image's budgets."""
        return jnp.concatenate(self._features(MediaPart("image", image, options)))

    @with_auto_axes
    def encode_video(self, video: Any, **options: Any) -> jax.Array:
        """As `encode_image` for each group of frames, [groups, tokens, decoder width]."""
        return jnp.stack(self._features(MediaPart("video", video, options)))

    @with_auto_axes
    def encode_audio(self, audio: Any, **options: Any) -> jax.Array:
        """As `encode_image`, for a recording. The options are `start` and `end`."""
        return jnp.concatenate(self._features(MediaPart("audio", audio, options)))

    def prepare_image(self, image: Any, **options: Any) -> Piece:
        """For `encode_image_fn`: the picture's patches, or a list of its tiles."""
        pieces, _ = self._pieces(MediaPart("image", image, options))
        return pieces[0] if len(pieces) == 1 else pieces

    def prepare_video(self, video: Any, **options: Any) -> list[Piece]:
        return self._pieces(MediaPart("video", video, options))[0]

    @with_auto_axes
    def encode_image_fn(self, params: Params, patches: Piece) -> jax.Array:
        """The pure form of `encode_image`, from `prepare_image` or one group of `prepare_video`.

        Its shape depends only on the bucket: [bucket tokens, decoder width], the picture's tokens and then zeros.
        """
        if self.config.vision is None or "tower" not in params:
            raise InputError(f"this {self.config.family} model has no vision tower")
        pieces = patches if isinstance(patches, list) else [patches]
        features = jnp.concatenate([encode(self.config.vision, params["tower"], piece)[0] for piece in pieces])
        return check_overflow("image features", features, self.dtype)

    # Looking inside

    @property
    def named_values(self) -> dict[str, Value]:
        """What can be recorded or edited, with the layers that have it and its shape for one token."""
        return values_of(self.config, self.dtype)

    def probe(self, inputs: Any, record: Any = "logits", *, edit: Any = None) -> Values:
        """One pass over `Inputs` or token ids [batch, length].

        Args:
            record: A name in `named_values`, a `zoo.Record`, or a list of either.
            edit: A `zoo.Edit` or a list of them, which apply in order.

        Returns:
            `values[name][layer]`, or `values[name]` for a value without layers: [batch, positions, ...].
            By default the positions are the input's columns, with zeros for padding.
        """
        return self.probe_fn(self.params, inputs, record, edit=edit)

    @with_auto_axes
    def probe_fn(self, params: Params, inputs: Any, record: Any = "logits", *, edit: Any = None) -> Values:
        """The pure form of `probe`. Gradients reach `params`, and whatever an edit closes over."""
        inputs, records = self._checked_inputs(params, inputs), as_records(record)
        if not records:
            raise InputError("probe needs at least one value to record")
        xp = jnp if is_traced(inputs.valid) else np
        valid, (batch, length) = xp.asarray(inputs.valid), inputs.valid.shape
        counts, columns = valid.sum(axis=1), column_positions(valid)
        if xp is np:
            check_context(counts.max(), self.config.decoder.context_length)
        extent = Extent(counts, counts, length, np.arange(batch), batch)
        plan = Plan(
            self.config,
            self.dtype,
            extent,
            records,
            as_edits(edit),
            has_pictures=bool(inputs.pictures),
            in_one_pass=True,
        )
        wanted = {r.name: columns if r.positions is None else extent.wanted(r.name, r.positions) for r in records}
        recorded = steps.forward(self.config, params, inputs, plan.probe(wanted)).recorded
        real = {name: (listed >= 0) & (listed < counts[:, None]) for name, listed in wanted.items()}
        values = plan.results(params, recorded, real)
        if wanted.get(PATTERN) is columns:
            values[PATTERN] = {layer: keys_by_column(pattern, columns) for layer, pattern in values[PATTERN].items()}
        return values

    @with_auto_axes
    def expert_use(self, data: Iterable[Any], **options: Any) -> ExpertUse:
        """How much each expert serves `data`: prompts as `prepare` takes them, with its options, or `Inputs`."""
        return measure_use(self, data, options)

    @with_auto_axes
    def prune_experts(self, kept: Mapping[int, Any]) -> Any:
        """The model with only the experts `kept[layer]`, numbered in that order. Other layers keep all of theirs."""
        return pruned(self, kept)

    def module(self) -> Any:
        """An ordinary Flax module that shares this model's arrays. `module(token_ids or inputs)` gives the logits."""
        return language_module(self.config, self.params)

    def with_module(self, module: Any) -> "Model":
        """The model that `module` now is, after training it or replacing parts of it. This one stays as it was."""
        config, params = from_language_module(self.config, module)
        return dataclasses.replace(self, config=config, params=onto_mesh(params, self.mesh))

    # LoRA. The models that these return share this one's base weights

    @with_auto_axes
    def with_lora(
        self, rank: int = 8, *, alpha: float | None = None, targets: str | Sequence[str] = "all-linear", seed: int = 0
    ) -> "Model":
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
    ) -> "Model":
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
        updates = lora.updates_in(self.params, sites)
        write = functools.partial(write_adapter, folder, sites, updates, base_model=base_model, overwrite=overwrite)
        if self.mesh is not None and self.mesh.is_multi_process:
            on_first_process(write)
        else:
            write()

    @with_auto_axes
    def merged(self) -> "Model":
        """This model with its adapter added into its weights, none of which is then quantised."""
        self._adapted_sites()
        return self._with(lora.merge(self.params))

    # Memory and saving

    def plan(self, *, context: int | None = None, batch: int = 1, pixels: int | None = None) -> MemoryPlan:
        """What `batch` rows of `context` tokens need, with pictures of at most `pixels`, against what is free now."""
        holding = WeightSizes.of(self.config, self.dtype, weight_layouts(self), self.offload)
        return MemoryPlan.make(holding, Workload.of(self.config, context, batch, pixels), loaded=True)

    def expert_cache_counts(self) -> CacheCounts:
        """Hits and misses of each layer's expert cache since it was last cleared. Empty without `disk_experts`."""
        caches = self._expert_caches()
        return CacheCounts(*({i: getattr(cache, kind) for i, cache in caches.items()} for kind in ("hits", "misses")))

    def clear_expert_cache(self) -> None:
        """Empty the expert caches, and zero their counts."""
        for cache in self._expert_caches().values():
            cache.clear()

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
        write(folder, origin_of(self), savable_params(self), overwrite=overwrite, progress=progress)

    def _embedder(self, options: Mapping[str, Any]) -> Embedder:
        return Embedder.of(self.config, self.tokenizer, self.origin.files if self.origin else {}, options)

    def _reranker(self, options: Mapping[str, Any]) -> Reranker:
        return Reranker.of(self.config, self.tokenizer, options)

    @with_auto_axes
    def _embed_rows(self, embedder: Embedder, rows: Sequence[list[int]]) -> np.ndarray:
        def run(inputs: Inputs) -> jax.Array:
            return embedder.vectors(self.config, self.params, self._checked_inputs(self.params, inputs))

        return np.asarray(check_overflow("vectors", by_length(rows, run, (embedder.dimensions,)), self.dtype))

    def _pieces(self, part: MediaPart) -> tuple[list[Piece], list[int]]:
        """And the tokens of each."""
        clip, sight = self.processor.load_clip(part, PromptOptions()), self.processor.sight
        assert sight is not None
        pieces = sight.cut(self.config, clip)
        return pieces, sight.piece_tokens(self.config, clip, pieces)

    def _features(self, part: MediaPart) -> list[jax.Array]:
        pairs = zip(*self._pieces(part), strict=True)
        return [self.encode_image_fn(self.params, piece)[:tokens] for piece, tokens in pairs]

    def _checked_rounding(self, wanted: bool) -> bool:
        if wanted and self.dtype != jnp.float32:
            raise InputError(f'round_bf16_activations needs a model with dtype="float32", not {self.dtype.name}')
        return bool(wanted)

    def _expert_caches(self) -> dict[int, CachedExperts]:
        found = offloaded_experts(self.params.get("decoder", {}))
        return {index: experts for index, experts in found.items() if isinstance(experts, CachedExperts)}

    def _adapted_sites(self) -> dict[str, lora.Site]:
        if not lora.has_adapter(self.params):
            raise InputError("this model has no adapter; with_lora and with_adapter return one that has")
        return lora.sites_of(self.config, self.params)

    def _with(self, params: Params) -> Any:
        return dataclasses.replace(self, params=params)

    @functools.cached_property
    @with_auto_axes
    def _with_draft_head(self) -> tuple[ModelConfig, Params]:
        return with_draft_head(self)

    def _engine(self, asked: Mapping[str, Any], *, planned: bool = False, remembers: int = 0, **options: Any) -> Engine:
        """For requests with the `asked` options. One at a time needs no memory plan."""
        require_decoder(self.params)
        if self.lm_head_token_ids is not None:
            raise InputError(
                f"generating needs the whole head, and this model's has {len(self.lm_head_token_ids)} chosen rows; "
                "sample from decode_step or lm_head, and map each choice through model.lm_head_token_ids"
            )
        _, defaults = split_options(self.defaults, {"speculate": asked.get("speculate")})
        config, params = self._with_draft_head if defaults.speculate == "mtp" else (self.config, self.params)
        plan = self.plan(context=1) if planned else None
        plan = plan and dataclasses.replace(plan, holding=dataclasses.replace(plan.holding, config=config))
        runner = Runner(config, params, self.tokenizer)
        return Engine(runner, self.processor, defaults, plan, remembers=remembers, **options)

    def _check_rows_fit(self, valid: Any) -> None:
        if not is_traced(valid):
            check_context(np.asarray(valid).sum(axis=1).max(), self.config.decoder.context_length)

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

"""Text embeddings, made as the checkpoint's sentence-transformers files describe."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from zoo.arguments import check_names, whole_number
from zoo.checkpoint.source import EMBEDDING_FILES
from zoo.configs.fields import Fields, parse_json
from zoo.configs.model import ModelConfig
from zoo.errors import ConfigError, InputError
from zoo.inputs.batch import Inputs
from zoo.inputs.tokenizer import Tokenizer
from zoo.layers.norms import l2_normalize
from zoo.layers.weights import Params
from zoo.retrieval.batches import Frame, checked_text, checked_texts
from zoo.steps.tokens import forward, last_real

_MODULES, _POOLING, _PROMPTS, _LIMITS = EMBEDDING_FILES
_STEPS = (("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize"))
_OPTIONS = ("prompt_name", "prompt", "dimensions", "normalize", "max_tokens")


@dataclasses.dataclass(frozen=True)
class Embedder:
    """`prompt` goes before each text. `pooling` is "lasttoken" or "mean"."""

    frame: Frame
    prompts: Mapping[str, str]
    prompt: str
    pooling: str
    dimensions: int
    normalize: bool

    @classmethod
    def of(
        cls, config: ModelConfig, tokenizer: Tokenizer | None, files: Mapping[str, bytes], options: Mapping[str, Any]
    ) -> "Embedder":
        check_names(options, _OPTIONS)
        given = {name: value for name, value in options.items() if value is not None}
        if missing := next((name for name in (_MODULES, _POOLING) if name not in files), None):
            raise InputError(f"this checkpoint has no {missing}, so it is no embedding model")
        if tokenizer is None:
            raise InputError("this model has no tokenizer (tokenizer.json), so it cannot embed texts")
        pooling, prompting, limits, of_tokenizer = (
            Fields(parse_json(files.get(name, b"{}"), name), name)
            for name in (_POOLING, _PROMPTS, _LIMITS, "tokenizer_config.json")
        )
        limits.expect(do_lower_case=False, transformer_task="feature-extraction")
        context, width = config.decoder.context_length, config.decoder.width
        usual = int(limits.number("max_seq_length", min(of_tokenizer.get("model_max_length", context), context)))
        frame = Frame.of(tokenizer, tokenizer.around_text, usual, context, given.get("max_tokens"))
        dimensions = whole_number("dimensions", given.get("dimensions", prompting.integer("truncate_dim", width)))
        if dimensions > width:
            raise InputError(f"dimensions is {dimensions}, but this model's vectors have {width}")
        normalizes = _normalizes(files[_MODULES])
        if (normalize := given.get("normalize", normalizes)) not in (True, False):
            raise InputError(f"normalize must be true or false, not {normalize!r}")
        prompts = {"query": "", "document": "", **prompting.section("prompts", {}).values}
        embedder = cls(frame, prompts, "", _read_pooling(pooling), dimensions, bool(normalize))
        if given.keys() >= {"prompt", "prompt_name"}:
            raise InputError("give prompt or prompt_name, not both")
        name = given.get("prompt_name", prompting.get("default_prompt_name", None))
        prompt = checked_text("prompt", given["prompt"]) if "prompt" in given else embedder.prompt_named(name)
        return dataclasses.replace(embedder, prompt=prompt)

    def prompt_named(self, name: Any) -> str:
        """None is its own."""
        if name is None:
            return self.prompt
        if name not in list(self.prompts):
            raise InputError(f"prompt_name is {name!r}; this model has {', '.join(self.prompts)}")
        return checked_text(f"the prompt {name}", self.prompts[name] or "")

    def token_rows(self, texts: Any) -> list[list[int]]:
        return self.frame.rows(self.prompt + text for text in checked_texts("texts", texts))

    def vectors(self, config: ModelConfig, params: Params, inputs: Inputs) -> jax.Array:
        """Float32 [batch, dimensions]"""
        hidden = forward(config, params, inputs).hidden
        return _pooled(hidden, inputs.columns(0, hidden.shape[1])[1], self.pooling, self.dimensions, self.normalize)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _pooled(hidden: jax.Array, valid: jax.Array, pooling: str, dimensions: int, normalize: bool) -> jax.Array:
    kept = hidden[..., :dimensions].astype(jnp.float32)
    if pooling == "mean":
        pooled = jnp.sum(kept, axis=1, where=valid[..., None]) / jnp.maximum(valid.sum(axis=1, keepdims=True), 1)
    else:
        pooled = last_real(kept, valid, None)
    return l2_normalize(pooled, 1e-24) if normalize else pooled


def _normalizes(content: bytes) -> bool:
    listed = Fields(parse_json(b'{"modules": %b}' % content.removeprefix(b"\xef\xbb\xbf"), _MODULES), _MODULES)
    modules = [Fields({"module": item}, _MODULES).section("module") for item in listed.sequence("modules")]
    steps = tuple((str(one.get("type")).rpartition(".")[2], one.get("path", "")) for one in modules)
    if steps not in (_STEPS, _STEPS[:2]):
        found = ", ".join(f"{kind} in {path or '.'}" for kind, path in steps)
        raise ConfigError(f"{_MODULES} lists {found}; only a Transformer, its Pooling and Normalize are implemented")
    return steps == _STEPS


def _read_pooling(fields: Fields) -> str:
    """Older files have a flag for each mode."""
    flagged = [key.removeprefix("pooling_mode_") for key in fields.values if "_mode_" in key and fields.flag(key)]
    older = " and ".join(flagged).removesuffix("_tokens") or "mean"
    mode = Fields({"pooling_mode": older, **fields.values}, fields.source).choice("pooling_mode", ("lasttoken", "mean"))
    if mode == "mean":
        fields.expect(include_prompt=True)
    return mode

"""From what a user writes (a string, messages or token ids, and media) to a `Prompt`."""

import dataclasses
import difflib
import importlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from zoo.configs.media import checked_options
from zoo.configs.model import ModelConfig
from zoo.errors import CapacityError, InputError
from zoo.inputs.audio import SPAN
from zoo.inputs.batch import as_token_ids, check_token_ids
from zoo.inputs.calls import Toolbox
from zoo.inputs.cells import from_cell
from zoo.inputs.chat import ChatTemplate, encode_chat
from zoo.inputs.messages import MediaKind, MediaPart, read_messages
from zoo.inputs.pages import PAGE_OPTIONS, read_page
from zoo.inputs.preprocessor import Clip, Preprocessor
from zoo.inputs.prompt import Item, Prompt, SeenMedia, build_prompt
from zoo.inputs.sources import source_name
from zoo.inputs.tokenizer import Tokenizer
from zoo.inputs.tools import read_tools

# The variables of a template that are options of their own.
THINKING = ("enable_thinking", "reasoning_effort")


@dataclasses.dataclass(frozen=True)
class PromptOptions:
    """How a prompt is rendered. `template_options` are variables of the checkpoint's chat template."""

    tools: Sequence[Mapping[str, Any]] | None = None
    enable_thinking: bool | None = None
    template_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    raw: bool = False
    control_tokens: bool = False
    image_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    video_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    reasoning_effort: str | None = None
    audio_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tools", read_tools(self.tools))

    def refuse_template_options(self, reason: str) -> None:
        if self.tools or self.template_options or self.enable_thinking or self.reasoning_effort:
            raise InputError(f"tools, thinking and template options need a chat template, and {reason}")


@dataclasses.dataclass(frozen=True)
class Processor:
    config: ModelConfig
    tokenizer: Tokenizer | None = None
    template: ChatTemplate | None = None
    sight: Preprocessor | None = None
    chat_start: tuple[int, ...] = ()

    def prepare(
        self, prompt: Any, options: PromptOptions, *, images: Any = None, videos: Any = None, audios: Any = None
    ) -> Prompt:
        if _is_token_ids(prompt := from_cell(prompt)):
            options.refuse_template_options("token ids do not go through it")
            token_ids = self._given_ids(prompt)
            _, parts = read_messages("", images=images, videos=videos, audios=audios)
        else:
            messages, parts = read_messages(prompt, images=images, videos=videos, audios=audios)
            if parts:
                self._require_sight(parts[0])
            token_ids = self._encode(prompt, messages, options)
        check_token_ids(np.array(token_ids), self.config.decoder.vocab_size)
        items, media = self._expand(token_ids, parts, options)
        result = build_prompt(items, self.tokenizer, media)
        check_context(len(result), self.config.decoder.context_length)
        if not options.tools:
            return result
        assert self.tokenizer is not None and self.template is not None
        call_format = self.template.call_format(self.tokenizer)
        return dataclasses.replace(result, toolbox=call_format and Toolbox.of(call_format, options.tools))

    def with_clips(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: PromptOptions,
        *,
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
    ) -> list[dict[str, Any]]:
        """The messages with their media read into them, so that they no longer depend on any file."""
        turns, parts = read_messages(messages, images=images, videos=videos, audios=audios)
        slots = [slot for turn in turns if isinstance(turn["content"], list) for slot in turn["content"]]
        empty = (slot for slot in slots if slot["type"] != "text")
        for slot, clip in zip(empty, self._load_clips(parts, options), strict=True):
            slot[slot["type"]] = clip
        return turns

    def load_clip(self, part: MediaPart, options: PromptOptions) -> Clip:
        sight = self._require_sight(part)
        if isinstance(clip := part.source, Clip):
            if not sight.accepts(clip):
                raise InputError(f"{clip.name} was sized for another model's conversation; give its file again")
            return clip
        source, budgets = part.source, {**getattr(options, f"{part.kind}_options"), **part.options}
        paging, budgets = _split_paging(budgets) if part.kind == "image" else ({}, budgets)
        sight.check_options(part.kind, budgets)
        return sight.load(part.kind, read_page(source, **paging) if "page" in paging else source, budgets)

    def takes(self, kind: MediaKind) -> bool:
        return self.sight is not None and getattr(self.config.media_tokens, kind, None) is not None

    def check_options(self, options: PromptOptions) -> None:
        """Of media that are yet to come."""
        checked_options("audio", options.audio_options, SPAN)
        if self.sight is not None:
            self.sight.check_options("image", _split_paging(options.image_options)[1])
            self.sight.check_options("video", options.video_options)

    def _load_clips(self, parts: Iterable[MediaPart], options: PromptOptions) -> Iterator[Clip]:
        """One prompt's, as far as the context has room for them, so that the rest take no memory."""
        tokens, context = 0, self.config.decoder.context_length
        for part in parts:
            clip = self.load_clip(part, options)
            if (tokens := tokens + self._require_sight(part).token_count(self.config, clip)) > context:
                raise CapacityError(
                    f"the media up to {clip.name} take {tokens} tokens, which do not fit the model's context of "
                    f"{context}; give fewer, or lower the pixel budgets"
                )
            yield clip

    def _require_sight(self, part: MediaPart) -> Preprocessor:
        if self.sight is not None and self.takes(part.kind):
            return self.sight
        if part.kind == "video" and self.takes("image"):
            raise InputError(f"a {self.config.family} model takes no video; give some of its frames as images")
        lacks = "takes no sound" if part.kind == "audio" else "has no vision tower"
        hint = "; for a video's sound, use audios=" if part.kind == "video" and self.takes("audio") else ""
        name = source_name(part.source, part.kind)
        raise InputError(f"{name} was given to a {self.config.family} model that {lacks}{hint}")

    def _given_ids(self, prompt: Any) -> list[int]:
        token_ids = as_token_ids(prompt)
        if token_ids.ndim == 0 or token_ids.size != token_ids.shape[-1]:
            raise InputError(f"a prompt is one row of token ids, not {list(token_ids.shape)}; see generate_batch")
        return token_ids.reshape(-1).tolist()

    def _encode(self, prompt: Any, messages: list[dict[str, Any]], options: PromptOptions) -> list[int]:
        if self.tokenizer is None:
            raise InputError("this model has no tokenizer (tokenizer.json), so its prompts must be token ids")
        if self.template is None or options.raw:
            if not isinstance(prompt, str):
                reason = "raw=True skips the chat template" if options.raw else "this model has no chat template"
                raise InputError(f"{reason}, so the prompt must be a string or token ids, not messages")
            options.refuse_template_options("none is in use")
            return self.tokenizer.encode(
                prompt,
                control_tokens=options.control_tokens,
                add_special_tokens=True,
                context=self.config.decoder.context_length,
            )
        return self.encode_turns(messages, options, whole=True)

    def encode_turns(
        self, messages: Sequence[Mapping[str, Any]], options: PromptOptions, *, whole: bool = False
    ) -> list[int]:
        """What `read_messages` gave, through the template. Each of the media is still one placeholder."""
        assert self.tokenizer is not None and self.template is not None
        token_ids = encode_chat(
            self.tokenizer,
            self.template,
            messages,
            control_tokens=options.control_tokens,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            tools=options.tools,
            options=_template_variables(self.template, options),
            context=self.config.decoder.context_length,
            whole=whole,
        )
        start = list(self.chat_start)
        return token_ids if token_ids[: len(start)] == start else start + token_ids

    def _expand(
        self, token_ids: list[int], parts: list[MediaPart], options: PromptOptions
    ) -> tuple[list[Item], list[SeenMedia]]:
        """Replaces each placeholder, and the tokens around it, by what the family's rule makes of its media."""
        if not parts and self.sight is None:
            return list(token_ids), []
        sight, tokens = self.sight or self._require_sight(parts[0]), self.config.media_tokens
        assert tokens is not None
        waiting: dict[Any, list[MediaPart]] = {}
        for part in parts:
            self._require_sight(part)
        for kind, placeholder in tokens.placeholders.items():
            waiting[placeholder] = [part for part in parts if part.kind == kind]
            if (count := token_ids.count(placeholder)) != len(waiting[placeholder]):
                raise InputError(
                    f"the prompt has {count} {kind} placeholders (token {placeholder}) "
                    f"for {len(waiting[placeholder])} {kind}s; there must be one for each"
                )
        if not parts:
            return list(token_ids), []
        opening, closing = sight.wrappers(self.config, self.tokenizer)
        # Templates differ in which wrappers they write, so all of them go and the right ones are put back.
        token_ids = _without_leading(token_ids, opening, waiting)
        token_ids = _without_leading(token_ids[::-1], closing, waiting)[::-1]
        items: list[Item] = []
        media = []
        clips = self._load_clips((waiting[token].pop(0) for token in token_ids if token in waiting), options)
        for token in token_ids:
            if token in waiting:
                clip = next(clips)
                items += sight.layout(self.config, clip, sight.cut(self.config, clip), self.tokenizer)
                media.append(sight.seen(self.config, clip))
            else:
                items.append(token)
        return items, media


def _split_paging(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """An image's options that pick its page, and those that are the family's."""
    paging = {name: value for name, value in options.items() if name in PAGE_OPTIONS}
    others = {name: value for name, value in options.items() if name not in paging}
    return checked_options("image", paging, PAGE_OPTIONS), others


def _without_leading(token_ids: list[int], wrappers: Container[int | None], placeholders: Container[int]) -> list[int]:
    """Drops each run of `wrappers` that leads up to a placeholder."""
    kept: list[int] = []
    for token in token_ids:
        while token in placeholders and kept and kept[-1] in wrappers:
            kept.pop()
        kept.append(token)
    return kept


def check_context(tokens: int, context_length: int) -> None:
    if tokens > context_length:
        raise CapacityError(
            f"{tokens} tokens do not fit the model's context of {context_length}; "
            "shorten the prompt, lower the pixel budgets, or extend the context with a YaRN override"
        )


def _is_token_ids(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return bool(prompt) and not isinstance(from_cell(prompt[0]), str | Mapping)
    return hasattr(prompt, "__array__") and not isinstance(prompt, str) and hasattr(prompt, "shape")


def _template_variables(template: ChatTemplate, options: PromptOptions) -> dict[str, Any]:
    variables = dict(options.template_options)
    variables |= {name: value for name in THINKING if (value := getattr(options, name)) is not None}
    if "enable_thinking" in variables and "enable_thinking" not in template.variables:
        # Shared code often states what such a model does anyway.
        always = template.render([{"role": "user", "content": "?"}]).rstrip().endswith("<think>")
        if bool(variables.pop("enable_thinking")) != always:
            habit = "always" if always else "never"
            raise InputError(f"this model's chat template has no enable_thinking switch; it {habit} asks for reasoning")
    for name in [*variables, *(["tools"] if options.tools else [])]:
        if name not in template.variables:
            close = difflib.get_close_matches(name, template.variables, n=1, cutoff=0.8)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InputError(f"this model's chat template does not use {name}{hint}")
    return variables


def __getattr__(name: str) -> Any:
    """The first release had `GridPreprocessor` here, as `Sight`."""
    if name != "Sight":
        raise AttributeError(name)
    return importlib.import_module("zoo.encoders.patches").GridPreprocessor

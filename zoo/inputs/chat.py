"""Messages to text and token ids, through the checkpoint's own chat template."""

import contextlib
import functools
import re
import secrets
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from zoo.configs.fields import TOO_DEEP, is_too_deep
from zoo.errors import CapacityError, CheckpointError, InputError
from zoo.inputs import sandbox
from zoo.inputs.call_formats import TAGGED, CallFormat, find_format
from zoo.inputs.calls import with_calls_as_text, with_calls_once, with_results_matched
from zoo.inputs.cells import plain_data
from zoo.inputs.tokenizer import Tokenizer
from zoo.inputs.tokenizer_files import named_tokens, read_fields, read_settings, read_text
from zoo.inputs.tools import drop_foreign_arguments, function_of, read_tools

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

_RESERVED_OPTIONS = frozenset({"messages", "tools", "add_generation_prompt", "continue_final_message"})
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_HELLO_AS_PARTS = [{"type": "text", "text": "Hello"}]


class ChatTemplate:
    """A Jinja chat template, rendered as transformers renders it.

    `tool_source` replaces `source` when tools are given. `tokens` holds bos_token and its like, and `origin` names
    the file for error messages. `variables` holds every name that the template may read from its caller.
    """

    def __init__(
        self,
        source: str,
        *,
        tool_source: str | None = None,
        tokens: Mapping[str, str] | None = None,
        origin: str = "the checkpoint",
    ) -> None:
        self.tokens, self.sources = dict(tokens or {}), [text for text in (source, tool_source) if text is not None]
        try:
            variables, keys = zip(*map(sandbox.names_in, self.sources), strict=True)
        except sandbox.TemplateError as error:
            raise CheckpointError(f"the chat template in {origin} {error}") from None
        self.variables: frozenset[str] = frozenset().union(*variables)
        self._keys: frozenset[str] = frozenset().union(*keys)

    @functools.cached_property
    def _reads_only_parts(self) -> bool:
        """Some templates for vision models write nothing for content that is a string."""
        as_text, as_parts = ({"role": "user", "content": content} for content in ("Hello", _HELLO_AS_PARTS))
        return "text" in self._keys and not self._shows(as_text) and self._shows(as_parts)

    @functools.cached_property
    def writes_answers(self) -> bool:
        """Some templates for speech models leave out the assistant's turns."""
        question = {"role": "user", "content": "?"}
        return any(self._shows(question, {"role": "assistant", "content": one}) for one in ("Hello", _HELLO_AS_PARTS))

    @property
    def writes_calls(self) -> bool:
        return "tool_calls" in self._keys

    def call_format(self, tokenizer: Tokenizer) -> CallFormat | None:
        """How this model spells a tool call, if it takes tools. Where nothing says, it is the commonest way."""
        if "tools" not in self.variables:
            return None
        return find_format(self.sources[-1], lambda token: tokenizer.token_id(token) is not None) or TAGGED

    def _shows(self, *messages: Mapping[str, Any]) -> bool:
        with contextlib.suppress(sandbox.TemplateError):
            return "Hello" in sandbox.render(self.sources[0], {**self.tokens, "messages": list(messages)})
        return False

    def __repr__(self) -> str:
        return f"ChatTemplate(variables={sorted(self.variables)})"

    def render(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Tools | None = None,
        **options: Any,
    ) -> str:
        """The prompt's text. `tools` are JSON schemas, and `options` are the template's own, such as enable_thinking.

        `continue_final_message` ends the prompt with the last message's text and overrides `add_generation_prompt`.
        """
        tools, turns = read_tools(tools), [_template_message(message) for message in messages]
        drop_foreign_arguments(turns, tools or ())
        for turn in turns if self._reads_only_parts else ():
            if isinstance(turn.get("content"), str):
                turn["content"] = [{"type": "text", "text": turn["content"]}]
        cut = _mark_end(turns) if continue_final_message else None
        context = {**self.tokens, "documents": None, **plain_data(options), "tools": tools, "messages": turns}
        context["add_generation_prompt"] = add_generation_prompt and not cut
        try:
            text = sandbox.render(self.sources[0 if tools is None else -1], context)
        except sandbox.TemplateError as error:
            kind = CapacityError if isinstance(error, sandbox.LimitError) else InputError
            raise kind(f"the chat template {error}") from None
        if cut is None:
            return text
        head, found, tail = text.rpartition(cut)
        if not found:
            raise InputError("continue_final_message is set, but the chat template leaves the final message out")
        # If the space after the mark is gone, the template trims messages, and would have trimmed this one.
        return head if tail.startswith(" ") else head.rstrip()

    def check_nothing_is_lost(self, messages: Messages, tools: Tools | None, options: Mapping[str, Any]) -> None:
        """Templates pass over what they have no place for, so each text and call is marked, and looked for."""
        turns, marks = [_template_message(message) for message in messages], {}
        for index, turn in enumerate(turns):
            self._warn_of_unread_keys(turn)
            content = turn.get("content")
            texts = [(part, "text") for part in content] if isinstance(content, list) else [(turn, "content")]
            names = [(function_of(call), "name") for call in turn.get("tool_calls", ())]
            for holder, key in (*texts, *names):
                if holder.get(key, "").strip():
                    holder[key] += (mark := _unique_mark())
                    what = "tool_calls" if key == "name" else f"text, as the {turn['role']}'s at this point"
                    marks[mark] = (
                        f"this model's chat template would drop messages[{index}]: it has no place for its {what}"
                    )
        written = set(re.findall(r"(?=(1\d{38}))", self.render(turns, tools=tools, **options)))
        for mark, problem in marks.items():
            if mark not in written:
                raise InputError(problem)

    def _warn_of_unread_keys(self, turn: Mapping[str, Any]) -> None:
        """These are common in logs of other models' conversations, and what remains without them is still sound."""
        unread = [key for key in ("name", "prefix", "partial") if turn.get(key) and key not in self._keys]
        if turn.get("reasoning_content") and self._keys.isdisjoint(_REASONING_KEYS):
            unread.append("reasoning_content")
        for key in unread:
            # A tool's result is named after its call, which the model has seen.
            if (key, turn["role"]) != ("name", "tool"):
                hint = "; use continue_final_message" if key in ("prefix", "partial") else ""
                warnings.warn(f"this model's chat template does not read a message's {key}{hint}", stacklevel=2)


def read_chat_template(files: Mapping[str, bytes]) -> ChatTemplate | None:
    """The template in chat_template.json, else chat_template.jinja, else tokenizer_config.json; None if none is."""
    settings = read_settings(files)
    entry: Any
    if "chat_template.json" in files:
        origin = "chat_template.json"
        entry = read_fields(files, origin).get("chat_template")
    elif "chat_template.jinja" in files:
        origin = "chat_template.jinja"
        entry = {"default": read_text(files, origin)}
        if (tool_file := "additional_chat_templates/tool_use.jinja") in files:
            entry["tool_use"] = read_text(files, tool_file)
    else:
        origin, entry = settings.source, settings.get("chat_template", None)
    if not entry:
        return None
    if isinstance(entry, list):
        entry = {str(item.get("name")): item.get("template") for item in entry if isinstance(item, dict)}
    named = entry if isinstance(entry, dict) else {"default": entry}
    if "default" not in named or not all(isinstance(source, str) for source in named.values()):
        raise CheckpointError(f'{origin}: chat_template must be text, or named templates with one called "default"')
    if not named["default"].strip():
        raise CheckpointError(f"the chat template in {origin} is empty")
    return ChatTemplate(
        named["default"], tool_source=named.get("tool_use"), tokens=named_tokens(settings), origin=origin
    )


def encode_chat(
    tokenizer: Tokenizer,
    template: ChatTemplate,
    messages: Messages,
    *,
    control_tokens: bool = False,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: Tools | None = None,
    options: Mapping[str, Any] | None = None,
    context: int | None = None,
    whole: bool = False,
) -> list[int]:
    """The prompt's token ids. Each image or video is the single placeholder that the template writes.

    Only the template may write control tokens. One spelt in `messages`, `tools` or `options` stays ordinary text,
    unless `control_tokens` is set. `context` is as in `Tokenizer.encode`. `whole` makes it an error for the template
    to drop a part of what `read_messages` gave.

    Added tokens that the checkpoint does not mark as special, such as Qwen's `<think>` and `<tool_call>`, become
    their single ids whoever types them, as in transformers. Prompts mention them to describe a format, templates
    look for them in the history, and they can neither end a turn nor stand for an image.
    """
    options = dict(options or {})
    if reserved := sorted(_RESERVED_OPTIONS & options.keys()):
        raise InputError(f"{reserved[0]} is an argument of its own, not an option of the chat template")
    tools = read_tools(tools)
    for name, value in (("messages", messages), ("template options", options)):
        if is_too_deep(value):
            raise InputError(f"the {name} are {TOO_DEEP}")
    has_calls = any(turn.get("tool_calls") for turn in messages)
    if call_format := template.call_format(tokenizer) if has_calls else None:
        messages = with_results_matched([with_calls_once(turn, call_format) for turn in messages])
    escape = _unique_mark()
    if not control_tokens:
        spellings = tokenizer.control_tokens.keys()
        in_prompt = _escaper(spellings, escape)
        # Templates parse these markers in the history, so they stay whole there even if they are marked special.
        in_reply = _escaper(spellings - tokenizer.reasoning_markers, escape)
        messages = [plain_data(turn, in_reply if turn.get("role") == "assistant" else in_prompt) for turn in messages]
        tools, options = plain_data(tools, in_prompt), plain_data(options, in_prompt)
    # After escaping, since these markers are the real ones.
    if call_format and not template.writes_calls:
        messages = [with_calls_as_text(turn, call_format) for turn in messages]
    text = template.render(
        messages,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        tools=tools,
        **options,
    )
    token_ids = tokenizer.encode_escaped(text, escape, context=context)
    if whole:
        template.check_nothing_is_lost(messages, tools, options)
    return token_ids


def _unique_mark() -> str:
    """Text that no input contains. Digits come through tojson, trim and changes of case unaltered."""
    return str(10**38 + secrets.randbelow(10**38))


def _escaper(spellings: Collection[str], escape: str) -> Callable[[str], str]:
    """A function that puts `escape` after the first character of each of `spellings` in a text.

    A text that ends with the start of one is escaped too, since the template may join it to the rest.
    """
    tokens = tuple(spellings)
    longest = max(map(len, tokens), default=0)
    first_character = re.compile("|".join({re.escape(token[0]) for token in tokens}) or "(?!)")

    def escape_text(text: str) -> str:
        end = len(text.rstrip())

        def interrupt(match: re.Match[str]) -> str:
            start = match.start()
            unfinished = 0 < end - start < longest and any(token.startswith(text[start:end]) for token in tokens)
            return match[0] + escape if unfinished or text.startswith(tokens, start) else match[0]

        return first_character.sub(interrupt, text)

    return escape_text


def _template_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without null keys, with any reasoning under both of the names that templates read."""
    turn = {key: value for key, value in plain_data(message).items() if value is not None}
    for key in _REASONING_KEYS:
        if key in turn:
            turn.setdefault("reasoning_content", turn[key])
            turn.setdefault("thinking", turn[key])
    return turn


def _mark_end(turns: list[dict[str, Any]]) -> str:
    """Append a mark and a space to the final message's text, and return the mark."""
    content = turns[-1].get("content") if turns else None
    mark = _unique_mark()
    if isinstance(content, str):
        turns[-1]["content"] += f"{mark} "
    elif texts := [part for part in content or () if isinstance(part, dict) and isinstance(part.get("text"), str)]:
        texts[-1]["text"] += f"{mark} "
    else:
        raise InputError("continue_final_message is set, but the final message has no text to continue")
    return mark

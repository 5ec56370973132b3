"""Transcribing: a recording is cut into segments, each segment is a prompt, and the replies are joined again."""

import collections
import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from zoo.engine.reply import Reply
from zoo.errors import InputError
from zoo.inputs.audio import RATE, Audio, quiet_spans, read_audio
from zoo.inputs.processor import Processor, PromptOptions
from zoo.inputs.prompt import Prompt
from zoo.inputs.row_fields import with_system

SEGMENT_SECONDS = 30.0
_SHORTEST, _LONGEST = 2, 1200
# Qwen3-ASR writes "language English<asr_text>", or "language None<asr_text>" for silence, and then the words.
_OPENING, _MARKER = "language ", "<asr_text>"
_LANGUAGES = dict(
    pair.split(":")
    for pair in (  # noqa: SIM905
        "ar:Arabic cs:Czech da:Danish de:German el:Greek en:English es:Spanish fa:Persian fi:Finnish fil:Filipino "
        "fr:French hi:Hindi hu:Hungarian id:Indonesian it:Italian ja:Japanese ko:Korean mk:Macedonian ms:Malay "
        "nl:Dutch pl:Polish pt:Portuguese ro:Romanian ru:Russian sv:Swedish th:Thai tr:Turkish vi:Vietnamese "
        "yue:Cantonese zh:Chinese"
    ).split()
)
_UNSPACED = ("Cantonese", "Chinese", "Japanese")


class Segment(NamedTuple):
    """Times are seconds from the start of the recording. `language` is None where the model named none."""

    start: float
    end: float
    text: str
    language: str | None
    finish_reason: str


@dataclasses.dataclass(frozen=True)
class Transcription:
    segments: tuple[Segment, ...]

    @property
    def text(self) -> str:
        spoken = (one for one in self.segments if one.text)
        return "".join(one.text + " " * (one.language not in _UNSPACED) for one in spoken).rstrip()

    @property
    def language(self) -> str | None:
        """The one that is spoken for longest."""
        seconds: dict[str, float] = collections.defaultdict(float)
        for one in self.segments:
            if one.language:
                seconds[one.language] += one.end - one.start
        return max(seconds, key=seconds.__getitem__, default=None)

    @property
    def finish_reason(self) -> str:
        """It is "length" if any segment reached `max_new_tokens`."""
        return next((one.finish_reason for one in self.segments if one.finish_reason != "stop"), "stop")

    def __str__(self) -> str:
        return self.text


class Cut(NamedTuple):
    """A recording's segments, as prompts. `language` is the one that they were told of."""

    times: list[tuple[float, float]]
    prompts: list[Prompt]
    language: str | None

    def joined(self, replies: Sequence[Reply]) -> Transcription:
        segments = []
        for times, reply in zip(self.times, replies, strict=True):
            opening, marker, words = reply.text.partition(_MARKER)
            if marker and not self.language:
                named = opening.strip().removeprefix(_OPENING).strip()
                language = None if named in ("", "None") else named
            else:
                language, words = self.language, reply.text
            segments.append(Segment(*times, words.strip(), language, reply.finish_reason))
        return Transcription(tuple(segments))


@dataclasses.dataclass(frozen=True)
class Transcriber:
    language: str | None = None
    segment_seconds: float = SEGMENT_SECONDS

    def __post_init__(self) -> None:
        if not isinstance(self.segment_seconds, numbers.Real) or not _SHORTEST <= self.segment_seconds <= _LONGEST:
            raise InputError(f"segment_seconds must be from {_SHORTEST} to {_LONGEST}, not {self.segment_seconds!r}")
        object.__setattr__(self, "segment_seconds", float(self.segment_seconds))
        if self.language is not None:
            object.__setattr__(self, "language", _language_named(self.language))

    @classmethod
    def of(cls, language: str | None, segment_seconds: float | None) -> "Transcriber":
        return cls(language, SEGMENT_SECONDS if segment_seconds is None else segment_seconds)

    @staticmethod
    def check(processor: Processor) -> None:
        if not processor.takes("audio") or processor.tokenizer is None or processor.template is None:
            raise InputError(
                f"transcribing needs a speech model with its tokenizer and template, and this {processor.config.family}"
                f" model {'lacks one of them' if processor.takes('audio') else 'takes no sound'}"
            )

    def cut(self, processor: Processor, source: Any, system: str | None, options: PromptOptions) -> Cut:
        self.check(processor)
        if isinstance(source, list | tuple):
            raise InputError("transcribe takes one recording: a file, or zoo.Audio(samples, rate). For many, use a job")
        assert processor.tokenizer is not None
        processor.check_options(options)
        audio, origin = read_audio(source, **options.audio_options), options.audio_options.get("start") or 0
        spans = quiet_spans(audio.samples, round(self.segment_seconds * RATE))
        told = processor.tokenizer.encode(f"{_OPENING}{self.language}{_MARKER}") if self.language else []
        messages, whole = with_system("", system), dataclasses.replace(options, audio_options={})
        parts = (Audio(audio.samples[start:stop], RATE, audio.name) for start, stop in spans)
        prompts = [processor.prepare(messages, whole, audios=part).extended(told) for part in parts]
        times = [(round(origin + start / RATE, 3), round(origin + stop / RATE, 3)) for start, stop in spans]
        return Cut(times, prompts, self.language)


def _language_named(given: Any) -> str:
    """From a name or a code, which may have a region, as "en_US" does."""
    text = str(given).strip().lower()
    name = _LANGUAGES.get(text.replace("_", "-").partition("-")[0], text.capitalize())
    if name not in _LANGUAGES.values():
        raise InputError(f"language is {given!r}; give one of {', '.join(sorted(_LANGUAGES.values()))}, or its code")
    return name

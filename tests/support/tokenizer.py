"""A tiny byte-level tokenizer with Qwen's control tokens. Ids 0 to 255 are the bytes themselves."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

END_OF_TEXT, IM_START, IM_END, VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD, THINK, END_THINK = range(256, 265)
VOCAB_SIZE = 265

CONTROL_TOKENS = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)

TEMPLATE = r"""
{%- macro flatten(content) %}
    {%- if content is string %}
        {{- content }}
    {%- else %}
        {%- for part in content %}
            {%- if part.type in ('image', 'video') %}
                {{- '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}
            {%- else %}
                {{- part.text }}
            {%- endif %}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{%- if tools %}
    {{- '<|im_start|>system\nTools: ' ~ tools | tojson ~ '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}
        {{- raise_exception('A system message must come first.') }}
    {%- endif %}
    {%- set text = flatten(message.content) | trim %}
    {{- '<|im_start|>' ~ message.role ~ '\n' }}
    {%- if message.role == 'assistant' %}
        {%- set thought, _, answer = text.rpartition('</think>') %}
        {%- if 'user' not in messages[loop.index:] | map(attribute='role') %}
            {%- set thought = message.reasoning_content or thought.replace('<think>', '') %}
            {{- '<think>\n' ~ thought | trim ~ '\n</think>\n\n' }}
        {%- endif %}
        {{- answer | trim }}
        {%- for call in message.tool_calls %}
            {{- '<tool_call>' ~ call.get('function', call) | tojson ~ '</tool_call>' }}
        {%- endfor %}
    {%- else %}
        {{- text }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' }}
    {%- if not enable_thinking %}
        {{- '\n</think>\n\n' }}
    {%- endif %}
{%- endif %}
""".strip()

# As Qwen3-ASR's, it has no place for a user's words or for an answer.
SPEECH_TEMPLATE = r"""
{{- '<|im_start|>system\n' ~ messages | selectattr('role', 'eq', 'system') | join(attribute='content') }}
{{- '<|im_end|>\n<|im_start|>user\n' }}
{%- for message in messages if message.content is not string %}
    {%- for part in message.content if part.type == 'audio' %}
        {{- '<|vision_start|><|image_pad|><|vision_end|>' }}
    {%- endfor %}
{%- endfor %}
{{- '<|im_end|>\n' ~ ('<|im_start|>assistant\n' if add_generation_prompt else '') }}
""".strip()


def byte_vocabulary():
    """The character that byte-level BPE writes for each byte -> that byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    unchanged = {character: ord(character) for character in alphabet if ord(character) < 256}
    moved = [byte for byte in range(256) if chr(byte) not in unchanged]
    return unchanged | dict(zip(alphabet[len(unchanged) :], moved, strict=True))


def tokenizer_files(*, template=TEMPLATE):
    """File name -> content. `template=None` leaves the chat template out."""
    tokenizer = Tokenizer(models.BPE(byte_vocabulary(), []))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in ("<think>", "</think>")])
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "bos_token": None,
        "unk_token": None,
    }
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)}
    if template is not None:
        files["chat_template.jinja"] = template
    return {name: text.encode() for name, text in files.items()}


def write_tokenizer(folder, *, template=TEMPLATE):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in tokenizer_files(template=template).items():
        (folder / name).write_bytes(content)
    return folder


def put_around(folder, template, words=()):
    """Gives the folder's tokenizer a rule such as "$A <|endoftext|>", and these words as single tokens."""
    pipeline = Tokenizer.from_file(file := str(Path(folder) / "tokenizer.json"))
    pipeline.post_processor = processors.TemplateProcessing(template, special_tokens=[("<|endoftext|>", END_OF_TEXT)])
    pipeline.add_tokens(list(words))
    pipeline.save(file)

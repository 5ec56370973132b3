"""transformers' tokens and media for the prompt that we ran."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from zoo.configs.vision import TiledVisionConfig
from zoo.verification.report import Step
from zoo.verification.trace import Trace

_AS_STORED = ("TokenizersBackend", "PreTrainedTokenizerFast")


def compare_prompts(folder: Path, ours: Trace) -> tuple[list[Step], dict[str, Any] | None]:
    """The steps, and the reference model's arguments, or None if it sees the picture at another size.

    The arguments have our token ids, so that the layers are compared even if the tokenizers disagree.
    """
    token_ids = torch.tensor(ours.inputs.token_ids).long()
    steps, arguments, images = [], {"input_ids": token_ids}, None
    if ours.audio is not None:
        return _compare_sounds(folder, ours, token_ids)
    if ours.image is not None:
        # The other backend resizes with torchvision, which rounds differently.
        images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    if not isinstance(ours.prompt, np.ndarray):
        steps.append(Step.of_tokens("token ids", token_ids[0].tolist(), _token_ids(folder, ours, images)))
    if images is None:
        return steps, arguments
    seen = images(images=[ours.image], return_tensors="pt")
    if is_tiled := isinstance(ours.config.vision, TiledVisionConfig):
        pixels = np.stack([picture.patches.normalized() for picture in ours.inputs.pictures])
        their_pixels = seen["pixel_values"][0].numpy().transpose(0, 2, 3, 1)
    else:
        pixels, their_pixels = _our_pixels(ours), _their_pixels(ours, seen)
    if pixels.shape != their_pixels.shape:
        return [*steps, Step.of_vectors("pixels", pixels, their_pixels)], None
    # As one vector, since a grey patch is all zeros.
    steps.append(Step.of_vectors("pixels", pixels.ravel(), their_pixels.ravel()))
    assert ours.config.media_tokens is not None
    is_plain = is_tiled or "spatial_shapes" in seen
    kinds = {} if is_plain else {"mm_token_type_ids": (token_ids == ours.config.media_tokens.image).int()}
    return steps, {**arguments, **seen, **kinds}


def _compare_sounds(folder: Path, ours: Trace, token_ids: Any) -> tuple[list[Step], dict[str, Any]]:
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    text = processor.apply_chat_template(ours.prompt, tokenize=False, add_generation_prompt=True)
    heard = processor(text=[text], audio=[ours.audio and ours.audio.samples], return_tensors="pt")
    theirs = heard["input_features"][0].numpy().T
    frames = np.concatenate([picture.patches.frames for picture in ours.inputs.pictures]).reshape(-1, theirs.shape[1])
    steps = [Step.of_tokens("token ids", token_ids[0].tolist(), heard["input_ids"][0].tolist())]
    steps.append(Step.of_vectors("spectrogram", frames[: len(theirs)].ravel(), theirs.ravel()))
    return steps, {"input_ids": token_ids, **{key: heard[key] for key in ("input_features", "input_features_mask")}}


def _token_ids(folder: Path, ours: Trace, images: Any) -> list[int]:
    # For some families AutoTokenizer overrules even a checkpoint that asks for tokenizer.json as it stands.
    declared = transformers.models.auto.tokenization_auto.get_tokenizer_config(folder).get("tokenizer_class")
    kind = transformers.TokenizersBackend if declared in _AS_STORED else transformers.AutoTokenizer
    encoder = tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
    media = {} if images is None else {"images": [ours.image]}
    if images is not None:
        encoder = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        encoder.tokenizer, encoder.image_processor = tokenizer, images
        encoder.chat_template = encoder.chat_template or tokenizer.chat_template
    text, raw = ours.prompt, isinstance(ours.prompt, str)
    if not raw:
        text = encoder.apply_chat_template(ours.prompt, tokenize=False, add_generation_prompt=True)
    return list(encoder(text=[text], add_special_tokens=raw, **media)["input_ids"][0])


def _our_pixels(ours: Trace) -> np.ndarray:
    """[patches, values of a patch]: those of each piece, row by row."""
    pieces = []
    for patches, *_ in ours.inputs.pictures:
        valid = np.asarray(patches.valid)
        rows, columns = np.asarray(patches.coordinates)[valid].T
        pieces.append(np.asarray(patches.normalized())[valid][np.lexsort((columns, rows))])
    return np.concatenate(pieces)


def _their_pixels(ours: Trace, seen: Any) -> np.ndarray:
    """As `_our_pixels`, from the layout of each processor."""
    values = seen["pixel_values"]
    if "image_position_ids" in seen:
        return 2 * values[seen["image_position_ids"][..., 0] >= 0].numpy() - 1
    if "pixel_attention_mask" in seen:
        return values[seen["pixel_attention_mask"].bool()].numpy()
    if values.ndim == 4:
        return values.permute(0, 2, 3, 1).flatten(1).numpy()
    # Token by token, with the channel first in each patch.
    (_, rows, columns), merge = seen["image_grid_thw"][0].tolist(), ours.config.vision.merge_size
    by_token = values.numpy().reshape(rows // merge, columns // merge, merge, merge, 3, -1)
    return by_token.transpose(0, 2, 1, 3, 5, 4).reshape(rows * columns, -1)

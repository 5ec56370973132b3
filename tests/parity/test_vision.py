"""Every seeing family against transformers, from files of real photographs to generated tokens."""

from pathlib import Path

import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.video import write_video

torch = pytest.importorskip("torch")
reference = pytest.importorskip("tests.support.reference")
skimage_data = pytest.importorskip("skimage.data")

ASTRONAUT, COFFEE, CAT = (
    str(Path(skimage_data.data_dir) / name) for name in ("astronaut.png", "coffee.png", "chelsea.png")
)
pytestmark = pytest.mark.parametrize("name", reference.VISION_MODELS)


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def image(source):
    return {"type": "image", "image": source}


def peer_inputs(name, folder, messages, **options):
    processor = reference.make_processor(name, folder)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=text, return_tensors="pt", **options)


def assert_same_run(peer, model, messages, theirs):
    """Tokens, positions, logits and the greedy continuation."""
    ours = model.prepare(messages)
    assert ours.token_ids.tolist() == theirs["input_ids"].tolist()
    positions, offset = peer.model.get_rope_index(**theirs)
    assert ours.positions.tolist() == positions.tolist()
    assert ours.advance[0] == offset.item() + ours.token_ids.shape[1]
    assert_close(model.logits(ours), peer(**theirs).logits.numpy())
    reply = model.generate(messages, max_new_tokens=12, ignore_eos=True)
    assert reply.token_ids == reference.greedy(peer, 12, **theirs)
    return reply


def test_pixels_and_features(saved, name):
    peer, folder, model = saved(name)
    theirs = reference.make_processor(name, folder).image_processor(images=[COFFEE], return_tensors="pt")
    patches, side = model.prepare_image(COFFEE), model.config.vision.patch_size
    _, rows, columns = theirs["image_grid_thw"][0].tolist()
    assert patches.grid.tolist() == [rows, columns]
    # Theirs are in 2x2 blocks, with values ordered (channel, frame, y, x).
    by_place = theirs["pixel_values"].numpy().reshape(rows // 2, columns // 2, 2, 2, 3, 2, side, side)
    by_place = by_place.transpose(0, 2, 1, 3, 5, 6, 7, 4).reshape(rows, columns, -1)
    assert patches.valid.sum() == rows * columns
    assert_close(patches.normalized()[patches.valid], by_place[*patches.coordinates[patches.valid].T], 1e-6)
    assert_close(model.encode_image(COFFEE), peer.model.get_image_features(**theirs).pooler_output[0].numpy())


def test_images_of_different_sizes_and_one_in_a_later_turn(saved, name):
    peer, folder, model = saved(name)
    thin = skimage_data.astronaut()[100:130, :333]
    messages = [
        user(image(ASTRONAUT), "Who is this?", image(thin), "And this?"),
        {"role": "assistant", "content": "A pilot."},
        user("Now: ", image(CAT)),
    ]
    assert_same_run(peer, model, messages, peer_inputs(name, folder, messages, images=[ASTRONAUT, thin, CAT]))


def test_a_video_file_and_an_image(saved, name, tmp_path):
    peer, folder, model = saved(name)
    panning = np.stack([skimage_data.coffee()[100:190, 4 * step : 4 * step + 130] for step in range(43)])
    path = tmp_path / "pan.mp4"
    write_video(path, panning, fps=10)
    messages = [user("Look: ", {"type": "video", "video": str(path)}, "What moves?", image(CAT))]
    every_frame = zoo.read_video(path, fps=10).frames
    assert len(every_frame) == 43
    metadata = {"total_num_frames": 43, "fps": 10.0, "duration": 4.3}
    theirs = peer_inputs(name, folder, messages, images=[CAT], videos=[every_frame], video_metadata=[metadata])
    video, _ = assert_same_run(peer, model, messages, theirs).media

    groups, rows, columns = theirs["video_grid_thw"][0].tolist()
    side = model.config.vision.patch_size
    assert (video.frames, video.height, video.width) == (2 * groups, rows * side, columns * side)
    assert video.fps == pytest.approx(8 / 4.3)
    features = peer.model.get_video_features(theirs["pixel_values_videos"], theirs["video_grid_thw"]).pooler_output
    assert_close(model.encode_video(path), torch.cat(features).numpy().reshape(groups, rows * columns // 4, -1))

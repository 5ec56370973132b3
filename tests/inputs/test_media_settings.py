import dataclasses
import json

import pytest
from transformers import Qwen2VLImageProcessorPil, Qwen2VLVideoProcessor, Qwen3VLVideoProcessor

from tests.support.published import published_files, published_folder
from zoo.configs import media
from zoo.configs.processor_files import (
    IMAGE_FILE,
    PROCESSOR_FILE,
    VIDEO_FILE,
    read_image_settings,
    read_video_settings,
    settings_files,
)
from zoo.errors import ConfigError, InputError

QWEN3 = media.QWEN3_VL_IMAGES, media.QWEN3_VL_VIDEOS
QWEN2_5 = media.QWEN2_5_VL_IMAGES, media.QWEN2_5_VL_VIDEOS
LING = media.LING3_VL_IMAGES, media.LING3_VL_VIDEOS


def as_file(name, **values):
    return {name: json.dumps(values).encode()}


def scrambled(settings):
    """Defaults that share nothing with `settings`, to show that values come from the files."""
    changes = {"patch_size": 5, "merge_size": 3, "temporal_patch_size": 1, "mean": (0, 0, 0), "std": (1, 1, 1)}
    return dataclasses.replace(settings, **changes)


def test_every_published_file_gives_its_family_defaults():
    folders = [path.parent.name for path in published_folder("").glob(f"*/{IMAGE_FILE}")]
    assert folders
    for folder in folders:
        images, videos = QWEN2_5 if folder.startswith("qwen2.5") else QWEN3
        files = published_files(folder)
        other_images = dataclasses.replace(scrambled(images), min_pixels=1, max_pixels=2)
        assert read_image_settings(files, other_images) == images, folder
        other_videos = scrambled(videos)
        if VIDEO_FILE in files:
            other_videos = dataclasses.replace(other_videos, min_total_pixels=1, total_pixels=2)
        assert read_video_settings(files, other_videos) == videos, folder


def test_without_files_the_defaults_hold():
    assert (read_image_settings({}, LING[0]), read_video_settings({}, LING[1])) == LING
    assert len({*LING, *QWEN3, *QWEN2_5}) == 6


@pytest.mark.parametrize(
    "values",
    [
        {"size": {"shortest_edge": 10, "longest_edge": 9000}, "min_pixels": None},
        {"size": {"min_pixels": 10, "max_pixels": 9000}},
        {"size": {"shortest_edge": 10, "longest_edge": 77}, "max_pixels": 9000},
    ],
)
def test_spellings_of_the_pixel_range(values):
    settings = read_image_settings(as_file(IMAGE_FILE, **values), QWEN3[0])
    assert (settings.min_pixels, settings.max_pixels) == (10, 9000)


def test_nested_sections_saved_by_transformers_win():
    image_processor = Qwen2VLImageProcessorPil(patch_size=8, max_pixels=9000, image_mean=0.25)
    video_processor = Qwen3VLVideoProcessor(fps=3, max_frames=10, cap_pixels_per_frame=True, max_video_tokens=20)
    files = as_file(IMAGE_FILE, patch_size=3) | as_file(
        PROCESSOR_FILE,
        image_processor=json.loads(image_processor.to_json_string()),
        video_processor=json.loads(video_processor.to_json_string()),
    )
    images, videos = read_image_settings(files, QWEN3[0]), read_video_settings(files, QWEN3[1])
    assert (images.patch_size, images.max_pixels, images.mean) == (8, 9000, (0.25,) * 3)
    assert (videos.fps, videos.max_frames, videos.max_pixels) == (3, 10, 20 * 32**2)


@pytest.mark.parametrize(
    "values",
    [
        {"do_resize": False},
        {"do_normalize": False},
        {"do_center_crop": True},
        {"resample": 2},
        {"rescale_factor": 1},
        {"size": {"height": 224, "width": 224}},
        {"size": 224},
        {"image_std": [1, 0, 1]},
        {"image_mean": [0.5]},
        {"patch_size": "16"},
        {"image_processor_type": "CLIPImageProcessor"},
    ],
    ids=str,
)
def test_unimplemented_options_are_refused_by_name(values):
    (key,) = values
    with pytest.raises(ConfigError, match=f"^{IMAGE_FILE}: {key}"):
        read_image_settings(as_file(IMAGE_FILE, **values), QWEN3[0])
    with pytest.raises(ConfigError, match=f"^{VIDEO_FILE}: {key}"):
        read_video_settings(as_file(VIDEO_FILE, **values), QWEN3[1])


@pytest.mark.parametrize("defaults", [QWEN3, QWEN2_5, LING])
def test_written_files_read_back(defaults):
    changed = (
        defaults[0].with_options(max_pixels=70_001),
        defaults[1].with_options(fps=0.5, max_frames=6, max_pixels=200 * 32**2, total_pixels=999_999),
    )
    for images, videos in (defaults, changed):
        files = settings_files(images, videos)
        assert read_image_settings(files, scrambled(defaults[0])) == images
        assert read_video_settings(files, scrambled(defaults[1])) == videos


@pytest.mark.parametrize(
    ("settings", "video_class", "video_size"),
    [(QWEN3, Qwen3VLVideoProcessor, (4096, 25_165_824)), (QWEN2_5, Qwen2VLVideoProcessor, (100_352, 602_112))],
)
def test_transformers_opens_written_files(tmp_path, settings, video_class, video_size):
    for name, content in settings_files(*settings).items():
        (tmp_path / name).write_bytes(content)
    images, videos = Qwen2VLImageProcessorPil.from_pretrained(tmp_path), video_class.from_pretrained(tmp_path)
    assert (images.size.shortest_edge, images.size.longest_edge) == (settings[0].min_pixels, settings[0].max_pixels)
    assert (videos.size.shortest_edge, videos.size.longest_edge, videos.fps) == (*video_size, 2)
    for processor in (images, videos):
        assert (processor.patch_size, tuple(processor.image_std)) == (settings[0].patch_size, settings[0].std)


def test_one_bound_moves_the_other():
    assert QWEN3[0].with_options(max_pixels=4096).min_pixels <= 4096
    assert QWEN3[0].with_options(min_pixels=2**25).max_pixels >= 2**25
    assert QWEN2_5[1].with_options(max_frames=2).min_frames == 2
    assert QWEN3[1].with_options(fps=None, start=None) == QWEN3[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patch_size": 8}, "unknown video option 'patch_size'"),
        ({"fps": 0}, "fps must be"),
        ({"fps": float("nan")}, "fps must be"),
        ({"max_frames": 2.5}, "max_frames must be"),
        ({"max_pixels": True}, "max_pixels must be"),
        ({"total_pixels": "many"}, "total_pixels must be"),
        ({"start": -1}, "start must be"),
        ({"start": 5, "end": 5}, "must be after start"),
        ({"min_pixels": 9, "max_pixels": 8}, "is above max_pixels"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        QWEN3[1].with_options(**options)


def test_images_take_no_video_options():
    with pytest.raises(InputError, match="unknown image option 'fps'"):
        QWEN3[0].with_options(fps=2)

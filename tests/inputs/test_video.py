import base64
import io
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as torchvision
from transformers import Qwen2VLVideoProcessor, Qwen3VLVideoProcessor
from transformers.video_utils import VideoMetadata, read_video_pyav

from tests.support.http import serve
from tests.support.video import frame_numbers, numbered_frames, write_video
from zoo.configs.media import LING3_VL_VIDEOS, QWEN2_5_VL_VIDEOS, QWEN3_VL_VIDEOS
from zoo.configs.media import QWEN3_VL_IMAGES as IMAGES
from zoo.configs.processor_files import settings_files
from zoo.errors import InputError
from zoo.inputs import video_file
from zoo.inputs.resampling import resize_frame
from zoo.inputs.sampling import Timeline, sample_frames
from zoo.inputs.sizing import frame_size
from zoo.inputs.video import Video, load_video, read_video

PHOTO = skimage.data.coffee()
B_FRAMES = {"g": "12", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"}
LOSSLESS = {"codec": "libx264rgb", "pixel_format": "rgb24", "options": {"qp": "0"}}
FILES = {
    "plain.mp4": {"options": B_FRAMES},
    "index-first.mp4": {"options": B_FRAMES, "container_options": {"movflags": "faststart"}},
    "fragments.mp4": {"options": B_FRAMES, "container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "open-gop.mp4": {"options": B_FRAMES | {"x264-params": "b-adapt=0:scenecut=0:open-gop=1"}},
    "intra-refresh.mp4": {"options": {"g": "12", "x264-params": "scenecut=0:intra-refresh=1"}},
    "hevc.mov": {"codec": "libx265", "options": {"g": "12", "x265-params": "log-level=none"}},
    "plain.mkv": {"options": B_FRAMES},
    "no-duration.webm": {"codec": "libvpx", "options": {"g": "12"}, "container_options": {"live": "1"}},
    "broadcast.ts": {"options": B_FRAMES},
    "plain.flv": {"options": B_FRAMES},
    "b-frames.avi": {"options": B_FRAMES},
    "plain.wmv": {"codec": "wmv2"},
    "bare.h264": {"options": B_FRAMES},
    "animation.gif": {"codec": "gif", "pixel_format": "rgb8"},
}


@pytest.fixture(scope="module", params=FILES)
def numbered_file(request, tmp_path_factory):
    """Four seconds at 25 fps."""
    path = tmp_path_factory.mktemp("video") / request.param
    return write_video(path, numbered_frames(100), fps=25, **FILES[request.param])


def reference_processor(settings, folder):
    for name, content in settings_files(IMAGES, settings).items():
        (folder / name).write_bytes(content)
    return (Qwen3VLVideoProcessor if settings.rule == "qwen3_vl" else Qwen2VLVideoProcessor).from_pretrained(folder)


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({}, [0, 14, 28, 42, 57, 71, 85, 99]),
        ({"fps": None}, range(100)),
        ({"max_frames": 2}, [0, 99]),
        ({"fps": None, "start": 1.88, "end": 2.4}, range(47, 60)),
        ({"start": 0.01, "end": 2.45}, [1, 21, 41, 61]),
        ({"start": 3, "end": 99}, [75, 83, 91, 99]),
        ({"end": 0.01}, [0]),
    ],
)
def test_every_container_gives_the_right_frames_and_times(numbered_file, options, numbers):
    video = read_video(numbered_file, **options)
    assert frame_numbers(video.frames) == list(numbers)
    np.testing.assert_array_equal(video.timestamps, np.array(numbers) / 25)


@pytest.mark.parametrize("share", [0.1, 0.55, 0.9])
def test_cut_off_files_are_refused_by_name(numbered_file, tmp_path, share):
    if numbered_file.suffix == ".h264":
        pytest.skip("a bare stream does not record its length")
    content = numbered_file.read_bytes()
    # An odd length, because a transport stream that ends between two packets is a valid, shorter one.
    (tmp_path / "part").write_bytes(content[: int(len(content) * share) | 1])
    with pytest.raises(InputError, match=r"part .*cut off"):
        read_video(tmp_path / "part")


@pytest.mark.parametrize("name", ["index-first.mp4", "plain.mkv"])
def test_a_download_that_left_zeros_is_refused(tmp_path, name):
    content = write_video(tmp_path / name, numbered_frames(400), **FILES[name]).read_bytes()
    with pytest.raises(InputError, match="damaged or cut off"):
        read_video(content[: len(content) * 3 // 4].ljust(len(content), b"\0"))


def test_every_route(tmp_path):
    path = write_video(tmp_path / "take: 1.mp4", numbered_frames(4))
    content = path.read_bytes()
    data_url = "data:video/mp4;base64," + base64.b64encode(content).decode()
    with serve({"/clip": content}) as (base, _), path.open("rb") as file:
        for source in (str(path), path.as_uri(), content, io.BytesIO(content), file, file, data_url, f"{base}/clip"):
            assert frame_numbers(read_video(source).frames) == [0, 1, 2, 3]
        with pytest.raises(InputError, match="turned off"):
            read_video(f"{base}/clip", allow_urls=False)


def test_playlists_open_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = write_video(tmp_path / "other.ts", numbered_frames(4)).read_bytes()
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    with serve({"/other.ts": content}) as (base, requested):
        for name, text in [
            ("list.mp4", "ffconcat version 1.0\nfile other.ts\n"),
            ("local.m3u8", hls.format("other.ts")),
            ("remote.m3u8", hls.format(f"{base}/other.ts")),
        ]:
            (tmp_path / name).write_text(text)
            with pytest.raises(InputError, match=f"{name} is not a video"):
                read_video(name)
        assert requested == []


def test_a_missing_pyav_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match="pip install av"):
        read_video(b"any video")
    assert len(read_video(numbered_frames(3)).frames) == 3


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_times_count_from_the_first_frame(tmp_path, suffix):
    path = write_video(tmp_path / f"late.{suffix}", numbered_frames(60), times=100 + np.arange(60) / 30)
    video = read_video(path, start=1, max_frames=2)
    assert frame_numbers(video.frames) == [30, 59]
    np.testing.assert_array_equal(video.timestamps, [1, 59 / 30])


def test_frames_that_an_edit_trimmed_are_not_shown(tmp_path):
    times = (np.arange(60) - 7) / 30
    video = read_video(write_video(tmp_path / "cut.mp4", numbered_frames(60), times=times, options=B_FRAMES), fps=None)
    assert frame_numbers(video.frames) == list(range(7, 60))
    np.testing.assert_array_equal(video.timestamps, times[7:])


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_varying_rate_is_sampled_by_time(tmp_path, suffix):
    times = np.concatenate([np.arange(30) / 30, np.arange(1, 10)])
    path = write_video(tmp_path / f"varying.{suffix}", numbered_frames(39), times=times, options={"bf": "0"})
    video = read_video(path)
    numbers = frame_numbers(video.frames)
    assert numbers[-9:] == list(range(30, 39)) and len(numbers) <= 12
    np.testing.assert_allclose(video.timestamps, times[numbers], atol=5e-4)

    held = read_video(path, start=2.5, end=3.5)
    assert (frame_numbers(held.frames), held.timestamps.tolist()) == ([31, 32], [2.5, 3])

    steady = load_video(path, QWEN2_5_VL_VIDEOS.with_options(start=1, end=4))
    assert (frame_numbers(steady.frames), steady.fps) == ([30, 30, 31, 31, 32, 32], 2)


def test_only_packets_near_chosen_frames_are_decoded(tmp_path, monkeypatch):
    path = write_video(tmp_path / "long.mp4", numbered_frames(1200), options=B_FRAMES)
    demuxed, decoded = [], []

    def counted(function, seen):
        return lambda *arguments: (seen.append(None) or item for item in function(*arguments))

    monkeypatch.setattr(video_file, "_from_first_keyframe", counted(video_file._from_first_keyframe, demuxed))
    monkeypatch.setattr(video_file, "_decode", counted(video_file._decode, decoded))
    assert frame_numbers(read_video(path, max_frames=4).frames) == [0, 400, 799, 1199]
    assert len(decoded) < 4 * 14
    demuxed.clear()
    assert frame_numbers(read_video(path, start=20, end=21).frames) == [600, 610, 619, 629]
    assert len(demuxed) < 120
    with pytest.raises(InputError, match="40 seconds"):
        read_video(path, start=41)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_matrices_are_applied(tmp_path, degrees, mirrored):
    frame = PHOTO[:32, :48]
    path = write_video(
        tmp_path / "turned.mp4",
        [frame],
        configure=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored),
        **LOSSLESS,
    )
    expected = np.rot90(frame, degrees // 90)
    np.testing.assert_array_equal(read_video(path).frames[0], expected[:, ::-1] if mirrored else expected)


def test_pixels_are_made_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(90)

    path = write_video(tmp_path / "anamorphic.mp4", numbered_frames(2), configure=widen)
    assert read_video(path).frames.shape == (2, 144, 64, 3)
    assert read_video(path, max_pixels=72 * 32).frames.shape == (2, 72, 32, 3)
    assert load_video(path, QWEN3_VL_VIDEOS).frames.shape == (2, 128, 64, 3)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize(("colorspace", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
@pytest.mark.parametrize("full_range", [False, True])
def test_colours_follow_the_matrix_and_range(tmp_path, pixel_format, colorspace, red, blue, full_range):
    colour = np.array([40, 220, 60])
    luma = colour @ [red, 1 - red - blue, blue] / 255
    chroma = (colour[[2, 0]] / 255 - luma) / (2 - 2 * np.array([blue, red]))
    levels = [255 * luma, *(128 + 255 * chroma)] if full_range else [16 + 219 * luma, *(128 + 224 * chroma)]
    scale, dtype = (4, np.uint16) if "10" in pixel_format else (1, np.uint8)
    frame = av.VideoFrame(64, 64, pixel_format)
    for plane, level in zip(frame.planes, levels, strict=True):
        np.frombuffer(plane, dtype)[:] = round(level * scale)
    with av.open(tmp_path / "colour.mkv", "w") as container:
        stream = container.add_stream("libx264", 30, {"qp": "0"}, width=64, height=64, pix_fmt=pixel_format)
        stream.codec_context.colorspace, stream.codec_context.color_range = colorspace, 1 + full_range
        container.mux(stream.encode(frame) + stream.encode())
    # FFmpeg's quick conversion is off by up to 3 levels; a wrong matrix or range is off by 7 or more.
    np.testing.assert_allclose(read_video(tmp_path / "colour.mkv").frames[0, 8, 8], colour, atol=3)


@pytest.mark.skipif(av.library_versions["libswscale"] < (9,), reason="tone mapping needs FFmpeg 8")
def test_high_dynamic_range_is_tone_mapped(tmp_path):
    def tag_as_pq(stream):
        encoder = stream.codec_context
        encoder.colorspace, encoder.color_primaries, encoder.color_trc = 9, 9, 16

    # About 5, 100, 1,000 and 10,000 nits. Shown as they are stored, these would be washed out.
    greys = np.broadcast_to(np.array([64, 130, 192, 255], np.uint8)[:, None, None, None], (4, 64, 64, 3))
    path = write_video(tmp_path / "hdr.mp4", greys, pixel_format="yuv420p10le", configure=tag_as_pq)
    shadow, middle, highlight, peak = read_video(path).frames[:, 8, 8, 1]
    assert shadow < 45 and 110 < middle < 160 and 195 < highlight < 240 and peak > 250


@pytest.mark.parametrize(("name", "codec", "pixel_format"), [("a.mov", "png", "rgba"), ("a.webm", "vp9", "yuva420p")])
def test_transparency_shows_on_white(tmp_path, name, codec, pixel_format):
    frames = np.zeros((2, 32, 32, 4), np.uint8)
    frames[:, 16:, :, 3] = 255
    path = write_video(tmp_path / name, frames, codec=codec, pixel_format=pixel_format, options={"lossless": "1"})
    np.testing.assert_array_equal(read_video(path).frames, np.repeat(255 - frames[..., 3:], 3, axis=3))


def test_a_gif_keeps_its_delays(tmp_path):
    first, *rest = (Image.fromarray(frame) for frame in numbered_frames(3))
    first.save(tmp_path / "slow.gif", save_all=True, append_images=rest, duration=[100, 2000, 500], loop=0)
    video = read_video(tmp_path / "slow.gif")
    assert frame_numbers(video.frames) == [0, 1, 2]
    np.testing.assert_allclose(video.timestamps, [0, 0.1, 2.1])


@pytest.mark.parametrize("settings", [QWEN3_VL_VIDEOS, QWEN2_5_VL_VIDEOS])
@pytest.mark.parametrize(("count", "groups"), [(1, 1), (3, 2), (5, 3), (9, 5)])
def test_an_odd_count_repeats_its_last_frame(tmp_path, settings, count, groups):
    frames = numbered_frames(count)
    for source in (frames, write_video(tmp_path / "short.mp4", frames, fps=2)):
        clip = load_video(source, settings.with_options(max_frames=16))
        numbers = [*range(count), count - 1]
        assert (frame_numbers(clip.frames), clip.frame_count, len(clip.frames) // 2) == (numbers, count, groups)
        assert (clip.timestamps.tolist(), clip.fps) == ([number / 2 for number in numbers], 2)


@pytest.mark.parametrize("settings", [QWEN3_VL_VIDEOS, QWEN2_5_VL_VIDEOS, LING3_VL_VIDEOS])
def test_loose_frames_are_all_kept(settings):
    frames = numbered_frames(20)
    images = [Image.fromarray(frame) for frame in frames]
    for source, fps in [(frames, 5), (images, 5), (Video(images), 2), (Video(frames / 255, np.arange(20) / 4), 4)]:
        clip = load_video(source, settings.with_options(fps=5, max_pixels=96 * 64))
        assert (frame_numbers(clip.frames), clip.fps) == (list(range(20)), fps)
        np.testing.assert_array_equal(clip.timestamps, np.arange(20) / fps)
    assert frame_numbers(load_video(frames, settings.with_options(start=1, end=3)).frames) == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: read_video([]), "no frames"),
        (lambda: read_video(PHOTO), r"\[frames, height, width, channels\]"),
        (lambda: read_video(7), "is a int"),
        (lambda: read_video([PHOTO, PHOTO[:9]]), "frame 1 of <video> is 600x9, but the first is 600x400"),
        (lambda: read_video([PHOTO, "missing.png"]), "missing.png"),
        (lambda: read_video(numbered_frames(5), max_frames=4), "5 frames, more than max_frames"),
        (lambda: read_video(b"plain text"), "not a video"),
        (lambda: read_video([PHOTO] * 9000, max_frames=9000), "more than the limit"),
        (lambda: load_video(np.zeros((2, 1, 499, 3)), QWEN3_VL_VIDEOS), "<video> is 499x1"),
        (lambda: Video([PHOTO] * 2, [1, 0]), "2 ascending numbers"),
        (lambda: Video([PHOTO], fps=0), "fps must be"),
    ],
)
def test_unusable_sources_are_explained(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    "settings",
    [QWEN3_VL_VIDEOS, QWEN3_VL_VIDEOS.with_options(total_pixels=40_000), QWEN2_5_VL_VIDEOS],
    ids=["qwen3", "qwen3-shrunk", "qwen2.5"],
)
def test_pixels_and_times_equal_the_reference(tmp_path, settings):
    pan = [PHOTO[shift : shift + 118, shift : shift + 170] for shift in range(107)]
    path = write_video(tmp_path / "pan.mp4", pan, fps=30000 / 1001)
    reference = reference_processor(settings, tmp_path)
    frames, metadata = read_video_pyav(str(path), reference.sample_frames)
    expected = reference(frames, do_sample_frames=False, do_rescale=False, do_normalize=False, return_tensors="pt")

    clip = load_video(path, settings)
    patches, *_ = reference.patchify(torch.from_numpy(clip.frames).permute(0, 3, 1, 2)[None], settings.patch_size, 2, 2)
    np.testing.assert_array_equal(patches[0], expected["pixel_values_videos"])
    np.testing.assert_array_equal(
        clip.timestamps[: clip.frame_count], np.asarray(metadata.frames_indices) / metadata.fps
    )
    assert clip.fps == pytest.approx(metadata.sampled_fps, rel=1e-12)


@pytest.mark.parametrize("defaults", [QWEN3_VL_VIDEOS, QWEN2_5_VL_VIDEOS], ids=["qwen3", "qwen2.5"])
def test_sampling_equals_the_reference(tmp_path, defaults):
    reference = reference_processor(defaults, tmp_path)
    random = np.random.default_rng(0)
    for _ in range(1000):
        count, rate = int(2 ** random.uniform(2, 14)), float(random.choice([12, 24, 25, 30000 / 1001, 60]))
        fps = float(random.choice([0.3, 1, 2, 5]))
        expected = reference.sample_frames(VideoMetadata(total_num_frames=count, fps=rate), fps=fps)
        # Through rounding, Qwen2.5-VL's sometimes lists a frame past the last.
        expected = expected[expected < count]
        timeline = Timeline(np.arange(count) / rate, count / rate, rate)
        np.testing.assert_array_equal(sample_frames(timeline, defaults.with_options(fps=fps), "it").indices, expected)


@pytest.mark.parametrize(
    "settings",
    [
        QWEN3_VL_VIDEOS,
        QWEN3_VL_VIDEOS.with_options(max_pixels=768 * 32**2),
        QWEN2_5_VL_VIDEOS.with_options(total_pixels=int(30_000 * 28**2 * 0.9)),
    ],
    ids=["qwen3", "qwen3-capped", "qwen2.5"],
)
def test_sizes_equal_the_reference(tmp_path, monkeypatch, settings):
    reference = reference_processor(settings, tmp_path)
    monkeypatch.setattr(type(reference).__base__, "resize", lambda self, size, **_: (size.width, size.height))
    random = np.random.default_rng(0)
    for _ in range(2000):
        width, height = (int(side) for side in 2 ** random.uniform(1, 8, 2) * random.choice([1, 4, 16]))
        count = int(2 ** random.uniform(1, 9.6))
        videos = torch.empty(1, count, 3, height, width, device="meta")
        expected = reference.resize(videos, reference.size, None, settings.factor, 2, reference.cap_pixels_per_frame)
        assert frame_size((width, height), count, settings, "") == expected


def test_ling_follows_its_own_rule(tmp_path):
    clip = load_video(write_video(tmp_path / "clip.mp4", numbered_frames(68), fps=25), LING3_VL_VIDEOS)
    assert frame_numbers(clip.frames) == [0, 16, 33, 50, 67, 67]
    np.testing.assert_allclose(clip.timestamps, np.array([0, 1, 2, 3, 4, 4]) * 2.72 / 5)
    np.testing.assert_array_equal(clip.frames[0], resize_frame(numbered_frames(1)[0], (256, 192), antialias=False))
    assert frame_size((1280, 720), 20, LING3_VL_VIDEOS, "") == (896, 512)
    assert frame_size((1280, 720), 256, LING3_VL_VIDEOS, "") == (256, 128)


def test_resizing_equals_the_references():
    random = np.random.default_rng(0)
    for _ in range(30):
        height, width, new_height, new_width = (int(side) for side in 2 ** random.uniform(1, 8, 4))
        frame = random.integers(0, 256, (height, width, 3), np.uint8)
        planes, shape = torch.from_numpy(frame).permute(2, 0, 1)[None], [new_height, new_width]
        smooth = torchvision.resize(planes, shape, torchvision.InterpolationMode.BICUBIC)
        np.testing.assert_array_equal(resize_frame(frame, (new_width, new_height)), smooth[0].permute(1, 2, 0))
        # Without antialiasing, torch's filter is OpenCV's. Ours is rounded to whole levels.
        sharp = torch.nn.functional.interpolate(planes.double(), shape, mode="bicubic").clip(0, 255)
        resized = resize_frame(frame, (new_width, new_height), antialias=False)
        np.testing.assert_allclose(resized, sharp[0].permute(1, 2, 0), atol=0.501, rtol=0)


@pytest.mark.parametrize("kind", ["AVIF", "WEBP", "GIF", "PNG"])
def test_an_animation_has_all_its_frames(kind):
    frames, file = [Image.new("RGB", (64, 48), (level,) * 3) for level in range(0, 240, 30)], io.BytesIO()
    frames[0].save(file, kind, save_all=True, append_images=frames[1:], duration=250)
    video = read_video(file.getvalue(), fps=None)
    np.testing.assert_allclose(video.frames.mean((1, 2, 3)), range(0, 240, 30), atol=3)
    np.testing.assert_allclose(video.timestamps, np.arange(8) / 4)

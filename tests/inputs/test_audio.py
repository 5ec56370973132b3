"""Sound files as people have them, arrays, and the points at which a long recording is cut."""

import base64
import io
import itertools
import wave

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.support.sound import RATE, recording, sound
from zoo.inputs import audio
from zoo.inputs.audio import quiet_spans

av = pytest.importorskip("av")
FORMATS = {
    "wav": ("wav", "pcm_s16le"),
    "wav-24": ("wav", "pcm_s24le"),
    "wav-float": ("wav", "pcm_f32le"),
    "flac": ("flac", "flac"),
    "aiff": ("aiff", "pcm_s16be"),
    "mp3": ("mp3", "mp3"),
    "m4a": ("ipod", "aac"),
    "opus": ("ogg", "libopus"),
}


def distance(heard, expected):
    """Relative, and away from the ends, where filters ring."""
    inner = slice(800, len(expected) - 800)
    return np.linalg.norm(heard.samples[inner] - expected[inner]) / np.linalg.norm(expected[inner])


def plain_wav(samples, rate=RATE):
    """Without a channel mask, as recorders with many tracks write it."""
    with wave.open(file := io.BytesIO(), "wb") as opened:
        opened.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        opened.writeframes(np.round(samples * 2**15).astype("<i2").tobytes())
    return file.getvalue()


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_the_sound_at_its_own_time(kind):
    heard = zoo.read_audio(recording(sound(2, 48_000), 48_000, *FORMATS[kind]))
    assert heard.rate == RATE and heard.seconds == pytest.approx(2, abs=0.025)
    # A shift by one sample would be 0.5.
    assert distance(heard, sound(2)) < (0.15 if kind in ("mp3", "m4a", "opus") else 1e-3)


@pytest.mark.parametrize("rate", [8000, 11_025, 16_000, 44_100, 96_000])
def test_any_rate_from_a_file_or_an_array(rate):
    for source in (recording(sound(6, rate), rate), zoo.Audio(sound(6, rate), rate)):
        assert len((heard := zoo.read_audio(source)).samples) == 6 * RATE and distance(heard, sound(6)) < 1e-3


@pytest.mark.parametrize("channels", [2, 3, 6, 8, 10])
def test_every_channel_counts_alike(channels):
    gains = np.linspace(0.1, 1, channels, dtype=np.float32)
    samples = sound(1, 44_100)[:, None] * gains
    for source in (plain_wav(samples, 44_100), zoo.Audio(samples, 44_100), zoo.Audio(samples.T, 44_100)):
        assert distance(zoo.read_audio(source), sound(1) * gains.mean()) < 1e-3


def video_with(samples):
    with av.open(file := io.BytesIO(), "w", "matroska") as opened:
        pictures = opened.add_stream("mpeg4", 5, width=32, height=32)
        track = None if samples is None else opened.add_stream("flac", RATE, layout="mono")
        opened.mux([*pictures.encode(av.VideoFrame(32, 32, "yuv420p")), *pictures.encode()])
        if track:
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            opened.mux([*track.encode(frame), *track.encode()])
    return file.getvalue()


def test_the_track_of_a_video():
    assert distance(zoo.read_audio(video_with(sound(2))), sound(2)) < 1e-3
    with pytest.raises(zoo.InputError, match="has no sound track"):
        zoo.read_audio(video_with(None))


def test_every_kind_of_source(tmp_path):
    (path := tmp_path / "Grüße 1.mp3").write_bytes(content := recording(sound(1)))
    expected = zoo.read_audio(content).samples
    sources = [path, str(path), path.as_uri(), io.BytesIO(content), {"bytes": content, "path": None}]
    sources += ["data:audio/wav;base64," + base64.b64encode(content).decode()]
    sources += [{"array": expected, "sampling_rate": RATE}, zoo.Audio((expected * 2**15).astype(np.int16), RATE)]
    for source in sources:
        np.testing.assert_array_equal(zoo.read_audio(source).samples, expected)
    np.testing.assert_array_equal(zoo.read_audio(path, start=0.25, end=0.5).samples, expected[4000:8000])


def test_a_wav_file_that_was_written_to_a_pipe():
    content = bytearray(whole := plain_wav(sound(1)[:, None]))
    content[4:8] = content[40:44] = b"\xff" * 4
    np.testing.assert_array_equal(zoo.read_audio(bytes(content)).samples, zoo.read_audio(whole).samples)


@pytest.mark.parametrize("kind", ["wav", "flac", "m4a"])
def test_a_cut_off_file_is_refused(kind):
    content = recording(sound(3), RATE, *FORMATS[kind])
    with pytest.raises(zoo.InputError, match="cut off"):
        zoo.read_audio(content[: len(content) * 2 // 3])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: zoo.read_audio(b"words, not sound" * 20), "not a recording"),
        (lambda: zoo.read_audio(b"#EXTM3U\n#EXTINF:1,\ntalk.wav\n"), "not a recording"),
        (lambda: zoo.read_audio(sound(1)), r"zoo.Audio\(samples, rate\)"),
        (lambda: zoo.read_audio(recording(sound(1)), start=2), "no sound between start and end"),
        (lambda: zoo.read_audio(recording(sound(1, 500), 500)), "500 Hz"),
        (lambda: zoo.Audio(sound(1) * 2**15, RATE), "floats from -1 to 1"),
        (lambda: zoo.Audio([0.0, np.nan], RATE), "floats from -1 to 1"),
        (lambda: zoo.Audio([], RATE), r"must be \[n\]"),
        (lambda: zoo.Audio(sound(1), 16), "16 samples a second"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(zoo.InputError, match=message):
        make()


@pytest.mark.parametrize("kind", ["wav", "mp3"])
def test_the_limit_on_length_counts_what_is_taken(kind, monkeypatch):
    monkeypatch.setattr(audio, "MAX_SECONDS", 2)
    content = recording(sound(5), RATE, *FORMATS[kind])
    with pytest.raises(zoo.InputError, match="longer than the limit"):
        zoo.read_audio(content)
    assert zoo.read_audio(content, start=2, end=4).seconds == 2


def test_cuts_fall_into_the_pauses():
    spans = quiet_spans(sound(25, pauses=[2, 7.1, 15.6]), 10 * RATE)
    assert [stop / RATE for _, stop in spans] == pytest.approx([7.25, 15.75, 25], abs=0.06)


@given(st.integers(1, 20 * RATE), st.integers(2 * RATE, 6 * RATE), st.booleans())
def test_spans_cover_the_recording_and_none_is_a_scrap(length, most, silent):
    spans = quiet_spans(np.random.default_rng(length).normal(size=length) * (not silent), most)
    assert (spans[0][0], spans[-1][1]) == (0, length) and all(a[1] == b[0] for a, b in itertools.pairwise(spans))
    assert all(min(length, most // 4) <= stop - start <= most for start, stop in spans)

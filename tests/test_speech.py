"""Transcribing: in Python, from the command and in jobs. Parity with transformers is in tests/parity."""

import base64
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import zoo
from tests.support.jobs import by_id, folder_of, write_rows
from tests.support.script import saying
from tests.support.sound import RATE, recording, sound
from tests.support.tiny import SPEECH, write_checkpoint
from tests.support.tokenizer import IM_END
from zoo.cli import main
from zoo.inputs.audio import quiet_spans
from zoo.inputs.processor import PromptOptions
from zoo.speech import Transcriber

pytest.importorskip("av")
TALK, SHORT = sound(11, pauses=[3.5, 7.5]), {"max_new_tokens": 5, "segment_seconds": 5}
# Random weights write bytes that form no characters, which would all look alike.
LETTERS = {"logits_processor": lambda logits, history: logits.at[:, ord("a") : ord("z")].add(100)}


@pytest.fixture(scope="module")
def asr(tmp_path_factory):
    return zoo.load(write_checkpoint(SPEECH, tmp_path_factory.mktemp("asr")), dtype="float32")


@pytest.fixture
def talk(tmp_path):
    (tmp_path / "talk.wav").write_bytes(recording(TALK))
    return tmp_path / "talk.wav"


def test_each_segment_is_answered_as_it_would_be_alone(asr, talk):
    result = asr.transcribe(talk, **SHORT, **LETTERS)
    assert [one.end for one in result.segments] == pytest.approx([3.65, 7.65, 11], abs=0.06)
    samples = zoo.read_audio(talk).samples
    spans = quiet_spans(samples, 5 * RATE)
    alone = [asr.generate("", audios=zoo.Audio(samples[a:b], RATE), max_new_tokens=5, **LETTERS).text for a, b in spans]
    assert [one.text for one in result.segments] == alone and len(set(alone)) > 1
    assert result.finish_reason == "length"
    (part,) = asr.transcribe(talk, audio_options={"start": 4, "end": 6}, **SHORT).segments
    assert (part.start, part.end) == (4, 6)


@pytest.mark.parametrize(
    ("said", "language", "text"),
    [
        ("language English<asr_text>Yes. ", "English", "Yes. Yes. Yes."),
        ("language Chinese<asr_text>好", "Chinese", "好好好"),
        ("language None<asr_text>", None, ""),
        ("No marker.", None, "No marker. No marker. No marker."),
    ],
)
def test_the_language_is_told_from_the_words(asr, talk, said, language, text):
    result = asr.transcribe(talk, logits_processor=saying(said, IM_END), max_new_tokens=40, segment_seconds=5)
    assert (result.language, str(result), result.finish_reason) == (language, text, "stop")


@pytest.mark.parametrize("language", ["German", "de", "de_AT"])
def test_a_given_language_opens_the_reply(asr, language):
    audio = zoo.Audio(TALK[:RATE], RATE)
    messages = [{"role": "system", "content": "Graz"}, {"role": "user", "content": [{"type": "audio", "audio": audio}]}]
    cut = Transcriber(language).cut(asr.processor, audio, "Graz", PromptOptions())
    expected = [*asr.prepare(messages).token_ids[0], *b"language German<asr_text>"]
    assert list(cut.prompts[0].token_ids) == expected
    assert asr.transcribe(audio, language=language, max_new_tokens=2).language == "German"


def test_the_spellings_of_a_part(asr, talk):
    encoded = base64.b64encode(talk.read_bytes()).decode()
    parts = [{"type": "audio", "audio": talk}, {"type": "audio_url", "audio_url": {"url": talk.as_uri()}}]
    parts += [{"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}}]
    expected = asr.logits(asr.prepare("", audios=talk))
    for part in parts:
        np.testing.assert_array_equal(asr.logits(asr.prepare([{"role": "user", "content": [part]}])), expected)


def test_what_would_be_dropped_is_refused(asr, hybrid, talk):
    for call, message in [
        (lambda: asr.generate("Translate this.", audios=talk), "would drop"),
        (lambda: asr.generate("", images=np.zeros((8, 8, 3), np.uint8)), "image"),
        (lambda: asr.transcribe(talk, language="Elvish"), "language is 'Elvish'"),
        (lambda: asr.transcribe(talk, segment_seconds=1), "segment_seconds must be"),
        (lambda: asr.transcribe([talk, talk]), "one recording"),
        (lambda: asr.transcribe(talk, audio_options={"fps": 2}), "fps"),
        (lambda: hybrid.transcribe(talk), "takes no sound"),
        (lambda: hybrid.generate("What is it?", audios=talk), "takes no sound"),
    ]:
        with pytest.raises(zoo.InputError, match=message):
            call()


def test_the_publishers_layout(asr, talk, tmp_path):
    asr.save(folder := tmp_path / "original")
    config = json.loads((folder / "config.json").read_text())
    inner = {key: config[key] for key in ("text_config", "audio_config", "audio_token_id")}
    inner["text_config"]["tie_word_embeddings"] = config["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_asr", "thinker_config": inner}))
    names = {"model.language_model.": "model.", "model.multi_modal_projector.linear_": "audio_tower.proj"}
    names |= {"model.audio_tower.": "audio_tower.", "lm_head.": "lm_head."}
    tensors = load_file(file := folder / "model.safetensors")
    moved = {
        new + name.removeprefix(old): name for name in tensors for old, new in names.items() if name.startswith(old)
    }
    save_file({f"thinker.{new}": tensors[old] for new, old in moved.items()}, file)
    inputs = asr.prepare("", audios=talk)
    np.testing.assert_array_equal(zoo.load(folder).logits(inputs), asr.logits(inputs))


def test_training_learns_the_answer_that_the_template_leaves_out(asr, talk, tmp_path):
    answer = "language English<asr_text>Hi."
    messages = [{"role": "user", "content": [{"type": "audio"}]}, {"role": "assistant", "content": answer}]
    rows = [{"messages": messages, "audios": [talk]}]
    zoo.finetune(asr.with_lora(2), rows, tmp_path / "run", steps=1, batch_size=1)
    (score,) = asr.score("", [[*answer.encode(), IM_END]], audios=talk)
    loss = json.loads((tmp_path / "run" / "loss.jsonl").read_text())["loss"]
    assert loss == pytest.approx(-score.total / (len(answer) + 1), rel=1e-4)


def test_the_commands(asr, talk, capsys):
    flags = ["--max-new-tokens", "5", "--segment-seconds", "5", "--language", "en"]
    expected = asr.transcribe(talk, language="en", **SHORT)
    assert main(["transcribe", folder_of(asr), str(talk), *flags]) == 0
    assert (printed := capsys.readouterr()).out == expected.text + "\n" and "cut off" in printed.err
    assert main(["transcribe", folder_of(asr), str(talk), "--times", *flags]) == 0
    starts = [float(line.split("\t")[0]) for line in capsys.readouterr().out.split("\n")[:-1]]
    assert starts == pytest.approx([one.start for one in expected.segments], abs=0.006)
    rows = write_rows(talk.parent / "rows.jsonl", [{"audio": talk.name}])
    assert main(["batch", folder_of(asr), str(rows), str(talk.parent / "out.jsonl"), *flags]) == 0
    assert [record["text"] for record in zoo.read_results(talk.parent / "out.jsonl")] == [expected.text]
    assert main(["transcribe", folder_of(asr), str(talk.parent), str(talk.parent / "all.csv"), *flags]) == 0
    (record,) = zoo.read_results(talk.parent / "all.csv")
    assert record["id"] == "talk.wav" and record["segments"] == [one._asdict() for one in expected.segments]
    assert main(["transcribe", "no/model", "missing.wav"]) == 1 and "missing.wav" in capsys.readouterr().err


def test_a_job_writes_one_record_for_a_recording_and_resumes(asr, talk, tmp_path):
    decoded = {"array": TALK[:RATE], "sampling_rate": RATE}
    rows = [{"id": "a", "audio": str(talk), "segments": 7}, {"id": "b", "audio": decoded, "language": "fr"}]
    rows += [{"id": "c", "audio": "missing.wav"}, {"id": "d", "audio": decoded | {"sampling_rate": 1}}]
    output = tmp_path / "out.jsonl"
    asr.run_job(rows[:1], output, **SHORT)
    asr.run_job(rows, output, **SHORT)
    written, records = output.read_bytes(), by_id(zoo.read_results(output))
    assert records["a"]["segments"] == [one._asdict() for one in asr.transcribe(talk, **SHORT).segments]
    assert (records["a"]["audio"], records["a"]["input_segments"]) == (str(talk), 7)
    assert records["b"]["text"] == asr.transcribe(decoded, language="fr", **SHORT).text and "audio" not in records["b"]
    assert "missing.wav" in records["c"]["error"] and "1 samples a second" in records["d"]["error"]
    asr.run_job(rows, output, **SHORT)
    assert output.read_bytes() == written
    with pytest.raises(zoo.JobError, match="segment_seconds"):
        asr.run_job(rows, output, **SHORT | {"segment_seconds": 6})
    talk.write_bytes(recording(TALK[::-1]))
    with pytest.raises(zoo.JobError, match=r'id "a".* media'):
        asr.run_job(rows, output, **SHORT)

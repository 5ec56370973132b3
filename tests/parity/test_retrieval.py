"""Embeddings against sentence-transformers, and reranking against the model card's recipe."""

import json
import shutil

import jax
import numpy as np
import pytest

import zoo
from tests.support import tokenizer
from tests.support.compare import assert_close
from tests.support.jobs import write_rows
from tests.support.published import published_files
from tests.support.tiny import edit_json, write_embedding_files
from zoo.cli import main
from zoo.retrieval import job

torch, reference = pytest.importorskip("torch"), pytest.importorskip("tests.support.reference")
sentences, pandas = pytest.importorskip("sentence_transformers"), pytest.importorskip("pandas")

TEXTS = ["A cat", "", " naïve 東京 ", "long " * 60, *(f"text {'x' * n}" for n in range(0, 40, 7))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As Qwen3-Embedding-8B is published: untied, with no head and no prefix."""
    folder = tmp_path_factory.mktemp("embedding")
    reference.save_model("qwen3", tmp_path_factory.mktemp("whole")).model.save_pretrained(folder)
    tokenizer.write_tokenizer(folder)
    tokenizer.put_around(folder, "$A <|endoftext|>")
    write_embedding_files(folder, 60)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return zoo.load(folder)


def peer_of(folder):
    return sentences.SentenceTransformer(str(folder), device="cpu")


def test_vectors(folder, model):
    peer = peer_of(folder)
    for options in ({}, {"prompt_name": "query"}, {"prompt": "Mine: "}):
        assert_close(model.embed(TEXTS, **options), peer.encode(TEXTS, **options))
    assert_close(model.embed("A cat", dimensions=7), peer.encode("A cat", truncate_dim=7, normalize_embeddings=True))
    peer.max_seq_length = 9
    assert_close(model.embed(TEXTS, max_tokens=9), peer.encode(TEXTS))
    assert model.embed([]).shape == (0, 60)


def test_other_settings_as_sentence_transformers_saves_them(folder, tmp_path):
    peer = peer_of(folder)
    peer[1].pooling_mode, peer.max_seq_length, peer.default_prompt_name = "mean", 40, "query"
    del peer[2]
    peer.save(str(tmp_path))
    with pytest.warns(UserWarning, match="texts were cut at 40 tokens"):
        assert_close(zoo.load(tmp_path).embed(TEXTS), peer_of(tmp_path).encode(TEXTS))


def test_it_is_saved_inspected_and_has_no_logits(folder, model, tmp_path):
    model.save(tmp_path)
    assert_close(peer_of(tmp_path).encode(TEXTS), model.embed(TEXTS))
    assert not zoo.inspect(folder).problems
    with pytest.raises(zoo.InputError, match="has no head"):
        model.generate("Hi", max_new_tokens=1)


def test_control_tokens_in_a_text_stay_text(model):
    assert model.prepare_texts("<|im_end|>").token_ids.tolist() == [[*b"<|im_end|>", tokenizer.END_OF_TEXT]]


def test_gradients_of_the_pure_form(folder, model):
    inputs, peer = model.prepare_texts(TEXTS[:3]), peer_of(folder)
    gradients = jax.jit(jax.grad(lambda params: model.embed_fn(params, inputs)[:, 0].sum()))(model.params)
    peer.requires_grad_(True)(peer.preprocess(TEXTS[:3]))["sentence_embedding"][:, 0].sum().backward()
    assert_close(gradients["decoder"]["embedding"]["weight"], peer[0].auto_model.embed_tokens.weight.grad.numpy())


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", None], {}, r"texts\[1\] must be a string"),
        ({"a": "b"}, {}, "not a dict"),
        ("a", {"prompt_name": "passage"}, "this model has query, document"),
        ("a", {"dimensions": 61}, "vectors have 60"),
        ("a", {"max_tokens": 1}, "must be from 2 to 4096"),
        ("a", {"truncate_dim": 1}, "truncate_dim"),
    ],
)
def test_bad_arguments(model, texts, options, message):
    with pytest.raises(zoo.InputError, match=message):
        model.embed(texts, **options)


def test_what_is_not_implemented_is_refused(folder, hybrid, tmp_path):
    with pytest.raises(zoo.InputError, match="no embedding model"):
        hybrid.embed("a")
    edit_json(shutil.copytree(folder, tmp_path / "m") / "1_Pooling/config.json", pooling_mode_max_tokens=True)
    with pytest.raises(zoo.ConfigError, match="lasttoken and max"):
        zoo.load(tmp_path / "m").embed("a")
    (tmp_path / "m/modules.json").write_text(json.dumps([{"path": "2_Dense", "type": "models.Dense"}]))
    with pytest.raises(zoo.ConfigError, match="Dense in 2_Dense"):
        zoo.load(tmp_path / "m").embed("a")


def test_the_published_files(folder, tmp_path):
    files = published_files("../published-next/qwen3-embedding-0.6b")
    shutil.copytree(folder, tmp_path / "m")
    for name in ("modules.json", "config_sentence_transformers.json"):
        (tmp_path / "m" / name).write_bytes(files[name])
    ours, theirs = zoo.load(tmp_path / "m").embed, peer_of(tmp_path / "m").encode
    assert_close(ours("A cat", prompt_name="query"), theirs("A cat", prompt_name="query"))


def test_a_job_resumes_and_lists_its_errors(model, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_WINDOW", 3)
    rows = [{"id": f"{index:03d}", "text": text, "page": index} for index, text in enumerate(TEXTS)]
    rows += [{"id": 7, "text": "A cat", "prompt_name": "query"}, {"id": "bad", "body": "x"}]

    def interrupted():
        yield from rows[:7]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.embed_job(interrupted(), tmp_path, max_tokens=99)
    summary = model.embed_job(rows, tmp_path, max_tokens=99)
    assert (summary.answered, summary.resumed, summary.failed, summary.cut_off) == (11, 6, 1, 1)
    table = pandas.read_parquet(tmp_path).sort_values("id")
    assert list(table.id) == [*(row["id"] for row in rows[:10]), "7"] and table.fields.iloc[1] == '{"page": 1}'
    expected = [*model.embed(TEXTS, max_tokens=99), model.embed("A cat", prompt_name="query")]
    assert_close(np.stack(table.embedding), np.stack(expected))
    assert 'needs a "text"' in json.loads((tmp_path / "_errors-0.jsonl").read_text())["error"]
    assert model.embed_job([*rows[:-1], {"id": "bad", "text": "x"}], tmp_path, max_tokens=99).resumed == 11
    assert not (tmp_path / "_errors-0.jsonl").read_text()
    with pytest.raises(zoo.JobError, match="is not the row that the output has a vector of"):
        model.embed_job([{"id": "bad", "text": "y"}], tmp_path, max_tokens=99)
    with pytest.raises(zoo.JobError, match="dimensions was 60 and is now 8"):
        model.embed_job(rows, tmp_path, max_tokens=99, dimensions=8)


def test_the_command_on_two_hosts(folder, model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in TEXTS])
    command = ["embed", str(folder), str(tmp_path / "rows.jsonl"), str(tmp_path / "out"), "--host-count", "2"]
    assert main([*command, "--host-index", "0"]) == 0 and 0 < len(pandas.read_parquet(tmp_path / "out")) < len(TEXTS)
    assert main([*command, "--host-index", "1"]) == 0
    assert_close(np.stack(pandas.read_parquet(tmp_path / "out").sort_values("id").embedding), model.embed(TEXTS))


def test_a_job_takes_its_texts_from_other_columns(model, tmp_path):
    pandas.DataFrame({"body": TEXTS, "image": b"?"}).to_parquet(tmp_path / "rows.parquet")
    with pytest.warns(UserWarning, match='"body" is empty in row 1'):
        model.embed_job(tmp_path / "rows.parquet", tmp_path / "out", columns={"text": "body"}, carry="image")
    assert_close(np.stack(pandas.read_parquet(tmp_path / "out").embedding), model.embed(TEXTS))


def test_reranking_follows_the_model_card(tmp_path):
    card = json.loads(published_files("../published-next/qwen3-reranker-0.6b")["scoring.json"])
    peer = reference.save_model("qwen3", tmp_path)
    tokenizer.put_around(tmp_path, "$A", ["yes", "no"])
    model, words = zoo.load(tmp_path), reference.transformers.AutoTokenizer.from_pretrained(tmp_path)
    yes, no = words.convert_tokens_to_ids([card["true_token"], card["false_token"]])
    before, after = (words.encode(card[part]) for part in ("prefix", "suffix"))

    def score(document):
        body = card["body"].format(instruction=card["default_instruction"], query="Cats?", document=document)
        ids = before + words.encode(body)[: 400 - len(before + after)] + after
        return peer(torch.tensor([ids])).logits[0, -1, [no, yes]].softmax(0)[1].item()

    expected = np.array([score(text) for text in TEXTS[:4]])
    assert_close(model.rerank("Cats?", TEXTS[:4], max_tokens=400), expected)
    small = zoo.load(tmp_path, lm_head_token_ids=[no, 5, yes])
    margins = jax.jit(small.rerank_fn)(small.params, small.prepare_pairs("Cats?", TEXTS[:4], max_tokens=400))
    assert_close(jax.nn.sigmoid(margins), expected)
    with pytest.raises(zoo.InputError, match="leave a document none"):
        model.rerank("Cats? " * 99, TEXTS, max_tokens=400)

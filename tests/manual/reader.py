"""`python -m tests.manual.reader PAGE` follows a page from top to bottom, in a folder with the files it names."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.manual.pages import commands_of, python_of
from tests.manual.stand_ins import with_stand_ins
from zoo.cli import main


class Setting(NamedTuple):
    """`given` is what a page takes for granted, and `claims` checks what its comments say."""

    given: str = ""
    claims: str = ""
    devices: int = 1
    downloads: tuple[str, ...] = ()


_MODEL = "model = zoo.load('demo')"
_MISTRAL = """
import transformers
from tests.support.reference import randomize
sizes = dict(hidden_size=24, intermediate_size=20, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2)
peer = transformers.MistralForCausalLM(transformers.MistralConfig(vocab_size=99, sliding_window=3, **sizes))
randomize(peer).save_pretrained("my-mistral")
"""
SETTINGS = {
    "README": Setting(claims="assert jax.tree.structure(gradient) == jax.tree.structure(model.params)"),
    "architecture": Setting(
        _MISTRAL,
        """
assert result.passed
config = zoo.load("my-mistral").config
assert config.decoder.blocks[0].mixer.window == 3
assert zoo.families.registry.read_config(write_config(config)) == config
""",
    ),
    "batch": Setting(_MODEL, "assert (summary.answered, summary.failed) == (8, 0)"),
    "data": Setting(
        _MODEL,
        "assert pandas.read_csv('verdicts.csv', dtype=str).dropna(subset='text').id.tolist() == ['007', '008']",
    ),
    "drama3": Setting(claims="assert tokens.shape == (8, 1) and set(tokens[:, 0].tolist()) <= {4, *range(300, 384)}"),
    "engine": Setting(_MODEL, "assert check.reply.text in ('yes', 'no') and story.done and not engine.busy"),
    "evaluation": Setting(
        "import lm_eval.tasks", "assert round(3 * accuracy, 6) in range(4) and len(results['samples']['quiz']) == 3"
    ),
    "extending": Setting(claims="assert means.shape == (1, 4, 8) and reply.prompt_tokens == 6"),
    "interface": Setting(claims="assert logits.shape == (1, 384) and len(replies) == 2 and len(chat.messages) == 5"),
    "media": Setting(
        _MODEL,
        """
assert len(reply.media) == 2 and 60 <= video.timestamps[0] < video.timestamps[-1] <= 90
assert [record["id"] for record in zoo.read_results("pages.jsonl") if "text" in record] == ["r#1", "r#2"]
""",
    ),
    "memory": Setting(claims="assert dict(model.mesh.shape) == {'data': 2, 'expert': 4}", devices=8),
    "retrieval": Setting(
        claims="assert similarities.shape == scores.shape == margins.shape == (2,) and len(table) == 3"
    ),
    "serving": Setting(claims="assert result.usage.completion_tokens > 0 and chunk.choices[0].finish_reason"),
    "speech": Setting(claims="assert len(features) == 26 and record['segments'][0]['end'] == 3"),
    "research": Setting(
        claims="""
assert reply.text == " the city of Rome, which is located" and paris.total > rome.total and abs(gradient).max() > 0
ids = counting(16)
assert optax.softmax_cross_entropy_with_integer_labels(model.logits(ids)[:, 1:-1], ids[:, 2:]).mean() < np.log(32) / 2
""",
        downloads=("HuggingFaceTB/SmolLM2-135M-Instruct",),
    ),
    "training": Setting(
        "data = [[[{'role': 'user', 'content': 'How many shapes?'}, {'role': 'assistant', 'content': 'two'}]]]",
        "assert metrics.finite",
    ),
    "verify": Setting(claims="assert result.passed and result.first_difference is None"),
}


@contextlib.contextmanager
def served(arguments):
    """`zoo serve` in the background, on a free port. Yields its address."""
    command = [sys.executable, "-m", "zoo", *arguments, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
        finally:
            server.terminate()
    assert server.returncode == 0


def follow(page, servers):
    setting = SETTINGS.get(page.stem, Setting())
    text = with_stand_ins(page.read_text(), keep=setting.downloads)
    # A page often shows one task both ways, so the commands have a folder of their own.
    with contextlib.chdir(shutil.copytree(".", "../commands")):
        for arguments in commands_of(text):
            if arguments[0] == "serve":
                text = text.replace("http://127.0.0.1:8000/v1", servers.enter_context(served(arguments)))
            else:
                assert main(arguments) == 0, arguments
    names = {}
    exec(f"import zoo\n{setting.given}", names)
    exec(compile(python_of(text), page, "exec"), names)
    exec(setting.claims, names)


if __name__ == "__main__":
    with contextlib.ExitStack() as servers:
        follow(Path(sys.argv[1]), servers)

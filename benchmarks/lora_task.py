"""Teaches SmolLM2 to rewrite times in a made-up form, and asks transformers with PEFT for the same tokens.

python -m benchmarks.lora_task
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

import zoo

MODEL, HELD_OUT, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 12


def rows(count: int) -> list[list[dict[str, str]]]:
    """Distinct times, which the program labels: "Meet at 14:05." -> "m05 h14"."""
    times = (divmod(int(minute), 60) for minute in np.random.default_rng(0).permutation(24 * 60)[:count])
    return [
        [
            {"role": "system", "content": "Log."},
            {"role": "user", "content": f"Meet at {hour:02}:{minute:02}."},
            {"role": "assistant", "content": f"m{minute:02} h{hour:02}"},
        ]
        for hour, minute in times
    ]


def peer_tokens(adapter: Path, prompts: list[list[dict[str, str]]]) -> list[list[int]]:
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    peer = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_tensors="pt")
    output = peer.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    end = tokenizer.eos_token_id
    return [
        row[: row.index(end) + 1] if end in row else row for row in output[:, inputs["input_ids"].shape[1] :].tolist()
    ]


def main(steps: int) -> None:
    talks = rows(HELD_OUT + 4 * steps)
    prompts, answers = [talk[:-1] for talk in talks[:HELD_OUT]], [talk[-1]["content"] for talk in talks[:HELD_OUT]]

    def report(label: str, model: zoo.Model) -> list[zoo.Reply]:
        replies = model.generate_batch(prompts, max_new_tokens=NEW_TOKENS, temperature=0)
        right = sum(reply.text == answer for reply, answer in zip(replies, answers, strict=True))
        print(f"{label}: {right} of {HELD_OUT} unseen times right", flush=True)
        return replies

    model = zoo.load(MODEL, dtype="float32")
    report("before", model)
    with tempfile.TemporaryDirectory() as folder:
        data = [{"messages": talk} for talk in talks[HELD_OUT:]]
        trained = zoo.finetune(model.with_lora(8), data, folder, learning_rate=2e-3, base_model=MODEL)
        log = [json.loads(line) for line in Path(folder, "loss.jsonl").read_text().splitlines()]
        print(f"loss: {log[0]['loss']:.3f} at the first step, {log[-1]['loss']:.3f} at step {len(log)}", flush=True)
        ours = [reply.token_ids for reply in report("after", trained)]
        same = sum(a == b for a, b in zip(ours, peer_tokens(Path(folder, "adapter"), prompts), strict=True))
        print(f"transformers with the exported adapter gives the same tokens for {same} of {HELD_OUT}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    main(parser.parse_args().steps)

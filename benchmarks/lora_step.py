"""One LoRA step of a full-size model with random weights, in bfloat16 on one GPU, beside transformers with PEFT.

Both sides adapt the same projections, keep the adapter in float32, rematerialise each layer, add the routers'
balancing loss, clip the gradient and step AdamW.

python -m benchmarks.lora_step
python -m benchmarks.lora_step --experts
"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures, median_seconds, timed

RATE, BALANCE_WEIGHT = 1e-4, 0.001


def text_config(args: argparse.Namespace) -> Any:
    from zoo.families.registry import read_config

    config = (
        read_config(json.loads(args.config.read_text())) if args.config else harness.preset(args.preset, args.layers)
    )
    return dataclasses.replace(config, vision=None, media_tokens=None)


def token_ids(args: argparse.Namespace, vocab: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, vocab, (1, args.tokens), dtype=np.int32)


def measure(args: argparse.Namespace, step: Callable[[], float], trainable: int) -> Iterator[Figures]:
    """`step` waits for its loss, and returns it."""
    yield {"trainable parameters": f"{trainable:,}"}
    losses: list[float] = []
    yield {"first step, with any compiling, s": timed(lambda: losses.append(step()))}
    seconds = median_seconds(lambda: losses.append(step()), args.steps)
    yield {
        f"step of {args.tokens} tokens, ms": 1e3 * seconds,
        "tok/s": args.tokens / seconds,
        "loss at the first step and the last": f"{losses[0]:.3f}, {losses[-1]:.3f}",
    }


def zoo_side(args: argparse.Namespace) -> Iterator[Figures]:
    import jax

    import zoo
    from zoo.training import Batch, TrainState, compiled_step, partition
    from zoo.training.recipe import Recipe

    yield harness.jax_setting()
    targets = ["all-linear", *(["experts"] if args.experts else [])]
    base = zoo.random(text_config(args), dtype="bfloat16", mesh="single", quantize=args.quantize)
    model = base.with_lora(args.rank, targets=targets)
    optimizer = Recipe(learning_rate=RATE, warmup=0).optimizer(1000, lora=True)
    trainable, frozen = partition(model.params)
    state = TrainState.start(trainable, optimizer)
    batch = Batch.from_token_ids(token_ids(args, model.config.decoder.vocab_size))
    compiled = compiled_step(model.config, optimizer, state, frozen, balance_weight=BALANCE_WEIGHT)

    def step() -> float:
        nonlocal state
        state, metrics, _ = jax.block_until_ready(compiled(state, [batch]))
        if not metrics.finite:
            raise ArithmeticError(f"the step is not finite: {metrics}")
        return float(metrics.loss)

    yield from measure(args, step, sum(leaf.size for leaf in trainable.values()))
    if stats := jax.devices()[0].memory_stats():
        yield {"peak memory, GB": stats["peak_bytes_in_use"] / 1e9}


def transformers_side(args: argparse.Namespace) -> Iterator[Figures]:
    import peft
    import torch
    import transformers

    yield harness.torch_setting() | {"peft": importlib.metadata.version("peft")}
    yield {"flash-linear-attention": "installed" if importlib.util.find_spec("fla") else "not installed"}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = harness.peer_config(text_config(args))
    config.router_aux_loss_coef = BALANCE_WEIGHT
    with torch.device(device):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    linear = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear) and "layers" in name]
    banks = ["experts.gate_up_proj", "experts.down_proj"] if args.experts else None
    lora = peft.LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules=linear, target_parameters=banks)
    model = peft.get_peft_model(base, lora).train()
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, RATE, fused=True)
    ids = torch.tensor(token_ids(args, config.vocab_size), device=device).long()

    def step() -> float:
        loss = model(input_ids=ids, labels=ids, use_cache=False, output_router_logits=True).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    yield from measure(args, step, sum(weight.numel() for weight in trainable))
    if device == "cuda":
        yield {"peak memory, GB": torch.cuda.max_memory_allocated() / 1e9}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="qwen3.5-35b-a3b")
    parser.add_argument("--layers", type=int, help="keep only the preset's first layers, for tuning")
    parser.add_argument("--config", type=Path, help="a routed model's config.json, in place of a preset")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after the first")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--experts", action="store_true", help="adapt the routed experts too")
    parser.add_argument("--quantize", help="the format of the frozen weights, on our side")
    harness.compare(parser, {"zoo": zoo_side, "transformers": transformers_side})

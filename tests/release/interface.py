"""Describing the interface of whichever `zoo` is imported, as plain values. It runs in a copy of `files/`."""

import argparse
import contextlib
import functools
import importlib
import inspect
import re
from unittest import mock

import jax
import numpy as np
import optax

import zoo
import zoo.cli


def objects():
    """What a program gets from the calls of the manual. Members are sought on these, so classes may be rearranged."""
    from zoo.demo.scenes import random_scene, scene_stream
    from zoo.training import Batch, TrainState, losses, partition, train_step

    model, llama, vae = (zoo.load(folder, dtype="float32") for folder in ("model", "llama", "vae"))
    reply = model.generate("What is in the picture?", images=["pictures/a.png"], max_new_tokens=8, logprobs=True)
    batch, optimizer = Batch.from_token_ids([[1, 2, 3]]), optax.sgd(0.1)
    trainable, frozen = partition(llama.params)
    state = TrainState.start(trainable, optimizer)
    scene, blocks = random_scene(scene_stream("unseen", 0)), model.config.decoder.blocks
    return {
        "model": model,
        "config": model.config,
        "decoder_config": model.config.decoder,
        "block_config": blocks[1],
        "media_tokens": model.config.media_tokens,
        "defaults": model.defaults,
        "tokenizer": model.tokenizer,
        "programs": model.programs,
        "reply": reply,
        "seen_media": reply.media[0],
        "stream": llama.stream("One", max_new_tokens=8),
        "piece": next(llama.stream("One", max_new_tokens=8).pieces()),
        "chat": llama.chat(),
        "inputs": llama.prepare("One"),
        "cache": model.init_cache(),
        "session": llama.create_decode_session(),
        "score": llama.score("One", ["Two"])[0],
        "named_value": model.named_values["hidden"],
        "expert_use": model.expert_use([[1, 2, 3]]),
        "expert_cache_counts": zoo.load("model", disk_experts=True, expert_cache_size=2).expert_cache_counts(),
        "plan": model.plan(),
        "inspection": zoo.inspect("model"),
        "summary": zoo.Summary(),
        "video": zoo.Video(np.zeros((2, 8, 8, 3), np.uint8)),
        "vae": vae,
        "posterior": jax.eval_shape(vae.posterior_fn, vae.params, np.zeros((1, 8, 8, 3), np.float32)),
        "state": state,
        "metrics": jax.eval_shape(lambda: train_step(llama.config, optimizer, state, frozen, batch))[1],
        "losses": jax.eval_shape(lambda: losses(llama.config, llama.params, batch)),
        "scene": scene,
        "thing": scene.things[0],
    }


def find(name, objects):
    """`module:attribute`, `module:Class.attribute` or `object.attribute`. Raises if there is none."""
    if ":" in name:
        module, _, attribute = name.partition(":")
        owner = importlib.import_module(module)
    else:
        owner, _, attribute = name.partition(".")
        owner = objects[owner]
    *path, last = attribute.split(".")
    owner = functools.reduce(getattr, path, owner)
    # A dataclass has its fields only on instances.
    is_field = inspect.isclass(owner) and last in getattr(owner, "__dataclass_fields__", ())
    return None if is_field else getattr(owner, last)


def arguments(function):
    """[name, kind, default] for each. A default that is no plain value is given by its type, and none by None."""

    def shown(default):
        is_plain = isinstance(default, bool | int | float | str | tuple | None)
        return None if default is inspect.Parameter.empty else repr(default) if is_plain else type(default).__name__

    return [[p.name, p.kind.name.lower(), shown(p.default)] for p in inspect.signature(function).parameters.values()]


def commands():
    """For each command, its positional arguments in order, and its flags."""
    parsing = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with parsing as parse, contextlib.suppress(SystemExit):
        zoo.cli.main([])
    return dict(_commands_of(parse.call_args.args[0], "zoo"))


def _commands_of(parser, name):
    positionals, flags = [], {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, command in action.choices.items():
                yield from _commands_of(command, f"{name} {word}")
            continue
        facts = {
            "takes_value": action.nargs != 0,
            "repeats": isinstance(action, argparse._AppendAction),
            "type": action.type.__name__ if action.type in (int, float) else None,
            "choices": action.choices and list(action.choices),
            "default": action.default,
            "required": action.required,
        }
        positionals += [] if action.option_strings else [action.metavar or action.dest]
        flags |= dict.fromkeys(action.option_strings, facts)
    yield name, {"positionals": positionals, "flags": flags}


def params_paths(params):
    """The keys that lead to each weight, and its shape. A quantised or adapted matrix counts as one weight."""
    leaves = jax.tree.leaves_with_path(params, is_leaf=lambda node: not isinstance(node, dict))
    return {jax.tree_util.keystr(path): list(leaf.shape) for path, leaf in leaves}


def preset_paths(preset):
    """Without making the weights, and with layers of one kind told once."""
    with mock.patch.object(jax, "block_until_ready", lambda tree: tree):
        paths = params_paths(jax.eval_shape(lambda: zoo.random(preset, dtype="float32", mesh="single").params))
    return sorted({re.sub(r"\[\d+\]", "[n]", path) for path in paths})

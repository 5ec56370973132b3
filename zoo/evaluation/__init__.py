"""A model as lm-eval sees it."""

import importlib.util

from zoo.errors import InputError

if importlib.util.find_spec("lm_eval") is None:
    raise InputError("evaluating needs lm-eval: install the `eval` extra, or pip install lm-eval")

from zoo.evaluation.adapter import ZooLM

__all__ = ["ZooLM"]

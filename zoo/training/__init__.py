"""Fine-tuning. These are the parts of a loop of your own; `zoo.finetune` is the loop over them."""

from zoo.training.batch import Batch, micro_batches
from zoo.training.compiled import compiled_step
from zoo.training.examples import Example, chat_example
from zoo.training.loss import Losses, batch_logprobs, losses
from zoo.training.objectives import Dpo, Grpo, Objective
from zoo.training.step import Metrics, TrainState, gradients, objective_gradients, objective_step, train_step
from zoo.training.trainable import combine, partition

__all__ = [
    "Batch",
    "Dpo",
    "Example",
    "Grpo",
    "Losses",
    "Metrics",
    "Objective",
    "TrainState",
    "batch_logprobs",
    "chat_example",
    "combine",
    "compiled_step",
    "gradients",
    "losses",
    "micro_batches",
    "objective_gradients",
    "objective_step",
    "partition",
    "train_step",
]

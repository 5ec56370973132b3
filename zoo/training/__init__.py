"""Fine-tuning. These are the parts of a loop of your own; `zoo.finetune` is the loop over them."""

from zoo.training.batch import Batch, micro_batches
from zoo.training.examples import Example, chat_example
from zoo.training.loss import Losses, losses
from zoo.training.step import Metrics, TrainState, gradients, train_step
from zoo.training.trainable import combine, partition

__all__ = [
    "Batch",
    "Example",
    "Losses",
    "Metrics",
    "TrainState",
    "chat_example",
    "combine",
    "gradients",
    "losses",
    "micro_batches",
    "partition",
    "train_step",
]

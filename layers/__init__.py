"""The maths: each layer once, as a Flax NNX module that holds weights and nothing else."""

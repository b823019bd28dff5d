"""The training loop, optimizers, guards, checkpoints, evaluation and models."""

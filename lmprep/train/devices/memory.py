"""Says which key to change when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lmprep.curriculum.recipe.settings import Recipe
from lmprep.errors import LmprepError


def _advice(recipe: Recipe, ranks: int, on_cpu: bool) -> list[str]:
    train, share = recipe.train, -(-recipe.train.batch_size // ranks)
    measured = not on_cpu and train.micro_batch_size is None
    rows = share if measured else min(recipe.micro_batch_size, share)
    options = [
        (measured and rows > 1, "set train.micro_batch_size to half the rows that seemed to fit"),
        (
            not measured and rows > 1,
            f"lower train.micro_batch_size from {rows} to {rows // 2} (the data stays the same)",
        ),
        (not train.activation_checkpointing, "set train.activation_checkpointing = true"),
        (ranks > 1 and train.parallel == "ddp", 'set train.parallel = "fsdp"'),
        (
            ranks == 1 and recipe.optimizer.name in ("muon", "adamw"),
            'set optimizer.name = "adafactor" (a run under way needs --amend)',
        ),
        (True, "lower data.seq_len or the sizes under [model], in a new run"),
    ]
    return [advice for applies, advice in options if applies]


@contextmanager
def memory_advice(recipe: Recipe, ranks: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch has an error type for a full GPU, but only this text for full main memory.
        on_cpu = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError)):
            raise
        heading = f"out of {'main' if on_cpu else 'GPU'} memory. Try, in this order:"
        raise LmprepError("\n  ".join([heading, *_advice(recipe, ranks, on_cpu)])) from error

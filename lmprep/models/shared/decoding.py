"""What a model keeps between calls of `decode`."""

from typing import NamedTuple

import torch
from torch import Tensor

Memory = dict[str, Tensor]  # one block's part


class Context(NamedTuple):
    """The cache of a model that attends to all of its context."""

    input_ids: Tensor
    memories: list[Memory]


def extended(
    context: Context | None, input_ids: Tensor, seq_len: int, blocks: int
) -> tuple[Context, int]:
    """A copy with `input_ids` added, and the first position that its memories do not hold yet.

    The model knows no distance beyond `seq_len`, so a full context drops its older half. The rest
    is read again: keys computed from dropped tokens are nothing that it was trained on.
    """
    ids = torch.cat((context.input_ids, input_ids), dim=1) if context else input_ids
    if ids.shape[1] > seq_len:
        keep = min(max(seq_len // 2, input_ids.shape[1]), seq_len)
        ids, context = ids[:, -keep:], None
    if context is None:
        return Context(ids, [{} for _ in range(blocks)]), 0
    return Context(ids, [dict(memory) for memory in context.memories]), context.input_ids.shape[1]


def remember(memory: Memory, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Add to the keys and values [rows, heads, positions, size] in `memory`; give all of them."""
    for name, new in ("keys", keys), ("values", values):
        memory[name] = torch.cat((memory[name], new), dim=2) if name in memory else new
    return memory["keys"], memory["values"]

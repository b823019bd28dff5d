"""Attention within documents, as a mask of blocks: torch's kernel passes over the empty ones."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128
HEAD_SIZES = (16, 32, 64, 128)


def suits_blocks(documents: Tensor, head_size: int) -> bool:
    """The kernel has no backward pass on a CPU."""
    return documents.is_cuda and documents.shape[1] % BLOCK == 0 and head_size in HEAD_SIZES


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys are marked, and those first."""
    marked = blocks[:, None].int()
    return marked.sum(-1).int(), marked.argsort(dim=-1, descending=True, stable=True).int()


def document_blocks(documents: Tensor) -> BlockMask:
    """`documents` [rows, positions] never falls along a row, so a block's ends tell its content."""
    first, last = documents[:, ::BLOCK], documents[:, BLOCK - 1 :: BLOCK]
    blocks = torch.arange(first.shape[1], device=documents.device)
    some = (blocks[:, None] >= blocks) & (first[:, :, None] <= last[:, None, :])
    full = (blocks[:, None] > blocks) & (last[:, :, None] == first[:, None, :])

    def sees(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (documents[row, query] == documents[row, key])

    return BlockMask.from_kv_blocks(*_listed(some & ~full), *_listed(full), BLOCK, sees)

"""Rows in which several texts share their beginning, so that it is read only once.

A row is a trunk and then its branches, side by side. `branches` is 0 in the trunk, and has
another number in each branch.
"""

import torch
from torch import Tensor


def branch_mask(branches: Tensor) -> Tensor:
    """Bool [rows, 1, queries, keys]: a token sees the trunk and its own branch, up to itself."""
    places = torch.arange(branches.shape[1], device=branches.device)
    queries, keys = branches[:, None, :, None], branches[:, None, None, :]
    return (places[:, None] >= places) & ((keys == 0) | (keys == queries))


def branch_positions(mask: Tensor) -> Tensor:
    """[rows, positions]: every branch goes on from the end of the trunk."""
    return mask[:, 0].sum(-1) - 1

"""Spiking activations: a step going forward, and a smooth surrogate derivative going back."""

from typing import Any

import torch
from torch import Tensor

from lmprep.models.shared.layers import at_least_fp32

THRESHOLD = 1.0
LEAK = 0.95
MEMBRANE_LIMIT = 3.0


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, potential: Tensor) -> Tensor:
        ctx.save_for_backward(potential)
        return (potential >= THRESHOLD).to(potential.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (potential,) = ctx.saved_tensors
        return gradient / (potential - THRESHOLD).square_().mul_(4).add_(1)


def spike(potential: Tensor) -> Tensor:
    """1 from the threshold up, else 0. The derivative is taken as 1 / (1 + 4 distance²)."""
    return _Spike.apply(potential)


def membrane_spikes(current: Tensor, membrane: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Leaky integrate-and-fire along [rows, positions, width]; also gives the last membrane.

    No gradient passes through the membrane, so the loop runs outside autograd.
    """
    potentials = current.detach().to(at_least_fp32(current.dtype), copy=True)
    if membrane is None:
        membrane = torch.zeros_like(potentials[:, 0])
    for potential in potentials.unbind(1):
        potential.add_(membrane, alpha=LEAK).clamp_(-MEMBRANE_LIMIT, MEMBRANE_LIMIT)
        membrane = potential * (potential < THRESHOLD)
    return spike(potentials + (current - current.detach())).to(current.dtype), membrane


def topk_spikes(current: Tensor, count: int) -> Tensor:
    """Marks the `count` largest magnitudes of each position, in training and evaluation alike."""
    largest = current.detach().abs().topk(count, dim=-1).indices
    surrogate = spike(current)
    return torch.zeros_like(current).scatter_(-1, largest, 1) + (surrogate - surrogate.detach())

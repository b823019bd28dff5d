"""Pieces that the model families share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Rope = tuple[Tensor, Tensor]  # cosines and sines, each [..., positions, head size / 2]


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def rope_angles(positions: Tensor, head_size: int, base: float, dtype: torch.dtype) -> Rope:
    """Pair i at position t turns by t * base^(-2i / head_size)."""
    pairs = torch.arange(0, head_size, 2, device=positions.device, dtype=at_least_fp32(dtype))
    angles = positions[..., None] * (1.0 / base ** (pairs / head_size))
    return angles.cos(), angles.sin()


def rotate_halves(x: Tensor, rope: Rope) -> Tensor:
    """RoPE on the last axis, pairing channel i with i + head size / 2."""
    cos, sin = torch.cat((rope[0], rope[0]), dim=-1), torch.cat((-rope[1], rope[1]), dim=-1)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin).to(x.dtype)


def rotate_neighbours(x: Tensor, rope: Rope) -> Tensor:
    """RoPE on the last axis, pairing channel 2i with 2i + 1."""
    cos, sin = rope
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack((even * cos - odd * sin, odd * cos + even * sin), dim=-1)
    return turned.flatten(-2).to(x.dtype)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[rows, positions, heads * size] -> [rows, heads, positions, size]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """[rows, heads, positions, size] -> [rows, positions, heads * size]."""
    return x.transpose(1, 2).flatten(2)


class _CpuRMSNorm(torch.autograd.Function):
    """torch has no fused CPU kernel for this, and its autograd makes three times the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = (length.square() / len(weight) + eps).rsqrt()
        unit = x * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, weight = ctx.saved_tensors
        product = (grad * unit).reshape(-1, len(weight))
        along = (product @ weight).view(scale.shape)
        x_grad = (grad * weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(scale)
        return x_grad, product.sum(0), None


class RMSNorm(nn.Module):
    """Like `nn.RMSNorm`, but it also takes the half-precision inputs that autocast gives."""

    def __init__(self, size: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        if x.is_cpu and x.dtype == at_least_fp32(x.dtype) and not torch.compiler.is_compiling():
            return _CpuRMSNorm.apply(x, weight, self.eps)
        return F.rms_norm(x, weight.shape, weight, self.eps)

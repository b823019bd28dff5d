"""Cross-entropy and z-loss, as sums over the real targets."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmprep.train.models.base import IGNORE, Output
from lmprep.train.models.layers import at_least_fp32

# Logits alive at once: few enough for a CPU's cache, and enough to keep a GPU busy.
CPU_CHUNK_LOGITS = 1 << 20
GPU_CHUNK_LOGITS = 1 << 28


def logits_loss(logits: Tensor, target_ids: Tensor, z_loss: float) -> Output:
    """The loss of logits [..., vocabulary] that a model has already made."""
    logits = logits.flatten(0, -2).to(at_least_fp32(logits.dtype))
    targets = target_ids.flatten()
    loss_sum = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")
    if not z_loss:
        return Output(loss_sum)
    return Output(loss_sum, z_loss * (logits.logsumexp(-1).square() * (targets != IGNORE)).sum())


def head_loss(hidden: Tensor, head_weight: Tensor, target_ids: Tensor, z_loss: float) -> Output:
    """The loss of `hidden @ head_weight.T`, whose logits exist only a chunk at a time.

    Each chunk's gradient is taken while its logits are at hand, so nothing is computed twice.
    Hence `loss_sum` carries the gradient of `loss_sum + extra_sum`, and `extra_sum` none.
    """
    device = hidden.device.type
    dtype = head_weight.dtype
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    training = torch.is_grad_enabled() and (hidden.requires_grad or head_weight.requires_grad)
    with torch.autocast(device, enabled=False):
        loss_sum, z_sum = _HeadLoss.apply(
            hidden.flatten(0, -2), head_weight, target_ids.flatten(), z_loss, dtype, training
        )
    return Output(loss_sum, z_loss * z_sum if z_loss else 0.0)


def _score(logits: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor, Tensor]:
    """Summed cross-entropy and squared log-partition, and the gradient at the logits."""
    real, picked = (targets != IGNORE)[:, None], targets.clamp(min=0)[:, None]
    exact = logits.to(at_least_fp32(logits.dtype))
    # The log-partition is read off the softmax at its peak, which saves a pass of exp.
    gradient = exact.softmax(-1)
    log_partition = exact.amax(-1, keepdim=True) - gradient.amax(-1, keepdim=True).log()
    loss = torch.where(real, log_partition - exact.gather(1, picked), 0).sum()
    z_sum = torch.where(real, log_partition.square(), 0).sum()
    gradient.mul_(real * (1 + 2 * z_loss * log_partition))
    gradient.scatter_add_(1, picked, -real.to(gradient.dtype))
    return loss, z_sum, gradient.to(logits.dtype)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        z_loss: float,
        dtype: torch.dtype,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        exact = at_least_fp32(dtype)
        loss_sum, z_sum = (hidden.new_zeros((), dtype=exact) for _ in range(2))
        if training:
            hidden_grad = torch.empty_like(hidden, dtype=exact)
            weight_grad = torch.zeros_like(weight, dtype=exact)
            ctx.save_for_backward(hidden_grad, weight_grad)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        budget = CPU_CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS
        rows = min(max(budget // len(weight) // 256, 1) * 256, 8192)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            loss, z, gradient = _score(hidden[chunk] @ weight.T, targets[chunk], z_loss)
            loss_sum += loss
            z_sum += z
            if training:
                hidden_grad[chunk] = gradient @ weight
                weight_grad += gradient.T @ hidden[chunk]
        ctx.mark_non_differentiable(z_sum)
        return loss_sum, z_sum

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad * scale, weight_grad * scale, None, None, None, None

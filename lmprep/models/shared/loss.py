"""Cross-entropy and z-loss, as sums over the real targets, and the loss of each token."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmprep.models.base import IGNORE, ModelOutput
from lmprep.models.shared.layers import at_least_fp32

# Logits alive at once: few enough for a CPU's cache, and enough to keep a GPU busy.
CPU_CHUNK_LOGITS = 1 << 21
GPU_CHUNK_LOGITS = 1 << 29
MAX_CHUNK_ROWS = 8192  # a sum over more rows could overflow fp16, whatever the loss scale
ALIGNED_IDS = 64  # a GPU's fastest products need a multiple of this


def logits_loss(logits: Tensor, target_ids: Tensor, z_loss: float) -> ModelOutput:
    """The loss of logits [..., vocabulary] that a model has already made."""
    logits = logits.flatten(0, -2).to(at_least_fp32(logits.dtype))
    targets = target_ids.flatten()
    scores = logits.log_softmax(-1)
    loss_sum = F.nll_loss(scores, targets, ignore_index=IGNORE, reduction="sum")
    losses = F.nll_loss(scores.detach(), targets, ignore_index=IGNORE, reduction="none")
    z_sum = (logits.logsumexp(-1).square() * (targets != IGNORE)).sum() if z_loss else 0.0
    output = ModelOutput(loss_sum, z_loss * z_sum, losses.view_as(target_ids))
    if torch.is_grad_enabled():
        return output
    return output._replace(token_hits=(logits.argmax(-1) == targets).view_as(target_ids))


def head_loss(
    hidden: Tensor,
    head_weight: Tensor,
    target_ids: Tensor,
    z_loss: float,
    *,
    compiled: bool = False,
) -> ModelOutput:
    """The loss of `hidden @ head_weight.T`, whose logits exist only a chunk at a time.

    Each chunk's gradient is taken while its logits are at hand, so nothing is computed twice.
    Hence `loss_sum` carries the gradient of `loss_sum + extra_sum`, and `extra_sum` none.
    """
    device, dtype = hidden.device.type, head_weight.dtype
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    if not torch.is_grad_enabled():
        with torch.autocast(device, enabled=False):
            return _measured(hidden.to(dtype), head_weight.to(dtype), target_ids, z_loss)
    score = partial(_compiled_score() if compiled else _score, z_loss=z_loss)
    states, targets, rows = hidden.flatten(0, -2), target_ids.flatten(), _chunk_rows(head_weight)
    if compiled:  # chunks of one length share one graph
        rows = math.ceil(len(targets) / math.ceil(len(targets) / rows))
        if blank := -len(targets) % rows:
            states = F.pad(states, (0, 0, 0, blank))
            targets = F.pad(targets, (0, blank), value=IGNORE)
    spare_ids = -len(head_weight) % ALIGNED_IDS if compiled or hidden.is_cuda else 0
    with torch.autocast(device, enabled=False):
        loss_sum, z_sum, losses = _HeadLoss.apply(
            states, head_weight, targets, score, dtype, rows, spare_ids
        )
    losses = losses[: target_ids.numel()].view_as(target_ids)
    return ModelOutput(loss_sum, z_loss * z_sum if z_loss else 0.0, losses)


def _chunk_rows(weight: Tensor) -> int:
    budget = CPU_CHUNK_LOGITS if weight.is_cpu else GPU_CHUNK_LOGITS
    return min(max(budget // len(weight) // 256, 1) * 256, MAX_CHUNK_ROWS)


def _measured(hidden: Tensor, weight: Tensor, target_ids: Tensor, z_loss: float) -> ModelOutput:
    """Without a gradient. Only real targets get logits, and of a task's tokens those are few."""
    states, targets = hidden.flatten(0, -2), target_ids.flatten()
    losses, z = states.new_zeros(2, len(targets), dtype=at_least_fp32(hidden.dtype))
    hits = torch.zeros_like(targets, dtype=torch.bool)
    for chunk in (targets != IGNORE).nonzero()[:, 0].split(_chunk_rows(weight)):
        logits, picked = (states[chunk] @ weight.T).to(losses.dtype), targets[chunk]
        target_logit, peak = logits.gather(1, picked[:, None])[:, 0], logits.amax(-1)
        on_top = target_logit == peak  # argmax is slow, and is needed only to break ties
        hits[chunk[on_top]] = logits[on_top].argmax(-1) == picked[on_top]
        z[chunk] = peak + logits.sub_(peak[:, None]).exp_().sum(-1).log()
        losses[chunk] = z[chunk] - target_logit
    extra_sum, shape = z_loss * z.square().sum() if z_loss else 0.0, target_ids.shape
    return ModelOutput(losses.sum(), extra_sum, losses.view(shape), token_hits=hits.view(shape))


def _score(logits: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's cross-entropy, the summed squared log-partition, and the gradient at the logits.

    Overwrites `logits`: on a CPU, fresh memory for each pass would cost more than the arithmetic.
    """
    real, picked = (targets != IGNORE)[:, None], targets.clamp(min=0)[:, None]
    work = logits.to(at_least_fp32(logits.dtype))
    target_logit, peak = work.gather(1, picked), work.amax(-1, keepdim=True)
    total = work.sub_(peak).exp_().sum(-1, keepdim=True)
    log_partition = peak + total.log()
    loss = torch.where(real, log_partition - target_logit, 0)
    z = torch.where(real, log_partition.square(), 0)
    factor = real * (1 + 2 * z_loss * log_partition) / total
    at_target = (target_logit - peak).exp() * factor - real.to(work.dtype)
    gradient = work.mul_(factor).to(logits.dtype).scatter_(1, picked, at_target.to(logits.dtype))
    return loss[:, 0], z.sum(), gradient


@cache
def _compiled_score() -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """Fused, so that half-precision logits are never written out in fp32."""
    return torch.compile(_score)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        score: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]],
        dtype: torch.dtype,
        rows: int,
        spare_ids: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The products have `spare_ids` more ids than the model, which get no probability."""
        ids, hidden, weight = len(weight), hidden.to(dtype), weight.to(dtype)
        if spare_ids:
            weight = F.pad(weight, (0, 0, 0, spare_ids))
        exact = at_least_fp32(dtype)
        loss_sum, z_sum = (hidden.new_zeros((), dtype=exact) for _ in range(2))
        losses = hidden.new_empty(len(hidden), dtype=exact)
        hidden_grad = torch.empty_like(hidden, dtype=exact)
        weight_grad = torch.zeros_like(weight, dtype=exact)
        ctx.save_for_backward(hidden_grad, weight_grad[:ids])
        room = hidden.new_empty(min(rows, len(hidden)), len(weight))
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            states = hidden[chunk]
            logits = torch.mm(states, weight.T, out=room[: len(states)])
            logits[:, ids:] = -math.inf
            loss, z, gradient = score(logits, targets[chunk])
            losses[chunk] = loss
            loss_sum += loss.sum()
            z_sum += z
            hidden_grad[chunk] = gradient @ weight
            if dtype == exact:
                weight_grad.addmm_(gradient.T, states)
            else:
                weight_grad += gradient.T @ states
        ctx.mark_non_differentiable(z_sum, losses)
        return loss_sum, z_sum, losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad * scale, weight_grad * scale, None, None, None, None, None

"""Muon: momentum, made nearly orthogonal by the Polar Express iteration."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from lmprep.train.devices.parallel import local_part
from lmprep.train.devices.world import World

# Five rounds bring normalised singular values from 0.0032 upward into [0.858, 1.142].
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)

STACK_VALUES = 1 << 26  # per rank: bounds the memory of the iteration

# On the Gram matrix the rounds take 17 products of the short side, and 2 of the long one. On the
# matrix itself they take 5 and 10, which is more from this ratio of the sides on.
OBLONG = 1.5


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """For a stack [n, rows, columns]; the rounds are computed in `dtype`."""
    x = (matrices / (1.01 * matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    short, long = sorted(x.shape[1:])
    tall = x.shape[1] > x.shape[2]
    # The Gram matrix squares the rounding error, which neither bf16 nor a GPU's TF32 would bear.
    if long > OBLONG * short and x.is_cpu and dtype != torch.bfloat16:
        return x @ _all_rounds(x.mT @ x) if tall else _all_rounds(x @ x.mT) @ x
    for a, b, c in POLAR_EXPRESS:
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x


def _all_rounds(gram: Tensor) -> Tensor:
    """The product of the rounds' factors. Each is a polynomial of `gram`, so they commute."""
    factors: list[Tensor] = []
    for a, b, c in POLAR_EXPRESS:
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return reduce(torch.bmm, factors)


def _padded(stack: Tensor, count: int, rows: int) -> Tensor:
    return F.pad(stack, (0, 0, 0, rows - stack.shape[1], 0, count - len(stack)))


def _exchanged(parts: Tensor) -> Tensor:
    """Part i goes to rank i, and part i of the result comes from there."""
    parts = parts.contiguous()
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts)
    return received


class Muon(torch.optim.Optimizer):
    """Matrices of one shape are updated and exchanged as a stack. Each rank iterates a share."""

    def __init__(
        self, groups: list[dict[str, Any]], momentum: float, dtype: torch.dtype, world: World
    ) -> None:
        super().__init__(groups, {})
        self.momentum, self.dtype, self.world = momentum, dtype, world

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for stack in self._stacks([p for p in group["params"] if p.grad is not None]):
                weights, (rows, columns) = [local_part(p) for p in stack], stack[0].shape
                updates = self._updates(stack).to(weights[0].dtype).unbind()
                if group["weight_decay"]:
                    torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                rate = group["lr"] * max(1, rows / columns) ** 0.5
                torch._foreach_add_(weights, updates, alpha=-rate)

    def _stacks(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        for alike in by_shape.values():
            count = max(STACK_VALUES // alike[0].numel(), 1) * self.world.size
            yield from (alike[start : start + count] for start in range(0, len(alike), count))

    def _directions(self, stack: list[Tensor]) -> Tensor:
        """Advance the momenta, and look one step ahead along them, in the rows of this rank."""
        for parameter in stack:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        momenta = [local_part(self.state[p]["momentum"]) for p in stack]
        gradients = [local_part(p.grad) for p in stack if p.grad is not None]
        torch._foreach_lerp_(momenta, gradients, 1 - self.momentum)
        directions = torch.stack(gradients)
        torch._foreach_lerp_(directions.unbind(), momenta, self.momentum)
        return directions

    def _updates(self, stack: list[Tensor]) -> Tensor:
        """For the rows that this rank holds."""
        directions, ranks = self._directions(stack), self.world.size
        if ranks == 1:
            return orthogonalize(directions, self.dtype)
        share, rows = -(-len(stack) // ranks), stack[0].shape[0]
        if isinstance(stack[0], DTensor):
            held = -(-rows // ranks)  # by each rank; FSDP2 leaves the last ones short
            pieces = _exchanged(_padded(directions, ranks * share, held).unflatten(0, (ranks, -1)))
            mine = orthogonalize(pieces.transpose(0, 1).flatten(1, 2)[:, :rows], self.dtype)
            pieces = _padded(mine, share, ranks * held).unflatten(1, (ranks, -1)).transpose(0, 1)
            return _exchanged(pieces).flatten(0, 1)[: len(stack), : directions.shape[1]]
        mine = _padded(directions[self.world.rank * share :][:share], share, rows)
        updates = mine.new_empty(ranks * share, *mine.shape[1:], dtype=self.dtype)
        dist.all_gather(list(updates.split(share)), orthogonalize(mine, self.dtype))
        return updates[: len(stack)]

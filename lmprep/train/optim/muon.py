"""Muon: momentum, made nearly orthogonal by the Polar Express iteration."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lmprep.train.devices.parallel import local_part, placed_like, whole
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


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """For a stack [n, rows, columns] with rows <= columns; the rounds are computed in `dtype`."""
    x = (matrices / (1.01 * matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for a, b, c in POLAR_EXPRESS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _wide(matrix: Tensor, like: Tensor) -> Tensor:
    """Transposed if `like` is tall, so that applying this twice undoes it."""
    return matrix.mT if like.shape[0] > like.shape[1] else matrix


class Muon(torch.optim.Optimizer):
    """Matrices of one shape are iterated as a stack, of which each rank takes a share."""

    def __init__(
        self, groups: list[dict[str, Any]], momentum: float, dtype: torch.dtype, world: World
    ) -> None:
        super().__init__(groups, {})
        self.momentum, self.dtype, self.world = momentum, dtype, world

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for stack in self._stacks([p for p in group["params"] if p.grad is not None]):
                for parameter, update in zip(stack, self._updates(stack), strict=True):
                    update = local_part(placed_like(_wide(update, parameter), parameter))
                    weights = local_part(parameter)
                    if group["weight_decay"]:
                        weights.mul_(1 - group["lr"] * group["weight_decay"])
                    tallness = max(1, parameter.shape[0] / parameter.shape[1])
                    weights.add_(update, alpha=-group["lr"] * tallness**0.5)

    def _stacks(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[tuple(sorted(parameter.shape))].append(parameter)
        for alike in by_shape.values():
            count = max(STACK_VALUES // alike[0].numel(), 1) * self.world.size
            yield from (alike[start : start + count] for start in range(0, len(alike), count))

    def _direction(self, parameter: Tensor) -> Tensor:
        """Advance the momentum, and look one step ahead along it."""
        state, gradient = self.state[parameter], parameter.grad
        assert gradient is not None
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        state["momentum"].lerp_(gradient, 1 - self.momentum)
        return _wide(whole(gradient.lerp(state["momentum"], self.momentum)), parameter)

    def _updates(self, stack: list[Tensor]) -> Tensor:
        if self.world.size == 1:
            return orthogonalize(torch.stack([self._direction(p) for p in stack]), self.dtype)
        share = -(-len(stack) // self.world.size)
        mine = torch.zeros(share, *sorted(stack[0].shape), device=self.world.device)
        for number, parameter in enumerate(stack):
            direction = self._direction(parameter)
            if number // share == self.world.rank:
                mine[number % share] = direction
        mine = orthogonalize(mine, self.dtype)
        updates = mine.new_empty(share * self.world.size, *mine.shape[1:])
        dist.all_gather(list(updates.split(share)), mine)
        return updates[: len(stack)]

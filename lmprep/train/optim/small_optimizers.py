"""Optimizers that keep little state, for when memory is short."""

from typing import Any

import torch
from torch import Tensor


class Adafactor(torch.optim.Optimizer):
    """Adafactor with an absolute rate, as in transformers without relative steps or scaling.

    torch's own scales each step by the size of the weights, so a zero matrix would barely move.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    update = self._normalised(parameter.grad, self.state[parameter])
                    update /= update.square().mean().sqrt().clamp(min=1)
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.add_(update, alpha=-group["lr"])

    @staticmethod
    def _normalised(gradient: Tensor, state: dict[str, Any]) -> Tensor:
        state["step"] = state.get("step", 0) + 1

        def average(key: str, value: Tensor) -> Tensor:
            state[key] = state.get(key, value).lerp(value, state["step"] ** -0.8)
            return state[key]

        square = gradient.square() + 1e-30
        if gradient.ndim < 2:
            return gradient * average("squares", square).rsqrt()
        rows = average("rows", square.mean(-1, keepdim=True))
        columns = average("columns", square.mean(-2, keepdim=True))
        return gradient * (rows / rows.mean(-2, keepdim=True)).rsqrt() * columns.rsqrt()


class LayerwiseSgd(torch.optim.Optimizer):
    """SGD in which the gradient is divided by a running sum of its size.

    Each group has a size of its own, or all have one `together`.
    """

    def __init__(self, groups: list[dict[str, Any]], momentum: float, *, together: bool) -> None:
        super().__init__(groups, {})
        self.momentum, self.together = momentum, together

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for groups in [self.param_groups] if self.together else [[g] for g in self.param_groups]:
            used = [(p, group) for group in groups for p in group["params"] if p.grad is not None]
            if not used:
                continue
            squares = [_decayed(parameter, group).square().mean() for parameter, group in used]
            state = self.state[groups[0]["params"][0]]  # one number for all of them
            size = torch.stack(squares).mean().sqrt()
            state["size"] = self.momentum * state.get("size", 0.0) + size
            for parameter, group in used:
                rate = group["lr"] / state["size"].clamp(min=1e-8)
                parameter.sub_(_decayed(parameter, group).mul_(rate))


def _decayed(parameter: Tensor, group: dict[str, Any]) -> Tensor:
    """Made anew at each use, so that no second copy of all gradients is ever held."""
    assert parameter.grad is not None
    return parameter.grad.add(parameter, alpha=group["weight_decay"])

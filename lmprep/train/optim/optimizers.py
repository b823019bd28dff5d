"""Every optimizer behind one object: groups by role, and state by parameter name."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lmprep.curriculum.recipe.training_settings import OptimizerSettings
from lmprep.errors import require
from lmprep.models.base import LanguageModel, Role
from lmprep.train.devices.parallel import placed_like
from lmprep.train.devices.world import World
from lmprep.train.optim.muon import Muon
from lmprep.train.optim.small_optimizers import Adafactor, LayerwiseSgd

ADAMW_BYTES = 16  # a parameter: the weight, its gradient and two moments, in fp32


def device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def choose_optimizer(parameters: int, memory_bytes: int, sharded: bool) -> str:
    """What `auto` means: AdamW if it leaves half of the memory for activations."""
    return "adamw" if sharded or ADAMW_BYTES * parameters <= memory_bytes / 2 else "adafactor"


def _rates(role: Role, settings: OptimizerSettings) -> dict[str, float]:
    other_lr = settings.head_lr if settings.other_lr is None else settings.other_lr
    lr, decay = {
        "matrix": (settings.lr, settings.weight_decay),
        "embedding": (settings.embedding_lr, settings.embedding_weight_decay),
        "head": (settings.head_lr, settings.embedding_weight_decay),
        "other": (other_lr, settings.other_weight_decay),
    }[role]
    lr = settings.lr if lr is None else lr
    decay = settings.weight_decay if decay is None else decay
    return {"lr": lr, "peak_lr": lr, "weight_decay": decay}


def _groups(model: LanguageModel, settings: OptimizerSettings) -> list[dict[str, Any]]:
    """A group per role; for `layerwise_sgd`, per role in each block."""
    blocks = model.repeated_blocks() if settings.name == "layerwise_sgd" else []
    layers = {id(p): number for number, block in enumerate(blocks) for p in block.parameters()}
    roles = model.roles()
    groups: dict[tuple[Role, int | None], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            role = roles[name]
            fresh: dict[str, Any] = {"params": [], "role": role, **_rates(role, settings)}
            groups.setdefault((role, layers.get(id(parameter))), fresh)["params"].append(parameter)
    return list(groups.values())


class Optimizers:
    """`settings.name` is not "auto". With "bf16", Muon iterates in that type too."""

    def __init__(
        self, model: LanguageModel, settings: OptimizerSettings, world: World, precision: str
    ) -> None:
        self.name = settings.name
        self.parameters = dict(model.named_parameters())
        groups = _groups(model, settings)
        adam: dict[str, Any] = {"betas": settings.betas, "eps": settings.eps}
        self.parts: list[torch.optim.Optimizer] = []
        if self.name == "adafactor":
            self.parts.append(Adafactor(groups))
        elif self.name == "layerwise_sgd":
            self.parts.append(
                LayerwiseSgd(groups, settings.momentum, together=settings.normalise == "model")
            )
        elif self.name == "adam8bit":
            self.parts.append(require("bitsandbytes", "8bit").optim.AdamW8bit(groups, **adam))
        else:
            for_muon = ["matrix"] if self.name == "muon" else []
            if matrices := [group for group in groups if group["role"] in for_muon]:
                dtype = torch.bfloat16 if precision == "bf16" else torch.float32
                self.parts.append(Muon(matrices, settings.momentum, dtype, world))
            if rest := [group for group in groups if group["role"] not in for_muon]:
                self.parts.append(torch.optim.AdamW(rest, fused=True, **adam))

    def step(self, lr_scale: float) -> None:
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = group["peak_lr"] * lr_scale
            part.step()

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """As ("parameter/key", tensor), in the same order on every rank."""
        for name, parameter in self.parameters.items():
            for part in self.parts:
                for key, value in sorted(part.state.get(parameter, {}).items()):
                    yield f"{name}/{key}", torch.as_tensor(value)

    def load_state(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Replace all state by whole tensors from `state`. The settings stay the recipe's."""
        owners: dict[int, torch.optim.Optimizer] = {}
        for part in self.parts:
            part.state.clear()
            owners |= {id(p): part for group in part.param_groups for p in group["params"]}
        for path, tensor in tensors:
            name, _, key = path.rpartition("/")
            parameter = self.parameters[name]
            is_count = tensor.dtype == torch.int64 and not tensor.ndim  # was a Python int
            value = int(tensor) if is_count else placed_like(tensor, parameter)
            if owner := owners.get(id(parameter)):
                owner.state[parameter][key] = value

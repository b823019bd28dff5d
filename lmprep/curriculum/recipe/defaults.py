"""Optimizer and schedule settings for whatever a recipe leaves out, from the size of the run.

docs/gpt.md says which of these numbers were tuned, and which are taken from common practice.
"""

from typing import Any

from lmprep.models.custom.settings import CustomSettings
from lmprep.models.settings import ModelSettings

Tables = dict[str, dict[str, Any]]

BASE_WIDTH = 128  # rates are given at this width, and fall as a power of the real one
UNKNOWN_WIDTH = 512  # assumed of a user's own model
QUIET_BATCH = 16  # tokens in a batch, per step of the run; with fewer, gradient noise piles up


def _rate(at_base_width: float, width: int, power: float) -> float:
    return float(f"{at_base_width * (BASE_WIDTH / max(width, BASE_WIDTH)) ** power:.2g}")


def _gpt_with_muon(width: int, steps: int, batch_tokens: int) -> Tables:
    damping = min(1.0, batch_tokens / (QUIET_BATCH * steps)) ** 0.25
    return {
        "optimizer": {
            "lr": _rate(0.035 * damping, width, 0.33),
            "embedding_lr": _rate(0.2 * damping, width, 0),
            "head_lr": _rate(0.012 * damping, width, 0.75),
            "weight_decay": 0.01,
            "embedding_weight_decay": 0.0,
            "betas": [0.8, 0.95],
            "momentum": 0.8 if steps < 300 else 0.9 if steps < 2000 else 0.95,
        },
        # The head and each block's outputs start at zero, so there is nothing to warm up.
        "schedule": {"name": "wsd", "warmup_steps": 0, "decay_fraction": 0.6, "min_lr_ratio": 0.05},
    }


def _conventional(name: str, width: int, steps: int) -> Tables:
    adam = _rate(3e-3, width, 0.75)
    optimizer: dict[str, Any] = {"lr": adam, "weight_decay": 0.1, "betas": [0.9, 0.95]}
    if name == "muon":
        optimizer |= {"lr": 0.01, "embedding_lr": adam, "head_lr": adam}
    warmup_steps = min(steps // 20, 2000)
    return {
        "optimizer": optimizer,
        "schedule": {"name": "cosine", "warmup_steps": warmup_steps, "min_lr_ratio": 0.1},
    }


def training_defaults(
    model: ModelSettings, optimizer_name: str | None, *, steps: int, batch_tokens: int
) -> Tables:
    """Recipe tables to lay under the user's own keys.

    Only Muon gets a rate for each role, so with the others a user's `lr` is that of every weight.
    """
    width = UNKNOWN_WIDTH if isinstance(model, CustomSettings) else model.model_dump()["width"]
    name = optimizer_name or ("muon" if model.family == "gpt" else "adamw")
    if (model.family, name) == ("gpt", "muon"):
        tables = _gpt_with_muon(width, max(steps, 1), batch_tokens)
    else:
        tables = _conventional(name, width, steps)
    tables["optimizer"]["name"] = name
    if model.family == "symboliclight":  # part of the published model's loss
        tables["guard"] = {"z_loss": 1e-4}
    return tables

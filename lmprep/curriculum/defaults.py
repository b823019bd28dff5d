"""Optimizer and schedule settings for whatever a recipe leaves out, from the model's size."""

from typing import Any

from lmprep.curriculum.families.base import ModelSettings
from lmprep.curriculum.families.custom import CustomSettings

BASE_WIDTH = 128  # rates are given at this width, and fall as a power of the real one
UNKNOWN_WIDTH = 512  # assumed of a user's own model


def training_defaults(
    model: ModelSettings, optimizer_name: str | None, *, steps: int, batch_tokens: int
) -> dict[str, dict[str, Any]]:
    """Recipe tables to lay under the user's own keys."""
    width = UNKNOWN_WIDTH if isinstance(model, CustomSettings) else model.model_dump()["width"]
    name = optimizer_name or ("muon" if model.family == "gpt" else "adamw")

    def rate(at_base_width: float, power: float) -> float:
        return float(f"{at_base_width * (BASE_WIDTH / max(width, 64)) ** power:.2g}")

    if name == "muon" and model.family == "gpt":
        # Blocks and head start at zero, so the first updates are harmless without a warm-up.
        optimizer = {"lr": 0.02, "embedding_lr": 0.2, "head_lr": rate(0.008, 0.5)}
        return {
            "optimizer": {"name": name, **optimizer, "weight_decay": 0.0, "betas": [0.8, 0.95]},
            "schedule": {"name": "wsd", "warmup_steps": 0, "min_lr_ratio": 0.0},
        }
    adam = rate(3e-3, 0.75)
    optimizer = {"lr": adam}
    if name == "muon":
        optimizer = {"lr": 0.01, "embedding_lr": adam, "head_lr": adam}
    return {
        "optimizer": {"name": name, **optimizer, "weight_decay": 0.1, "betas": [0.9, 0.95]},
        "schedule": {"name": "cosine", "warmup_steps": min(steps // 20, 2000), "min_lr_ratio": 0.1},
    }

"""The chess Mamba set-up: one game a row at a constant rate, then a separate anneal."""

from dataclasses import replace

from lmprep.curriculum.recipe.tables import Table
from lmprep.curriculum.starter.presets.base import Preset, Sizing, warmup

MICRO_BATCH = 12
ENOUGH_STEPS = 2000  # percentile clipping starts only after 100


def _whole_run(sizing: Sizing) -> tuple[int, int]:
    """The batch size and the steps, anneal included. Few documents make for smaller batches."""
    rows = sizing.steps * sizing.batch_size
    batch_size = min(sizing.batch_size, max(MICRO_BATCH, rows // ENOUGH_STEPS))
    return batch_size, rows // batch_size


def _stable(sizing: Sizing) -> Table:
    batch_size, with_anneal = _whole_run(sizing)
    steps = max(1, with_anneal * 7 // 8)  # the anneal needs a seventh as much again
    return {
        "seed": 1337,
        "data": {"min_tokens": 8, "crop": {"start": 2, "end": 1, "random": 1}},
        "train": {
            "steps": steps,
            "batch_size": batch_size,
            "micro_batch_size": min(MICRO_BATCH, batch_size),
        },
        "optimizer": {"name": "adamw", "lr": 6e-4, "weight_decay": 0.1, "betas": [0.9, 0.95]},
        "schedule": {"name": "constant", "warmup_steps": warmup(2000, steps)},
        "guard": {"clip_norm": 1.0, "clip_percentile": 10},
        "checkpoint": {"every_steps": 2000},
        "eval": {"every_steps": 2000},
    }


def _anneal(sizing: Sizing) -> Table:
    tables = _stable(sizing)
    tables["train"]["steps"] = _whole_run(sizing)[1]
    tables["optimizer"] |= {"weight_decay": 0.01, "betas": [0.9, 0.926], "inherit_state": False}
    tables["schedule"] |= {"name": "linear", "min_lr_ratio": 0.1}
    tables["guard"]["clip_percentile"] = 6.3333
    return tables


CHESS_MAMBA = Preset(
    summary=(
        "Mamba on one document a row, at a constant rate, with percentile clipping. "
        "An eighth of the data is left for the preset chess-mamba-anneal."
    ),
    model={"family": "mamba", "preset": "70m"},
    packing="documents",
    seq_len=1024,
    batch_size=480,
    steps=685_715,  # 600,000 and the anneal
    tables=_stable,
)

CHESS_MAMBA_ANNEAL = replace(
    CHESS_MAMBA,
    summary=(
        "The anneal of a finished chess-mamba run: `lmprep train THIS_FILE -o ANNEAL --from RUN`. "
        "The budget counts from that run's first step; to anneal from its step s, set "
        "train.steps to s + s / 7."
    ),
    tables=_anneal,
)

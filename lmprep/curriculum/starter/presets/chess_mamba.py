"""The chess Mamba set-up: one game a row at a constant rate, then a separate anneal."""

from dataclasses import replace

from lmprep.curriculum.recipe.tables import Table
from lmprep.curriculum.starter.presets.base import (
    DECAYS_ALL,
    Preset,
    ScriptValue,
    Sizing,
    script_sizes,
    warmup,
)

MICRO_BATCH = 12
ENOUGH_STEPS = 2000  # the anneal's percentile clipping starts only after 100
MILESTONE_STEPS = 150_000 // MICRO_BATCH  # the script counts one micro-batch of games a step
IDS_MULTIPLE = 8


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
        "model": {"vocab_size": -(-sizing.vocab_size // IDS_MULTIPLE) * IDS_MULTIPLE},
        "train": {
            "steps": steps,
            "batch_size": batch_size,
            "micro_batch_size": min(MICRO_BATCH, batch_size),
        },
        "optimizer": {"name": "adamw", "lr": 6e-4, "weight_decay": 0.1, "betas": [0.9, 0.95]},
        "schedule": {"name": "constant", "warmup_steps": warmup(2000, steps)},
        "guard": {"clip_norm": 1.0},
        "checkpoint": {"every_steps": 2000, "milestone_steps": MILESTONE_STEPS},
        "eval": {"every_steps": 2000, "windows": 5 * MICRO_BATCH},
        "log": {"every_steps": 1},
    }


def _anneal(sizing: Sizing) -> Table:
    tables = _stable(sizing)
    tables["train"]["steps"] = _whole_run(sizing)[1]
    tables["optimizer"] |= {"weight_decay": 0.01, "betas": [0.9, 0.926], "inherit_state": False}
    tables["schedule"] |= {"name": "linear", "min_lr_ratio": 0.1}
    tables["guard"] = {"clip_norm": 999.9, "clip_percentile": 6.3333}
    return tables


CHESS_MAMBA = Preset(
    summary=(
        "Mamba on one document a row, at a constant rate. "
        "An eighth of the data is left for the preset chess-mamba-anneal."
    ),
    model={"family": "mamba", "preset": "70m"},
    packing="documents",
    seq_len=1024,
    batch_size=480,
    steps=685_715,  # 600,000 and the anneal
    tables=_stable,
    script={
        **script_sizes(seq_len=1024, batch_size=480, steps=600_000, warmup_steps=2000),
        **DECAYS_ALL,
        "model.init": ScriptValue("script", "With it, the first loss is in the hundreds."),
    },
)

CHESS_MAMBA_ANNEAL = replace(
    CHESS_MAMBA,
    summary=(
        "The anneal of a finished chess-mamba run: `lmprep train THIS_FILE -o ANNEAL --from RUN`. "
        "The budget counts from that run's first step; to anneal from its step s, set "
        "train.steps to s + s / 7."
    ),
    tables=_anneal,
    script=CHESS_MAMBA.script
    | script_sizes(seq_len=1024, batch_size=480, steps=CHESS_MAMBA.steps, warmup_steps=2000)
    | {key: value._replace(value=0.01) for key, value in DECAYS_ALL.items()},
)

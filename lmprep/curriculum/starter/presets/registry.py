"""The ready recipes of `lmprep init --preset`, each the set-up of a published training script."""

import math

from lmprep.curriculum.recipe.tables import Table
from lmprep.curriculum.starter.presets.base import Preset, Sizing, warmup
from lmprep.curriculum.starter.presets.chess_mamba import CHESS_MAMBA, CHESS_MAMBA_ANNEAL
from lmprep.curriculum.starter.presets.symboliclight import SYMBOLICLIGHT


def _neon(sizing: Sizing) -> Table:
    return {
        "optimizer": {
            "name": "muon",
            "lr": 0.01,
            "momentum": 0.95,
            "weight_decay": 0.0,
            "embedding_lr": 3e-4,
            "other_lr": 3e-4,
            "embedding_weight_decay": 0.1,
            "betas": [0.9, 0.95],  # at 0.999, a new tap's first updates are 6 times the rate
        },
        "schedule": {"name": "linear", "warmup_steps": 0, "min_lr_ratio": 0.0},
        "guard": {"clip_norm": 1.0},
        "checkpoint": {"every_steps": 500},
    }


def _low_memory(sizing: Sizing) -> Table:
    return {
        "train": {"micro_batch_size": 1, "activation_checkpointing": True},
        "optimizer": {"name": "adafactor", "lr": 3e-4, "weight_decay": 0.01},
        "schedule": {"name": "constant", "warmup_steps": 0},
        "guard": {"clip_norm": 1.0},
    }


def _stream_windows(sizing: Sizing) -> int:
    """The longest stream that fits often into the run, and whose remainders waste little.

    It shortens to 8 windows to keep a small source in. Below that, the state would matter little.
    """
    counts = sizing.windows.values()
    for length in (64, 32, 16, 8, 4, 2):
        fits = 8 * length <= sizing.steps and length <= max(min(counts), 8)
        if fits and 10 * sum(count % length for count in counts) <= sum(counts):
            return length
    return 1


def _trident(sizing: Sizing) -> Table:
    length = _stream_windows(sizing)
    streams = sum(count // length for count in sizing.windows.values())
    steps = min(sizing.steps // length, streams // sizing.batch_size) * length
    return {
        "seed": 0,
        "data": {"stream_windows": length},
        "model": {"tbptt_windows": math.gcd(4, sizing.seq_len)},
        "train": {"steps": steps, "activation_checkpointing": True},
        "optimizer": {"name": "adamw", "lr": 6e-4, "weight_decay": 0.1, "betas": [0.9, 0.95]},
        "schedule": {"name": "cosine", "warmup_steps": warmup(500, steps), "min_lr_ratio": 0.1},
        "guard": {"clip_norm": 1.0},
        "checkpoint": {"every_steps": 1000},
        "eval": {"every_steps": 500, "windows": 16},
        "log": {"every_steps": 20},
    }


PRESETS = {
    "symboliclight": SYMBOLICLIGHT,
    "chess-mamba": CHESS_MAMBA,
    "chess-mamba-anneal": CHESS_MAMBA_ANNEAL,
    "neon230": Preset(
        summary="Neon 39M: Muon with AdamW, and kernels that grow in the second half of the run.",
        model={"family": "neon", "preset": "39m"},
        packing="windows",
        seq_len=256,
        batch_size=32,
        steps=30_000,
        tables=_neon,
    ),
    "low-memory": Preset(
        summary="A 124M GPT in little memory: Adafactor, one row at a time, blocks recomputed.",
        model={"family": "gpt", "preset": "124m"},
        packing="windows",
        seq_len=2048,
        batch_size=4,
        steps=300_000,
        tables=_low_memory,
    ),
    "trident": Preset(
        summary=(
            "Trident on bytes. Each row follows one stream of text and carries its state from "
            "step to step; gradients flow through the model.tbptt_windows windows of a row."
        ),
        model={"family": "trident", "preset": "scout"},
        packing="streams",
        seq_len=4 * 2048,
        batch_size=8,
        steps=20_000,
        tables=_trident,
    ),
}

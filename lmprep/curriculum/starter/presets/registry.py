"""The ready recipes of `lmprep init --preset`, each the set-up of a published training script."""

from lmprep.curriculum.recipe.tables import Table
from lmprep.curriculum.starter.presets.base import (
    DECAYS_ALL,
    NO_HELD_OUT,
    Preset,
    ScriptValue,
    Sizing,
    script_sizes,
    warmup,
)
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
            "betas": [0.9, 0.95],
        },
        "schedule": {"name": "linear", "warmup_steps": 0, "min_lr_ratio": 0.0},
        "guard": {"clip_norm": 1.0, "max_nonfinite_steps": 0, "max_rollbacks": 0},
        "checkpoint": {"every_steps": 500},
    }


def _low_memory(sizing: Sizing) -> Table:
    return {
        "data": {"crop": "start"} if sizing.packing == "documents" else {},
        "optimizer": {
            "name": "adafactor",
            "lr": 3e-4,
            "weight_decay": 0.01,
            "other_weight_decay": 0.01,
            "defaults": "torch",
        },
        "schedule": {"name": "constant", "warmup_steps": 0},
        "guard": {"clip_norm": 1.0},
    }


def _trident(sizing: Sizing) -> Table:
    steps = sizing.steps
    return {
        "seed": 0,
        "train": {"micro_batch_size": min(8, sizing.batch_size), "activation_checkpointing": True},
        "optimizer": {"name": "adamw", "lr": 6e-4, "weight_decay": 0.1, "betas": [0.9, 0.95]},
        "schedule": {"name": "cosine", "warmup_steps": warmup(500, steps), "min_lr_ratio": 0.1},
        "guard": {"clip_norm": 1.0},
        "checkpoint": {"every_steps": 1000},
        "eval": {"every_steps": 500, "windows": 64},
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
        script={
            **script_sizes(seq_len=256, batch_size=32, steps=30_000),
            **DECAYS_ALL,
            "data.val_tail": ScriptValue(0.01, "Here that would hold no window."),
            "train.compile": ScriptValue(True, "It needs a compiler, and pays off on a GPU."),
            "train.precision": ScriptValue("fp16", "Here it is bf16 where the device has that."),
            "optimizer.betas": ScriptValue(
                (0.9, 0.999), "With those, a new tap's first updates are 6 times the rate."
            ),
        },
    ),
    "low-memory": Preset(
        summary="A 124M GPT with Adafactor, set up as the library for .pt shards trains a model.",
        model={"family": "gpt", "preset": "124m"},
        packing="windows",
        seq_len=2048,
        batch_size=4,
        steps=300_000,
        tables=_low_memory,
        script={
            **NO_HELD_OUT,
            "data.seq_len": ScriptValue(2048, "Here it fits the data."),
            "train.batch_size": ScriptValue(4, "Here it fits the data."),
            "data.packing": ScriptValue("documents", "These shards hold no samples of that size."),
        },
        takes_samples=True,
    ),
    "trident": Preset(
        summary="Trident on bytes, in independent windows.",
        model={"family": "trident", "preset": "scout"},
        packing="windows",
        seq_len=2048,
        batch_size=32,
        steps=20_000,
        tables=_trident,
        script=script_sizes(seq_len=2048, batch_size=32, steps=20_000, warmup_steps=500),
    ),
}

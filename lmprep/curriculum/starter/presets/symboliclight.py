"""The SymbolicLight set-up: three phases over eight kinds of text, and rollback on a spike."""

import re

from lmprep.curriculum.recipe.tables import Table
from lmprep.curriculum.starter.presets.base import (
    NO_HELD_OUT,
    Preset,
    ScriptValue,
    Sizing,
    script_sizes,
    warmup,
)
from lmprep.models.symboliclight.settings import PUBLISHED_IDS

PHASES = (("foundation", 0.2), ("transition", 0.65), ("specialisation", 1.0))
MAX_OVERSAMPLE = 5
STEPS = 3 * 10**9 // (26 * 512)

# Percent of each phase.
WEIGHTS = {
    "reference-web": (24, 23, 20),
    "math-web": (12, 18, 24),
    "code-text": (8, 15, 20),
    "general-web": (20, 15, 12),
    "academic-educational": (16, 13, 10),
    "open-educational": (14, 9, 8),
    "synthetic-narrative": (4, 5, 4),
    "translation": (2, 2, 2),
}


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _mixtures(windows: dict[str, int]) -> list[dict[str, float]]:
    """Each phase's weights; none if fewer than two sources are in the table.

    A source that is not in the table keeps its natural share, and the others divide the rest.
    """
    table = {_plain(name): weights for name, weights in WEIGHTS.items()}
    named = {source: table[_plain(source)] for source in windows if _plain(source) in table}
    if len(named) < 2:
        return []
    named_windows = sum(windows[source] for source in named)
    mixtures = []
    for column in zip(*named.values(), strict=True):
        per_window = sum(column) / named_windows
        natural = {source: float(f"{count * per_window:.3g}") for source, count in windows.items()}
        mixtures.append(natural | dict(zip(named, column, strict=True)))
    return mixtures


def _steps(sizing: Sizing, mixtures: list[dict[str, float]]) -> int:
    """End before a source runs out, with a margin for the rounding of each phase."""
    demand, start = dict.fromkeys(sizing.windows, 0.0), 0.0
    for (_, until), weights in zip(PHASES, mixtures, strict=True):
        for source, weight in weights.items():
            demand[source] += (until - start) * weight / sum(weights.values())
        start = until
    rows = min(count / demand[source] for source, count in sizing.windows.items())
    # A scarce source is held to MAX_OVERSAMPLE times its share, so it lasts at least this long.
    rows = max(rows, sum(sizing.windows.values()) / MAX_OVERSAMPLE)
    return min(sizing.steps, max(20, int(rows / sizing.batch_size) - len(PHASES)))


def _tables(sizing: Sizing) -> Table:
    mixtures = _mixtures(sizing.windows)
    steps = _steps(sizing, mixtures) if mixtures else sizing.steps
    phases: list[Table] = [
        {"name": name, "until": until, "weights": mixtures[number] if mixtures else "natural"}
        for number, (name, until) in enumerate(PHASES)
    ]
    del phases[-1]["until"]
    return {
        "seed": 42,
        "data": {"max_oversample": MAX_OVERSAMPLE, "on_exhausted": "error", "warn_epochs": 0.8},
        "phase": phases,
        "train": {
            "steps": steps,
            "micro_batch_size": min(13, sizing.batch_size),
            "activation_checkpointing": True,
        },
        "optimizer": {"name": "adamw", "lr": 3e-4, "weight_decay": 0.1, "betas": [0.9, 0.95]},
        "schedule": {"name": "cosine", "warmup_steps": warmup(2000, steps), "min_lr_ratio": 1 / 30},
        "guard": {"clip_norm": 1.0, "z_loss": 1e-4, "spike_loss": 15.0, "spike_factor": 2.0},
        "checkpoint": {"every_steps": 2000, "keep": 3},
    }


SYMBOLICLIGHT = Preset(
    summary=(
        "SymbolicLight 0.8B: three phases, and rollback on a loss spike. The published weights "
        f"apply where two or more sources are named {', '.join(WEIGHTS)}; other sources are "
        "drawn by size."
    ),
    model={"family": "symboliclight", "preset": "0.8b"},
    packing="windows",
    seq_len=512,
    batch_size=26,
    steps=STEPS,
    tables=_tables,
    script={
        **script_sizes(seq_len=512, batch_size=26, steps=STEPS, warmup_steps=2000),
        **NO_HELD_OUT,
        "data.on_exhausted": ScriptValue("error", "Here a source is too small for its weight."),
        "model.vocab_size": ScriptValue(PUBLISHED_IDS, "That suits its own tokenizer."),
        "guard.spike_factor": ScriptValue(None, "A loss can diverge and yet stay below 15."),
        "guard.skip_steps": ScriptValue(1, "Here the steps before a spike are passed over too."),
    },
    remarks={
        "optimizer": "The script also decays the decay rates and the attention gates, which no key "
        "does without the norms.",
        "schedule": "The script's first update has a rate of 0. Here it is above 0.",
        "guard": "The script takes its z-loss over a sample of 128 positions. Here all count.",
    },
    if_refused={"data": {"on_exhausted": "rebalance"}},
)

"""`lmprep init`: a first recipe, sized so that it trains on the shards as it stands."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

import numpy as np

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.packings.registry import PACKINGS
from lmprep.curriculum.order.pinning import open_folders, pin_source
from lmprep.curriculum.order.plan import Pin
from lmprep.curriculum.planning.prepare import prepare_table
from lmprep.curriculum.recipe.settings import DataSettings
from lmprep.curriculum.recipe.tables import RecipeError, Table, merged
from lmprep.curriculum.starter.presets.base import Preset, Sizing
from lmprep.curriculum.starter.presets.registry import PRESETS
from lmprep.curriculum.starter.recipe_text import recipe_text
from lmprep.errors import LmprepError, suggest
from lmprep.models.hf.settings import HfSettings
from lmprep.models.registry import resolve_model
from lmprep.shards.reader import Shards
from lmprep.storage.files import StrPath, write_atomic
from lmprep.units import parse_count

# The `gpt` presets from small to large, each with its sequence length.
_SIZES = {"tiny": 256, "20m": 512, "50m": 1024, "124m": 1024, "350m": 2048, "1b": 2048}
_TOKENS_PER_PARAMETER = 20  # the usual rule for the best loss at a given cost
_PUBLISHED_SEQ_LEN = 1024
_LONGEST_CHAT_ROW = 2048
_ENOUGH_STEPS = 50  # with fewer, batches shrink
_FEWEST_STEPS = 20  # with fewer even then, the data repeats


class InitResult(TypedDict):
    recipe: str
    family: str
    model_preset: str | None
    parameters: int | None
    seq_len: int
    batch_size: int
    steps: int


def init_recipe(
    shards: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    preset: str | None = None,
    pretrained: StrPath | None = None,
    max_tokens: int | str | None = None,
    force: bool = False,
) -> InitResult:
    """Write a commented recipe for one pass over one or more shard folders.

    The model and the batch suit the amount of data, or `max_tokens` if that is less. `preset`
    names a ready recipe to start from instead, and `pretrained` a published model to go on
    training. A different file at `out` is only replaced with `force`. Returns the recipe's
    path and its main sizes.
    """
    path = Path(out)
    names = [shards] if isinstance(shards, str | os.PathLike) else shards
    if preset is not None and preset not in PRESETS:
        raise LmprepError(f"unknown preset {preset!r}; {suggest(preset, PRESETS)}")
    published = published_model(pretrained, preset)
    max_tokens = None if max_tokens is None else parse_count(max_tokens)
    if max_tokens is not None and max_tokens < 1:
        raise LmprepError(f"max_tokens is {max_tokens}; it must be at least 1")
    if path.is_dir():
        raise LmprepError(f"{path} is a folder; name a file, such as {path / 'recipe.toml'}")
    folders, faults = open_folders([Path(name) for name in names])
    if faults or not folders:
        raise LmprepError("\n".join(faults) or "name a shard folder")

    chosen = PRESETS[preset] if preset else _by_size(folders, max_tokens)
    if pretrained and published:
        chosen = _around(published, name_in_recipe(pretrained, path), chosen)
    if not preset and any(each.chat_sources for each in folders):
        chosen = _for_conversations(chosen, folders, published.context if published else None)
    if chosen.takes_samples and all(_holds_samples(each, chosen.seq_len) for each in folders):
        chosen = replace(chosen, packing="documents")
    table = _fitted(chosen, folders, max_tokens)
    if not preset:  # it keeps its meaning when the user changes the batch size
        steps = table["train"].pop("steps")
        tokens = steps * table["train"]["batch_size"] * table["data"]["seq_len"]
        table["train"] = {"tokens": tokens} | table["train"]
    places = [os.path.relpath(s.folder.resolve(), path.parent.resolve()) for s in folders]
    table["data"] = {"shards": places if len(places) > 1 else places[0]} | table["data"]

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        table, curriculum = _planned(table, chosen, path)
    except RecipeError as error:
        choice = pretrained or f"the preset {preset or 'by size'}"
        lines = [f"{choice} does not suit these shards:", *error.faults]
        raise LmprepError("\n  ".join(lines)) from None
    content = recipe_text(table, curriculum, chosen).encode()
    if force or not path.exists():
        write_atomic(path, content)
    elif path.read_bytes() != content:
        raise LmprepError(
            f"{path} exists and differs from the recipe that would be written; "
            "name another file, or pass --force to replace it"
        )
    recipe, plan = curriculum.recipe, curriculum.plan
    return {
        "recipe": str(path),
        "family": recipe.model.family,
        "model_preset": recipe.model.preset,
        "parameters": recipe.model.parameter_count(plan.vocab_size),
        "seq_len": plan.seq_len,
        "batch_size": recipe.train.batch_size,
        "steps": plan.steps,
    }


def _planned(table: Table, preset: Preset, path: Path) -> tuple[Table, Curriculum]:
    try:
        return table, prepare_table(table, path)
    except RecipeError:
        if not preset.if_refused:
            raise
    table = merged(table, preset.if_refused)
    return table, prepare_table(table, path)


def _holds_samples(shards: Shards, seq_len: int) -> bool:
    """Imported documents, unless they are so long that rows would keep less than half of them."""
    sequences = map(shards.sequence, shards.sources)
    return shards.manifest.format == "imported" and all(
        each.tokens <= 2 * (seq_len + 1) * (each.documents or 0) for each in sequences
    )


def _by_size(folders: list[Shards], max_tokens: int | None) -> Preset:
    """The largest `gpt` that the tokens can feed, and a batch that grows as their square root."""
    tokens = sum(shards.sequence(name).tokens for shards in folders for name in shards.sources)
    tokens = max(min(tokens, max_tokens or tokens), 1)

    def is_fed(size: str) -> bool:
        parameters = resolve_model({"preset": size}).parameter_count(folders[0].vocab_size)
        return _TOKENS_PER_PARAMETER * (parameters or 0) <= tokens

    size = ["tiny", *filter(is_fed, _SIZES)][-1]
    seq_len = _SIZES[size] if tokens >= 10**7 else 128
    batch_tokens = min(2 ** int(math.log2(4 * math.sqrt(tokens))), 1 << 22)
    return Preset(
        summary="The model and the batch were chosen for the number of tokens.",
        model={"family": "gpt", "preset": size},
        packing="windows",
        seq_len=seq_len,
        batch_size=max(batch_tokens // seq_len, 8),
        steps=tokens,
        tables=_cadence,
    )


def published_model(pretrained: StrPath | None, preset: str | None) -> HfSettings | None:
    """What `--pretrained` names. A folder is relative to the working directory."""
    if pretrained is None:
        return None
    if preset is not None:
        raise LmprepError("--preset and --pretrained each choose the model; leave one out")
    settings = resolve_model({"family": "hf", "pretrained": os.fspath(pretrained)})
    assert isinstance(settings, HfSettings)
    return settings


def name_in_recipe(pretrained: StrPath, recipe: Path) -> str:
    folder = Path(pretrained).expanduser()
    if not folder.is_dir():
        return os.fspath(pretrained)
    return os.path.relpath(folder.resolve(), recipe.parent.resolve())


def _around(model: HfSettings, name: str, by_size: Preset) -> Preset:
    """A published model in place of the `gpt`. It is far larger than such data would call for."""
    seq_len = min(model.context or _PUBLISHED_SEQ_LEN, _PUBLISHED_SEQ_LEN)

    def tables(sizing: Sizing) -> Table:
        windows = min(max(sizing.steps * sizing.batch_size // 50, 8), 64)
        return merged(_cadence(sizing), {"eval": {"windows": windows}})

    return replace(
        by_size,
        summary="A published model goes on training. The batch suits the number of tokens.",
        model={"family": "hf", "pretrained": name},
        seq_len=seq_len,
        batch_size=max(by_size.batch_size * by_size.seq_len // seq_len, 4),
        tables=tables,
    )


def _for_conversations(preset: Preset, folders: list[Shards], context: int | None) -> Preset:
    """Rows that hold 99% of the conversations whole, so that a reply is learnt after its prompt."""
    chats = [shards.sequence(name) for shards in folders for name in shards.chat_sources]
    lengths = np.concatenate([[1], *(np.diff(each.document_bounds()) for each in chats)])
    enough = 2 ** math.ceil(math.log2(np.quantile(lengths, 0.99, method="higher")))
    shortest = min(enough, context or enough, _LONGEST_CHAT_ROW)
    seq_len = max(preset.seq_len, shortest)
    return replace(
        preset,
        packing="bestfit",
        seq_len=seq_len,
        shortest_seq_len=max(shortest, preset.shortest_seq_len),
        batch_size=max(preset.batch_size * preset.seq_len // seq_len, 4),
    )


def _cadence(sizing: Sizing) -> Table:
    every = min(max(sizing.steps // 400 * 100, 100), 1000)
    return {"checkpoint": {"every_steps": every}, "eval": {"every_steps": every}}


def _fitted(preset: Preset, folders: list[Shards], max_tokens: int | None) -> Table:
    """The preset's tables, with its steps, batch and rows cut down to what the data can feed."""
    limits = Sizing({"": 1}, preset.seq_len, preset.batch_size, preset.steps)
    data = DataSettings(
        shards="",
        seq_len=preset.seq_len,
        packing=preset.packing,
        min_tokens=preset.tables(limits).get("data", {}).get("min_tokens", 2),
        val_tail=0.01,
    )
    sizing = _shrunk(limits, preset, folders, data, max_tokens)
    pins = _pins(folders, data, sizing.seq_len)
    if all(max(pin.val_tokens, pin.tail_tokens) <= sizing.seq_len for pin in pins):
        data = data.changed(val_tail=0.1)  # or no source has a window to test on
        sizing = _shrunk(limits, preset, folders, data, max_tokens)
    steps = max(sizing.steps, _affordable(replace(sizing, steps=_FEWEST_STEPS), max_tokens))
    epochs = steps * sizing.batch_size / sum(sizing.windows.values())
    data_table = {"seq_len": sizing.seq_len, "packing": preset.packing, "val_tail": data.val_tail}
    if epochs > 1:
        data_table["max_epochs"] = math.ceil(epochs)
    if epochs >= data.warn_epochs:
        data_table["warn_epochs"] = 0  # using the data up is the point
    table = {
        "seed": 0,
        "data": data_table,
        "model": dict(preset.model),
        "train": {"steps": steps, "batch_size": sizing.batch_size},
    }
    sizing = replace(sizing, steps=steps, vocab_size=folders[0].vocab_size, packing=preset.packing)
    return merged(table, preset.tables(sizing))


def _pins(folders: list[Shards], data: DataSettings, seq_len: int) -> list[Pin]:
    data = data.changed(seq_len=seq_len)
    return [pin_source(shards, name, data, 0) for shards in folders for name in shards.sources]


def _affordable(sizing: Sizing, max_tokens: int | None) -> int:
    if max_tokens is None:
        return sizing.steps
    return min(sizing.steps, max_tokens // (sizing.batch_size * sizing.seq_len))


def _shrunk(
    limits: Sizing,
    preset: Preset,
    folders: list[Shards],
    data: DataSettings,
    max_tokens: int | None,
) -> Sizing:
    """Halve the batch and the rows until one epoch has enough steps, or they get absurd."""
    seq_len, batch_size = limits.seq_len, limits.batch_size
    packing = PACKINGS[data.packing]
    padded = packing.PADS and not packing.SEPARATES  # then shorter rows are no more rows
    while True:
        windows = {pin.name: pin.windows for pin in _pins(folders, data, seq_len) if pin.windows}
        steps = min(limits.steps, sum(windows.values()) // batch_size)
        sizing = Sizing(windows, seq_len, batch_size, steps)
        sizing = replace(sizing, steps=_affordable(sizing, max_tokens))
        if sizing.steps >= _ENOUGH_STEPS:
            return sizing
        shorter_helps = not padded or sizing.steps < steps
        if batch_size > 4:
            batch_size //= 2
        elif seq_len > preset.shortest_seq_len and shorter_helps:
            seq_len //= 2
        elif batch_size > 1:
            batch_size //= 2
        elif sizing.steps:
            return sizing
        elif seq_len > 1 and shorter_helps:
            seq_len //= 2
        else:
            unit = "document" if padded else "source"
            raise LmprepError(
                f"{', '.join(str(shards.folder) for shards in folders)}: no {unit} has "
                f"{data.min_tokens} tokens to train on; add more text"
            )

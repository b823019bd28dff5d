"""A recipe's shard folders, and pinning a source: fixing its tokens and windows for a run."""

from itertools import combinations
from pathlib import Path

import numpy as np

from lmprep.curriculum.order.packings.documents import Documents
from lmprep.curriculum.order.plan import Pin
from lmprep.curriculum.recipe.settings import DataSettings, exact
from lmprep.errors import LmprepError
from lmprep.shards.reader import Shards, TokenSequence


def tokenizer_hash(folders: list[Shards]) -> str | None:
    """None if all the folders were imported without a tokenizer."""
    return next((s.tokenizer_info.hash for s in folders if s.tokenizer_info), None)


def open_folders(paths: list[Path], faults: list[str]) -> list[Shards] | None:
    """Open shard folders that can be mixed: one tokenizer, and no source name twice."""
    folders, found = [], []
    for path in paths:
        try:
            folders.append(Shards(path))
        except LmprepError as error:
            found.append(str(error))
    for one, other in combinations(folders, 2):
        if shared := sorted(set(one.sources) & set(other.sources)):
            found.append(
                f"{one.folder} and {other.folder} both have {', '.join(map(repr, shared))}; "
                "list only one, or make the other again with other source names (NAME=PATH)"
            )
    for shards in folders:
        first = next((s for s in folders if s.tokenizer_info), folders[0])
        same_hash = tokenizer_hash([shards]) in (None, tokenizer_hash(folders))
        if not same_hash or shards.vocab_size != first.vocab_size:
            found.append(
                f"{first.folder} and {shards.folder} have different tokenizers (vocabularies of "
                f"{first.vocab_size:,} and {shards.vocab_size:,}); shard both with the same one"
            )
    faults += [f"data.shards: {fault}" for fault in found]
    return folders if folders and not found else None


def run_length(data: DataSettings) -> int:
    return data.stream_windows if data.packing == "streams" else 1


def pin_source(shards: Shards, name: str, data: DataSettings, since_step: int) -> Pin:
    train, val = shards.sequence(name), shards.sequence(name, "val")
    cut = _cut_documents if data.packing == "documents" else _cut_windows
    return Pin(
        name=name,
        tokens=train.tokens,
        identity=train.identity,
        val_tokens=val.tokens,
        val_identity=val.identity,
        since_step=since_step,
        **cut(train, val, data),
    )


def _before_tail(tokens: int, data: DataSettings) -> int:
    return int(tokens * (1 - exact(data.val_tail)))


def _cut_windows(train: TokenSequence, val: TokenSequence, data: DataSettings) -> dict[str, int]:
    kept = train.tokens if val.tokens > data.seq_len else _before_tail(train.tokens, data)
    windows = max(kept - 1, 0) // data.seq_len
    windows -= windows % run_length(data)
    return {
        "tail_tokens": train.tokens - kept,
        "windows": windows,
        "available_tokens": windows * data.seq_len,
        "edge_tokens": kept - windows * data.seq_len,
    }


def _cut_documents(train: TokenSequence, val: TokenSequence, data: DataSettings) -> dict[str, int]:
    bounds = train.document_bounds()
    if data.val_tail and not (np.diff(val.document_bounds()) >= data.min_tokens).any():
        # The tail is whole documents, and never the first.
        ends = bounds.searchsorted(_before_tail(train.tokens, data), "right")
        bounds = bounds[: max(int(ends), 2)]
    documents = Documents(bounds, data.seq_len, data.min_tokens)
    return {
        "tail_tokens": train.tokens - int(bounds[-1]),
        "windows": len(documents),
        "available_tokens": documents.available_tokens,
        "edge_tokens": len(documents),  # the first token of a row is never a target
        "short_tokens": documents.short_tokens,
        "cropped_tokens": documents.cropped_tokens,
    }


def pinned_sequence(shards: Shards, pin: Pin, split: str) -> TokenSequence:
    """A split as it was pinned, without any tokens appended since. A changed one is refused."""
    if split == "train":
        tokens, identity = pin.tokens, pin.identity
    else:
        tokens, identity = pin.val_tokens, pin.val_identity
    sequence = shards.sequence(pin.name, split, tokens=tokens)
    if sequence.identity != identity:
        raise LmprepError(
            f"source {pin.name!r} in {shards.folder} has changed: its {split} tokens are not "
            "those that this run began with. Restore the earlier shards, and give the new data "
            "another source name"
        )
    return sequence


def why_empty(pin: Pin, data: DataSettings) -> str:
    """Why a source has no window, and the fix."""
    if data.packing == "documents":
        return f"has no document of {data.min_tokens:,} tokens or more; lower data.min_tokens"
    keys = "data.seq_len or data.stream_windows" if data.packing == "streams" else "data.seq_len"
    keys += " or data.val_tail" if pin.tail_tokens else ""
    unit = "run of windows" if data.packing == "streams" else "window"
    return (
        f"has {pin.tokens - pin.tail_tokens:,} training tokens, and one {unit} needs "
        f"{data.seq_len * run_length(data) + 1:,}; lower {keys}"
    )

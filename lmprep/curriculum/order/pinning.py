"""A recipe's shard folders, and pinning a source: fixing its tokens and windows for a run."""

from itertools import combinations
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from lmprep.curriculum.order.packings.registry import PACKINGS
from lmprep.curriculum.order.plan import Pin
from lmprep.curriculum.recipe.settings import DataSettings
from lmprep.errors import LmprepError
from lmprep.shards.reader import Shards, TokenSequence
from lmprep.storage.files import new_hash


def tokenizer_hash(folders: list[Shards]) -> str | None:
    """None if all the folders were imported without a tokenizer."""
    return next((s.tokenizer_info.hash for s in folders if s.tokenizer_info), None)


def open_folders(paths: list[Path]) -> tuple[list[Shards], list[str]]:
    """Open shard folders, and say what keeps them from being mixed, such as two tokenizers."""
    folders, faults = [], []
    for path in paths:
        try:
            folders.append(Shards(path))
        except LmprepError as error:
            faults.append(str(error))
    for one, other in combinations(folders, 2):
        if shared := sorted(set(one.sources) & set(other.sources)):
            faults.append(
                f"{one.folder} and {other.folder} both have {', '.join(map(repr, shared))}; "
                "list only one, or make the other again with other source names (NAME=PATH)"
            )
    templates = {shards.manifest.chat_template: shards.folder for shards in folders}
    if len(chats := [folder for template, folder in templates.items() if template]) > 1:
        faults.append(
            f"{chats[0]} and {chats[1]} have conversations in different chat templates; shard "
            "both with the same --chat-template"
        )
    for shards in folders:
        first = next((s for s in folders if s.tokenizer_info), folders[0])
        same_hash = tokenizer_hash([shards]) in (None, tokenizer_hash(folders))
        if not same_hash or shards.vocab_size != first.vocab_size:
            faults.append(
                f"{first.folder} and {shards.folder} have different tokenizers (vocabularies of "
                f"{first.vocab_size:,} and {shards.vocab_size:,}); shard both with the same one"
            )
    return folders, faults


def is_masked(shards: Shards, name: str, data: DataSettings) -> bool:
    return name in shards.chat_sources and data.train_on(name) != "all"


def pin_source(shards: Shards, name: str, data: DataSettings, since_step: int) -> Pin:
    train, val = shards.sequence(name), shards.sequence(name, "val")
    masked = [train, val] if is_masked(shards, name, data) else []
    return Pin(
        name=name,
        tokens=train.tokens,
        identity=train.identity,
        val_tokens=val.tokens,
        val_identity=val.identity,
        since_step=since_step,
        masks={split.split: split.masks.identity for split in masked},
        **PACKINGS[data.packing].cut(train, val, data)._asdict(),
    )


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
    if pin.masks and sequence.masks.identity != pin.masks[split]:
        raise LmprepError(
            f"source {pin.name!r} in {shards.folder} has this run's {split} tokens, but other "
            "masks than when the run began. Restore the earlier shards"
        )
    return sequence


def origins_hash(sequences: list[TokenSequence]) -> str | None:
    """Of each document's file and row, however they are stored. None if an import lacks them."""
    digest = new_hash()
    for sequence in sequences:
        left = sequence.documents or 0  # tokens appended after a pin can share its last segment
        for _, segment in sequence.placed_segments():
            if not segment.origins:
                return None
            origins = sequence.origins_in(segment)[:left]
            names = [xxh3_64_intdigest(n.encode(errors="surrogatepass")) for n in origins.names]
            files = np.array(names, "<u8")[origins.files]
            digest.update(np.stack([files, origins.rows.astype("<u8")], axis=1).tobytes())
            left -= len(files)
    return digest.hexdigest()

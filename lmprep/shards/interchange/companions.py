"""What lies beside token files and says more than their ids: masks, labels and indexes."""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from lmprep.errors import LmprepError

_ARRAYS = (".bin", ".npy", ".pt")
_MASKS = {"mask", "masks", "label", "labels"}
_INDEXES = {"index", "indices", "idx", "offsets", "lengths", "lens", "position", "positions"}


def masks_error(found: object) -> LmprepError:
    return LmprepError(
        f"{found}, and an import cannot keep masks or labels of its own; to train on every "
        "token regardless, pass --ignore-masks"
    )


def _has_word(path: Path, words: set[str]) -> bool:
    return path.suffix.lower() in _ARRAYS and bool(words & {*re.split("[^a-z]", path.stem.lower())})


def without_companions(files: list[Path], ignore_masks: bool) -> list[Path]:
    """`files`, less masks. A single file is taken for tokens whatever it is called."""
    tokens = [file for file in files if len(files) == 1 or not _has_word(file, _MASKS)]
    if len(tokens) > 1 and (index := next((f for f in tokens if _has_word(f, _INDEXES)), None)):
        raise LmprepError(
            f"{index} is named like an index, not like tokens; name only the token files, with a "
            "quoted glob or one at a time"
        )
    folders = sorted({file.parent for file in files})
    for folder in folders:
        _refuse_chunk_index(folder / "index.json", {file.name for file in files})
    if not ignore_masks:
        beside = {path for folder in folders for path in folder.iterdir()} - set(tokens)
        if masks := [path for path in beside if _has_word(path, _MASKS)]:
            raise masks_error(f"{min(masks)} is named like a mask")
        for file in tokens:
            _refuse_loss_mask(Path(f"{file}.loss"))
    return tokens


def _refuse_chunk_index(path: Path, names: set[str]) -> None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # absent, or some other index.json
        if names & {chunk["filename"] for chunk in json.loads(path.read_bytes())["chunks"]}:
            raise LmprepError(
                f"{path} describes litdata chunks, which hold headers among their ids; read them "
                "with litdata, and save the ids as .npy or as Parquet lists"
            )


def _refuse_loss_mask(path: Path) -> None:
    """datatrove's: a byte for each token, which is 0 if it is masked."""
    if path.is_file() and path.stat().st_size and not np.memmap(path, mode="r").all():
        raise masks_error(f"{path} masks some tokens")

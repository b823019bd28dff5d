"""Whether shards suit each other, the packing and pretrained weights, for sources that enter."""

from collections.abc import Mapping
from pathlib import Path

from lmprep.curriculum.order.plan import Pin
from lmprep.errors import LmprepError
from lmprep.models.mamba.pretrained import find_file
from lmprep.models.mamba.settings import MambaSettings
from lmprep.models.settings import ModelSettings
from lmprep.shards.reader import Shards
from lmprep.tokenize.info import JSON_NAME, MODEL_NAME
from lmprep.units import format_count

_PROBE_TOKENS = 20_000  # of each source, to compare two tokenizers on
_MOST_PADDING = 256  # ids by which an embedding is rounded up


def bos_faults(homes: Mapping[str, Shards]) -> list[str]:
    """A model cannot learn that documents both do and do not begin with a BOS."""
    folders = {shards.manifest.settings.get("bos"): shards.folder for shards in homes.values()}
    if not {True, False} <= folders.keys():
        return []
    return [
        f"data.shards: {folders[True]} was made with --bos and {folders[False]} without; "
        "shard both in the same way"
    ]


def crop_faults(pins: list[Pin], seq_len: int) -> list[str]:
    """For a recipe that does not say how to crop."""
    if not (cropped := sum(pin.cropped_tokens for pin in pins)):
        return []
    worst = max(pins, key=lambda pin: pin.cropped_tokens)
    return [
        f"data.crop: documents longer than data.seq_len = {seq_len:,} would lose "
        f"{format_count(cropped)} tokens ({cropped / sum(pin.tokens for pin in pins):.1%}), most "
        f'of them in {worst.name!r}. To train on all, set data.packing = "windows" or raise '
        'data.seq_len; to crop, write data.crop = "start", "end" or "random"'
    ]


def pretrained_faults(model: ModelSettings, folder: Path, shards: list[Shards]) -> list[str]:
    """Whether the ids of the shards mean to pretrained weights what they meant to the tokenizer."""
    if not isinstance(model, MambaSettings) or not model.pretrained:
        return []
    fix = f"shard with the tokenizer that {model.pretrained} was trained with"
    ids, rows = shards[0].vocab_size, model.vocab_size or 0
    if rows - ids >= _MOST_PADDING:
        return [f"model.pretrained: it has {rows:,} token ids, and the shards only {ids:,}; {fix}"]
    theirs = _tokenizer_file(model.pretrained, folder)
    ours = next((each for each in shards if each.tokenizer_info), None)
    if theirs and ours and not _encodes_alike(ours, theirs):
        return [f"model.pretrained: {theirs} gives other ids than the shards have; {fix}"]
    return []


def _tokenizer_file(pretrained: str, folder: Path) -> Path | None:
    try:
        files = (find_file(pretrained, folder, name) for name in (JSON_NAME, MODEL_NAME))
        return next(filter(None, files), None)
    except LmprepError:  # whoever needs the weights says so; a branch has its own
        return None


def _encodes_alike(shards: Shards, file: Path) -> bool:
    """On the shards' own text, since one tokenizer can be stored in several forms."""
    # These load numba, which planning otherwise never needs.
    from lmprep.tokenize.sentencepiece_model import SentencePieceTokenizer
    from lmprep.tokenize.tokenizer_json import HuggingFaceTokenizer

    ours, texts = shards.tokenizer(), []
    kind = HuggingFaceTokenizer if file.name == JSON_NAME else SentencePieceTokenizer
    theirs = kind(file.read_bytes(), str(file), ours.info.eod_id)
    for sequence in map(shards.sequence, shards.sources):
        texts.append(ours.decode(sequence.read(0, min(sequence.tokens, _PROBE_TOKENS))))
    return all(ours.encode(text) == theirs.encode(text) for text in texts)

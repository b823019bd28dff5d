"""Whether shards suit each other, the packing and pretrained weights, for sources that enter."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmprep.curriculum.order.plan import Pin
from lmprep.errors import LmprepError
from lmprep.models.hf.config import published_config
from lmprep.models.hf.settings import HfSettings
from lmprep.models.pretrained import find_file
from lmprep.models.settings import ModelSettings
from lmprep.shards.reader import Shards
from lmprep.storage.files import read_json
from lmprep.tokenize.info import CONFIG_NAME, JSON_NAME, MODEL_NAME
from lmprep.units import format_count

_PROBE_TOKENS = 20_000  # of each source, to compare two tokenizers on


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


def pretrained_faults(
    model: ModelSettings, folder: Path, shards: list[Shards], seq_len: int, *, padding_meant: bool
) -> list[str]:
    """Whether pretrained weights fit the model, and give the shards' ids the same meaning.

    `padding_meant` says that the user wrote `model.vocab_size`.
    """
    if not isinstance(model.pretrained, str):
        return []
    if isinstance(model, HfSettings):
        faults = _stale_config_faults(model, model.pretrained, folder)
        if faults or model.from_scratch:
            return faults
        rows = model.published["vocab_size"]
    elif faults := _shape_faults(model, folder, shards[0].vocab_size, seq_len):
        return faults
    else:
        rows = 0 if padding_meant else model.vocab_size or 0
    fix = f"shard with the tokenizer that {model.pretrained} was trained with"
    ours = next((each for each in shards if each.tokenizer_info), None)
    theirs = ours and _tokenizer_file(model.pretrained, folder, ours)
    if not theirs and rows - (ids := shards[0].vocab_size) > model.MOST_SPARE_IDS:
        if not isinstance(model, HfSettings):
            fix += f", or write model.vocab_size = {rows} if the rest is padding"
        return [f"model.pretrained: it has {rows:,} token ids, and the shards only {ids:,}; {fix}"]
    if theirs and ours and not _encodes_alike(ours, theirs):
        return [f"model.pretrained: {theirs} gives other ids than the shards have; {fix}"]
    return []


def _shape_faults(model: ModelSettings, folder: Path, vocab_size: int, seq_len: int) -> list[str]:
    """The weights are read only if a key differs; many keys, such as `dropout`, change no shape."""
    try:
        differs = model.unlike_pretrained(folder) and model.parameter_count(vocab_size)
    except LmprepError:  # whoever needs the weights says so; a branch has its own
        return []
    if not differs or model.faults(vocab_size=vocab_size, seq_len=seq_len):
        return []
    from lmprep.models.building import check_pretrained  # it loads torch

    try:
        check_pretrained(model, folder, vocab_size=vocab_size, seq_len=seq_len)
    except LmprepError as error:
        return [str(error)]
    return []


def _stale_config_faults(model: HfSettings, pretrained: str, folder: Path) -> list[str]:
    """As when a run's own recipe is given another `pretrained`."""
    with suppress(LmprepError):  # whoever needs the weights says so; a branch has its own
        if json.loads(published_config(pretrained, folder)) != model.published:
            return [f"model.config: it is not the configuration of {pretrained}; remove this key"]
    return []


def pretrained_warnings(model: ModelSettings, folder: Path, shards: list[Shards]) -> list[str]:
    if not isinstance(model, HfSettings) or model.from_scratch or not model.pretrained:
        return []
    without = [each.folder for each in shards if each.manifest.settings.get("bos") is False]
    if not (without and expects_bos(model.pretrained, folder)):
        return []
    return [
        f"the texts of {model.pretrained} begin with a BOS, and those in {without[0]} do not; "
        "shard with --bos, or the model has to unlearn it"
    ]


def expects_bos(pretrained: str, folder: Path) -> bool:
    """Whether a published model's tokenizer puts a token before each text."""
    if path := _published_file(pretrained, folder, JSON_NAME):
        last = read_json(path).get("post_processor") or {}
        templates = [step["single"] for step in last.get("processors", [last]) if "single" in step]
        if any("SpecialToken" in template[0] for template in templates):
            return True
    path = _published_file(pretrained, folder, CONFIG_NAME)
    return bool(path and read_json(path).get("add_bos_token"))


def _published_file(pretrained: str, folder: Path, name: str) -> Path | None:
    try:
        return find_file(pretrained, folder, name)
    except LmprepError:  # whoever needs the weights says so; a branch has its own
        return None


def _tokenizer_file(pretrained: str, folder: Path, shards: Shards) -> Path | None:
    """Of the kind that the shards have, if there is a choice."""
    names = [*shards.tokenizer().files, JSON_NAME, MODEL_NAME]
    return next(filter(None, (_published_file(pretrained, folder, name) for name in names)), None)


def _encodes_alike(shards: Shards, file: Path) -> bool:
    """On the shards' own text too, since one tokenizer can be stored in several forms."""
    # These load numba, which planning otherwise never needs.
    from lmprep.tokenize.sentencepiece_model import SentencePieceTokenizer
    from lmprep.tokenize.tokenizer_json import HuggingFaceTokenizer

    ours, content, texts = shards.tokenizer(), file.read_bytes(), []
    if ours.files.get(file.name) == content:
        return True
    kind = HuggingFaceTokenizer if file.name == JSON_NAME else SentencePieceTokenizer
    theirs = kind(content, str(file), ours.info.eod_id)
    if file.name in ours.files and _pieces(ours) != _pieces(theirs):
        return False
    for sequence in map(shards.sequence, shards.sources):
        texts.append(ours.decode(sequence.read(0, min(sequence.tokens, _PROBE_TOKENS))))
    return all(ours.encode(text) == theirs.encode(text) for text in texts)


def _pieces(tokenizer: Any) -> object:
    """The vocabulary, and the merges or scores that choose among it."""
    from lmprep.tokenize.tokenizer_json import plain_spec, vocabulary_of

    if MODEL_NAME in tokenizer.files:
        return [(piece.piece, piece.score) for piece in tokenizer.model.pieces]
    spec = plain_spec(json.loads(tokenizer.files[JSON_NAME]))
    merges = spec["model"].get("merges", [])
    return vocabulary_of(spec), [m.split(" ") if isinstance(m, str) else m for m in merges]

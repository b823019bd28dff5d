"""Find the tokenizer that `--tokenizer` names, or open one that a folder carries."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from lmprep.errors import LmprepError, suggest
from lmprep.storage.files import LOCK_NAME, StrPath
from lmprep.storage.hub import download_file
from lmprep.storage.manifests import kind_if_ours
from lmprep.tokenize import conversion
from lmprep.tokenize.base import ByteTokenizer, Tokenizer
from lmprep.tokenize.conversion import MERGES_NAME, VOCAB_NAME
from lmprep.tokenize.info import JSON_NAME, MODEL_NAME, TokenizerInfo
from lmprep.tokenize.manifest import TokenizerManifest
from lmprep.tokenize.sentencepiece_model import SentencePieceTokenizer
from lmprep.tokenize.special_tokens import SETTINGS_NAMES, FolderSettings
from lmprep.tokenize.split_rules import SPLIT_RULES
from lmprep.tokenize.to_sentencepiece import without_paths
from lmprep.tokenize.tokenizer_json import HuggingFaceTokenizer

_FILE_NAMES = (JSON_NAME, MODEL_NAME, "spiece.model", "tekken.json", VOCAB_NAME)  # best first
_SUFFIXES = (".json", ".model", ".tiktoken")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_KINDS = (
    "a folder made by `lmprep tokenize`, a SentencePiece .model, a tokenizer.json, "
    "a tiktoken or Tekken file, a Hugging Face Hub name, or `bytes`"
)


def load_tokenizer(
    spec: StrPath, *, eod: str | None = None, split_rule: str | None = None
) -> Tokenizer:
    """`spec` is a folder, a tokenizer's file, a Hub name, or "bytes"."""
    if split_rule is not None and split_rule not in SPLIT_RULES:
        raise LmprepError(
            f"unknown --split-rule {split_rule!r}; {suggest(split_rule, SPLIT_RULES)}"
        )
    name, path = os.fspath(spec), Path(spec)
    if name == "bytes":
        if eod is not None:
            raise LmprepError("the bytes tokenizer always ends a document with 256; drop --eod")
        if split_rule is not None:
            raise LmprepError("the bytes tokenizer does not split text; leave out --split-rule")
        return ByteTokenizer()
    if path.exists():
        return _from_file(_file_in(path) if path.is_dir() else path, eod, split_rule)
    inside_a_folder = "/" in name and path.parent.is_dir()
    if _HUB_NAME.fullmatch(name) and path.suffix not in _SUFFIXES and not inside_a_folder:
        return _from_file(_download(name), eod, split_rule)
    raise LmprepError(f"the tokenizer {name} does not exist; name {_KINDS}")


def open_saved(folder: StrPath, info: TokenizerInfo) -> Tokenizer:
    """The tokenizer whose `save(folder)` returned `info`."""
    if info.kind == "bytes":
        return _configured(ByteTokenizer(), info.config)
    path = _checked_file(Path(folder), info)
    return _from_content(path.read_bytes(), str(path), info)


def reopened(tokenizer: Tokenizer, **changes: object) -> Tokenizer:
    """`tokenizer`, with other values in its `info`."""
    if tokenizer.info.kind == "bytes":  # whose separator is fixed
        return tokenizer
    [(name, content)] = tokenizer.files.items()
    return _from_content(content, name, tokenizer.info.changed(**changes))


def with_stored_separator(tokenizer: Tokenizer, stored: TokenizerInfo | None) -> Tokenizer:
    """A folder keeps the separator and BOS that it was made with, whatever the default is now."""
    own = tokenizer.info
    same_ids = stored and (stored.eod_id, stored.bos_id) == (own.eod_id, own.bos_id)
    if not stored or stored.files != own.files or same_ids:
        return tokenizer
    eos = {"eos_token": tokenizer.separator()} if stored.eod_id != own.eod_id else {}
    return reopened(tokenizer, eod_id=stored.eod_id, bos_id=stored.bos_id, config=eos | own.config)


def for_publishing(tokenizer: Tokenizer) -> Tokenizer:
    """The same ids, from a file that does not say where it was trained."""
    if tokenizer.info.kind != "sentencepiece":
        return tokenizer
    return _from_content(without_paths(tokenizer.files[MODEL_NAME]), MODEL_NAME, tokenizer.info)


def _from_content(content: bytes, name: str, info: TokenizerInfo) -> Tokenizer:
    tokenizer: Tokenizer
    if info.kind == "huggingface":
        tokenizer = HuggingFaceTokenizer(content, name, info.eod_id, info.bos_id)
    else:
        tokenizer = SentencePieceTokenizer(content, name, info.eod_id)
    tokenizer.info = tokenizer.info.changed(ends_documents=info.ends_documents)
    return _configured(tokenizer, info.config)


def _configured(tokenizer: Tokenizer, config: dict[str, Any]) -> Tokenizer:
    tokenizer.info = tokenizer.info.changed(config=config)
    return tokenizer


def _checked_file(folder: Path, info: TokenizerInfo) -> Path:
    (file,) = info.files
    file.check(folder, "restore it from a copy, or make that folder again")
    return folder / file.path


def _file_in(folder: Path) -> Path:
    if _is_trained(folder):
        return _checked_file(folder, TokenizerManifest.read(folder).tokenizer)
    for path in [*(folder / name for name in _FILE_NAMES), *sorted(folder.glob("*.tiktoken"))]:
        if path.is_file():
            return path
    raise LmprepError(f"{folder} holds none of {', '.join(_FILE_NAMES)}; name {_KINDS}")


def _from_file(path: Path, eod: str | None, split_rule: str | None) -> Tokenizer:
    tokenizer, settings = _read(path, eod, split_rule), FolderSettings(path.parent)
    config = settings.for_exports()
    if settings.eos not in (None, tokenizer.separator()):
        config["eos_token"] = settings.eos  # which a chat template may write
    if kind_if_ours(path.parent) == TokenizerManifest.KIND:
        config = TokenizerManifest.read(path.parent).tokenizer.config | config
    return _configured(tokenizer, config)


def _read(path: Path, eod: str | None, split_rule: str | None) -> Tokenizer:
    content = path.read_bytes()
    if conversion.is_ranks(content):
        content, eos, bos = conversion.from_ranks(path, content, split_rule)
    elif path.name in (VOCAB_NAME, MERGES_NAME):
        content, eos, bos = conversion.from_vocab_and_merges(path.with_name(VOCAB_NAME), split_rule)
    elif split_rule is not None:
        raise LmprepError(f"{path} says itself how text is split; leave out --split-rule")
    elif conversion.is_tekken(content):
        content, eos, bos = conversion.from_tekken(path, content)
    else:
        settings = FolderSettings(path.parent)
        eos, bos = settings.eos, settings.bos
        if path.suffix.lower() != ".json" and not content.startswith(b"{"):
            return SentencePieceTokenizer(content, str(path), eod, eos=eos)
        if eos is None and _is_trained(path.parent):
            eos, bos = "</s>", "<s>"
    return HuggingFaceTokenizer(content, str(path), eod, bos, eos=eos)


def _is_trained(folder: Path) -> bool:
    """Whether `lmprep tokenize` wrote the folder."""
    return (folder / LOCK_NAME).exists() or kind_if_ours(folder) is not None


def _download(name: str) -> Path:
    """The Hub model's tokenizer file, in the Hub cache, with its configuration beside it."""
    fetch = partial(
        download_file, name, not_local=f"{name} is no file or folder", fix=f"name {_KINDS}"
    )
    for file in _FILE_NAMES:
        if path := fetch(file):
            for companion in [*SETTINGS_NAMES, *[MERGES_NAME] * (file == VOCAB_NAME)]:
                fetch(companion)
            return path
    raise LmprepError(
        f"{name} is no file or folder, and either the Hugging Face Hub is out of reach or "
        f"that model has none of {', '.join(_FILE_NAMES)}; name {_KINDS}"
    )

"""Find the tokenizer that `--tokenizer` names, or open one that a folder carries."""

import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from lmprep.errors import LmprepError
from lmprep.storage.files import LOCK_NAME, StrPath
from lmprep.storage.hub import download_file
from lmprep.storage.manifests import MANIFEST_NAME
from lmprep.tokenize.base import ByteTokenizer, Tokenizer
from lmprep.tokenize.info import CONFIG_NAME, JSON_NAME, MODEL_NAME, TokenizerInfo
from lmprep.tokenize.manifest import TokenizerManifest
from lmprep.tokenize.sentencepiece_model import SentencePieceTokenizer
from lmprep.tokenize.tokenizer_json import HuggingFaceTokenizer

_FILE_NAMES = (JSON_NAME, MODEL_NAME, "spiece.model")  # in order of preference
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_KINDS = (
    "a folder made by `lmprep tokenize`, a SentencePiece .model, a tokenizer.json, "
    "a Hugging Face Hub name, or `bytes`"
)


def load_tokenizer(spec: StrPath, *, eod: str | None = None) -> Tokenizer:
    """`spec` is a folder, a `.model`, a `tokenizer.json`, a Hub name, or "bytes"."""
    name, path = os.fspath(spec), Path(spec)
    if name == "bytes":
        if eod is not None:
            raise LmprepError("the bytes tokenizer always ends a document with 256; drop --eod")
        return ByteTokenizer()
    if path.exists():
        return _from_file(_file_in(path) if path.is_dir() else path, eod)
    inside_a_folder = "/" in name and path.parent.is_dir()
    if _HUB_NAME.fullmatch(name) and path.suffix not in (".json", ".model") and not inside_a_folder:
        return _from_file(_download(name), eod)
    raise LmprepError(f"the tokenizer {name} does not exist; name {_KINDS}")


def open_saved(folder: StrPath, info: TokenizerInfo) -> Tokenizer:
    """The tokenizer whose `save(folder)` returned `info`."""
    if info.kind == "bytes":
        return ByteTokenizer()
    path = _checked_file(Path(folder), info)
    if info.kind == "huggingface":
        return HuggingFaceTokenizer(path.read_bytes(), str(path), info.eod_id, info.bos_id)
    return SentencePieceTokenizer(path.read_bytes(), str(path), info.eod_id)


def _checked_file(folder: Path, info: TokenizerInfo) -> Path:
    (file,) = info.files
    file.check(folder, "restore it from a copy, or make that folder again")
    return folder / file.path


def _file_in(folder: Path) -> Path:
    if (folder / MANIFEST_NAME).exists() or (folder / LOCK_NAME).exists():
        return _checked_file(folder, TokenizerManifest.read(folder).tokenizer)
    for name in _FILE_NAMES:
        if (folder / name).is_file():
            return folder / name
    raise LmprepError(f"{folder} holds none of {', '.join(_FILE_NAMES)}; name {_KINDS}")


def _from_file(path: Path, eod: str | None) -> Tokenizer:
    content = path.read_bytes()
    if path.suffix.lower() == ".json" or content.startswith(b"{"):
        eos, bos = _configured_tokens(path.with_name(CONFIG_NAME))
        return HuggingFaceTokenizer(content, str(path), eos if eod is None else eod, bos)
    return SentencePieceTokenizer(content, str(path), eod)


def _configured_tokens(path: Path) -> list[str | None]:
    """`eos_token` and `bos_token` of a `tokenizer_config.json`, if there is one."""
    try:
        config: dict[str, Any] = json.loads(path.read_bytes()) if path.is_file() else {}
        tokens = config.get("eos_token"), config.get("bos_token")
        return [token["content"] if isinstance(token, dict) else token for token in tokens]
    except (ValueError, AttributeError, KeyError) as error:
        raise LmprepError(f"cannot read {path} ({error}); correct or remove it") from None


def _download(name: str) -> Path:
    """The Hub model's tokenizer file, in the Hub cache, with its configuration beside it."""
    fetch = partial(
        download_file, name, not_local=f"{name} is no file or folder", fix=f"name {_KINDS}"
    )
    for file in _FILE_NAMES:
        if path := fetch(file):
            fetch(CONFIG_NAME)
            return path
    raise LmprepError(
        f"{name} is no file or folder, and either the Hugging Face Hub is out of reach or "
        f"that model has none of {', '.join(_FILE_NAMES)}; name {_KINDS}"
    )

"""The vocabulary and separator of an import: what the flags and the files say must agree."""

import io
import json
import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lmprep.errors import LmprepError
from lmprep.progress import note
from lmprep.shards.interchange.finding import Found
from lmprep.shards.interchange.in_place_formats import InPlaceFile, is_count
from lmprep.storage.files import StrPath
from lmprep.tokenize.base import NoSeparatorError, Tokenizer
from lmprep.tokenize.info import JSON_NAME
from lmprep.tokenize.loading import load_tokenizer, reopened
from lmprep.tokenize.tokenizer_json import HuggingFaceTokenizer


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it would run {module}.{name}, and only plain data is read")


def _pickled_metas(found: list[Found]) -> Iterator[dict[str, Any]]:
    for path in sorted({item.path.with_name("meta.pkl") for item in found}):
        try:
            if path.is_file():
                yield dict(_PlainUnpickler(io.BytesIO(path.read_bytes())).load())
        except Exception as error:  # a broken pickle can raise nearly anything
            raise LmprepError(f"cannot read {path}: {error}. Give --vocab-size instead") from None


def _stated_sizes(found: list[Found], files: list[InPlaceFile]) -> set[int]:
    pickled = filter(is_count, (meta.get("vocab_size") for meta in _pickled_metas(found)))
    return {file.vocab_size for file in files if file.vocab_size} or set(filter(None, pickled))


def choose_vocab_size(
    given: int | None, tokenizer: Tokenizer | None, found: list[Found], files: list[InPlaceFile]
) -> int:
    """`given` overrides what the files state. A tokenizer does not: it may be the wrong one."""
    path, only_implied = found[0].path, found[0].format == "llmc"
    if tokenizer:
        size = tokenizer.info.vocab_size
        if given not in (None, size):
            raise LmprepError(f"the tokenizer has {size} ids, not {given}; leave out --vocab-size")
        if not (given or only_implied) and (others := _stated_sizes(found, files) - {size}):
            raise LmprepError(
                f"{path} is stated to have a vocabulary of {max(others)}, and the tokenizer has "
                f"{size} ids; name the tokenizer that made it. If this one did, as when the "
                f"stated size is padded, add --vocab-size {size}"
            )
        return size
    if given is None:
        if len(stated := _stated_sizes(found, files)) != 1:
            raise LmprepError(
                f"{path} states no single vocabulary size, against which to check its "
                "ids; give --vocab-size or --tokenizer"
            )
        given = stated.pop()
        if only_implied:
            note(f"This kind of llm.c file implies a vocabulary of {given}; --vocab-size overrides")
    if not 1 <= given <= 1 << 31:
        raise LmprepError(f"the vocabulary size must be from 1 to 2^31, not {given}")
    return given


def check_width(path: Path, dtype: str, vocab_size: int) -> None:
    """Ids that wrapped around in too narrow a type are all in range, so no later check sees them.

    One id more is allowed, for a separator that the file lacks, as with plain bytes.
    """
    if np.dtype(dtype).kind == "u" and vocab_size > (fitting := np.iinfo(dtype).max + 1) + 1:
        raise LmprepError(
            f"{path} is read as {dtype}, which holds {fitting:,} ids, but the vocabulary has "
            f"{vocab_size:,}, so larger ids would have wrapped around. Check --dtype, "
            "--vocab-size and --tokenizer, or write the file again in a wider type"
        )


def with_separator(tokenizer: Tokenizer, eod_id: int, eod: str | None) -> Tokenizer:
    """The tokenizer with the data's separator, so that samples and exports end as documents do."""
    if eod_id == tokenizer.info.eod_id and tokenizer.info.ends_documents:
        return tokenizer
    if eod is not None:
        raise LmprepError(
            f"--eod {eod!r} has the id {tokenizer.info.eod_id}, not {eod_id}; give only --eod-id"
        )
    return reopened(tokenizer, eod_id=eod_id, ends_documents=True)


def _without_separator(content: bytes, name: str) -> Tokenizer:
    """Where a text needs a token before it, a line end stands in, or else a space."""
    tokenizer = HuggingFaceTokenizer(content, name, 0)
    ids: list[int] = []
    with suppress(LmprepError):  # it may have no token for unknown text
        ids = tokenizer.encode("\n") or tokenizer.encode(" ")
    return reopened(tokenizer, eod_id=ids[-1] if ids else 0, ends_documents=False)


def brought_tokenizer(spec: StrPath, eod: str | None, split_rule: str | None) -> Tokenizer:
    """Tokens that are already written need no end-of-document token, unlike those of `shard`."""
    try:
        return load_tokenizer(spec, eod=eod, split_rule=split_rule)
    except NoSeparatorError:
        path = Path(spec) / JSON_NAME if Path(spec).is_dir() else Path(spec)
        if path.suffix != ".json" or not path.is_file() or split_rule:
            raise
    note(f"{path} names no end-of-document token; if the tokens have one, give --eod or --eod-id")
    return _without_separator(path.read_bytes(), str(path))


def character_tokenizer(found: list[Found], vocab_size: int) -> Tokenizer | None:
    """From nanoGPT's tables in `meta.pkl`, if they give each id a character of its own."""
    try:
        (meta,) = _pickled_metas(found)
        itos = meta.get("itos") or {number: text for text, number in meta["stoi"].items()}
        ids = {itos[number]: number for number in range(len(itos))}
    except (LmprepError, ValueError, LookupError, TypeError, AttributeError):
        return None
    if len(ids) != vocab_size or not all(isinstance(t, str) and len(t) == 1 for t in ids):
        return None
    model = {"type": "BPE", "vocab": ids, "merges": []}
    spec = {"version": "1.0", "added_tokens": [], "model": model, "decoder": {"type": "Fuse"}}
    return _without_separator(json.dumps(spec).encode(), "meta.pkl")

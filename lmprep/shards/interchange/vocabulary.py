"""The vocabulary and separator of an import: what the flags and the files say must agree."""

import pickle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lmprep.errors import LmprepError
from lmprep.progress import note
from lmprep.shards.interchange.finding import Found
from lmprep.shards.interchange.in_place_formats import InPlaceFile, is_count
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.loading import open_saved


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it would run {module}.{name}, and only plain data is read")


def _pickled_vocab_size(path: Path) -> int | None:
    try:
        with path.open("rb") as file:
            size = _PlainUnpickler(file).load().get("vocab_size")
    except Exception as error:  # a broken pickle can raise nearly anything
        raise LmprepError(f"cannot read {path}: {error}. Give --vocab-size instead") from None
    return size if is_count(size) else None


def _stated_sizes(found: list[Found], files: list[InPlaceFile]) -> set[int]:
    pickles = {item.path.with_name("meta.pkl") for item in found}
    pickled = (_pickled_vocab_size(path) for path in pickles if path.is_file())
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
    if eod_id == tokenizer.info.eod_id:
        return tokenizer
    if eod is not None:
        raise LmprepError(
            f"--eod {eod!r} has the id {tokenizer.info.eod_id}, not {eod_id}; give only --eod-id"
        )
    with TemporaryDirectory() as folder:
        return open_saved(folder, tokenizer.save(Path(folder)).changed(eod_id=eod_id))

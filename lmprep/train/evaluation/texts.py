"""What is scored: held-out tokens or an outside file, as rows, with their counts and bytes."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.kept_tokens import KeptTokens, Stretch
from lmprep.curriculum.order.masking import masked_count
from lmprep.curriculum.order.packings.base import HeldOutTokens, RowSpans
from lmprep.curriculum.order.rows import held_out_rows, rows_at
from lmprep.errors import LmprepError
from lmprep.models.base import IGNORE
from lmprep.shards.loose_tokens import LooseTokens

if TYPE_CHECKING:
    from lmprep.tokenize.base import Tokenizer

# What tokenizers drop or rewrite. All are in the form NFC, as nearly all text is.
_FRAGILE_TEXTS = ("a  b", "a\n\nb", "a\tb", " a ", "Ab, c", "aéb", "aＡ²b", "a猫ж🙂b")


@dataclass(frozen=True)
class TextRows:
    inputs: np.ndarray  # [rows, seq_len]
    targets: np.ndarray
    total_tokens: int  # the targets of the whole text, of which the rows may be a sample
    documents: int | None
    total_documents: int | None
    known_bytes: int | None = None  # of the text in the rows, if that text is at hand

    @property
    def tokens(self) -> int:
        return int((self.targets != IGNORE).sum())


def opening_id(curriculum: Curriculum) -> int:
    """The token that came before a document's text in training: BOS if it had one, else EOD."""
    info = curriculum.tokenizer().info
    return info.bos_id if curriculum.begins_with_bos and info.bos_id is not None else info.eod_id


def _document_counts(held_out: HeldOutTokens, spans: RowSpans) -> tuple[int | None, int | None]:
    """The documents that have a target in `spans`, and all that are held out."""
    if held_out.sequence.documents is None:
        return None, None
    bounds = held_out.sequence.document_bounds()
    ends = bounds[bounds > held_out.start]
    firsts = ends.searchsorted(spans.start + 1, "right")
    lasts = ends.searchsorted(spans.start + spans.length - 1, "right")
    shared = (firsts[1:] == lasts[:-1]).sum()  # spans are in order, and a document can have several
    return int((lasts - firsts + 1).sum() - shared), len(ends)


def held_out_text(curriculum: Curriculum, source: str, windows: int) -> TextRows | None:
    """All of a source's held-out text if `windows` rows hold it, else a fixed sample."""
    held_out, packing = curriculum.held_out(source), curriculum.packing
    if not (total_tokens := packing.held_out_targets(held_out)):
        return None
    if curriculum.plan.pin(source).masks:
        every_span = packing.held_out_spans(held_out, sys.maxsize)
        total_tokens -= masked_count(held_out.sequence.masks, every_span)
    documents = _document_counts(held_out, packing.held_out_spans(held_out, windows))
    rows = TextRows(*held_out_rows(curriculum, source, windows), total_tokens, *documents)
    return rows if rows.tokens else None


def encoded(curriculum: Curriculum, documents: pa.Array) -> LooseTokens:
    """As the run's shards would hold them."""
    ids, lengths = curriculum.tokenizer().encode_documents(
        documents, bos=curriculum.begins_with_bos
    )
    return LooseTokens(ids, lengths, curriculum.vocab_size)


def untrained_text(
    curriculum: Curriculum, whole: LooseTokens, trained: list[Stretch], windows: int
) -> TextRows | None:
    """As if the documents were a source's held-out split, less the `trained` stretches."""
    packing = curriculum.packing
    kept = HeldOutTokens(KeptTokens(whole, 0, trained), 0)
    if not (total_tokens := packing.held_out_targets(kept)):
        return None
    spans = packing.held_out_spans(kept, windows)
    ids = rows_at(kept.sequence, spans, curriculum.plan.seq_len, masked=False)
    return TextRows(*ids, total_tokens, *_document_counts(kept, spans))


def outside_text(curriculum: Curriculum, path: Path, windows: int | None) -> TextRows:
    """The file as one document, opened by a separator so that its first token is scored too."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LmprepError(
            f"{path} is not UTF-8 text (see byte {error.start:,}); give --text a plain text file"
        ) from None
    ids = np.array([opening_id(curriculum), *curriculum.tokenizer().encode(text)], np.int64)
    if not (tokens := len(ids) - 1):
        raise LmprepError(f"{path} is empty; give --text a file with some text")
    seq_len = curriculum.recipe.data.seq_len
    padding = (0, -tokens % seq_len)
    inputs = np.pad(ids[:-1], padding).reshape(-1, seq_len)[:windows]
    targets = np.pad(ids[1:], padding, constant_values=IGNORE).reshape(-1, seq_len)[:windows]
    known_bytes = len(text.encode()) if targets.size >= tokens else None
    return TextRows(inputs, targets, tokens, 1, 1, known_bytes)


def _changes(tokenizer: "Tokenizer", text: str) -> bool:
    try:
        return tokenizer.decode(tokenizer.encode(text)) != text
    except LmprepError:  # it refuses what it cannot spell, so it has lost nothing
        return False


def _prefix_bytes(tokenizer: "Tokenizer", token_bytes: np.ndarray) -> int:
    """1 for a tokenizer that puts a space before each text."""
    try:
        return int(token_bytes[tokenizer.encode("a")].sum()) - 1
    except LmprepError:
        return 0


class ByteCounter:
    """Counts the bytes of the text behind some rows. Shards hold only its tokens."""

    def __init__(self, curriculum: Curriculum) -> None:
        self.why_unknown: str | None = None
        if curriculum.eod_id is None:
            self.why_unknown = "the shards were imported without a tokenizer"
        elif any(_changes(curriculum.tokenizer(), text) for text in _FRAGILE_TEXTS):
            self.why_unknown = (
                "the tokenizer changes text, so its tokens do not tell the text's size "
                "(a whole file given to `eval --text` has a known size)"
            )
        else:
            self._token_bytes = curriculum.tokenizer().token_bytes()
            self._prefix_bytes = _prefix_bytes(curriculum.tokenizer(), self._token_bytes)
            self._opening_id = opening_id(curriculum)

    def count(self, rows: TextRows) -> int | None:
        if rows.known_bytes is not None or self.why_unknown:
            return rows.known_bytes
        return int(self.sizes(rows).sum())

    def sizes(self, rows: TextRows) -> np.ndarray:
        """The bytes of each real target; zeros if they are unknown."""
        real = rows.targets != IGNORE
        if self.why_unknown:
            return np.zeros(real.sum(), np.int64)
        sizes = self._token_bytes[rows.targets[real]]
        return sizes - self._prefix_bytes * ((rows.inputs[real] == self._opening_id) & (sizes > 0))

"""The page for a corpus, and for shards. Totals are exact; the rest comes from a bounded sample."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow.compute as pc

from lmprep.curriculum.accounting.ledger_tables import rows_tables
from lmprep.errors import LmprepError
from lmprep.prep.corpus import CorpusManifest, Part, read_part
from lmprep.shards.manifest import SPLITS
from lmprep.shards.reader import Shards, TokenSequence
from lmprep.storage.files import hash_json
from lmprep.tables import Table
from lmprep.tools.report import charts
from lmprep.tools.report.markup import Html, facts, section, table
from lmprep.units import format_bytes, format_count

Item = TypeVar("Item")

_FILES_READ = 8  # of each source
_STRETCHES_READ, _STRETCH_TOKENS = 64, 1 << 16
_SAMPLED = f"Training documents, from up to {_FILES_READ} evenly spaced files of each source."
_NO_LENGTHS = np.zeros(0, np.int64)


def _spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items[:: max(-(-len(items) // most), 1)]


def _text_lengths(folder: Path, parts: list[Part]) -> np.ndarray:
    batches = (b for part in _spread(parts, _FILES_READ) for b in read_part(folder, part, ["text"]))
    return np.concatenate([_NO_LENGTHS, *(pc.binary_length(b["text"]).to_numpy() for b in batches)])


def corpus_body(folder: Path, examples: Path | None = None) -> list[Html]:
    manifest = CorpusManifest.read(folder)
    parts: dict[tuple[str, str], list[Part]] = {
        (n, s): [] for n in manifest.sources for s in SPLITS
    }
    for part in manifest.parts:
        parts[part.source, part.split].append(part)
    sizes = {key: sum(part.text_bytes for part in found) for key, found in parts.items()}
    documents = {key: sum(part.documents for part in found) for key, found in parts.items()}
    rows = [
        [name, *(v for s in SPLITS for v in (documents[name, s], format_bytes(sizes[name, s])))]
        for name in manifest.sources
    ]
    colours = charts.source_colours({name: sizes[name, "train"] for name in manifest.sources})
    lengths = {name: _text_lengths(folder, parts[name, "train"]) for name in colours}
    head = {
        "sources": len(manifest.sources),
        "documents": sum(documents.values()),
        "text": format_bytes(sum(sizes.values())),
        "hash of its files' hashes": hash_json([part.file.hash for part in manifest.parts]),
    }
    headers = ["source", "documents", "text", "held out", "held-out text"]
    figures = [
        table(Table(headers, rows, "Sizes")),
        charts.lengths_chart(lengths, colours, "bytes", _SAMPLED),
        *map(table, rows_tables(manifest.counts())),
    ]
    body = [facts(head), section("Contents", *figures)]
    if manifest.curation:
        from lmprep.tools.report.curation import curation_sections  # loads polars

        body += curation_sections(folder, manifest, manifest.curation, colours, examples)
    return body


def _token_lengths(sequence: TokenSequence) -> np.ndarray:
    segments = _spread([segment for segment in sequence.segments if segment.index], _FILES_READ)
    return np.concatenate([_NO_LENGTHS, *(np.diff(sequence.bounds_in(s)) for s in segments)])


def _bytes_per_token(sequence: TokenSequence, token_bytes: np.ndarray | None) -> str:
    if token_bytes is None or not sequence.tokens:
        return "-"
    starts = _spread(range(0, sequence.tokens, _STRETCH_TOKENS), _STRETCHES_READ)
    stretches = [sequence.read(s, min(s + _STRETCH_TOKENS, sequence.tokens)) for s in starts]
    ids = np.concatenate(stretches)
    if not 0 <= ids.min() <= ids.max() < len(token_bytes):
        raise LmprepError(f"{sequence.folder} has ids outside its vocabulary; see `lmprep verify`")
    return f"{token_bytes[ids].mean():.2f}"


def shards_body(folder: Path) -> list[Html]:
    shards = Shards(folder)
    shards.check_sizes()
    token_bytes = shards.tokenizer().token_bytes() if shards.tokenizer_info else None
    train = {name: shards.sequence(name) for name in shards.sources}
    rows = [
        [
            name,
            "-" if sequence.documents is None else sequence.documents,
            sequence.tokens,
            shards.sequence(name, "val").tokens,
            _bytes_per_token(sequence, token_bytes),
        ]
        for name, sequence in train.items()
    ]
    colours = charts.source_colours({name: sequence.tokens for name, sequence in train.items()})
    lengths = {name: _token_lengths(train[name]) for name in colours}
    hashes = [[name, sequence.identity] for name, sequence in train.items()]
    headers = ["source", "documents", "tokens", "held-out tokens", "bytes per token"]
    figures = [table(Table(headers, rows, "Sizes"))]
    if any(map(len, lengths.values())):
        figures.append(charts.lengths_chart(lengths, colours, "tokens", _SAMPLED))
    figures += map(table, rows_tables(shards.counts))
    figures.append(table(Table(["source", "of its training tokens"], hashes, "Hashes")))
    summary = shards.manifest.summary()
    head = {
        "sources": len(train),
        "tokens": format_count(summary["tokens"]),
        "format": summary["format"],
        "vocabulary": summary["vocab_size"],
        "tokenizer": summary["tokenizer"] or "none",
    }
    return [facts(head), section("Contents", *figures)]

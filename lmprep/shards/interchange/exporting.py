"""`lmprep export` for shards: the same tokens, in the files that other trainers read."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import ClassVar, Literal, TypedDict

import numpy as np

from lmprep.errors import LmprepError, suggest
from lmprep.progress import progress, warn
from lmprep.shards.formats.megatron import index_blocks
from lmprep.shards.formats.pt import (
    DEFAULT_SEQ_LEN,
    MAX_PT_TOKENS,
    pt_claims,
    rows_path,
    tokens_in_rows,
    write_ending,
    write_rows,
)
from lmprep.shards.interchange.in_place_formats import LLMC_HEADER_BYTES, LLMC_VARIANTS
from lmprep.shards.interchange.nanogpt_meta import nanogpt_meta
from lmprep.shards.manifest import (
    RESTORE_SHARDS,
    SPLITS,
    TOKENIZER_FOLDER,
    TokenFile,
    file_name,
    tokenizer_files,
)
from lmprep.shards.reader import Shards, TokenSequence
from lmprep.shards.verify import file_faults
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import FileRecord, Manifest, write_blocks
from lmprep.storage.output_folder import open_output
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.info import TokenizerInfo, id_dtype
from lmprep.tokenize.loading import for_publishing

LLMC_SHARD_TOKENS = 10**8


class TokensExport(TypedDict):
    """What `export_shards` returns."""

    format: str
    tokens: int
    files: dict[str, int]  # the bytes of each


class TokensManifest(Manifest):
    KIND: ClassVar[str] = "tokens"
    MADE_BY: ClassVar[str] = "lmprep export"

    format: str
    vocab_size: int
    tokenizer: TokenizerInfo | None
    eod_id: int | None  # an id that ends each document and occurs nowhere else, if one is known
    identities: dict[str, dict[str, str]]  # of what was exported, by source and split
    files: list[FileRecord]

    def stored_files(self) -> list[FileRecord]:
        return [*self.files, *tokenizer_files(self.tokenizer)]


@dataclass(frozen=True)
class PlannedFiles:
    """Files to write, known by name before any is written."""

    paths: list[str]
    tokens: int
    write: Callable[[Path], list[FileRecord]]


def _file(path: str, blocks: Iterator[bytes | memoryview], tokens: int = 0) -> PlannedFiles:
    return PlannedFiles([path], tokens, lambda folder: [write_blocks(folder, path, blocks)])


def _ids(
    sequence: TokenSequence, start: int = 0, stop: int | None = None
) -> Iterator[bytes | memoryview]:
    """Ids are never negative, so the bytes of int32 ones are also those of uint32."""
    return (ids.data for ids in sequence.chunks(start, stop))


def _unsigned(shards: Shards) -> str:
    return "uint16" if id_dtype(shards.vocab_size) == "uint16" else "uint32"


def _joined(split: str, sequences: list[TokenSequence]) -> PlannedFiles:
    tokens = sum(sequence.tokens for sequence in sequences)
    return _file(f"{split}.bin", chain.from_iterable(map(_ids, sequences)), tokens)


def _memmap(shards: Shards, split: str, sequences: list[TokenSequence]) -> Iterator[PlannedFiles]:
    spans = list(pairwise(accumulate((sequence.tokens for sequence in sequences), initial=0)))
    carried = tokenizer_files(shards.tokenizer_info)
    meta = {
        "total_tokens": spans[-1][1],
        "dtype": _unsigned(shards),
        "vocab_size": shards.vocab_size,
        "active_vocab_size": shards.vocab_size,
        "tokenizer_model": carried[0].path if carried else None,
        "source_stats": {sequence.source: sequence.tokens for sequence in sequences},
        "source_spans": {s.source: [span] for s, span in zip(sequences, spans, strict=True)},
    }
    yield _joined(split, sequences)
    yield _file(f"{split}.meta.json", iter([json.dumps(meta, indent=1).encode()]))


def _nanogpt(shards: Shards, split: str, sequences: list[TokenSequence]) -> Iterator[PlannedFiles]:
    if _unsigned(shards) != "uint16":
        raise LmprepError(
            f"nanogpt files hold 16-bit ids (uint16), and {shards.folder} has a vocabulary of "
            f"{shards.vocab_size}; choose --format memmap, megatron, llmc or pt"
        )
    if not any(stored.split == "val" and stored.tokens for stored in shards.manifest.sequences):
        raise LmprepError(
            f"nanoGPT needs a val.bin, and {shards.folder} holds nothing out; ingest with --val or "
            "a larger --val-fraction, or get the same train.bin alone with --format memmap"
        )
    yield _joined(split, sequences)
    if split == "train":
        tokenizer = shards.tokenizer() if shards.tokenizer_info else None
        yield _file("meta.pkl", iter([nanogpt_meta(shards.vocab_size, tokenizer)]))


def _llmc(shards: Shards, split: str, sequences: list[TokenSequence]) -> Iterator[PlannedFiles]:
    if _unsigned(shards) != "uint16" and split == "train":
        warn("the ids need llm.c's 32-bit variant, which its C loader and modded-nanogpt refuse")
    for sequence in sequences:
        # Equal sizes, since llm.c refuses a last shard that is shorter than a batch.
        count = -(-sequence.tokens // LLMC_SHARD_TOKENS)
        cuts = pairwise(sequence.tokens * number // count for number in range(count + 1))
        for number, (start, stop) in enumerate(cuts, start=split == "train"):
            header = np.zeros(LLMC_HEADER_BYTES // 4, "<i4")
            header[:3] = *LLMC_VARIANTS[_unsigned(shards)], stop - start
            path = f"{file_name(sequence.source)}_{split}_{number:06}.bin"
            yield _file(path, chain([header.data], _ids(sequence, start, stop)), stop - start)


def _megatron(shards: Shards, split: str, sequences: list[TokenSequence]) -> Iterator[PlannedFiles]:
    def index(sequence: TokenSequence) -> Iterator[bytes | memoryview]:
        yield from index_blocks(np.diff(sequence.document_bounds()), sequence.dtype.name)

    for sequence in sequences:
        sequence.require_documents()
        prefix = f"{file_name(sequence.source)}_{split}"
        yield _file(f"{prefix}.bin", _ids(sequence), sequence.tokens)
        yield _file(f"{prefix}.idx", index(sequence))


def _pt_folder(sequence: TokenSequence, stride: int) -> PlannedFiles:
    name = sequence.source, sequence.split
    in_rows = tokens_in_rows(sequence.tokens, stride)
    step = max(1, MAX_PT_TOKENS // stride) * stride
    starts = {rows_path(*name, n): start for n, start in enumerate(range(0, in_rows, step))}

    def write(folder: Path) -> list[FileRecord]:
        files: list[TokenFile] = []
        for path, start in starts.items():
            ids = sequence.read(start, min(start + step, in_rows) + 1)
            files.append(write_rows(folder, path, ids, stride))
        tail = sequence.read(in_rows, sequence.tokens)
        return [*files, *write_ending(folder, *name, files, tail, stride)]

    return PlannedFiles(pt_claims(*name), sequence.tokens, write)


def _pt(
    shards: Shards, split: str, sequences: list[TokenSequence], seq_len: int | None = None
) -> Iterator[PlannedFiles]:
    stride = seq_len or shards.manifest.settings.get("seq_len") or DEFAULT_SEQ_LEN
    for sequence in sequences:
        if sequence.tokens <= stride:
            warn(
                f"the {split} split of {sequence.source!r} fills no row of {stride + 1} tokens, "
                "so it gets no .pt file; lower --seq-len"
            )
        yield _pt_folder(sequence, stride)


FORMATS: dict[str, Callable[[Shards, str, list[TokenSequence]], Iterator[PlannedFiles]]] = {
    "memmap": _memmap,
    "pt": _pt,
    "nanogpt": _nanogpt,
    "llmc": _llmc,
    "megatron": _megatron,
}


def _document_end(shards: Shards, tokenizer: Tokenizer | None) -> int | None:
    """Most formats have no index, but `import` can find the documents again by this id."""
    if tokenizer is None or shards.manifest.format == "imported":
        return None
    eod_id = tokenizer.info.eod_id
    also_starts = shards.manifest.settings["bos"] and tokenizer.info.bos_id == eod_id
    return None if also_starts or tokenizer.token_bytes()[eod_id] else eod_id


def export_shards(
    shards: StrPath,
    out: StrPath,
    *,
    format: Literal["memmap", "pt", "nanogpt", "llmc", "megatron"],
    seq_len: int | None = None,
    replace: bool = False,
) -> TokensExport:
    """Write the tokens of a shards folder to `out` in another tool's format; return the files.

    `seq_len` is for "pt", whose rows hold `seq_len` + 1 tokens. An export with other contents is
    overwritten only with `replace`.
    """
    if format not in FORMATS:
        raise LmprepError(f"unknown format {format!r} for shards; {suggest(format, FORMATS)}")
    if seq_len is not None and (format != "pt" or seq_len < 1):
        raise LmprepError("--seq-len is only for --format pt, and must be at least 1")
    opened = Shards(shards)
    if chats := opened.chat_sources:
        raise LmprepError(
            f"{chats[0]!r} in {shards} holds conversations, and {format} files would lose their "
            "masks, so that prompts would be trained on too. Read the shards with "
            "`lmprep.open_stream`, or put the plain sources in a corpus of their own"
        )
    plan = partial(_pt, seq_len=seq_len) if format == "pt" else FORMATS[format]
    sequences = [opened.sequence(s.source, s.split) for s in opened.manifest.sequences]
    to_write: list[PlannedFiles] = []
    for split in SPLITS:
        if of_split := [sequence for sequence in sequences if sequence.split == split]:
            to_write += plan(opened, split, of_split)
    # Unchecked, damaged tokens would get a valid hash in the export.
    if faults := file_faults(opened.folder, opened.manifest):
        raise LmprepError(f"{faults[0]}; {RESTORE_SHARDS}")

    identities: dict[str, dict[str, str]] = {source: {} for source in opened.sources}
    for sequence in sequences:
        identities[sequence.source][sequence.split] = sequence.identity
    files = []
    with (
        open_output(Path(out), "export", TokensManifest) as output,
        output.draft() as draft,
        progress("export", sum(planned.tokens for planned in to_write), "tokens") as advance,
    ):
        if any(output.owns(opened.folder / file.path) for file in opened.manifest.files):
            raise LmprepError(f"{shards} reads its tokens from {out}; choose another output folder")
        tokenizer = for_publishing(opened.tokenizer()) if opened.tokenizer_info else None
        earlier = None if replace else output.previous
        if earlier and (earlier.format, earlier.identities) != (format, identities):
            what = "other tokens" if earlier.format == format else f"the format {earlier.format}"
            output.refuse_to_replace([f"an export of {what}"])
        output.check_free({path for planned in to_write for path in planned.paths})
        if tokenizer:
            tokenizer.save(draft / TOKENIZER_FOLDER)
        for planned in to_write:
            written = planned.write(draft)
            files += [
                FileRecord(path=file.path, size=file.size, hash=file.hash) for file in written
            ]
            advance(planned.tokens)
        manifest = TokensManifest(
            format=format,
            vocab_size=opened.vocab_size,
            tokenizer=tokenizer.info if tokenizer else None,
            eod_id=_document_end(opened, tokenizer),
            identities=identities,
            files=files,
        )
        if not replace:
            output.refuse_to_replace(output.outdated_by(manifest))
        output.move_in(draft, manifest)
    return {
        "format": format,
        "tokens": sum(planned.tokens for planned in to_write),
        "files": {file.path: file.size for file in files},
    }

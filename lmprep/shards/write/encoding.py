"""The tasks of `shard`: each encodes a few corpus parts into shards, unless it already has."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.corpus import Part, read_part
from lmprep.prep.texts import text_buffers
from lmprep.shards.formats.origins import Origins
from lmprep.shards.manifest import TOKENIZER_FOLDER, SplitName, file_name
from lmprep.shards.write.bin_shards import BinShard, EncodedDocuments, write_shards
from lmprep.shards.write.chat import rendered
from lmprep.storage.files import hash_json, write_receipt
from lmprep.storage.records import Record
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.chat.encoder import ChatEncoder
from lmprep.tokenize.info import TokenizerInfo, id_dtype
from lmprep.tokenize.loading import open_saved
from lmprep.units import format_bytes
from lmprep.workers import Runner

RESTORE_CORPUS = "restore it, or run `lmprep ingest` again"

# A large corpus puts several parts in a task, so that its files and its manifest stay few.
_GROUP_FROM_BYTES = 16 * 10**9
_TASKS_WANTED = 256
_MAX_TASK_BYTES = 4 * 10**9


def task_bytes(corpus_bytes: int) -> int:
    """The text that a task may hold. It must not depend on the workers, as it shapes the files."""
    if corpus_bytes < _GROUP_FROM_BYTES:
        return 0
    return min(corpus_bytes // _TASKS_WANTED, _MAX_TASK_BYTES)


def _stems(parts: list[Part]) -> Iterator[str]:
    """The parts' own numbers, so that a shard keeps its name when an earlier input goes.

    After that, a corpus may use a number again. Stems always rise: they are unique, and sorted
    names give the stored order.
    """
    last = (-1, 0)
    for part in parts:
        group, number = map(int, Path(part.file.path).name.split("-")[:2])
        last = (group, number) if (group, number) > last else (last[0] + 1, number)
        yield f"{file_name(part.source)}/{part.split}-{last[0]:05}-{last[1]:03}"


def group_parts(
    parts: list[Part], settings_key: str, limit: int, finished: Mapping[str, str | None]
) -> Iterator[tuple[str, str, list[Part]]]:
    """Cut one split's parts into tasks, each with its key and stem.

    `finished` gives the key of each earlier task by its stem; an unchanged one stays as it is.
    """
    stems = list(_stems(parts))

    def groups(first: int, most_bytes: int) -> Iterator[tuple[int, str]]:
        """The end and the key of each group that starts at `first` and is not too large."""
        size, key = 0, hash_json([settings_key, stems[first]])
        for number in range(first, len(parts)):
            size += parts[number].text_bytes
            if number > first and size > most_bytes:
                return
            key = hash_json([key, parts[number].file.hash])
            yield number + 1, key

    kept = {
        first: (end, key)
        for first, stem in enumerate(stems)
        if stem in finished
        for end, key in groups(first, 2 * limit)  # twice, in case the corpus has shrunk since
        if key == finished[stem]
    }
    first = 0
    while first < len(parts):
        choices = [kept[first]] if first in kept else list(groups(first, limit))
        end, key = next((choice for choice in choices if choice[0] in kept), choices[-1])
        yield key, stems[first], parts[first:end]
        first = end


@dataclass(frozen=True)
class Job:
    """What all tasks of one command share."""

    corpus: Path
    out: Path
    work: Path
    tokenizer: TokenizerInfo
    bos: bool
    shard_tokens: int
    chat_sources: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Task:
    job: Job
    key: str
    stem: str
    parts: list[Part]
    earlier: list[BinShard]  # what the last finished manifest says that this task made

    @property
    def text_bytes(self) -> int:
        return sum(part.text_bytes for part in self.parts)


Tasks = dict[SplitName, list[Task]]


class _Receipt(Record):
    shards: list[BinShard]


def _finished_shards(task: Task, receipt: Path) -> list[BinShard]:
    """What an earlier run made of this task, if all of it is still intact."""
    shards = task.earlier
    with suppress(FileNotFoundError, ValueError):
        shards = _Receipt.from_json(receipt.read_bytes()).shards
    files = (file for s in shards for file in (s.file, *s.segment.sidecars()))
    return [] if any(file.fault(task.job.out) for file in files) else shards


@lru_cache(maxsize=1)
def _worker_tokenizer(folder: Path, info_json: str) -> Tokenizer:
    """Kept between a worker's tasks, along with what its encoder has cached."""
    return open_saved(folder, TokenizerInfo.from_json(info_json))


def _out_of_memory(batch: pa.RecordBatch) -> LmprepError:
    sizes = np.diff(text_buffers(batch.column("text"))[1])
    longest = int(sizes.argmax())
    return LmprepError(
        f"out of memory while encoding row {batch['row'][longest]} of {batch['file'][longest]}, "
        f"a document of {format_bytes(sizes[longest])}; use fewer --workers, raise the limit "
        "(see `ulimit -v`), or ingest it as several documents (see --text-mode). "
        "Finished work is kept"
    )


def _encode(encoder: Tokenizer | ChatEncoder, bos: bool, batch: pa.RecordBatch) -> EncodedDocuments:
    trained = None
    try:
        if isinstance(encoder, ChatEncoder):  # its template decides on a BOS
            ids, lengths, trained = encoder.encode(rendered(encoder.template, batch))
        else:
            ids, lengths = encoder.encode_documents(batch.column("text"), bos=bos)
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise _out_of_memory(batch) from None
    files, rows = batch.column("file").dictionary_encode(), batch.column("row").to_numpy()
    origins = Origins(files.dictionary.to_pylist(), files.indices.to_numpy(), rows)
    return EncodedDocuments(ids, lengths, origins, trained)


def encode_task(
    task: Task, tokenizer: Tokenizer, encoders: Runner | None = None
) -> Iterator[EncodedDocuments]:
    is_chat = task.parts[0].source in task.job.chat_sources
    encode = partial(_encode, ChatEncoder(tokenizer) if is_chat else tokenizer, task.job.bos)
    for part in task.parts:
        part.file.check(task.job.corpus, RESTORE_CORPUS)
        batches = read_part(task.job.corpus, part)
        yield from encoders.map(encode, batches) if encoders else map(encode, batches)


def run_task(
    task: Task, tokenizer: Tokenizer | None = None, encoders: Runner | None = None
) -> list[BinShard]:
    """A remote worker loads the tokenizer from the output folder, and encodes by itself."""
    job, receipt = task.job, task.job.work / f"{task.key}.json"
    if shards := _finished_shards(task, receipt):
        return shards
    tokenizer = tokenizer or _worker_tokenizer(job.out / TOKENIZER_FOLDER, job.tokenizer.to_json())
    documents = encode_task(task, tokenizer, encoders)
    dtype = id_dtype(job.tokenizer.vocab_size)
    shards = write_shards(job.out, task.stem, documents, dtype, job.shard_tokens, task.key)
    write_receipt(receipt, _Receipt(shards=shards).to_json())
    return shards

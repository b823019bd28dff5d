"""What `benchmarks.shard` times: each library's fastest loop from Parquet files to a file of ids.

This file is run by path, also by an interpreter that has other versions of the libraries:

    shard_contenders.py NAME TOKENIZER FOLDER OUT [TINY_FOLDER]

With TINY_FOLDER it prints the seconds for FOLDER less those for that one: start-up taken off.
The peers write `ids.ds`, and in `ids.ds.index` where each document ends, as datatrove does.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
EOD = 0  # any id costs the same, and separators are not compared

Encoded = tuple[np.ndarray, np.ndarray]  # flat ids, separators included, and lengths


def parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob("*.parquet"))


def id_type(vocab_size: int) -> type:
    return np.uint16 if vocab_size <= 1 << 16 else np.uint32


def write(batches: Iterable[Encoded], out: Path) -> None:
    out.mkdir(parents=True)
    lengths = []
    with (out / "ids.ds").open("wb") as file:
        for ids, batch_lengths in batches:
            file.write(ids)
            lengths.append(batch_lengths)
    np.cumsum(np.concatenate(lengths), dtype=np.int64).tofile(out / "ids.ds.index")


def run_loop(
    encode: Callable[[list[str]], list[np.ndarray]], dtype: type, folder: Path, out: Path
) -> None:
    """A row group to a thread, so that reading and converting overlap with encoding."""
    import pyarrow.parquet as pq

    def work(task: tuple[Path, int]) -> Encoded:
        table = pq.ParquetFile(task[0]).read_row_group(task[1], ["text"], use_threads=False)
        documents = encode(table["text"].to_pylist())
        pieces = [np.array([EOD], dtype)] * (2 * len(documents))
        pieces[::2] = documents
        ids = np.concatenate(pieces, dtype=dtype, casting="unsafe")
        return ids, np.fromiter(map(len, documents), np.int64) + 1

    files = parquet_files(folder)
    tasks = [(path, n) for path in files for n in range(pq.read_metadata(path).num_row_groups)]
    with ThreadPoolExecutor(CORES) as pool:
        write(pool.map(work, tasks), out)


def sentencepiece(model: str, folder: Path, out: Path) -> None:
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor(model, num_threads=1)
    run_loop(processor.encode_as_numpy, id_type(len(processor)), folder, out)


def tokenizers(path: str, folder: Path, out: Path) -> None:
    from tokenizers import Tokenizer, set_max_threads

    set_max_threads(1)  # for each call; `run_loop` has the threads
    compiled = Tokenizer.from_file(path).compile()

    def encode(texts: list[str]) -> list[np.ndarray]:
        found = compiled.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in found]

    run_loop(encode, id_type(compiled.get_vocab_size()), folder, out)


@cache  # when start-up is taken off, the noise of loading would drown a small source
def load_gigatoken(model: str) -> object:
    from gigatoken import Tokenizer

    return Tokenizer(model) if model.endswith(".json") else Tokenizer.from_sentencepiece(model)


def gigatoken(model: str, folder: Path, out: Path) -> None:
    import awkward as ak
    from gigatoken import ParquetFileSource

    tokenizer = load_gigatoken(model)
    found = tokenizer.encode_files(ParquetFileSource(parquet_files(folder)))
    lengths = ak.to_numpy(ak.num(found))
    ids = ak.to_numpy(ak.flatten(found)).astype(id_type(tokenizer.vocab_size), copy=False)
    write([(np.insert(ids, np.cumsum(lengths), EOD), lengths + 1)], out)


def datatrove(path: str, folder: Path, out: Path) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    reader = ParquetReader(str(folder), glob_pattern="**/*.parquet", read_metadata=False)
    writer = DocumentTokenizer(str(out), path, eos_token="<|endoftext|>", shuffle_documents=False)
    LocalPipelineExecutor([reader, writer], tasks=CORES, logging_dir=str(out / "logs")).run()


def lmprep(tokenizer: str, folder: Path, out: Path) -> None:
    from lmprep.shards.write.shard import shard

    shard(folder, out, tokenizer=tokenizer)


CONTENDERS = {
    run.__name__: run for run in (sentencepiece, tokenizers, gigatoken, datatrove, lmprep)
}


def main(name: str, tokenizer: str, folder: str, out: str, tiny: str | None = None) -> None:
    def seconds(inputs: str) -> float:
        shutil.rmtree(out, ignore_errors=True)
        started = time.perf_counter()
        CONTENDERS[name](tokenizer, Path(inputs), Path(out))
        return time.perf_counter() - started

    start_up = min(seconds(tiny) for _ in range(3)) if tiny else 0
    print(seconds(folder) - start_up)


if __name__ == "__main__":
    main(*sys.argv[1:])

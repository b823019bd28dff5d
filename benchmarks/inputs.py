"""Inputs of other sizes and shapes, made from the corpus once and kept in the work folder."""

import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lmprep.prep.corpus import CorpusManifest
from lmprep.prep.documents import iter_documents

ALPHABETS = (range(ord("a"), ord("z") + 1), range(ord("A"), ord("Z") + 1), range(0x4E00, 0xA000))
TINY_TEXTS = ["Only start-up is timed on this text.", "It has two short documents."]


def texts_of(corpus: Path) -> Iterator[str]:
    return (document["text"] for document in iter_documents(corpus))


def text_bytes(corpus: Path) -> int:
    return sum(part.text_bytes for part in CorpusManifest.read(corpus).parts)


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def made(path: Path, make: Callable[[Path], None]) -> Path:
    """An input that is made once, and kept only if it is whole."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        make(aside := path.with_name(f"unfinished-{path.name}"))
        aside.rename(path)
    return path


def tiny_parquet(work: Path) -> Path:
    """Next to no text, in two files so that workers start too: its time is the start-up."""

    def write(folder: Path) -> None:
        emptied(folder)
        for number, text in enumerate(TINY_TEXTS):
            pq.write_table(pa.table({"text": [text]}), folder / f"{number}.parquet")

    return made(work / "tiny", write)


def tiny_json_lines(work: Path) -> Path:
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TINY_TEXTS)
    return made(work / "tiny.jsonl", lambda path: path.write_text(lines))


def copied(work: Path, data: Path, copies: int) -> Path:
    """Each Parquet file so many times, in its source's folder."""

    def write(folder: Path) -> None:
        for path, copy in itertools.product(data.rglob("*.parquet"), range(copies)):
            target = folder / path.relative_to(data).with_name(f"{copy:02}-{path.name}")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)

    return data if copies == 1 else made(work / f"{data.name}-x{copies}", write)


def respelled(work: Path, corpus: Path, copies: int) -> Path:
    """Copies that do not duplicate each other: copy n has its letters moved n places on.

    Each has the corpus's own lengths and its own duplicates. After 26 the Latin letters repeat.
    """

    def write(folder: Path) -> None:
        parts = CorpusManifest.read(corpus).parts
        for copy, (number, part) in itertools.product(range(copies), enumerate(parts)):
            moved = {code: code for code in range(128)} | {
                code: alphabet[(place + copy) % len(alphabet)]
                for alphabet in ALPHABETS
                for place, code in enumerate(alphabet)
            }
            texts = pq.read_table(corpus / part.file.path, columns=["text"])["text"].to_pylist()
            target = folder / part.source / f"{copy:02}-{number:05}.parquet"
            target.parent.mkdir(parents=True, exist_ok=True)
            table = pa.table({"text": [text.translate(moved) for text in texts]})
            pq.write_table(table, target, row_group_size=512)

    return made(work / f"respelled-x{copies}", write)


def json_lines(work: Path, corpus: Path, copies: int) -> Path:
    """One file that holds the corpus so many times."""

    def write(path: Path) -> None:
        records = ({"id": number, "text": text} for number, text in enumerate(texts_of(corpus)))
        lines = [json.dumps(record).encode() + b"\n" for record in records]
        with path.open("wb") as file:
            for _ in range(copies):
                file.writelines(lines)

    return made(work / f"corpus-x{copies}.jsonl", write)


def small_files(work: Path, corpus: Path, count: int) -> Path:
    def write(folder: Path) -> None:
        texts = (text[:2000] for text in texts_of(corpus))
        for number, text in zip(range(count), itertools.cycle(texts)):
            path = folder / f"{number // 1000:02}/{number:05}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")

    return made(work / f"small-files-{count}", write)

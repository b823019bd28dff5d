"""Build the benchmark corpus: 286 MB of real text in six sources, from Debian 12 packages.

Needs `apt-get` (after `apt-get update`) and `dpkg`. The texts keep their authors' licences:
measure on them, and do not commit them.
"""

import argparse
import gzip
import html
import re
import subprocess
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

Document = str | dict[str, str]

CODE_BYTES = 180_000_000
TEXT_BYTES_PER_FILE = 24 * 2**20


def texts(share: Path, *patterns: str) -> Iterator[str]:
    for pattern in patterns:
        for path in sorted(share.glob(pattern)):
            if path.is_file() and not path.is_symlink():
                with (gzip.open if path.suffix in {".gz", ".dz"} else open)(path, "rb") as file:
                    yield file.read().decode(errors="ignore")


def manuals(share: Path) -> Iterator[Document]:
    python, linux = "doc/python3.11/html/_sources", "doc/linux-doc-6.1/Documentation"
    return texts(share, f"{python}/**/*.txt", f"{linux}/**/*.rst.gz")


def dictionary(share: Path) -> Iterator[Document]:
    """Eight entries to a document."""
    for book in texts(share, "dictd/gcide.dict.dz"):
        entries = re.split(r"\n\n(?=\S)", book)
        yield from ("\n\n".join(entries[i : i + 8]) for i in range(0, len(entries), 8))


def maths(share: Path) -> Iterator[Document]:
    """One Info node to a document: Maxima's manual, and Python's, which is six times its size."""
    return (node for manual in texts(share, "info/*.info*") for node in manual.split("\x1f"))


def chinese(share: Path) -> Iterator[Document]:
    collections = [f"games/fortunes/{name}" for name in ("chinese", "tang300", "song100")]
    for coloured in texts(share, *collections):
        yield from re.sub(r"\x1b\[[\d;]*m", "", coloured).split("\n%\n")
    yield from texts(share, "man/zh_CN/**/*.gz")


def translation(share: Path) -> Iterator[Document]:
    """Paragraph pairs, from the pages of the Debian handbook whose translations line up."""
    handbook = share / "doc/debian-handbook/html"

    def paragraphs(language: str, page: str) -> list[str]:
        markup = (handbook / language / page).read_text("utf-8", errors="ignore")
        blocks = re.findall(r'(?s)<div class="para">(.*?)</div>', markup)
        return [html.unescape(re.sub(r"<[^>]+>", "", block)).strip() for block in blocks]

    for page in sorted(path.name for path in handbook.glob("en-US/*.html")):
        sides = paragraphs("en-US", page), paragraphs("zh-CN", page)
        if len(sides[0]) == len(sides[1]):
            for en, zh in zip(*sides, strict=True):
                if en and zh and en != zh:
                    yield {"en": en, "zh": zh}


def code(share: Path) -> Iterator[Document]:
    taken = 0
    with tarfile.open(share.parent / "src/linux-source-6.1.tar.xz", "r|xz") as archive:
        for entry in archive:
            if taken >= CODE_BYTES:
                break
            if entry.isfile() and entry.name.endswith(".c"):
                taken += entry.size
                yield archive.extractfile(entry).read().decode(errors="ignore")


SOURCES: dict[Callable[[Path], Iterator[Document]], list[str]] = {
    manuals: ["python3.11-doc", "linux-doc-6.1"],
    dictionary: ["dict-gcide"],
    maths: ["maxima-doc", "python3.11-doc"],
    chinese: ["fortunes-zh", "manpages-zh"],
    translation: ["debian-handbook"],
    code: ["linux-source-6.1"],
}


def save(documents: Iterator[Document], folder: Path) -> None:
    files: dict[int, list[Document]] = defaultdict(list)
    total = 0
    for document in documents:
        text = document if isinstance(document, str) else "".join(document.values())
        if text.strip():
            total += len(text.encode())
            files[total // TEXT_BYTES_PER_FILE].append(document)
    folder.mkdir(parents=True, exist_ok=True)
    for number, rows in files.items():
        table = pa.table({"text" if isinstance(rows[0], str) else "translation": rows})
        pq.write_table(table, folder / f"part-{number:03}.parquet", row_group_size=512)
    print(f"{folder}: {sum(map(len, files.values())):,} documents, {total / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="gets a Parquet folder per source")
    out = parser.parse_args().out
    for source, packages in SOURCES.items():
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run(["apt-get", "-qq", "download", *packages], cwd=scratch, check=True)
            for package in Path(scratch).glob("*.deb"):
                subprocess.run(["dpkg", "--extract", package, scratch], check=True)
            save(source(Path(scratch, "usr/share")), out / source.__name__)


if __name__ == "__main__":
    main()

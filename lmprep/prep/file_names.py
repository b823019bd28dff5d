"""What a file's name says: its format, whether it is a stray, and which split it belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lmprep.prep.corpus import Format
from lmprep.storage.streams import COMPRESSIONS

COLUMNAR = ("parquet", "arrow")
_RECORD_FORMATS: dict[str, Format] = {
    "parquet": "parquet",
    "parq": "parquet",
    "pq": "parquet",
    "arrow": "arrow",
    "arrows": "arrow",
    "feather": "arrow",
    "ipc": "arrow",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "jsonlines": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "tab": "tsv",
    "wet": "wet",
    "warc": "wet",
}
_MARKUP = ("md", "markdown", "rst")
PROSE = ("txt", "text", "raw", "tokens", *_MARKUP)
_BINARY = re.compile(
    "zip|tar|tgz|7z|rar|lz4|br|jar|whl|pdf|epub|docx?|xlsx?|pptx?|od[tsp]|rtf|png|jpe?g|gif|webp|"
    "bmp|ico|tiff?|mp[34]|wav|flac|ogg|mov|avi|ttf|otf|woff2?|py[cod]|so|dll|dylib|exe|[ao]|class|"
    "bin|idx|pt|pth|ckpt|safetensors|onnx|np[yz]|pkl|pickle|h5|db|sqlite3?|orc|avro|crc|model"
)
_LEFTOVER = re.compile(
    r"\..*|~\$.*|.*~|__macosx|__pycache__|_success|_temporary|_delta_log|_(common_)?metadata|"
    r"_(started|committed)_\d+|thumbs\.db|desktop\.ini|.*\.(tmp|bak|incomplete|crdownload)"
)
_READ_ME = re.compile(r"(read_?me|licen[sc]e|copying)([-_].*)?")
_ABOUT = re.compile(
    rf"{_READ_ME.pattern}|notice|changelog|citation|authors|requirements|urls|"
    r"checksums?|(md5|sha\d+)sums?|dataset_?(card|dict|infos?)|state|_?metadata|manifest|schema|"
    r"stats|package(-lock)?|([tj]s)?config"
)
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(train(?:ing)?)|val|valid|validation|dev|test|eval)(?![a-z])"
)


class FileName(NamedTuple):
    stem: str
    extension: str  # in lower case, without the compression's
    compression: str | None

    @classmethod
    def of(cls, path: str) -> "FileName":
        name = path.rpartition("/")[2]
        stem, dot, extension = name.rpartition(".")
        if compression := COMPRESSIONS.get(extension.lower()) if dot else None:
            name = stem
            stem, dot, extension = name.rpartition(".")
        return cls(stem, extension.lower(), compression) if dot else cls(name, "", compression)

    @property
    def format(self) -> Format | None:
        """None for a kind of file that holds no text that we can read."""
        if _BINARY.fullmatch(self.extension):
            return None
        return _RECORD_FORMATS.get(self.extension, "text")


def is_leftover(name: str) -> bool:
    """Hidden files and folders, and what editors, systems and Spark leave behind."""
    return bool(_LEFTOVER.fullmatch(name.lower()))


def describes_data(path: str) -> bool:
    """A read-me, a licence, `dataset_info.json` and the like."""
    name = FileName.of(path)
    return name.format not in COLUMNAR and bool(_ABOUT.fullmatch(name.stem.lower()))


def _is_source_tree(formats: Mapping[str, Format], sizes: Mapping[str, int]) -> bool:
    code = [p for p, f in formats.items() if f == "text" and FileName.of(p).extension not in PROSE]
    records = [path for path, format in formats.items() if format != "text"]
    if any(formats[path] in (*COLUMNAR, "jsonl") for path in records):
        outnumbered = len(code) >= 10 * len(records)
    else:
        outnumbered = len(code) > (len(records) or len(formats) - len(code))
    outweighed = sum(sizes[path] for path in code) > sum(sizes[path] for path in records)
    return outnumbered and (outweighed or len(code) >= 50 * len(records))


def choose_files(
    formats: Mapping[str, Format], sizes: Mapping[str, int], *, beside_data: bool
) -> dict[str, Format]:
    """The files of one source's folder that hold its documents, and how to read each.

    Beside data files, scripts and read-mes are strays. In a source tree they are the documents,
    JSON and CSV are text like the rest, and any data set is a fixture.
    """
    content = {path: format for path, format in formats.items() if not describes_data(path)}
    has_records = any(format != "text" for format in content.values())
    if (has_records or beside_data) and not (has_records and _is_source_tree(content, sizes)):
        return {
            p: f for p, f in content.items() if f != "text" or FileName.of(p).extension in PROSE
        }
    if not content:
        return dict(formats)
    if not _is_source_tree(content, sizes):
        markup = any(FileName.of(path).extension in _MARKUP for path in content)
        texts = (path for path, format in formats.items() if format == "text")
        return {
            p: "text"
            for p in texts
            if markup or not _READ_ME.fullmatch(FileName.of(p).stem.lower())
        }
    return {path: "text" for path, format in formats.items() if format not in (*COLUMNAR, "jsonl")}


def find_splits(formats: Mapping[str, Format]) -> tuple[list[str], list[str]]:
    """Files named like a train split, and files named like a held-out split beside one."""
    has_code = any(
        f == "text" and FileName.of(p).extension not in PROSE for p, f in formats.items()
    )
    by_place: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for path, format in formats.items():
        if format != "text" or not has_code:
            for place, trains in _split_words(path, strict=format == "text"):
                by_place[place][0 if trains else 1].append(path)
    both = [sides for sides in by_place.values() if all(sides)]
    train, held_out = ({path for sides in both for path in sides[side]} for side in (0, 1))
    return sorted(train - held_out), sorted(held_out)


def _split_words(path: str, *, strict: bool) -> Iterable[tuple[str, bool]]:
    """Where in `path` a split is named, and whether it is the train split.

    Text files have titles ("the-great-train-robbery.txt"), so with `strict` the two names must be
    alike in all but that word and their digits.
    """
    parent = ""
    for name in path.lower().split("/"):
        if word := _SPLIT_WORD.search(name):
            rest = re.sub(r"\d+", "", name[: word.start()] + name[word.end() :]) if strict else ""
            yield f"{parent}/{rest}", bool(word[1])
        parent += f"/{name}"

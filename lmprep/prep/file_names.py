"""What a file's name says: its format, whether it is a stray, and which split it belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from lmprep.prep.corpus import Format
from lmprep.storage.streams import COMPRESSIONS

COLUMNAR = ("parquet", "arrow")
ARCHIVES = ("tar", "zip")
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
    "tar": "tar",
    "tgz": "tar",
    "zip": "zip",
}
MARKUP = ("md", "markdown", "rst")
PROSE = ("txt", "text", "raw", "tokens", *MARKUP)
NO_TEXT = (  # pictures, sound, fonts, programs, weights and token ids
    "png|jpe?g|gif|webp|bmp|ico|tiff?|mp[34]|wav|flac|ogg|mov|avi|ttf|otf|woff2?|py[cod]|so|dll|"
    "dylib|exe|[ao]|class|jar|whl|bin|idx|pt|pth|ckpt|safetensors|onnx|np[yz]|model|crc"
)
_BINARY = re.compile(  # also what may hold text, but cannot be read
    f"{NO_TEXT}|7z|rar|lz4|br|pdf|epub|docx?|xlsx?|pptx?|od[tsp]|rtf|pkl|pickle|h5|db|sqlite3?|"
    "orc|avro|deflate|snappy|lzo|lzma|lz|sz|z|mds|tfrecords?|lance|duckdb|mobi|djvu"
)
_LEFTOVER = re.compile(
    r"\..*|~\$.*|.*~|__macosx|__pycache__|_success|_temporary|_(common_)?metadata|"
    r"_(started|committed)_\d+|thumbs\.db|desktop\.ini|.*\.(tmp|bak|incomplete|crdownload)|"
    r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow|.*[0-9a-f]{16}(_builder|\.incomplete_info)?\.lock"
)
_CODE = re.compile(
    "py[ix]?|ipynb|[bz]?a?sh|bat|ps1|[ch](pp|xx)?|cc|cuh?|rs|go|java|kt|scala|swift|rb|php|lua|r|jl|m|"
    "[mc]?[jt]sx?|vue|s?css|sql|ya?ml|toml|ini|cfg|conf|cmake|mk|gradle|slurm|sbatch|log"
)
SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(train(?:ing)?)|val|valid|validation|dev|(?:dev)?test|testing|eval|evaluation|"
    r"h[eo]ld[-_]?out)(?:set|data)?(?![a-z])"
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
    """Hidden files and folders, and what editors, systems, Spark and `datasets` leave behind."""
    return bool(_LEFTOVER.fullmatch(name.lower()))


def find_splits(formats: Mapping[str, Format]) -> tuple[list[str], list[str]]:
    """Files named like a train split, and files named like a held-out split beside one.

    Code is no split, nor is its documentation, nor the text in a folder of code.
    """
    extensions = {p: FileName.of(p).extension for p, format in formats.items() if format == "text"}
    code = {path for path, extension in extensions.items() if _CODE.fullmatch(extension)}
    of_code = {str(folder) for path in code for folder in PurePosixPath(path.lower()).parents}
    by_place: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for path, format in formats.items():
        if path not in code and not (code and extensions.get(path) in MARKUP):
            ordinary = of_code if format == "text" else set()
            for place, trains in _split_words(path, ordinary, strict=format == "text"):
                by_place[place][0 if trains else 1].append(path)
    both = [sides for sides in by_place.values() if all(sides)]
    train, held_out = ({path for sides in both for path in sides[side]} for side in (0, 1))
    return sorted(train - held_out), sorted(held_out)


def _split_words(path: str, ordinary: set[str], *, strict: bool) -> Iterable[tuple[str, bool]]:
    """Where in `path` a split is named, and whether it is the train split.

    Text files have titles ("the-great-train-robbery.txt"), so with `strict` the two names must be
    alike in all but that word, their digits and their extensions. `ordinary` folders do not count.
    """
    parent = ""
    for name in path.lower().split("/"):
        if (word := SPLIT_WORD.search(name)) and f"{parent}/{name}"[1:] not in ordinary:
            rest = name[: word.start()] + name[word.end() :].partition(".")[0] if strict else ""
            yield f"{parent}/{re.sub(r'[-_. 0-9]', '', rest)}", bool(word[1])
        parent += f"/{name}"

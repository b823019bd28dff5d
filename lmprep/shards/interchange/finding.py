"""Find the token files under a path, and give each its format, source and split."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from lmprep.errors import LmprepError
from lmprep.progress import warn
from lmprep.shards.formats.pt import INDEX_NAME
from lmprep.shards.interchange.in_place_formats import llmc_header, strided_index
from lmprep.storage.files import LOCK_NAME

_SIDECARS = {".idx": ".bin", ".meta.json": ".bin", ".ds.index": ".ds", ".ds.metadata": ".ds"}
_BY_SUFFIX = {".ds": "datatrove", ".pt": "pt", ".parquet": "parquet"}
_HEADERLESS = {"memmap", "nanogpt", "raw"}  # these may share a folder
_SPLIT_WORDS = {"train": "train", "test": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev", "eval"), "val"
)
_WILDCARD = re.compile(r"[*?[]")
_NAMED_SHARD = re.compile(r"(.+)_(train|val)(_\d+)?")  # llm.c's names, and those of our exports


@dataclass(frozen=True)
class Found:
    path: Path
    format: str
    source: str
    split: str
    name: str  # its path below the one given, for origins


def _format_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix == ".npy":  # OLMo's have no header, despite the name
        with path.open("rb") as file:
            return "npy" if file.read(6) == b"\x93NUMPY" else "raw"
    if suffix != ".bin":
        return _BY_SUFFIX.get(suffix)
    if path.with_suffix(".idx").is_file():
        return "megatron"
    if path.with_suffix(".meta.json").is_file():
        return "memmap"
    if llmc_header(path):
        return "llmc"
    has = {name for name in ("train.bin", "val.bin", "meta.pkl") if path.with_name(name).is_file()}
    return "nanogpt" if path.name in has and len(has) > 1 else "raw"


def _data_file(path: Path) -> Path:
    """The file that a sidecar, or a Megatron prefix, stands for."""
    for sidecar, data in _SIDECARS.items():
        if path.name.endswith(sidecar) and path.exists():
            path = path.with_name(path.name.removesuffix(sidecar) + data)
    if not path.exists() and Path(f"{path}.bin").is_file():
        return Path(f"{path}.bin")
    if not path.exists():
        raise LmprepError(f"{path} does not exist; name a token file, or a folder of them")
    return path


def _in_order(name: str) -> list[object]:
    """A key that puts `2` before `10`, and is otherwise that of the name."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]


def _raise(error: OSError) -> None:
    raise error


def _walk(root: Path, out: Path) -> list[tuple[Path, str]]:
    files, seen = [], {out}
    for parent, folders, names in os.walk(root, onerror=_raise, followlinks=True):
        here = Path(parent)
        folders[:] = sorted((name for name in folders if name[0] != "."), key=_in_order)
        if here.resolve() in seen or (here != root and LOCK_NAME in names):
            if here.resolve() != out:
                warn(f"passed over {here}: lmprep wrote it, or it links to a folder already read")
            folders.clear()
            continue
        seen.add(here.resolve())
        if strided_index(here):
            files.append((here / INDEX_NAME, "strided"))
            continue
        for name in sorted((name for name in names if name[0] != "."), key=_in_order):
            if name.endswith(tuple(_SIDECARS)):
                _data_file(here / name)  # so that a lost data file is not passed over in silence
            elif format := _format_of(here / name):
                files.append((here / name, format))
    return files


def _split_word(below: Path) -> str | None:
    """The split that a file's name states, or else the name of a folder above it."""
    if named := _NAMED_SHARD.fullmatch(below.stem):
        return named[2]
    words = re.split(r"[^a-z]+", below.name.lower()) + [p.lower() for p in below.parts[-2::-1]]
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def _source_name(path: Path, format: str, root: Path) -> str:
    if format in ("megatron", "llmc") and (named := _NAMED_SHARD.fullmatch(path.stem)):
        return unquote(named[1])
    below = path.relative_to(root).parts
    if len(below) > 2:
        return unquote(below[0])
    first = [path.stem] if path == root else list(below[:-1])
    names = [*first, *reversed((root.parent if path == root else root).parts[1:])]
    return unquote(next((name for name in names if name.lower() not in _SPLIT_WORDS), "tokens"))


def _glob(pattern: Path) -> tuple[Path, list[tuple[Path, str]]]:
    """The folder above the first wildcard, and the token files that match."""
    root = next(folder for folder in pattern.parents if not _WILDCARD.search(str(folder)))
    matches = sorted(map(str, root.glob(str(pattern.relative_to(root)))), key=_in_order)
    formats = ((file, _format_of(file)) for file in map(Path, matches) if file.is_file())
    files = [(_absolute(file), format) for file, format in formats if format]
    return _absolute(root), files


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (unlike `resolve`, links keep their names)


def find_files(path: Path, out: Path) -> list[Found]:
    """A file named directly is for training, whatever it is called."""
    if _WILDCARD.search(str(path)) and not path.exists():
        root, files = _glob(path)
    elif (root := _absolute(_data_file(path))).is_file():
        format = _format_of(root) or "raw"
        return [Found(root, format, _source_name(root, format, root), "train", root.name)]
    else:
        files = _walk(root, out.resolve())
    if not files:
        raise LmprepError(
            f"{path} holds no token files (.bin, .ds, .npy, .pt, .parquet); "
            "for text, use `lmprep ingest`"
        )
    examples = {"raw" if format in _HEADERLESS else format: file for file, format in files}
    if len(examples) > 1:
        raise LmprepError(
            f"{path} mixes formats ({', '.join(map(str, examples.values()))}); "
            "import one file or sub-folder at a time into the same output"
        )
    words = [_split_word(file.relative_to(root)) for file, _ in files]
    found = []
    for (file, format), word in zip(files, words, strict=True):
        if word == "test" and "train" in words:
            warn(f"passed over {file}, a test split; to use it, import it by its own path")
            continue
        split = "val" if word == "val" and set(words) != {"val"} else "train"
        source = _source_name(file, format, root)
        found.append(Found(file, format, source, split, str(file.relative_to(root))))
    return found

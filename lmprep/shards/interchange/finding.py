"""Find the token files under a path, and give each its format, source and split."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from lmprep.errors import LmprepError
from lmprep.progress import note
from lmprep.shards.formats.pt import INDEX_NAME
from lmprep.shards.interchange.companions import without_companions
from lmprep.shards.interchange.in_place_formats import (
    check_datatrove_total,
    llmc_header,
    strided_index,
)
from lmprep.shards.interchange.splits import NAMED_SHARD, NamedSplit, SplitFinder, is_split_word
from lmprep.storage.files import LOCK_NAME

_SIDECARS = {".idx": ".bin", ".meta.json": ".bin", ".ds.index": ".ds", ".ds.metadata": ".ds"}
_BY_SUFFIX = {".ds": "datatrove", ".pt": "pt", ".parquet": "parquet"}
_HEADERLESS = {"memmap", "nanogpt", "raw"}  # these may share a folder
_UNREADABLE = re.compile(
    r".*\.(npz|h5|hdf5|arrow|safetensors|(bin|npy|ds|pt)\.(gz|zst|xz|bz2|lz4))"
)
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Found:
    path: Path
    format: str
    source: str
    split: str
    name: str  # its path below the one given, for origins


def _format_by_header(path: Path) -> str | None:
    with path.open("rb") as file:
        return "npy" if file.read(6) == b"\x93NUMPY" else "llmc" if llmc_header(path) else None


def _format_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if _UNREADABLE.fullmatch(path.name.lower()):
        raise LmprepError(
            f"{path} may hold tokens, in a form that lmprep does not read; unpack it or save it "
            "as .npy or Parquet lists, or name the other files with a quoted glob"
        )
    if suffix not in (".bin", ".npy"):
        return _BY_SUFFIX.get(suffix)
    if format := _format_by_header(path):
        return format
    if suffix == ".npy":  # OLMo's have no header, despite the name
        return "raw"
    if path.with_suffix(".idx").is_file():
        return "megatron"
    if path.with_suffix(".meta.json").is_file():
        return "memmap"
    has = {name for name in ("train.bin", "val.bin", "meta.pkl") if path.with_name(name).is_file()}
    return "nanogpt" if path.name in has and len(has) > 1 else "raw"


def _data_file(path: Path) -> Path:
    """The file that a sidecar, or a Megatron prefix, stands for."""
    for sidecar, data in _SIDECARS.items():
        if path.name.endswith(sidecar) and path.exists():
            path = path.with_name(path.name.removesuffix(sidecar) + data)
    # Megatron keeps its caches in a folder that has the prefix's name.
    is_prefix = path.is_dir() and Path(f"{path}.idx").is_file()
    if (is_prefix or not path.exists()) and Path(f"{path}.bin").is_file():
        return Path(f"{path}.bin")
    if not path.exists():
        raise LmprepError(f"{path} does not exist; name a token file, or a folder of them")
    return path


def _in_order(name: str) -> list[object]:
    """A key that puts `2` before `10`, and is otherwise that of the name."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]


def _raise(error: OSError) -> None:
    raise error


def _merged_files(folder: Path, name: str, names: list[str]) -> list[Path]:
    """The files that `name` sums up, if it is the metadata of datatrove's merged output."""
    data = name.removesuffix(".metadata")
    if not name.endswith(".ds.metadata") or (folder / data).exists():
        return []
    return [folder / each for each in names if re.fullmatch(rf"\d+_{re.escape(data)}", each)]


def _walk(root: Path, out: Path) -> list[tuple[Path, str]]:
    files, seen = [], {out}
    for parent, folders, names in os.walk(root, onerror=_raise, followlinks=True):
        here = Path(parent)
        visible = (name for name in folders if name[0] != "." and name != "GPTDataset_indices")
        folders[:] = sorted(visible, key=_in_order)
        if here.resolve() in seen or (here != root and LOCK_NAME in names):
            if here.resolve() != out:
                note(f"Passed over {here}: lmprep wrote it, or it links to a folder already read")
            folders.clear()
            continue
        seen.add(here.resolve())
        if strided_index(here):
            files.append((here / INDEX_NAME, "strided"))
            continue
        for name in sorted((name for name in names if name[0] != "."), key=_in_order):
            if merged := _merged_files(here, name, names):
                check_datatrove_total(here / name, merged)
            elif name.endswith(tuple(_SIDECARS)):
                _data_file(here / name)  # so that a lost data file is not passed over in silence
            elif format := _format_of(here / name):
                files.append((here / name, format))
    return files


def _source_name(path: Path, format: str, root: Path) -> str:
    if format in ("megatron", "llmc") and (named := NAMED_SHARD.fullmatch(path.stem)):
        return unquote(named[1])
    below = path.relative_to(root).parts
    if len(below) > 2:
        return unquote(below[0])
    first = [path.stem] if path == root else list(below[:-1])
    names = [*first, *reversed((root.parent if path == root else root).parts[1:])]
    return unquote(next((name for name in names if not is_split_word(name)), "tokens"))


def _glob(pattern: Path) -> tuple[Path, list[tuple[Path, str]]]:
    """The folder above the first wildcard, and the token files that match."""
    root = next(folder for folder in pattern.parents if not _WILDCARD.search(str(folder)))
    matches = sorted(map(str, root.glob(str(pattern.relative_to(root)))), key=_in_order)
    formats = ((file, _format_of(file)) for file in map(Path, matches) if file.is_file())
    files = [(_absolute(file), format) for file, format in formats if format]
    return _absolute(root), files


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (unlike `resolve`, links keep their names)


def _list_files(path: Path, out: Path) -> tuple[Path, dict[Path, str]]:
    """What `path` names, and the format of each token file there. Links to one file count once."""
    if _WILDCARD.search(str(path)) and not path.exists():
        root, files = _glob(path)
    elif (root := _absolute(_data_file(path))).is_file():
        files = [(root, _format_of(root) or _format_by_header(root) or "raw")]
    else:
        files = _walk(root, out.resolve())
    first_names = {file.resolve(): file for file, _ in reversed(files)}
    return root, {file: format for file, format in files if first_names[file.resolve()] == file}


def find_files(
    path: Path, out: Path, split: str | None, *, ignore_masks: bool, ours: bool
) -> list[Found]:
    """`ours` is for an export of lmprep's, whose names are only those of sources."""
    root, formats = _list_files(path, out)
    files = list(formats) if ours else without_companions(list(formats), ignore_masks)
    if not files:
        raise LmprepError(
            f"{path} holds no token files (.bin, .ds, .npy, .pt, .parquet); "
            "for text, use `lmprep ingest`"
        )
    examples = {"raw" if formats[file] in _HEADERLESS else formats[file]: file for file in files}
    if len(examples) > 1:
        raise LmprepError(
            f"{path} mixes formats ({', '.join(map(str, examples.values()))}); "
            "import one file or sub-folder at a time into the same output"
        )
    finder = SplitFinder(root)
    splits = {file: NamedSplit(split, file) if split else finder.split_of(file) for file in files}
    if all(named.split == "test" for named in splits.values()):
        raise LmprepError(f"{path} is a test split; to use it, give --split val or --split train")
    found = []
    for file, (its_split, twin) in splits.items():
        if its_split == "test":
            note(f"Passed over {file}, a test split; to use it, import it with --split")
            continue
        # Held-out files join the source of their training twins, also in an import of their own.
        twin_root = twin.parents[len(file.relative_to(root).parts) - 1] if file != root else twin
        source = _source_name(twin, formats[file], twin_root)
        name = root.name if file == root else str(file.relative_to(root))
        found.append(Found(file, formats[file], source, its_split, name))
    return found

"""`lmprep import`: other tools' token files become a shards folder."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lmprep.errors import LmprepError, suggest
from lmprep.progress import note, warn
from lmprep.shards.interchange import in_place_formats
from lmprep.shards.interchange.adopting import Adopter, InPlaceSpan, stem_of, stored_path
from lmprep.shards.interchange.exporting import TokensManifest
from lmprep.shards.interchange.finding import Found, find_files
from lmprep.shards.interchange.in_place_formats import DTYPES, InPlaceFile
from lmprep.shards.manifest import (
    SPLITS,
    TOKENIZER_FOLDER,
    ShardsManifest,
    ShardsSummary,
    SourceSplit,
    SplitName,
)
from lmprep.shards.write.claiming import claim_with_tokenizer
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import MANIFEST_NAME, folder_kind, no_manifest
from lmprep.storage.output_folder import OutputFolder, open_output, work_folder
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.loading import load_tokenizer, open_saved
from lmprep.workers import task_runner

_OPENERS: dict[str, Callable[[Path, str | None], InPlaceFile]] = {
    "memmap": in_place_formats.open_memmap,
    "nanogpt": lambda path, dtype: in_place_formats.open_raw(path, dtype or "uint16"),
    "raw": in_place_formats.open_raw,
    "npy": in_place_formats.open_npy,
    "megatron": in_place_formats.open_megatron,
    "llmc": in_place_formats.open_llmc,
    "datatrove": in_place_formats.open_datatrove,
}


def import_tokens(
    path: StrPath,
    out: StrPath,
    *,
    name: str | None = None,
    split: Literal["train", "val"] | None = None,
    dtype: str | None = None,
    vocab_size: int | None = None,
    tokenizer: StrPath | None = None,
    eod: str | None = None,
    eod_id: int | None = None,
    column: str | None = None,
) -> ShardsSummary:
    """Describe the token files at `path` in the shards folder `out`; return what it then holds.

    Flat files are used in place; `.pt` and Parquet lists are converted. Every id is checked
    against the vocabulary. Importing into an earlier import adds to its sources.
    """
    _check_options(name, split, dtype, tokenizer, eod)
    if "://" in str(path):
        raise LmprepError("`import` reads local or mounted files, not URLs; download them first")
    if Path(path).resolve() == Path(out).resolve():
        raise LmprepError(f"the output cannot be {path} itself; a sub-folder of it will do")
    exported = _our_export(Path(path))
    found = [replace(f, split=split or f.split) for f in find_files(Path(path), Path(out))]
    flat, lists = _open_flat(found, name, dtype), _group_lists(found, name)
    if column is not None and found[0].format != "parquet":
        raise LmprepError(f"--column is for Parquet, and {path} is not; leave it out")
    files = list({file.path: file for ranges in flat.values() for file, _, _ in ranges}.values())
    if eod_id is not None and all(file.bounds for file in files):
        raise LmprepError(f"{path} already marks its documents; leave out --eod-id")
    if eod_id is None and exported:
        eod_id = exported.eod_id

    encoder = load_tokenizer(tokenizer, eod=eod) if tokenizer is not None else None
    if exported and not encoder and not vocab_size:
        vocab_size, info = exported.vocab_size, exported.tokenizer
        encoder = open_saved(Path(path) / TOKENIZER_FOLDER, info) if info else None
    vocab_size = _vocabulary(vocab_size, encoder, found, files)
    if vocab_size > 1 << 16 and not dtype and any(item.format == "nanogpt" for item in found):
        raise LmprepError(f"nanoGPT's uint16 cannot hold {vocab_size} ids; give --dtype")
    if eod_id is not None and not 0 <= eod_id < vocab_size:
        raise LmprepError(f"--eod-id {eod_id} is outside the vocabulary of {vocab_size}")

    with (
        open_output(Path(out), "import", ShardsManifest) as output,
        task_runner(None, threads=True) as runner,
    ):
        names = {*flat, *lists}
        kept = _kept(output, names, found, vocab_size, encoder)
        stays = _overwrites_nothing(output.previous, names, encoder)
        stems = (stem_of(*name) for name in names)
        claim_with_tokenizer(output, stems, encoder, stays_finished=stays)
        adopter = Adopter(output.folder, vocab_size, runner)
        adopter.record_files(files)
        for (source, its_split), ranges in flat.items():
            adopter.use_in_place(source, its_split, ranges, eod_id)
        for (source, its_split), its_files in lists.items():
            adopter.convert(source, its_split, its_files, column)
        if not adopter.sequences:
            raise LmprepError(f"{path} holds no tokens; check the path")
        manifest = _merged(output.previous, kept, adopter, encoder)
        output.finish(manifest)
    return manifest.summary()


def _check_options(
    name: str | None, split: str | None, dtype: str | None, tokenizer: object, eod: str | None
) -> None:
    if name is not None and not name.strip():
        raise LmprepError("--name is empty; give the source a name")
    if split is not None and split not in SPLITS:
        raise LmprepError(f"unknown --split {split!r}; {suggest(split, SPLITS)}")
    if dtype is not None and dtype not in DTYPES:
        raise LmprepError(f"unknown --dtype {dtype!r}; choose from {', '.join(DTYPES)}")
    if eod is not None and tokenizer is None:
        raise LmprepError("--eod names a token of --tokenizer; give both, or use --eod-id")


def _our_export(path: Path) -> TokensManifest | None:
    """The manifest of a folder from `lmprep export`, once its files are checked."""
    if not path.is_dir():
        return None
    try:
        kind = folder_kind(path)
    except LmprepError:  # another tool's manifest.json
        return None
    if kind is None and work_folder(path, "export").exists():
        raise no_manifest(path, "`lmprep export`")
    if kind == ShardsManifest.KIND:
        raise LmprepError(f"{path} already is a shards folder; name it in a recipe's data.shards")
    if kind != TokensManifest.KIND:
        return None
    manifest = TokensManifest.read(path)
    for file in manifest.stored_files():
        file.check(path, "restore it, or export again")
    return manifest


def _open_flat(
    found: list[Found], name: str | None, dtype: str | None
) -> dict[SplitName, list[InPlaceSpan]]:
    ranges: dict[SplitName, list[InPlaceSpan]] = defaultdict(list)
    for item in found:
        if item.format == "strided":
            files = in_place_formats.open_strided(item.path, dtype)
        else:
            files = [_OPENERS[item.format](item.path, dtype)] if item.format in _OPENERS else []
        for file in files:
            spans = file.spans or {item.source: [(0, file.tokens)]}
            if name and len(spans) > 1:
                warn(f"--name makes one source of the {len(spans)} that {item.path} names")
                spans = {name: sorted(span for listed in spans.values() for span in listed)}
            for source, listed in spans.items():
                if not source.strip():
                    raise LmprepError(f"{item.path} has a source without a name; name it there")
                for start, stop in (span for span in listed if span[0] < span[1]):
                    ranges[name or source, item.split].append((file, start, stop))
    return ranges


def _group_lists(found: list[Found], name: str | None) -> dict[SplitName, list[Found]]:
    lists: dict[SplitName, list[Found]] = defaultdict(list)
    for item in found:
        if item.format in ("pt", "parquet"):
            lists[name or item.source, item.split].append(item)
    return lists


def _vocabulary(
    given: int | None, tokenizer: Tokenizer | None, found: list[Found], files: list[InPlaceFile]
) -> int:
    stated = {file.vocab_size for file in files if file.vocab_size}
    if tokenizer:
        size = tokenizer.info.vocab_size
        if given not in (None, size):
            raise LmprepError(f"the tokenizer has {size} ids, not {given}; leave out --vocab-size")
        if stated - {size} and found[0].format != "llmc":
            warn(f"the files state a vocabulary of {max(stated)}, and the tokenizer has {size}")
        return size
    if given is None:
        pickles = {item.path.with_name("meta.pkl") for item in found}
        sizes = (in_place_formats.pickled_vocab_size(path) for path in pickles if path.is_file())
        stated = stated or set(filter(None, sizes))
        if len(stated) != 1:
            raise LmprepError(
                f"{found[0].path} states no single vocabulary size, against which to check its "
                "ids; give --vocab-size or --tokenizer"
            )
        given = stated.pop()
        if found[0].format == "llmc":
            warn(f"this kind of llm.c file implies a vocabulary of {given}; --vocab-size overrides")
    if not 1 <= given <= 1 << 31:
        raise LmprepError(f"the vocabulary size must be from 1 to 2^31, not {given}")
    return given


def _kept(
    output: OutputFolder[ShardsManifest],
    names: set[SplitName],
    found: list[Found],
    vocab_size: int,
    tokenizer: Tokenizer | None,
) -> list[SourceSplit]:
    """What stays of an earlier import: all that shares no name or file with this one."""
    folder, previous = output.folder, output.previous
    for item in found:
        if output.owns(item.path):
            raise LmprepError(f"{item.path} belongs to {folder}; choose another output folder")
    paths = {stored_path(item.path, folder) for item in found}
    kept = []
    for sequence in previous.sequences if previous else ():
        if (sequence.source, sequence.split) in names or paths & {s.file for s in sequence.spans}:
            note(f"replacing the {sequence.split} split of {sequence.source!r} in {folder}")
        else:
            kept.append(sequence)
    info = tokenizer.info if tokenizer else None
    if previous and kept and (previous.vocab_size, previous.tokenizer) != (vocab_size, info):
        raise LmprepError(
            f"{folder} already holds {kept[0].source!r}, with another vocabulary or tokenizer; "
            "give the same --vocab-size or --tokenizer, or choose another output folder"
        )
    if previous and kept and not (folder / MANIFEST_NAME).exists():
        _check_intact(folder, previous, kept)
    return kept


def _check_intact(folder: Path, previous: ShardsManifest, kept: list[SourceSplit]) -> None:
    """An import that stopped may have half replaced a source that this one would keep."""
    converted = {file.path: file for file in previous.files if not file.in_place}
    for sequence in kept:
        own = [converted[span.file] for span in sequence.spans if span.file in converted]
        if any(file.fault(folder) for file in (*own, *sequence.sidecars())):
            raise LmprepError(
                f"the import of {sequence.source!r} into {folder} is unfinished; "
                "import that source again first"
            )


def _overwrites_nothing(
    previous: ShardsManifest | None, names: set[SplitName], tokenizer: Tokenizer | None
) -> bool:
    """If so, an earlier import stays usable even when this one fails."""
    if not previous or (tokenizer and previous.tokenizer not in (None, tokenizer.info)):
        return False
    return not any(s.sidecars() for s in previous.sequences if (s.source, s.split) in names)


def _as_ingest_counts(counts: Counter[str]) -> dict[str, Any]:
    dropped = {reason: counts[reason] for reason in ("null", "empty") if counts[reason]}
    return {"read": counts.total(), "kept": counts["kept"], "repaired": 0, "dropped": dropped}


def _merged(
    previous: ShardsManifest | None,
    kept: list[SourceSplit],
    adopter: Adopter,
    tokenizer: Tokenizer | None,
) -> ShardsManifest:
    sequences = sorted([*kept, *adopter.sequences], key=lambda s: (s.source, s.split))
    files = {file.path: file for file in (previous.files if previous else [])} | adopter.files
    used = dict.fromkeys(span.file for sequence in sequences for span in sequence.spans)
    old, new = {s.source for s in kept}, {s.source for s in adopter.sequences}
    # Counts are per source, so one whose splits come from two imports has none.
    counts = {s: c for s, c in (previous.counts if previous else {}).items() if s in old - new}
    counts |= {s: _as_ingest_counts(c) for s, c in adopter.counts.items() if s not in old}
    return ShardsManifest(
        format="imported",
        vocab_size=adopter.vocab_size,
        tokenizer=tokenizer.info if tokenizer else None,
        counts=dict(sorted(counts.items())),
        sequences=sequences,
        files=[files[path] for path in used],
    )

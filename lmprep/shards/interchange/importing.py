"""`lmprep import`: other tools' token files become a shards folder."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from lmprep.errors import LmprepError, suggest
from lmprep.shards.interchange import in_place_formats
from lmprep.shards.interchange.adopting import Adopter, InPlaceSpan
from lmprep.shards.interchange.converted_formats import parquet_rows, pt_rows
from lmprep.shards.interchange.exporting import TokensManifest
from lmprep.shards.interchange.finding import Found, find_files
from lmprep.shards.interchange.in_place_formats import DTYPES, InPlaceFile
from lmprep.shards.interchange.memmap import open_memmap
from lmprep.shards.interchange.merging import begins_with_bos, kept_splits, losses, merge
from lmprep.shards.interchange.vocabulary import (
    brought_tokenizer,
    character_tokenizer,
    check_width,
    choose_vocab_size,
    with_separator,
)
from lmprep.shards.manifest import (
    SPLITS,
    TOKENIZER_FOLDER,
    ShardsManifest,
    ShardsSummary,
    SplitName,
)
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import kind_if_ours, no_manifest
from lmprep.storage.output_folder import open_output, work_folder
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.loading import for_publishing, open_saved
from lmprep.tokenize.split_rules import SplitRuleName
from lmprep.workers import task_runner

_OPENERS: dict[str, Callable[[Path, str | None], InPlaceFile]] = {
    "memmap": open_memmap,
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
    split_rule: SplitRuleName | None = None,
    eod_id: int | None = None,
    bos: bool = False,
    column: str | None = None,
    ignore_masks: bool = False,
    replace: bool = False,
) -> ShardsSummary:
    """Describe the token files at `path` in the shards folder `out`; return what it then holds.

    Flat files are used in place; `.pt` and Parquet lists are converted. Every id is checked
    against the vocabulary. Importing into an earlier import adds to it; to change what it
    holds, set `replace`.
    """
    _check_options(name, split, dtype, tokenizer, eod)
    if tokenizer is None and split_rule is not None:
        raise LmprepError("--split-rule is that of --tokenizer; give both, or neither")
    if "://" in str(path):
        raise LmprepError("`import` reads local or mounted files, not URLs; download them first")
    if Path(path).resolve() == Path(out).resolve():
        raise LmprepError(f"the output cannot be {path} itself; a sub-folder of it will do")
    exported = _our_export(Path(path))
    found = find_files(Path(path), Path(out), split, ignore_masks=ignore_masks, ours=bool(exported))
    flat, lists = _open_flat(found, name, dtype), _group_lists(found, name)
    if column is not None and found[0].format != "parquet":
        raise LmprepError(f"--column is for Parquet, and {path} is not; leave it out")
    files = list({file.path: file for ranges in flat.values() for file, _, _ in ranges}.values())
    if eod_id is not None and all(file.bounds for file in files):
        raise LmprepError(f"{path} already marks its documents; leave out --eod-id")

    encoder = None if tokenizer is None else brought_tokenizer(tokenizer, eod, split_rule)
    if exported and not vocab_size:
        encoder = _exported_tokenizer(Path(path), exported, encoder)
        vocab_size = None if tokenizer else exported.vocab_size
    vocab_size = choose_vocab_size(vocab_size, encoder, found, files)
    if not (encoder or exported):
        encoder = character_tokenizer(found, vocab_size)
    for file in files:
        check_width(file.path, file.dtype, vocab_size)
    if eod_id is not None and not 0 <= eod_id < vocab_size:
        raise LmprepError(f"--eod-id {eod_id} is outside the vocabulary of {vocab_size}")
    if eod_id is not None and encoder:
        encoder = with_separator(encoder, eod_id, eod)
    info = encoder.info if encoder else None
    separator = exported.eod_id if exported and eod_id is None else eod_id
    read_parquet = partial(parquet_rows, column=column, ignore_masks=ignore_masks)

    with (
        open_output(Path(out), "import", ShardsManifest) as output,
        output.draft() as draft,
        task_runner(None, threads=True) as runner,
    ):
        earlier = None if replace else output.previous
        if earlier and info and info.encodes_as(earlier.tokenizer):
            info = earlier.tokenizer  # other settings for exports are no reason to rewrite it
        kept = kept_splits(output, {*flat, *lists}, found, vocab_size, info)
        adopter = Adopter(output.folder, draft, vocab_size, runner)
        adopter.record_files(files)
        for split_name, ranges in flat.items():
            adopter.use_in_place(*split_name, ranges, separator)
        for split_name, its_files in lists.items():
            adopter.convert(
                *split_name, its_files, pt_rows if found[0].format == "pt" else read_parquet
            )
        if not adopter.sequences:
            raise LmprepError(f"{path} holds no tokens; check the path")
        if eod_id is not None:
            _check_separator(path, adopter, eod_id)
        manifest = merge(output.previous, kept, adopter, info)
        if begins_with_bos(adopter, info, output.previous, stated=bos):
            manifest = manifest.changed(settings={"bos": True})
        if earlier:
            output.refuse_to_replace(losses(earlier, manifest, adopter))
        if encoder:
            encoder.save(draft / TOKENIZER_FOLDER)
        output.move_in(draft, manifest)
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
    kind = kind_if_ours(path)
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


def _exported_tokenizer(
    folder: Path, exported: TokensManifest, given: Tokenizer | None
) -> Tokenizer | None:
    if (info := exported.tokenizer) is None:
        return given
    if given and info.files not in (given.info.files, for_publishing(given).info.files):
        raise LmprepError(f"{folder} was made with another tokenizer; leave out --tokenizer")
    return given or open_saved(folder / TOKENIZER_FOLDER, info)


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
            whole = {item.source: [(0, file.tokens)]}
            spans = file.spans() if file.spans and not name else whole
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


def _check_separator(path: StrPath, adopter: Adopter, eod_id: int) -> None:
    if lacking := {stored.source for stored in adopter.sequences} - adopter.separated:
        raise LmprepError(
            f"--eod-id {eod_id} never occurs in {min(lacking)!r} of {path}, which would be one "
            "document; give the id that separates its documents, or leave --eod-id out"
        )

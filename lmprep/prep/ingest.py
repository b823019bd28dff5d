"""`lmprep ingest`: files to a corpus."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from lmprep.errors import LmprepError
from lmprep.prep.corpus import (
    CorpusManifest,
    CorpusSource,
    Dedup,
    Format,
    Group,
    OnError,
    ReadSettings,
    SourceCounts,
    TextMode,
)
from lmprep.prep.inputs import options
from lmprep.prep.inputs.sources import FoundInputs, find_inputs
from lmprep.prep.readers.base import Asked
from lmprep.prep.updating import list_passed_over, report, update
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import folder_kind
from lmprep.storage.output_folder import open_output
from lmprep.units import parse_bytes
from lmprep.workers import Engine


class IngestResult(TypedDict):
    sources: dict[str, SourceCounts]  # for the whole corpus, by name
    passed_over: list[str]  # files that hold no documents


def ingest(
    inputs: options.Paths,
    out: StrPath,
    *,
    text_field: options.BySource = (),
    chat: options.BySource = (),
    keep_field: options.BySource = (),
    where: str | Sequence[str] = (),
    records: options.BySource = (),
    text_mode: TextMode | None = None,
    separator: str | None = None,
    format: Format | None = None,
    encoding: options.BySource = (),
    val: options.Paths = (),
    val_fraction: float = 0.01,
    strip: bool = False,
    min_chars: int = 0,
    dedup: Dedup = "none",
    exclude: StrPath | Sequence[StrPath] = (),
    ignore: str | Sequence[str] = (),
    on_error: OnError = "fail",
    max_bytes: int | str | None = None,
    replace: bool = False,
    prune: bool = False,
    workers: int | None = None,
    engine: Engine = "local",
) -> IngestResult:
    """Read files, folders, globs or URLs, each given as "[NAME=]PATH", into the corpus `out`.

    A dict gives each NAME its paths. The options are the flags of `lmprep ingest`. A second call
    keeps what is stored and appends what is new; it overwrites only with `replace`, and drops only
    with `prune`.
    """
    assumed_text, text_mode = text_mode != "file" and format is None, text_mode or "file"
    budget = None if max_bytes is None else parse_bytes(max_bytes)
    arguments = options.as_list(inputs)
    _check_values(arguments, val_fraction, min_chars, budget, text_mode, separator)
    folder = Path(out).absolute()
    stored = _stored_groups(folder)
    found = find_inputs(
        arguments,
        options.as_list(val),
        options.as_list(exclude),
        folder,
        format,
        ignore=options.as_list(ignore),
        stored=stored,
    )
    with_val = _sources_with_val(found, [] if prune else stored)
    _pass_on(found, Asked(format, tuple(options.as_list(ignore)), assumed_text=assumed_text))
    record_paths = options.by_source("--records", options.as_list(records), found.files)
    fields = options.text_fields_by_source(options.as_list(text_field), found.files)
    chats = options.chat_fields_by_source(
        options.as_list(chat), options.as_list(text_field), found.files
    )
    kept = options.kept_fields_by_source(options.as_list(keep_field), found.files)
    encodings = options.by_source("--encoding", options.as_list(encoding), found.files)
    if for_all := [each for each in options.as_list(encoding) if "=" not in each]:
        found.excluded_encoding = options.check_encoding(for_all[-1])
    settings = {
        name: ReadSettings(
            text_fields=[chats[name]] if name in chats else fields[name],
            chat=chats.get(name),
            records=record_paths[name][-1] if record_paths[name] else None,
            text_mode=text_mode,
            separator=separator,
            encoding=options.check_encoding(encodings[name][-1]) if encodings[name] else None,
            strip=strip,
            min_chars=min_chars,
            val_fraction=0 if name in with_val else val_fraction,
            dedup=dedup,
            kept_fields=kept[name],
            where=options.all_of(options.as_list(where)),
        )
        for name in found.files
    }
    sources = {
        name: CorpusSource(
            settings=each,
            asked_fields=each.text_fields,
            on_error=on_error,
            max_bytes=budget,
            found_in=found.found_in.get(name),
        )
        for name, each in settings.items()
    }
    passed_over = sorted(found.passed_over)
    list_passed_over(passed_over)
    with open_output(folder, "ingest", CorpusManifest) as output:
        manifest = update(output, found, sources, workers, engine, replace=replace, prune=prune)
    binaries = [label for group in manifest.groups for label in group.binaries]
    list_passed_over(binaries)
    report(manifest)
    return {"sources": manifest.counts(), "passed_over": passed_over + binaries}


def _stored_groups(folder: Path) -> list[Group]:
    """Another kind of folder is refused at once."""
    if not folder_kind(folder):
        return []
    manifest = CorpusManifest.read_to_update(folder, "ingest")
    if manifest.curation:
        raise LmprepError(
            f"{folder} was made by `lmprep curate`; ingest into the corpus that it was made from, "
            "and run the same `lmprep curate` again"
        )
    return manifest.groups


def _check_values(
    inputs: list[str],
    val_fraction: float,
    min_chars: int,
    max_bytes: int | None,
    text_mode: TextMode,
    separator: str | None,
) -> None:
    if not inputs:
        raise LmprepError("name at least one input: a file, a folder, a glob or a URL")
    if not 0 <= val_fraction < 1:
        raise LmprepError(f"--val-fraction must be at least 0 and below 1, not {val_fraction}")
    if min_chars < 0:
        raise LmprepError(f"--min-chars must be at least 0, not {min_chars}")
    if max_bytes == 0:
        raise LmprepError("--max-bytes must be above 0; leave it out to read everything")
    if separator is not None and (text_mode != "separator" or not separator):
        raise LmprepError("--separator takes some text, and needs --text-mode separator")


def _pass_on(found: FoundInputs, asked: Asked) -> None:
    for_training = asked._replace(for_training=True)
    for files in found.files.values():
        for label, file in files.items():
            files[label] = dataclasses.replace(file, asked=asked if file.held_out else for_training)
    only_ignore = Asked(ignore=asked.ignore)
    found.excluded = [dataclasses.replace(file, asked=only_ignore) for file in found.excluded]


def _sources_with_val(found: FoundInputs, stored: list[Group]) -> set[str]:
    """Those with files of --val: named now, or stored and kept as they are no longer named."""
    named = {name for name, files in found.files.items() if any(f.held_out for f in files.values())}
    return named | {
        group.source
        for group in stored
        if group.held_out
        and any(e.file not in found.files.get(group.source, ()) for e in group.inputs)
    }

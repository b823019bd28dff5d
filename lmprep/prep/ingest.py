"""`lmprep ingest`: files to a corpus."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from lmprep.errors import LmprepError, listed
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
from lmprep.prep.file_names import COLUMNAR
from lmprep.prep.groups.building import CorpusBuilder
from lmprep.prep.groups.layout import Slot, lay_out
from lmprep.prep.groups.parts import flush_names, stray_files
from lmprep.prep.groups.survey import identify
from lmprep.prep.inputs import options
from lmprep.prep.inputs.sources import FoundInputs, find_inputs
from lmprep.prep.readers.base import InputFile
from lmprep.prep.readers.registry import choose_text_fields
from lmprep.progress import note, warn
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import folder_kind
from lmprep.storage.output_folder import OutputFolder, open_output
from lmprep.units import parse_bytes
from lmprep.workers import Engine, task_runner, usable_cores

_SHOWN = 12  # lines of each kind of notice
_WORTH_PROCESSES_BYTES = 16 << 20


class IngestResult(TypedDict):
    sources: dict[str, SourceCounts]  # for the whole corpus, by name
    passed_over: list[str]  # files that hold no documents


def ingest(
    inputs: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    text_field: str | Sequence[str] = (),
    records: str | Sequence[str] = (),
    text_mode: TextMode | None = None,
    separator: str | None = None,
    format: Format | None = None,
    encoding: str | Sequence[str] = (),
    val: StrPath | Sequence[StrPath] = (),
    val_fraction: float = 0.01,
    min_chars: int = 0,
    dedup: Dedup = "none",
    exclude: StrPath | Sequence[StrPath] = (),
    on_error: OnError = "fail",
    max_bytes: int | str | None = None,
    workers: int | None = None,
    engine: Engine = "local",
) -> IngestResult:
    """Read files, folders, globs or URLs, each given as "[NAME=]PATH", into the corpus `out`.

    The options are the flags of `lmprep ingest`. A second call keeps what is finished, redoes what
    has changed and appends what is new.
    """
    assumed_text, text_mode = text_mode != "file" and format is None, text_mode or "file"
    options.check_choice("--text-mode", text_mode, TextMode)
    options.check_choice("--dedup", dedup, Dedup)
    options.check_choice("--on-error", on_error, OnError)
    if format is not None:
        options.check_choice("--format", format, Format)
    budget = None if max_bytes is None else parse_bytes(max_bytes)
    arguments = options.as_list(inputs)
    _check_values(arguments, val_fraction, min_chars, budget, text_mode, separator)
    folder = Path(out).absolute()
    if folder_kind(folder):
        CorpusManifest.read_to_update(folder, "ingest")  # refuses another kind of folder at once
    found = find_inputs(arguments, options.as_list(val), options.as_list(exclude), folder, format)
    for files in found.files.values() if assumed_text else ():
        files |= {label: replace(file, assumed_text=True) for label, file in files.items()}
    record_paths = options.by_source("--records", options.as_list(records), found.files)
    fields = options.text_fields_by_source(options.as_list(text_field), found.files)
    encodings = options.by_source("--encoding", options.as_list(encoding), found.files)
    settings = {
        name: ReadSettings(
            text_fields=fields[name],
            records=record_paths[name][-1] if record_paths[name] else None,
            text_mode=text_mode,
            separator=separator,
            encoding=options.check_encoding(encodings[name][-1]) if encodings[name] else None,
            min_chars=min_chars,
            val_fraction=0 if any(file.held_out for file in files.values()) else val_fraction,
            dedup=dedup,
        )
        for name, files in found.files.items()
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
    _list_passed_over(found.passed_over)
    with open_output(folder, "ingest", CorpusManifest) as output:
        manifest = _update(output, found, sources, workers, engine)
    binaries = [label for group in manifest.groups for label in group.binaries]
    _list_passed_over(binaries)
    _report(manifest)
    return {"sources": manifest.counts(), "passed_over": found.passed_over + binaries}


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


def _update(
    output: OutputFolder[CorpusManifest],
    found: FoundInputs,
    sources: dict[str, CorpusSource],
    workers: int | None,
    engine: Engine,
) -> CorpusManifest:
    """The old manifest and its parts stay whole until the new one replaces it."""
    folder, old = output.folder, output.previous or CorpusManifest(sources={}, groups=[])
    exclude = None
    if found.excluded:
        from lmprep.prep.curation.exclusion import save_exclusions  # loads numba

        encoding = next(filter(None, (each.settings.encoding for each in sources.values())), None)
        exclude = save_exclusions(found.excluded, encoding, output.work)
    sources = {
        name: _complete(source, _in_stored_order(found.files[name], old), old, name, exclude)
        for name, source in sources.items()
    }
    sources |= _unnamed_sources(folder, old, found, sources)
    stored = [group for group in old.groups if group.source in sources]
    slots = lay_out(stored, found.files, {name: each.settings for name, each in sources.items()})
    with task_runner(workers, engine, threads=_threads_suffice(slots, workers)) as runner:
        builder = CorpusBuilder(folder, sources, slots, runner)
        groups = builder.build(old.groups)
    manifest = CorpusManifest(sources=dict(sorted(builder.sources.items())), groups=groups)
    _require_documents(manifest)
    flush_names(folder, manifest.parts)  # a damaged part may be remade under the same manifest
    output.finish(manifest, stray_files(folder, manifest.parts))
    return manifest


def _in_stored_order(files: dict[str, InputFile], old: CorpusManifest) -> list[InputFile]:
    stored = [each.file for group in old.groups for each in group.inputs if each.file in files]
    return [files[label] for label in dict.fromkeys([*stored, *files])]


def _is_unchanged_url(file: InputFile, old: CorpusManifest) -> bool:
    stored = ((each.file, each.hash) for group in old.groups for each in group.inputs)
    return not file.location.is_local and (file.label, identify(file)) in stored


def _complete(
    source: CorpusSource,
    files: list[InputFile],
    old: CorpusManifest,
    name: str,
    exclude: str | None,
) -> CorpusSource:
    """`source` with what only its files and the stored corpus can tell."""
    before = old.sources.get(name)
    fields = before.settings.text_fields if before else []
    same_request = before and before.asked_fields == source.asked_fields
    if not (fields and same_request and _is_unchanged_url(files[0], old)):
        fields = choose_text_fields(files, source.settings)
    settings = source.settings.changed(text_fields=fields, exclude=exclude)
    same_split = before and before.settings.val_fraction == settings.val_fraction
    pinned = before.pinned if before and same_split else None
    return source.changed(settings=settings, pinned=pinned)


def _unnamed_sources(
    folder: Path, old: CorpusManifest, found: FoundInputs, named: dict[str, CorpusSource]
) -> dict[str, CorpusSource]:
    """The stored sources that stay although this command doesn't name them."""
    unnamed = {
        name: source
        for name, source in old.sources.items()
        if name not in named and source.found_in not in found.bare_folders
    }
    dedup = next(iter(named.values())).settings.dedup
    for name, source in unnamed.items():
        if source.settings.dedup != dedup:
            raise LmprepError(
                f"{folder} holds the source {name!r}, made with --dedup {source.settings.dedup}; "
                "pass the same, or name that source too so that it is read again"
            )
    if unnamed:
        note(f"Keeping the stored sources that this command doesn't name: {', '.join(unnamed)}")
    gone = {
        each.file: None
        for group in old.groups
        for each in group.inputs
        if group.source not in unnamed and each.file not in found.files.get(group.source, ())
    }
    if gone:
        warn(f"no longer among the inputs, so dropped from the corpus:{listed(list(gone), _SHOWN)}")
    return unnamed


def _threads_suffice(slots: list[Slot], workers: int | None) -> bool:
    """Whether waiting for the GIL will cost less than starting processes."""
    parsed = [slot for slot in slots if any(file.format not in COLUMNAR for file in slot.files)]
    size = sum(slot.input_bytes for slot in slots)
    if len(slots) < 2 or size < _WORTH_PROCESSES_BYTES:
        return True
    # Arrow and zstd release the GIL, which leaves enough for a few threads.
    only_ranges = all(slot.span for slot in parsed)
    limit = 4 if not parsed else 2 if only_ranges else 1
    return size < 32 * _WORTH_PROCESSES_BYTES and (workers or usable_cores()) <= limit


def _require_documents(manifest: CorpusManifest) -> None:
    if manifest.parts:
        return
    _report(manifest)
    causes = [cause for group in manifest.groups for cause in _why_no_documents(group)]
    raise LmprepError(f"the inputs hold no document to keep:{listed(causes, _SHOWN)}")


def _why_no_documents(group: Group) -> Iterator[str]:
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in group.counts.dropped.items())
    for each in group.inputs:
        if each.size == 0:
            yield f"{each.file} is empty (0 bytes); fetch or save it again"
        elif each.file in group.binaries:
            yield f"{each.file} holds binary data; if it is text, pass --format or --encoding"
        elif group.cut_at is not None:
            yield f"{each.file}: the first document is larger than --max-bytes; raise that"
        elif dropped:
            yield f"{each.file}: every record was dropped ({dropped}); check the options"
        else:
            yield f"{each.file} has no records: at most a header, blank lines or an empty list"


def _list_passed_over(paths: list[str]) -> None:
    if paths:
        note(f"Passed over (no documents; name a file to read it anyway):{listed(paths, _SHOWN)}")


def _report(manifest: CorpusManifest) -> None:
    for line in [line for group in manifest.groups for line in group.notes][:_SHOWN]:
        warn(line)
    for name, counts in manifest.counts().items():
        if not counts["kept"]:
            dropped = ", ".join(f"{n:,} {reason}" for reason, n in counts["dropped"].items())
            warn(f"the source {name!r} has no documents ({dropped or 'no records'})")

"""Bring a corpus up to date with the inputs that were found."""

from collections.abc import Iterator

from lmprep.errors import LmprepError, listed
from lmprep.prep.corpus import CorpusManifest, CorpusSource, Group
from lmprep.prep.file_names import ARCHIVES, COLUMNAR
from lmprep.prep.groups.building import CorpusBuilder
from lmprep.prep.groups.changes import SHOWN, OverwriteError, Rerun
from lmprep.prep.groups.layout import Slot, lay_out
from lmprep.prep.groups.parts import finish_corpus, stray_files
from lmprep.prep.groups.survey import InputSurvey, identify
from lmprep.prep.inputs.archives import samples
from lmprep.prep.inputs.sources import FoundInputs
from lmprep.prep.kept_fields import widened, with_field_types
from lmprep.prep.readers.base import WiderTypeError
from lmprep.prep.readers.registry import choose_text_fields
from lmprep.progress import note, warn
from lmprep.storage.manifests import FileRecord, write_blocks
from lmprep.storage.output_folder import OutputFolder
from lmprep.workers import Engine, task_runner, usable_cores

_WORTH_PROCESSES_BYTES = 16 << 20


def update(
    output: OutputFolder[CorpusManifest],
    found: FoundInputs,
    sources: dict[str, CorpusSource],
    workers: int | None,
    engine: Engine,
    *,
    replace: bool,
    prune: bool,
) -> CorpusManifest:
    """The old manifest and its parts stay whole until the new one replaces it."""
    folder, old = output.folder, output.previous or CorpusManifest(sources={}, groups=[])
    rerun = Rerun(folder, old, found.files, replace, prune)
    was_finished = output.previous is not None and not output.work.exists()
    try:
        exclusions = _exclusions(output, rerun, found)
        sources = {name: _complete(rerun, name, each, exclusions) for name, each in sources.items()}
        files = {name: list(each.values()) for name, each in found.files.items()}
        sources = with_field_types(sources, files, {} if replace else old.sources)
        built = _build_with_wide_types(rerun, found, sources, workers, engine)
        rerun.check_outcome(built)
    except OverwriteError:
        if was_finished:
            output.finish(old, stray_files(folder, old))  # a refusal leaves no trace
        raise
    _require_documents(built)
    _report_absent(rerun)
    manifest = _described(built, rerun, found, exclusions, output)
    finish_corpus(output, manifest)  # a damaged part may be remade under the same manifest
    return manifest


def _exclusions(
    output: OutputFolder[CorpusManifest], rerun: Rerun, found: FoundInputs
) -> FileRecord | None:
    """Every set that the corpus was given; with --prune, only those that are named, if any are."""
    earlier = None if found.excluded and rerun.prune else rerun.old.exclusions
    if not (earlier or found.excluded):
        if any(each.settings.exclude for each in rerun.old.sources.values()) and not rerun.replace:
            raise OverwriteError(
                f"{rerun.folder} was made with --exclude, before corpora kept the set; pass the "
                "same again, or --replace to go on without it"
            )
        return None
    from lmprep.prep.curation.exclusion import save_exclusions  # loads numba

    if earlier:
        earlier.check(rerun.folder, "pass every --exclude again, with --prune")
    path = rerun.folder / earlier.path if earlier else None
    return save_exclusions(found.excluded, found.excluded_encoding, path, output.work)


def _complete(
    rerun: Rerun, name: str, source: CorpusSource, exclusions: FileRecord | None
) -> CorpusSource:
    """`source` with what only its files and the stored corpus can tell."""
    before, files = rerun.old.sources.get(name), rerun.files[name]
    stored = {each.file: each.hash for group in rerun.old.groups for each in group.inputs}
    in_order = [files[label] for label in dict.fromkeys([*stored, *files]) if label in files]
    first = in_order[0]  # which chose the fields; a look at a remote one is a download
    may_differ = first.location.is_local or stored.get(first.label) != identify(first)
    same_request = before and before.asked_fields == source.asked_fields
    fields = before.settings.text_fields if before and same_request else []
    if not fields or (rerun.replace and may_differ):
        fields = choose_text_fields(samples(in_order), source.settings)
    exclude = exclusions.hash if exclusions else None
    settings = source.settings.changed(text_fields=fields, exclude=exclude)
    same_split = before and before.settings.val_fraction == settings.val_fraction
    return source.changed(
        settings=settings, pinned=before.pinned if before and same_split else None
    )


def _unnamed_sources(rerun: Rerun, named: dict[str, CorpusSource]) -> dict[str, CorpusSource]:
    """The stored sources that stay although this command doesn't name them."""
    unnamed = {n: s for n, s in rerun.old.sources.items() if n not in named and not rerun.prune}
    now = next(iter(named.values())).settings
    for name, source in unnamed.items():
        if source.settings.dedup != now.dedup:
            made_with = f"--dedup {source.settings.dedup}"
        elif source.settings.exclude != now.exclude:
            made_with = "another --exclude, or none"
        else:
            continue
        raise OverwriteError(
            f"{rerun.folder} holds the source {name!r}, made with {made_with}; pass the same, or "
            "name that source too and pass --replace, so that it is read again"
        )
    return unnamed


def _build_with_wide_types(
    rerun: Rerun,
    found: FoundInputs,
    sources: dict[str, CorpusSource],
    workers: int | None,
    engine: Engine,
) -> CorpusManifest:
    """Start again whenever a field turns out to need a wider type. Other sources' work is kept."""
    while True:
        rerun.check_settings(sources)
        try:
            return _build(rerun, found, _unnamed_sources(rerun, sources) | sources, workers, engine)
        except WiderTypeError as error:
            name, field = error.source, error.field
            if name in rerun.old.sources and not rerun.replace:
                raise OverwriteError(
                    f"{error}. Pass --replace to store all of {name!r} again, with {field.type}"
                ) from None
            note(f"The field {field.path!r} of {name!r} holds {field.type}; reading it as that")
            wider = sources[name].changed(settings=widened(sources[name].settings, field))
            sources = sources | {name: wider}


def _build(
    rerun: Rerun,
    found: FoundInputs,
    sources: dict[str, CorpusSource],
    workers: int | None,
    engine: Engine,
) -> CorpusManifest:
    settings = {name: each.settings for name, each in sources.items()}
    slots = lay_out(rerun.old.groups, found.files, settings, prune=rerun.prune)
    with task_runner(workers, engine, threads=_threads_suffice(slots, workers)) as runner:
        survey = InputSurvey(runner, slots + rerun.unsurveyed(slots))
        rerun.check_inputs(survey)
        rerun.check_renames(survey, found.bare_folders)
        builder = CorpusBuilder(rerun.folder, sources, slots, survey)
        groups = builder.build(rerun.old.groups, replace=rerun.replace)
    return CorpusManifest(sources=dict(sorted(builder.sources.items())), groups=groups)


def _described(
    built: CorpusManifest,
    rerun: Rerun,
    found: FoundInputs,
    exclusions: FileRecord | None,
    output: OutputFolder[CorpusManifest],
) -> CorpusManifest:
    """With what was left out. A stored manifest is not rewritten only to begin saying that."""
    plain = {name: source.changed(unread=[]) for name, source in built.sources.items()}
    if built.changed(sources=plain) == rerun.old and not rerun.replace:
        return rerun.old
    passed_over = {*found.passed_over.values(), *([] if rerun.prune else rerun.old.passed_over)}
    passed_over -= {each.file for group in built.groups for each in group.inputs}
    if exclusions:
        saved = output.work / exclusions.path
        exclusions = exclusions.changed(path=f"excluded-{exclusions.hash[:16]}.ngrams")
        if exclusions.fault(rerun.folder):
            write_blocks(rerun.folder, exclusions.path, [saved.read_bytes()])
    return built.changed(passed_over=sorted(passed_over), exclusions=exclusions)


def _report_absent(rerun: Rerun) -> None:
    absent = list({each.file: None for group in rerun.old.groups for each in rerun.absent(group)})
    if absent and rerun.prune:
        warn(f"no longer among the inputs, so dropped from the corpus:{listed(absent, SHOWN)}")
    elif absent:
        note(f"Not among the inputs, and kept (--prune drops them):{listed(absent, SHOWN)}")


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
    report(manifest)
    causes = [cause for group in manifest.groups for cause in _why_no_documents(group)]
    raise LmprepError(f"the inputs hold no document to keep:{listed(causes, SHOWN)}")


def _tally(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())


def _why_no_documents(group: Group) -> Iterator[str]:
    dropped = _tally(group.counts.dropped)
    for each in group.inputs:
        if each.size == 0:
            yield f"{each.file} is empty (0 bytes); fetch or save it again"
        elif each.file in group.binaries:
            yield f"{each.file} holds binary data; if it is text, pass --format or --encoding"
        elif group.cut_at is not None:
            yield f"{each.file}: the first document is larger than --max-bytes; raise that"
        elif dropped:
            yield f"{each.file}: every record was dropped ({dropped}); check the options"
        elif each.format in ARCHIVES:
            passed_over = ", ".join(group.binaries[:3]) or "nothing"
            yield f"{each.file} has no member with records (passed over: {passed_over})"
        else:
            yield f"{each.file} has no records: at most a header, blank lines or an empty list"


def list_passed_over(paths: list[str]) -> None:
    if paths:
        note(f"Passed over (name a file to read it anyway):{listed(paths, SHOWN)}")


def report(manifest: CorpusManifest) -> None:
    for line in [line for group in manifest.groups for line in group.notes][:SHOWN]:
        warn(line)
    for name, counts in manifest.own_counts().items():
        if not counts["kept"]:
            dropped = _tally(counts["dropped"])
            warn(f"the source {name!r} has no documents ({dropped or 'no records'})")
        for condition, count in counts.get("nulls", {}).items():
            note(f"{name}: the condition `{condition}` was null, and so false, {count:,} times")
        if unread := counts.get("unread"):
            note(
                f"--max-bytes ran out in {unread['first_file']}, so {unread['files']:,} of the "
                f"files of {name!r} are unread or partly read"
            )

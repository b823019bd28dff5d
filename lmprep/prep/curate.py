"""`lmprep curate`: a corpus to a new one, edited, scored, filtered and bucketed."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from lmprep.errors import LmprepError, listed
from lmprep.prep.corpus import CorpusManifest, Dedup, SourceCounts
from lmprep.prep.curation.curator import CurateJob, Curator
from lmprep.prep.curation.filters import ENGLISH_FILTERS, EditName, FilterName
from lmprep.prep.curation.rules import bucket_source, curate_settings
from lmprep.prep.curation.scorers import Scorer
from lmprep.prep.documents import group_batches
from lmprep.prep.dry_run import RuleTrial, try_on_sample
from lmprep.prep.groups import recurating
from lmprep.prep.groups.changes import SHOWN, OverwriteError, refuse_lost_parts
from lmprep.prep.groups.parts import finish_corpus, stray_files
from lmprep.prep.inputs.options import Named, as_list
from lmprep.prep.inputs.sources import find_inputs
from lmprep.prep.updating import list_passed_over, report
from lmprep.progress import warn
from lmprep.storage.files import StrPath
from lmprep.storage.output_folder import OutputFolder, open_output
from lmprep.workers import Engine, task_runner

_WORTH_PROCESSES_BYTES = 16 << 20
_TRIED_DOCUMENTS = 16


class CurateResult(TypedDict):
    sources: dict[str, SourceCounts]  # by input source; `kept` includes what `moved` to buckets
    passed_over: list[str]  # files of --exclude that hold no records
    rules: NotRequired[dict[str, RuleTrial]]  # only from a dry run, whose counts are of its sample


def curate(
    corpus: StrPath,
    out: StrPath | None = None,
    *,
    where: str | Sequence[str] = (),
    filter: FilterName | Sequence[FilterName] = (),
    edit: EditName | Sequence[EditName] = (),
    score: Named = (),
    bucket: Named = (),
    dedup: Dedup = "none",
    exclude: StrPath | Sequence[StrPath] = (),
    rules: StrPath | None = None,
    dry_run: bool = False,
    replace: bool = False,
    prune: bool = False,
    workers: int | None = None,
    engine: Engine = "local",
) -> CurateResult:
    """Make the corpus `out` of the documents of `corpus` that pass, and leave `corpus` as it is.

    The options are the flags of `lmprep curate`. They apply in this order: `edit`, `score`,
    `where`, `filter`, `rules`, `exclude`, `dedup`, `bucket`. A second call resumes, or adds what
    `corpus` has gained. A `dry_run` tries the rules on a sample, and writes nothing.
    """
    folder = Path(corpus).resolve()
    if not dry_run and (out is None or Path(out).resolve() == folder):
        raise LmprepError("`curate` makes a new corpus; name another folder for it with -o")
    manifest = CorpusManifest.read(Path(corpus))
    scorers = tuple(map(Scorer.parse, as_list(score)))
    settings = curate_settings(
        manifest,
        where=as_list(where),
        filters=as_list(filter),
        edits=as_list(edit),
        scorers=scorers,
        buckets=as_list(bucket),
        rules=None if rules is None else Path(rules),
    ).changed(dedup=dedup)
    job = CurateJob(folder, settings, scorers, work=folder)
    if dry_run or out is None:
        with tempfile.TemporaryDirectory() as work:
            job, passed_over = _with_exclusions(job, as_list(exclude), Path(work))
            sources, trials = try_on_sample(job, manifest)
        _warn_of_english_rules(sources)
        return {"sources": sources, "passed_over": passed_over, "rules": trials}
    _try_first_documents(job, manifest)
    # The work folder has the name that `ingest` gives it, so readers need look for only one.
    with open_output(Path(out), "ingest", CorpusManifest) as output:
        was_finished = output.previous is not None and not output.work.exists()
        try:
            job, passed_over = _with_exclusions(job, as_list(exclude), output.work)
            made = _update(output, job, manifest, workers, engine, replace=replace, prune=prune)
        except LmprepError:
            if was_finished and output.previous:  # it stays as it was
                output.finish(output.previous, stray_files(output.folder, output.previous))
            raise
    report(made)
    _warn_of_english_rules(made.own_counts())
    for name, _ in settings.buckets:
        if not any(bucket_source(source, name) in made.sources for source in manifest.sources):
            warn(f"no document went to the bucket {name!r}")
    return {"sources": made.own_counts(), "passed_over": passed_over}


def _with_exclusions(job: CurateJob, paths: list[str], work: Path) -> tuple[CurateJob, list[str]]:
    """And the files among `paths` that were passed over."""
    if not paths:
        return job, []
    from lmprep.prep.curation.exclusion import save_exclusions  # loads numba

    found = find_inputs([], [], paths, work, None)
    list_passed_over(passed_over := sorted(found.passed_over))
    settings = job.settings.changed(exclude=save_exclusions(found.excluded, None, None, work).hash)
    return dataclasses.replace(job, settings=settings, work=work), passed_over


def _try_first_documents(job: CurateJob, corpus: CorpusManifest) -> None:
    """So that a wrong type or a broken scorer shows at once, before anything is written."""
    firsts = {group.source: group for group in reversed(corpus.groups) if group.parts}
    for source, group in sorted(firsts.items()):
        curator = Curator(job, source, held_out=group.held_out)
        batch = next(group_batches(job.corpus, group, [group.parts[0].split]))
        columns = curator.columns(curator.prepared(batch.slice(0, _TRIED_DOCUMENTS)))
        curator.by_home(columns, curator.drop_codes(columns) < 0)


def _update(
    output: OutputFolder[CorpusManifest],
    job: CurateJob,
    corpus: CorpusManifest,
    workers: int | None,
    engine: Engine,
    *,
    replace: bool,
    prune: bool,
) -> CorpusManifest:
    """The old manifest and its parts stay whole until the new one replaces it."""
    folder, old = output.folder, output.previous
    absent = recurating.absent_inputs(old, corpus) if old else []
    if old and not replace:
        recurating.check_settings(folder, old, job.settings)
        if absent and not prune:
            raise OverwriteError(
                f"{folder} holds documents of files that {job.corpus} lacks. Pass --prune to drop "
                f"them, or choose another -o:{listed(absent, SHOWN)}"
            )
    tasks = list(recurating.curate_tasks(job, corpus, folder))
    is_small = len(tasks) < 2 or sum(task.text_bytes for task in tasks) < _WORTH_PROCESSES_BYTES
    with task_runner(1 if is_small and engine == "local" else workers, engine) as runner:
        groups = recurating.curated_groups(
            tasks, old.groups if old else [], runner, replace=replace
        )
    made = recurating.curated_manifest(corpus, job.settings, groups)
    if old and not (replace or absent):
        cause = f"the corpus that {folder} was made from has changed, or this is another"
        refuse_lost_parts(old, made, cause)
    if not made.parts:
        report(made)
        raise LmprepError("no document is left; see what each rule drops with --dry-run")
    finish_corpus(output, made)
    return made


def _warn_of_english_rules(sources: dict[str, SourceCounts]) -> None:
    for source, counts in sources.items():
        drops = {r: n for r, n in counts["dropped"].items() if r.split(".")[0] in ENGLISH_FILTERS}
        if (share := sum(drops.values()) / max(counts["read"], 1)) > 0.5:
            warn(
                f"filters for English prose drop most of the source {source!r}: {share:.0%}, "
                f"above all by {max(drops, key=drops.__getitem__)}. If it is code or in another "
                "language, limit them to other sources with --rules"
            )

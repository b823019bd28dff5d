"""`lmprep shard`: a corpus becomes token shards."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lmprep.errors import LmprepError, suggest
from lmprep.prep.corpus import CorpusManifest, Part
from lmprep.progress import note
from lmprep.shards.formats.pt import DEFAULT_SEQ_LEN, MAX_PT_TOKENS, pt_claims
from lmprep.shards.manifest import (
    DEFAULT_SHARD_TOKENS,
    SPLITS,
    TOKENIZER_FOLDER,
    FileSpan,
    ShardsManifest,
    ShardsSummary,
    SourceSegment,
    SourceSplit,
    SplitName,
    TokenFile,
    tokenizer_files,
)
from lmprep.shards.write.appending import require_append, require_same_settings
from lmprep.shards.write.bin_shards import BinShard
from lmprep.shards.write.chat import chat_settings, chat_sources
from lmprep.shards.write.encoding import (
    RESTORE_CORPUS,
    Job,
    Task,
    Tasks,
    group_parts,
    run_task,
    task_bytes,
)
from lmprep.shards.write.lost_text import measure_lost_text
from lmprep.shards.write.pt_rows import finished_rows, write_pt_split
from lmprep.storage.files import StrPath, hash_json
from lmprep.storage.manifests import FileRecord
from lmprep.storage.output_folder import OutputFolder, open_output
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.loading import load_tokenizer, open_saved, with_stored_separator
from lmprep.tokenize.split_rules import SplitRuleName
from lmprep.units import parse_count
from lmprep.workers import Engine, Runner, task_runner, thread_runner


class Written(NamedTuple):
    files: list[TokenFile]
    segments: list[SourceSegment]
    other_files: list[FileRecord]


def shard(
    corpus: StrPath,
    out: StrPath,
    *,
    tokenizer: StrPath | None = None,
    format: Literal["bin", "pt"] = "bin",
    seq_len: int | None = None,
    shard_tokens: int | str = DEFAULT_SHARD_TOKENS,
    bos: bool = False,
    eod: str | None = None,
    split_rule: SplitRuleName | None = None,
    chat_template: StrPath | None = None,
    allow_lossy: bool = False,
    replace: bool = False,
    prune: bool = False,
    workers: int | None = None,
    engine: Engine = "local",
) -> ShardsSummary:
    """Encode a corpus into token shards in `out`; return tokens and documents per source.

    `tokenizer` is a folder from `train_tokenizer`, a SentencePiece `.model`, a `tokenizer.json`,
    a Hugging Face Hub name, or "bytes"; by default, the one that `out` already has. A rerun keeps
    the shards that are still right and appends. Anything else needs `replace` or `prune`.
    Conversations are rendered with the file `chat_template`, or else the tokenizer's template.
    """
    settings = _settings(format, seq_len, shard_tokens, bos)
    source = _open_corpus(Path(corpus))
    chats = chat_sources(source, format, chat_template)
    if tokenizer is None and eod is not None:
        raise LmprepError("--eod names a token of --tokenizer; give both, or neither")
    if tokenizer is None and split_rule is not None:
        raise LmprepError("--split-rule is that of --tokenizer; give both, or neither")
    given = None if tokenizer is None else load_tokenizer(tokenizer, eod=eod, split_rule=split_rule)
    if given:
        given.check_bos(bos)

    with (
        open_output(Path(out), "shard", ShardsManifest) as output,
        task_runner(workers, engine, threads=True) as runner,
    ):
        encoder = given or _carried_tokenizer(output)
        earlier = None if replace else output.previous
        if earlier and eod is None:
            encoder = with_stored_separator(encoder, earlier.tokenizer)
        encoder.check_bos(bos)
        note(f"Each document ends with {encoder.separator()!r}, id {encoder.info.eod_id}")
        kept = earlier if earlier and encoder.info.encodes_as(earlier.tokenizer) else None
        if chats:
            encoder.info = chat_settings(encoder.info, chat_template, kept)
        elif kept and kept.tokenizer:  # other settings for exports are no reason to rewrite it
            encoder.info = kept.tokenizer
        folders = Path(corpus).resolve(), output.folder, output.work
        job = Job(*folders, encoder.info, bos, settings["shard_tokens"], chats)
        tasks = _plan(job, source.parts, settings, output.previous)
        if not replace:
            require_same_settings(output, encoder, format, settings)
            require_append(output, job, tasks, encoder, prune)
        unchanged = output.previous if _is_done(output.previous, tasks) else None
        if unchanged:
            lost_text = unchanged.lost_text
        else:
            lost_text = measure_lost_text(job.corpus, source.parts, encoder, allow_lossy)
        _claim(output, tasks, encoder, format, stays_finished=bool(unchanged))
        encode = partial(_encode, runner=runner, local=encoder if engine == "local" else None)
        if format == "pt":
            written = _write_pt(output, runner, tasks, encode, settings["seq_len"])
        else:
            written = {
                name: Written([s.file for s in shards], [s.segment for s in shards], [])
                for name, shards in encode(tasks).items()
            }
        manifest = ShardsManifest(
            format=format,
            vocab_size=encoder.info.vocab_size,
            tokenizer=encoder.info,
            settings=settings,
            counts=source.counts(),
            lost_text=lost_text,
            sequences=list(_sequences(source, tasks, written)),
            files=[file for split in written.values() for file in split.files],
            other_files=[file for split in written.values() for file in split.other_files],
        )
        output.finish(manifest)
    return manifest.summary()


def _settings(
    format: str, seq_len: int | None, shard_tokens: int | str, bos: bool
) -> dict[str, Any]:
    if format not in ("bin", "pt"):
        raise LmprepError(f"unknown format {format!r}; {suggest(format, ['bin', 'pt'])}")
    if format == "bin" and seq_len is not None:
        raise LmprepError("--seq-len is for --format pt; `bin` shards serve every length")
    if seq_len is not None and seq_len < 1:
        raise LmprepError(f"--seq-len must be at least 1, not {seq_len}")
    try:
        tokens = parse_count(shard_tokens)
    except LmprepError as error:
        raise LmprepError(f"--shard-tokens: {error}") from None
    if tokens < 1:
        raise LmprepError("--shard-tokens must be at least 1")
    if format == "pt":
        seq_len, tokens = seq_len or DEFAULT_SEQ_LEN, min(tokens, MAX_PT_TOKENS)
    return {"seq_len": seq_len, "shard_tokens": tokens, "bos": bos}


def _carried_tokenizer(output: OutputFolder[ShardsManifest]) -> Tokenizer:
    if not output.previous or not output.previous.tokenizer:
        raise LmprepError(
            f"give --tokenizer, as {output.folder} holds no shards yet: a folder from "
            "`lmprep tokenize`, a tokenizer's file, a Hugging Face Hub name, or `bytes`"
        )
    return open_saved(output.folder / TOKENIZER_FOLDER, output.previous.tokenizer)


def _open_corpus(folder: Path) -> CorpusManifest:
    corpus = CorpusManifest.read(folder)
    if not corpus.parts:
        raise LmprepError(f"{folder} holds no documents; see what `lmprep ingest` dropped")
    for part in corpus.parts:  # contents are hashed by the tasks that read them
        part.file.check(folder, RESTORE_CORPUS, contents=False)
    return corpus


def _earlier_work(
    previous: ShardsManifest,
) -> tuple[dict[str, str | None], dict[str | None, list[BinShard]]]:
    """The key of each earlier task by its stem, and its `bin` shards by its key."""
    keys: dict[str, str | None] = {}
    shards: dict[str | None, list[BinShard]] = defaultdict(list)
    files = {file.path: file for file in previous.files}
    for sequence in previous.sequences:
        for number, segment in enumerate(sequence.segments):
            assert segment.index
            keys[segment.index.path.rpartition("-")[0]] = segment.made_from
            if previous.format == "bin":
                file = files[sequence.spans[number].file]
                shards[segment.made_from].append(BinShard(file=file, segment=segment))
    return keys, shards


def _plan(
    job: Job, parts: list[Part], settings: dict[str, Any], previous: ShardsManifest | None
) -> Tasks:
    finished, earlier = _earlier_work(previous) if previous else ({}, {})
    by_name: dict[SplitName, list[Part]] = defaultdict(list)
    for part in parts:
        by_name[part.source, part.split].append(part)
    key = hash_json([settings, job.tokenizer.hash, job.tokenizer.bos_id if job.bos else None])
    keys = dict.fromkeys(job.chat_sources, hash_json([key, job.tokenizer.plain()]))
    limit = task_bytes(sum(part.text_bytes for part in parts))
    return {
        name: [
            Task(job, made_from, stem, group, earlier.get(made_from, []))
            for made_from, stem, group in group_parts(
                by_name[name], keys.get(name[0], key), limit, finished
            )
        ]
        for name in sorted(by_name, key=lambda name: (name[0], SPLITS.index(name[1])))
    }


def _is_done(previous: ShardsManifest | None, tasks: Tasks) -> bool:
    sequences = previous.sequences if previous else []
    before = {segment.made_from for sequence in sequences for segment in sequence.segments}
    return before == {task.key for split in tasks.values() for task in split}


def _claim(
    output: OutputFolder[ShardsManifest],
    tasks: Tasks,
    tokenizer: Tokenizer,
    format: str,
    *,
    stays_finished: bool,
) -> None:
    """Claim the shards and the tokenizer's files, and save the tokenizer unless it is there."""
    names = [task.stem for split in tasks.values() for task in split]
    if format == "pt":
        names += [path for name in tasks for path in pt_claims(*name)]
    carried = tokenizer_files(tokenizer.info)
    output.claim({*names, *(file.path for file in carried)}, stays_finished=stays_finished)
    if any(file.fault(output.folder) for file in carried):
        tokenizer.save(output.folder / TOKENIZER_FOLDER)


def _write_pt(
    output: OutputFolder[ShardsManifest],
    runner: Runner,
    tasks: Tasks,
    encode: Callable[[Tasks], dict[SplitName, list[BinShard]]],
    stride: int,
) -> dict[SplitName, Written]:
    """What is not yet in rows goes by way of `bin` files, which `finish` deletes."""
    starts = {
        name: finished_rows(output, name, [task.key for task in split], stride)
        for name, split in tasks.items()
    }
    written = {}
    for name, shards in encode({n: tasks[n][starts[n].tasks :] for n in tasks}).items():
        files, index = write_pt_split(output.folder, runner, name, starts[name], shards, stride)
        written[name] = Written(files, starts[name].segments + [s.segment for s in shards], [index])
    return written


def _sequences(
    corpus: CorpusManifest, tasks: Tasks, written: dict[SplitName, Written]
) -> Iterator[SourceSplit]:
    places = {part.file.path: n for n, group in enumerate(corpus.groups) for part in group.parts}
    for name, (files, segments, _) in written.items():
        arrivals = {task.key: places[task.parts[0].file.path] for task in tasks[name]}
        segments = [s.changed(arrival=arrivals[s.made_from or ""]) for s in segments]
        yield SourceSplit.of(
            *name, [FileSpan(file.path, 0, file.tokens) for file in files], segments
        )


def _encode(
    tasks: Tasks, runner: Runner, local: Tokenizer | None
) -> dict[SplitName, list[BinShard]]:
    largest_first = sorted(
        (task for split in tasks.values() for task in split), key=lambda task: -task.text_bytes
    )
    # Local tasks hand their batches to shared threads, so that every core has work to the end.
    # Enough batches wait for a last task to fill the cores, and so few that memory stays small.
    ahead = min(runner.workers + 1, 16)
    shared = local and runner.workers > 1
    with thread_runner(runner.workers, ahead) if shared else nullcontext() as encoders:
        run = partial(run_task, tokenizer=local, encoders=encoders)
        results = runner.map_with_progress(run, largest_first, "shard", lambda t: t.text_bytes)
    made = {task.key: shards for task, shards in zip(largest_first, results, strict=True)}
    return {name: [s for task in split for s in made[task.key]] for name, split in tasks.items()}

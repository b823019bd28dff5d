"""`lmprep shard`: a corpus becomes token shards."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lmprep.errors import LmprepError, suggest
from lmprep.prep.corpus import CorpusManifest, Part
from lmprep.progress import progress
from lmprep.shards.formats.pt import DEFAULT_SEQ_LEN, MAX_PT_TOKENS, pt_claims
from lmprep.shards.manifest import (
    SPLITS,
    ShardsManifest,
    SourceSegment,
    SourceSplit,
    Span,
    TokenFile,
)
from lmprep.shards.write.encoding import (
    Encoders,
    Job,
    Task,
    group_parts,
    run_task,
    task_bytes,
)
from lmprep.shards.write.pt_files import pack, packed_start
from lmprep.shards.write.shard_files import DEFAULT_SHARD_TOKENS, Shard
from lmprep.shards.write.workspace import Workspace, open_workspace
from lmprep.storage.files import StrPath, hash_json
from lmprep.storage.manifests import FileRecord
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.loading import load_tokenizer
from lmprep.units import parse_count
from lmprep.workers import Engine, Runner, task_runner

Name = tuple[str, str]  # a source and a split
Tasks = dict[Name, list[Task]]


class Written(NamedTuple):
    files: list[TokenFile]
    segments: list[SourceSegment]
    other_files: list[FileRecord]


def shard(
    corpus: StrPath,
    out: StrPath,
    *,
    tokenizer: StrPath,
    format: Literal["bin", "pt"] = "bin",
    seq_len: int | None = None,
    shard_tokens: int | str = DEFAULT_SHARD_TOKENS,
    bos: bool = False,
    eod: str | None = None,
    workers: int | None = None,
    engine: Engine = "local",
) -> dict[str, Any]:
    """Encode a corpus into token shards in `out`; return tokens and documents per source.

    `tokenizer` is a folder from `train_tokenizer`, a SentencePiece `.model`, a `tokenizer.json`,
    a Hugging Face Hub name, or "bytes". A rerun keeps the shards that are still right.
    """
    settings = _settings(format, seq_len, shard_tokens, bos)
    source = _open_corpus(Path(corpus))
    encoder = load_tokenizer(tokenizer, eod=eod)
    if bos and encoder.info.bos_id is None:
        raise LmprepError(f"{tokenizer} has no beginning-of-text token; leave out --bos")

    with (
        open_workspace(Path(out), "shard", ShardsManifest) as workspace,
        task_runner(workers, engine, threads=True) as runner,
    ):
        folders = Path(corpus).resolve(), workspace.folder, workspace.work
        job = Job(*folders, encoder.info, bos, settings["shard_tokens"])
        tasks = _plan(job, source.parts, settings, workspace.previous)
        _claim(workspace, tasks, encoder, format)
        encode = partial(_encode, runner=runner, local=encoder if engine == "local" else None)
        if format == "pt":
            written = _write_pt(workspace, runner, tasks, encode, settings["seq_len"])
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
            sequences=list(_sequences(source, tasks, written)),
            files=[file for split in written.values() for file in split.files],
            other_files=[file for split in written.values() for file in split.other_files],
        )
        workspace.finish(manifest)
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


def _open_corpus(folder: Path) -> CorpusManifest:
    corpus = CorpusManifest.read(folder)
    if not corpus.parts:
        raise LmprepError(f"{folder} holds no documents; see what `lmprep ingest` dropped")
    for part in corpus.parts:  # contents are hashed by the tasks that read them
        if fault := part.file.fault(folder, contents=False):
            raise LmprepError(f"{fault}; restore it, or run `lmprep ingest` again")
    return corpus


def _earlier_work(
    previous: ShardsManifest,
) -> tuple[dict[str, str | None], dict[str | None, list[Shard]]]:
    """The key of each earlier task by its stem, and its `bin` shards by its key."""
    keys: dict[str, str | None] = {}
    shards: dict[str | None, list[Shard]] = defaultdict(list)
    files = {file.path: file for file in previous.files}
    for sequence in previous.sequences:
        for number, segment in enumerate(sequence.segments):
            assert segment.index
            keys[segment.index.path.rpartition("-")[0]] = segment.made_from
            if previous.format == "bin":
                file = files[sequence.spans[number].file]
                shards[segment.made_from].append(Shard(file=file, segment=segment))
    return keys, shards


def _plan(
    job: Job, parts: list[Part], settings: dict[str, Any], previous: ShardsManifest | None
) -> Tasks:
    finished, earlier = _earlier_work(previous) if previous else ({}, {})
    by_name: dict[Name, list[Part]] = defaultdict(list)
    for part in parts:
        by_name[part.source, part.split].append(part)
    key = hash_json([settings, job.tokenizer.hash, job.tokenizer.bos_id if job.bos else None])
    limit = task_bytes(sum(part.text_bytes for part in parts))
    return {
        name: [
            Task(job, made_from, stem, group, earlier.get(made_from, []))
            for made_from, stem, group in group_parts(by_name[name], key, limit, finished)
        ]
        for name in sorted(by_name, key=lambda name: (name[0], SPLITS.index(name[1])))
    }


def _claim(
    workspace: Workspace[ShardsManifest], tasks: Tasks, tokenizer: Tokenizer, format: str
) -> None:
    names = [task.stem for split in tasks.values() for task in split]
    if format == "pt":
        names += [path for name in tasks for path in pt_claims(*name)]
    sequences = workspace.previous.sequences if workspace.previous else []
    before = {segment.made_from for sequence in sequences for segment in sequence.segments}
    unchanged = before == {task.key for split in tasks.values() for task in split}
    workspace.claim(names, tokenizer, stays_finished=unchanged)


def _write_pt(
    workspace: Workspace[ShardsManifest],
    runner: Runner,
    tasks: Tasks,
    encode: Callable[[Tasks], dict[Name, list[Shard]]],
    stride: int,
) -> dict[Name, Written]:
    """Encode to `bin` what is not yet in rows, and pack it. `finish` deletes the `bin` files."""
    starts = {
        name: packed_start(workspace, name, [task.key for task in split], stride)
        for name, split in tasks.items()
    }
    written = {}
    for name, shards in encode({n: tasks[n][starts[n].tasks :] for n in tasks}).items():
        files, index = pack(workspace.folder, runner, name, starts[name], shards, stride)
        written[name] = Written(files, starts[name].segments + [s.segment for s in shards], [index])
    return written


def _sequences(
    corpus: CorpusManifest, tasks: Tasks, written: dict[Name, Written]
) -> Iterator[SourceSplit]:
    places = {part.file.path: n for n, group in enumerate(corpus.groups) for part in group.parts}
    for name, (files, segments, _) in written.items():
        arrivals = {task.key: places[task.parts[0].file.path] for task in tasks[name]}
        segments = [s.changed(arrival=arrivals[s.made_from or ""]) for s in segments]
        yield SourceSplit.of(*name, [Span(file.path, 0, file.tokens) for file in files], segments)


def _encode(tasks: Tasks, runner: Runner, local: Tokenizer | None) -> dict[Name, list[Shard]]:
    largest_first = sorted(
        (task for split in tasks.values() for task in split), key=lambda task: -task.text_bytes
    )
    made = {}
    with (
        Encoders(runner.workers) if local and runner.workers > 1 else nullcontext() as encoders,
        progress("shard", sum(task.text_bytes for task in largest_first), "bytes") as advance,
    ):
        results = runner.map(partial(run_task, tokenizer=local, encoders=encoders), largest_first)
        for task, shards in zip(largest_first, results, strict=True):
            made[task.key] = shards
            advance(task.text_bytes)
    return {name: [s for task in split for s in made[task.key]] for name, split in tasks.items()}

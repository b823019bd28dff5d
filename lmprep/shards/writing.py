"""`lmprep shard`: a corpus becomes token shards."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lmprep.errors import LmprepError, suggest
from lmprep.files import StrPath, hash_json
from lmprep.prep.corpus import CorpusManifest, Part
from lmprep.progress import progress
from lmprep.shards.encoding import Job, Task, group_parts, run_task, task_bytes
from lmprep.shards.manifest import (
    SPLITS,
    ShardsManifest,
    SourceSplit,
    Span,
    file_name,
)
from lmprep.shards.packing import Packed, pack, packed_start
from lmprep.shards.pt import DEFAULT_SEQ_LEN, MAX_PT_TOKENS, ending_paths
from lmprep.shards.shard_files import DEFAULT_SHARD_TOKENS, Shard
from lmprep.shards.workspace import open_workspace
from lmprep.tasks import Engine, Runner, task_runner
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.loading import load_tokenizer
from lmprep.units import parse_count

Name = tuple[str, str]  # a source and a split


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
        folder, stride = workspace.folder, settings["seq_len"]
        job = Job(
            Path(corpus).resolve(),
            folder,
            workspace.work,
            encoder.info,
            bos,
            settings["shard_tokens"],
        )
        tasks = _plan(job, source.parts, settings, workspace.previous)
        names = [task.stem for split in tasks.values() for task in split]
        if stride:
            names += [path for name in tasks for path in ending_paths(*name)]
        keys = {task.key for split in tasks.values() for task in split}
        workspace.claim(names, encoder, stays_finished=keys == _keys(workspace.previous))
        packed: dict[Name, Packed] = {}
        for name in tasks if stride else ():
            packed[name] = packed_start(workspace, name, [t.key for t in tasks[name]], stride)
            del tasks[name][: packed[name].tasks]
        made = _encode(tasks, runner, encoder if engine == "local" else None)

        sequences, all_files, indexes = [], [], []
        for name, shards in made.items():
            files, segments = [s.file for s in shards], [s.segment for s in shards]
            if stride:
                files, index = pack(workspace, runner, name, packed[name], shards, stride)
                segments = packed[name].segments + segments
                indexes.append(index)
            spans = [Span(file.path, 0, file.tokens) for file in files]
            sequences.append(SourceSplit.of(*name, spans, segments))
            all_files += files
        manifest = ShardsManifest(
            format=format,
            vocab_size=encoder.info.vocab_size,
            tokenizer=encoder.info,
            settings=settings,
            counts=source.counts(),
            sequences=sequences,
            files=all_files,
            other_files=indexes,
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
    if (tokens := parse_count(shard_tokens)) < 1:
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


def _plan(
    job: Job, parts: list[Part], settings: dict[str, Any], previous: ShardsManifest | None
) -> dict[Name, list[Task]]:
    earlier: dict[str, list[Shard]] = {}
    files = {file.path: file for file in previous.files} if previous else {}
    for sequence in previous.sequences if previous else ():
        for number, segment in enumerate(sequence.segments):
            shards = earlier.setdefault(segment.made_from or "", [])
            if previous and previous.format == "bin":
                shards.append(Shard(file=files[sequence.spans[number].file], segment=segment))

    by_name: dict[Name, list[Part]] = defaultdict(list)
    for part in parts:
        by_name[part.source, part.split].append(part)
    key = hash_json([settings, job.tokenizer.hash, job.tokenizer.bos_id if job.bos else None])
    limit = task_bytes(sum(part.text_bytes for part in parts))
    return {
        name: [
            Task(job, made_from, _stem(group[0]), group, earlier.get(made_from, []))
            for made_from, group in group_parts(by_name[name], key, limit, earlier)
        ]
        for name in sorted(by_name, key=lambda name: (name[0], SPLITS.index(name[1])))
    }


def _keys(manifest: ShardsManifest | None) -> set[str | None]:
    sequences = manifest.sequences if manifest else []
    return {segment.made_from for sequence in sequences for segment in sequence.segments}


def _stem(part: Part) -> str:
    return f"{file_name(part.source)}/{Path(part.file.path).stem}"


@contextmanager
def _encoders(workers: int) -> Iterator[Runner | None]:
    """Threads that all local tasks share, so that every core has work until the last batch."""
    if workers == 1:
        yield None
        return
    with task_runner(workers, threads=True) as pool:
        yield replace(pool, workers=1)  # each task queues only one worker's share of batches


def _encode(
    tasks: dict[Name, list[Task]], runner: Runner, local: Tokenizer | None
) -> dict[Name, list[Shard]]:
    largest_first = sorted(
        (task for split in tasks.values() for task in split), key=lambda task: -task.text_bytes
    )
    made = {}
    with (
        _encoders(runner.workers if local else 1) as encoders,
        progress("shard", sum(task.text_bytes for task in largest_first), "bytes") as advance,
    ):
        results = runner.map(partial(run_task, tokenizer=local, encoders=encoders), largest_first)
        for task, shards in zip(largest_first, results, strict=True):
            made[task.key] = shards
            advance(task.text_bytes)
    return {name: [s for task in split for s in made[task.key]] for name, split in tasks.items()}

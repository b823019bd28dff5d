"""What sharding a corpus again would take away from the shards that are already there."""

from collections.abc import Iterator
from itertools import chain, groupby

from lmprep.errors import LmprepError
from lmprep.prep.corpus import read_part
from lmprep.shards.formats.origins import Origins
from lmprep.shards.identity import extend_digest, format_digest
from lmprep.shards.manifest import ShardsManifest, SourceSegment, SourceSplit
from lmprep.shards.write.bin_shards import EncodedDocuments
from lmprep.shards.write.encoding import Job, Task, Tasks, encode_task
from lmprep.storage.files import new_hash
from lmprep.storage.output_folder import OutputFolder
from lmprep.tokenize.base import Tokenizer


def require_same_settings(
    output: OutputFolder[ShardsManifest], tokenizer: Tokenizer, format: str, settings: dict
) -> None:
    if (previous := output.previous) is None:
        return
    before, now = previous.settings | {"format": previous.format}, settings | {"format": format}
    changes = [
        f"shards made with {_flag(key, before.get(key))}, not {_flag(key, value)}"
        for key, value in now.items()
        if before.get(key) != value
    ]
    if not previous.tokenizer or previous.tokenizer.hash != tokenizer.info.hash:
        changes.append("shards of another tokenizer or --eod (leave both out to keep theirs)")
    elif settings["bos"] and previous.tokenizer.bos_id != tokenizer.info.bos_id:
        changes.append("shards with another BOS token (leave out --tokenizer to keep theirs)")
    elif previous.chat_template not in (None, tokenizer.info.chat_template):
        changes.append("conversations in another --chat-template (leave it out to keep theirs)")
    output.refuse_to_replace(changes)


def _flag(key: str, value: object) -> str:
    flag = f"--{key.replace('_', '-')}"
    return flag if value is True else f"{flag} {value}" if value else f"no {flag}"


def require_append(
    output: OutputFolder[ShardsManifest], job: Job, tasks: Tasks, tokenizer: Tokenizer, prune: bool
) -> None:
    """Refuse unless each stored split is the start of the new one, as the runs on it expect."""
    changed, gone = [], []
    for stored in output.previous.sequences if output.previous else ():
        new = tasks.get((stored.source, stored.split), [])
        if not (lost := _lost_work(stored, new, tokenizer)):
            continue
        name = f"the {stored.split} tokens of {stored.source!r}"
        if not new:
            gone.append(name)
        elif all(missing := _missing_files(job, stored, lost, new)):
            gone.append(f"{name} from {min(missing[0])}")
        else:
            changed.append(f"{name}, whose text or order in {job.corpus} is different")
    output.refuse_to_replace(changed)
    if not prune:
        output.refuse_to_prune(gone)


def _lost_work(
    stored: SourceSplit, new: list[Task], tokenizer: Tokenizer
) -> list[list[SourceSegment]]:
    """The segments of each earlier task that would change, go, or have new text put before it."""
    old = {key: list(made) for key, made in groupby(stored.segments, lambda s: s.made_from)}
    keys, last = [task.key for task in new], len(old) - 1
    if keys[: len(old)] == list(old):
        return []
    if keys[:last] == list(old)[:last]:  # perhaps the last input has only grown
        documents = chain.from_iterable(encode_task(task, tokenizer) for task in new[last:])
        if _start_with(documents, old[stored.segments[-1].made_from]):
            return []
    return [old[key] for key in old.keys() - set(keys)] or list(old.values())


def _start_with(batches: Iterator[EncodedDocuments], segments: list[SourceSegment]) -> bool:
    """Whether the first documents are those of `segments`, with the same ids and origins."""
    rest = next(batches, None)
    for segment in segments:
        digest, origins, left = 0, [], segment.documents or 0
        while left:
            if rest is None:
                return False
            taken, rest = rest.split(left)
            digest = extend_digest(digest, taken.ids, taken.lengths)
            origins.append(taken.origins)
            left -= len(taken.lengths)
            rest = rest if len(rest.lengths) else next(batches, None)
        places = new_hash()
        for block in Origins.join(origins).blocks():
            places.update(block)
        assert segment.origins
        if (format_digest(digest), places.hexdigest()) != (segment.digest, segment.origins.hash):
            return False
    return True


def _missing_files(
    job: Job, stored: SourceSplit, lost: list[list[SourceSegment]], new: list[Task]
) -> list[set[str]]:
    """For each lost task, its input files that no longer give the split any text."""
    done = {segment.made_from for segment in stored.segments}
    parts = (part for task in new if task.key not in done for part in task.parts)
    batches = (batch for part in parts for batch in read_part(job.corpus, part, ["file"]))
    present = {name for batch in batches for name in batch["file"].unique().to_pylist()}
    kept = {task.key for task in new}
    return [
        set() if segments[0].made_from in kept else _input_files(job, segments) - present
        for segments in lost
    ]


def _input_files(job: Job, segments: list[SourceSegment]) -> set[str]:
    try:
        return {
            name
            for segment in segments
            if segment.origins
            for name in Origins.read(job.out / segment.origins.path, segment.documents or 0).names
        }
    except LmprepError:  # damaged, so nothing shows that a file has gone
        return set()

"""Check a shards folder: sizes, hashes, indexes, origins, masks and the range of the ids."""

from pathlib import Path

import numpy as np

from lmprep.errors import LmprepError
from lmprep.shards.identity import digest_of
from lmprep.shards.manifest import SourceSegment
from lmprep.shards.reader import Shards, TokenSequence
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import Manifest
from lmprep.workers import task_runner


def verify_shards(folder: StrPath) -> list[str]:
    """Every fault, each naming its file. An unreadable manifest raises."""
    shards = Shards(folder)
    return file_faults(shards.folder, shards.manifest) or _content_faults(shards)


def file_faults(folder: Path, manifest: Manifest) -> list[str]:
    """The files that are missing, or whose size or hash is wrong."""
    files = manifest.stored_files()
    with task_runner(None, threads=True) as runner:
        found = runner.map_with_progress(lambda f: f.fault(folder), files, "hash", lambda f: f.size)
    return [fault for fault in found if fault]


def _content_faults(shards: Shards) -> list[str]:
    sequences = (shards.sequence(s.source, s.split) for s in shards.manifest.sequences)
    tasks = [(sequence, *placed) for sequence in sequences for placed in sequence.placed_segments()]
    with task_runner(None, threads=True) as runner:
        found = runner.map_with_progress(
            lambda task: _segment_fault(*task), tasks, "check ids", lambda t: t[2].tokens, "tokens"
        )
    return [fault for fault in found if fault]


def _segment_fault(sequence: TokenSequence, start: int, segment: SourceSegment) -> str | None:
    """Once the hashes match, this finds what was wrong when the manifest was written."""
    try:
        bounds = sequence.bounds_in(segment)
        if digest_of(sequence, start + bounds, sequence.vocab_size) != segment.digest:
            path = next(sequence.locate(start, start + 1)).reader.path
            return f"the tokens in {path} differ from those that the manifest identifies"
        if segment.masks and sequence.masks_in(segment).hold(bounds).any():
            return f"{sequence.folder / segment.masks.path} does not fit the documents' bounds"
        if segment.origins:
            origins = sequence.origins_in(segment)
            if np.any(origins.files >= len(origins.names)):
                return f"{sequence.folder / segment.origins.path} points to a file that it lacks"
    except LmprepError as error:
        return str(error)
    return None

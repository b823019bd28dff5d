"""Add an import to an earlier one in the same folder."""

from collections import Counter
from pathlib import Path
from typing import Any

from lmprep.errors import LmprepError
from lmprep.shards.identity import identity_of
from lmprep.shards.interchange.adopting import Adopter, stored_path
from lmprep.shards.interchange.finding import Found
from lmprep.shards.manifest import ShardsManifest, SourceSplit, SplitName
from lmprep.storage.manifests import MANIFEST_NAME
from lmprep.storage.output_folder import OutputFolder
from lmprep.tokenize.info import TokenizerInfo


def kept_splits(
    output: OutputFolder[ShardsManifest],
    names: set[SplitName],
    found: list[Found],
    vocab_size: int,
    tokenizer: TokenizerInfo | None,
) -> list[SourceSplit]:
    """What stays of an earlier import: all that shares no name or file with this one."""
    folder, previous = output.folder, output.previous
    for item in found:
        if output.owns(item.path):
            raise LmprepError(f"{item.path} belongs to {folder}; choose another output folder")
    if not previous:
        return []
    paths = {stored_path(item.path, folder) for item in found}
    kept = [
        stored
        for stored in previous.sequences
        if (stored.source, stored.split) not in names
        and paths.isdisjoint(span.file for span in stored.spans)
    ]
    if kept and not _same_vocabulary(previous, vocab_size, tokenizer):
        raise LmprepError(
            f"{folder} already holds {kept[0].source!r}, with another vocabulary or tokenizer; "
            "give the same --vocab-size, --tokenizer and --eod-id, or choose another output folder"
        )
    if not (folder / MANIFEST_NAME).exists():
        _check_intact(folder, previous, kept)
    return kept


def _same_vocabulary(stored: ShardsManifest, size: int, tokenizer: TokenizerInfo | None) -> bool:
    same_ids = tokenizer.encodes_as(stored.tokenizer) if tokenizer else stored.tokenizer is None
    return same_ids and stored.vocab_size == size


def _check_intact(folder: Path, previous: ShardsManifest, kept: list[SourceSplit]) -> None:
    """An import that stopped may have half replaced a source that this one would keep."""
    converted = {file.path: file for file in previous.files if not file.in_place}
    for sequence in kept:
        own = [converted[span.file] for span in sequence.spans if span.file in converted]
        if any(file.fault(folder) for file in (*own, *sequence.sidecars())):
            raise LmprepError(
                f"the import of {sequence.source!r} into {folder} is unfinished; "
                "import that source again first"
            )


def losses(previous: ShardsManifest, merged: ShardsManifest, adopter: Adopter) -> list[str]:
    """What `merged` would take away. More tokens after the stored ones take nothing."""
    if not _same_vocabulary(previous, merged.vocab_size, merged.tokenizer):
        return ["an import with another vocabulary, tokenizer or separator"]
    found = []
    for stored in previous.sequences:
        new = merged.find(stored.source, stored.split)
        name = f"the {stored.split} tokens of {stored.source!r}"
        if new is None:
            found.append(f"{name}, whose files would get another --name or --split")
        elif new.segments != stored.segments and not _continues(stored, new, adopter):
            found.append(f"{name}, which came from other files or flags (--name adds a source)")
    return found


def _continues(stored: SourceSplit, new: SourceSplit, adopter: Adopter) -> bool:
    pairs = zip(stored.segments, new.segments, strict=False)
    if any(old.tokens == now.tokens and old.origins != now.origins for old, now in pairs):
        return False
    try:
        return adopter.opened(new).prefix(stored.tokens).identity == identity_of(stored.segments)
    except LmprepError:  # the new tokens are fewer, or no document ends there
        return False


def begins_with_bos(
    adopter: Adopter, info: TokenizerInfo | None, previous: ShardsManifest | None, *, stated: bool
) -> bool:
    """As `stated` or stored, which is checked; in a new folder, by each split's first token."""
    bos_id = info.bos_id if info else None
    if stated and bos_id is None:
        raise LmprepError("--bos needs a --tokenizer that has a beginning-of-text token")
    lacking = [s for s in adopter.sequences if adopter.opened(s).read(0, 1)[0] != bos_id]
    if not (stated or (previous and previous.settings.get("bos") and bos_id is not None)):
        return not (previous or lacking) and info is not None and bos_id != info.eod_id
    if lacking:
        fix = "leave out --bos" if stated else "those already imported do, so use another folder"
        raise LmprepError(f"the tokens of {lacking[0].source!r} do not begin with a BOS; {fix}")
    return True


def _as_ingest_counts(counts: Counter[str]) -> dict[str, Any]:
    dropped = {reason: counts[reason] for reason in ("null", "empty") if counts[reason]}
    return {"read": counts.total(), "kept": counts["kept"], "repaired": 0, "dropped": dropped}


def merge(
    previous: ShardsManifest | None,
    kept: list[SourceSplit],
    adopter: Adopter,
    tokenizer: TokenizerInfo | None,
) -> ShardsManifest:
    sequences = sorted([*kept, *adopter.sequences], key=lambda s: (s.source, s.split))
    files = {file.path: file for file in (previous.files if previous else [])} | adopter.files
    used = dict.fromkeys(span.file for sequence in sequences for span in sequence.spans)
    old, new = {s.source for s in kept}, {s.source for s in adopter.sequences}
    # Counts are per source, so one whose splits come from two imports has none.
    counts = {s: c for s, c in (previous.counts if previous else {}).items() if s in old - new}
    counts |= {s: _as_ingest_counts(c) for s, c in adopter.counts.items() if s not in old}
    return ShardsManifest(
        format="imported",
        vocab_size=adopter.vocab_size,
        tokenizer=tokenizer,
        counts=dict(sorted(counts.items())),
        sequences=sequences,
        files=[files[path] for path in used],
    )

"""Reads a run's two logs, and checks them against the marks that a checkpoint has of them.

A *mark* is the size and hash that a log had when the checkpoint was saved.
"""

import json
from pathlib import Path
from typing import Any

from lmprep.storage.files import new_hash
from lmprep.storage.manifests import FileRecord

METRICS_NAME = "metrics.jsonl"
EVENTS_NAME = "events.jsonl"
UNDONE_NAME = "metrics-undone.jsonl"  # of the steps that a resume or a rollback went back over


def read_log(path: Path, start: int = 0) -> list[dict[str, Any]]:
    """The whole lines from byte `start` on. A killed writer can leave part of one at the end."""
    records = []
    for line in path.read_bytes()[start:].split(b"\n")[:-1] if path.exists() else []:
        try:
            record = json.loads(line)
        except ValueError:
            continue  # before a mark its hash tells; after the last, a power cut can leave anything
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
    return records


def mark_fault(run: Path, mark: FileRecord) -> str | None:
    path = run / mark.path
    if not path.is_file():
        return f"{path} is missing"
    digest = new_hash()
    with path.open("rb") as file:
        digest.update(file.read(mark.size))
    if digest.hexdigest() != mark.hash:
        return f"{path} has changed or was cut short: it differs from what a checkpoint recorded"
    return None

"""Writes `metrics.jsonl` and `events.jsonl`."""

import json
import math
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lmprep.curriculum.accounting.run_logs import (
    EVENTS_NAME,
    METRICS_NAME,
    UNDONE_NAME,
    mark_fault,
    read_log,
)
from lmprep.errors import LmprepError
from lmprep.storage.files import new_hash
from lmprep.storage.manifests import FileRecord


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(_plain(record)).encode() + b"\n"


def _append(path: Path, text: bytes, *, sync: bool) -> None:
    try:
        with path.open("ab") as file:
            file.write(text)
            if sync:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise LmprepError(
            f"cannot write {path} ({error.strerror}); fix that and run the same command again: "
            "the run resumes from its last checkpoint"
        ) from error


def _whole_lines(content: bytes) -> bytes:
    """Without any part of a line that a killed writer left."""
    return content[: content.rfind(b"\n") + 1]


class _Log:
    """Hashes what it writes and not what is on disk, so no checkpoint takes in another's edit."""

    def __init__(self, path: Path, content: bytes) -> None:
        self.path, self.size, self.digest = path, len(content), new_hash()
        self.digest.update(content)
        _append(path, b"", sync=False)
        os.truncate(path, self.size)

    def append(self, text: bytes, *, sync: bool) -> None:
        _append(self.path, text, sync=sync)
        self.digest.update(text)
        self.size += len(text)


class RunLogs:
    """Nothing is touched until `rewind`, which must come first."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._logs: dict[str, _Log] = {}

    def events(self) -> list[dict[str, Any]]:
        return read_log(self.folder / EVENTS_NAME)

    def append_metrics(self, record: dict[str, Any]) -> None:
        self._logs[METRICS_NAME].append(_line(record), sync=False)

    def append_event(self, record: dict[str, Any]) -> None:
        """On disk before this returns, since the event is written before it takes effect."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self._logs[EVENTS_NAME].append(_line(record | {"time": time}), sync=True)

    def marks(self) -> list[FileRecord]:
        """The logs as they stand, for a checkpoint to record."""
        self._logs[METRICS_NAME].append(b"", sync=True)
        return [
            FileRecord(path=name, size=log.size, hash=log.digest.hexdigest())
            for name, log in self._logs.items()
        ]

    def rewind(self, marks: list[FileRecord]) -> None:
        """Set aside the metrics after a checkpoint's `marks`; a new run has none. Events stay."""
        for mark in marks:
            if fault := mark_fault(self.folder, mark):
                raise LmprepError(f"{fault}; restore it from a copy, and run this again")
        size = next((mark.size for mark in marks if mark.path == METRICS_NAME), 0)
        metrics = self._content(METRICS_NAME)
        if undone := _whole_lines(metrics[size:]):
            _append(self.folder / UNDONE_NAME, undone, sync=True)
        self._logs[METRICS_NAME] = _Log(self.folder / METRICS_NAME, metrics[:size])
        if EVENTS_NAME not in self._logs:
            events = _whole_lines(self._content(EVENTS_NAME))
            self._logs[EVENTS_NAME] = _Log(self.folder / EVENTS_NAME, events)

    def _content(self, name: str) -> bytes:
        path = self.folder / name
        return path.read_bytes() if path.exists() else b""

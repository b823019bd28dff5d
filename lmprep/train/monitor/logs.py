"""Writes `metrics.jsonl` and `events.jsonl`."""

import json
import math
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lmprep.curriculum.accounting.run_folder import EVENTS_NAME, METRICS_NAME, read_log
from lmprep.errors import LmprepError
from lmprep.storage.files import write_atomic
from lmprep.storage.manifests import FileRecord


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(record: dict[str, Any]) -> str:
    return json.dumps(_plain(record)) + "\n"


def _append(path: Path, text: str, *, sync: bool) -> None:
    try:
        with path.open("a") as file:
            file.write(text)
            if sync:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise LmprepError(
            f"cannot write {path} ({error.strerror}); fix that and run the same command again: "
            "the run resumes from its last checkpoint"
        ) from error


def append_metrics(run: Path, record: dict[str, Any]) -> None:
    _append(run / METRICS_NAME, _line(record), sync=False)


def append_event(run: Path, record: dict[str, Any]) -> None:
    """On disk before this returns, since the event is written before it takes effect."""
    time = datetime.now(UTC).isoformat(timespec="seconds")
    _append(run / EVENTS_NAME, _line(record | {"time": time}), sync=True)


def rewind_logs(run: Path, step: int) -> None:
    """Drop the metrics after `step`, and any part of a line that a killed writer left."""
    kept = [record for record in read_log(run / METRICS_NAME) if record["step"] <= step]
    write_atomic(run / METRICS_NAME, "".join(map(_line, kept)))
    with (run / EVENTS_NAME).open("a+b") as events:
        events.seek(0)
        events.truncate(events.read().rfind(b"\n") + 1)


def log_marks(run: Path) -> list[FileRecord]:
    """The logs as they stand, for a checkpoint to record."""
    _append(run / METRICS_NAME, "", sync=True)
    return [FileRecord.of(run, name) for name in (METRICS_NAME, EVENTS_NAME)]

"""Writes a checkpoint from a thread, while the run trains on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType

from lmprep.progress import warn


class BackgroundSave:
    """One save at a time. None outlives the `with` block, within which the folder is locked."""

    def __init__(self) -> None:
        self.abandoned = threading.Event()  # the save may then end unfinished
        self._pending: Future[None] | None = None

    def start(self, write: Callable[[], None]) -> None:
        assert self._pending is None
        thread = ThreadPoolExecutor(1, thread_name_prefix="lmprep-save")
        self._pending = thread.submit(write)
        thread.shutdown(wait=False)

    def is_running(self) -> bool:
        return bool(self._pending and not self._pending.done())

    def has_failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def wait(self) -> None:
        """Until the save is whole. Its error is raised here."""
        if self._pending:
            error = self._pending.exception()  # still pending, if this wait is interrupted
            self._pending = None
            if error:
                raise error

    def __enter__(self) -> "BackgroundSave":
        return self

    def __exit__(
        self, _kind: type | None, error: BaseException | None, _trace: TracebackType | None
    ) -> None:
        """The save before an error is worth finishing. A second Ctrl-C does not wait for that."""
        if isinstance(error, KeyboardInterrupt):
            self.abandoned.set()
        failure = self._pending.exception() if self._pending else None
        if failure and not self.abandoned.is_set():
            warn(f"the last save failed too: {failure}")

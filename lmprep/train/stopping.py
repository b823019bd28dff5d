"""Turns SIGTERM and Ctrl-C into a request to save and stop at the end of the step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lmprep.train.result import TrainResult


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, passed on once the run is saved, so that it ends the caller's loop too."""

    def __init__(self, result: TrainResult) -> None:
        super().__init__(f"stopped after step {result['steps']:,}")
        self.result = result


@dataclass
class StopRequest:
    signal_name: str | None = None

    def is_made(self) -> bool:
        return self.signal_name is not None


@contextmanager
def catching_signals() -> Iterator[StopRequest]:
    """A second Ctrl-C interrupts at once. A second SIGTERM does not: launchers repeat it."""
    request = StopRequest()

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT and request.signal_name == "SIGINT":
            raise KeyboardInterrupt
        request.signal_name = signal.Signals(number).name

    can_catch = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if can_catch else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""Progress and warnings, on standard error: a live bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lmprep.units import format_bytes, format_count, format_duration

LOG_EVERY_SECONDS = 10.0


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that data cannot steer a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t\u3000" else ascii(c)[1:-1] for c in text)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    note(f"warning: {message}")


def _status(done: int, total: int | None, unit: str, seconds: float) -> str:
    def amount(value: float) -> str:
        return format_bytes(value) if unit == "bytes" else f"{format_count(value)} {unit}"

    rate = done / max(seconds, 1e-9)
    if not total:
        return f"{amount(done)}, {amount(rate)}/s"
    eta = format_duration(max(total - done, 0) / rate) if done else "?"
    return f"{amount(done)} of {amount(total)}, {amount(rate)}/s, ETA {eta}"


@contextmanager
def _display(label: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    if sys.stderr.isatty():
        from rich.console import Console  # would double the time of `lmprep --help`
        from rich.progress import BarColumn, Progress, TextColumn

        with Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task(printable(label), total=total, status="")
            yield lambda done, status: bar.update(task, completed=done, status=status)
        return

    last_line = time.monotonic()

    def log(done: int, status: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= LOG_EVERY_SECONDS:
            last_line = time.monotonic()
            note(f"{label}: {status}")

    yield log


@contextmanager
def progress(label: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield `advance(amount)`. `unit` is "bytes" or a plural noun; `total` may be unknown."""
    started, done = time.monotonic(), 0
    with _display(label, total) as show:

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            show(done, _status(done, total, unit, time.monotonic() - started))

        yield advance

"""Shows a run's progress on standard error: a live panel on a terminal, plain lines in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from lmprep.curriculum.accounting.scores import HeldOutScores
from lmprep.progress import note, printable
from lmprep.units import format_count, format_duration

SHOWN_SOURCES = 8
SHOWN_STATS = 2
SHOWN_DATA_WAIT = 0.05  # from this share of the time on


@dataclass(frozen=True)
class Status:
    step: int
    total_steps: int
    phase: str
    loss: float
    lr: float
    tokens: int
    tokens_per_second: float
    seconds_left: float
    stats: dict[str, float]
    epochs: dict[str, float]
    held_out: HeldOutScores
    utilisation: float | None = None
    data_wait: float = 0.0

    def figures(self) -> str:
        rate = format_count(self.tokens_per_second)
        return f"loss {self.loss:.4f}  lr {self.lr:.3g}  {rate} tokens/s"

    def efficiency(self) -> str:
        parts = [] if self.utilisation is None else [f"utilisation {self.utilisation:.0%}"]
        if self.data_wait >= SHOWN_DATA_WAIT:
            parts.append(f"waiting for data {self.data_wait:.0%}")
        return "  ".join(parts)

    def model_figures(self) -> str:
        shown = list(self.stats.items())[:SHOWN_STATS]
        return "  ".join(f"{name} {value:.3g}" for name, value in shown)

    def most_used(self, count: int) -> list[str]:
        """In the plan's order, so that rows keep their places."""
        most = sorted(self.epochs, key=self.epochs.__getitem__, reverse=True)[:count]
        return [name for name in self.epochs if name in most]


def _plain_line(status: Status) -> str:
    epochs = ", ".join(f"{name} {status.epochs[name]:.3f}" for name in status.most_used(4))
    parts = [
        f"step {status.step:,}/{status.total_steps:,}",
        status.figures(),
        f"ETA {format_duration(status.seconds_left)}",
        status.efficiency(),
        status.model_figures(),
        f"epochs: {epochs}",
    ]
    return "  ".join(filter(None, parts))


def _panel(status: Status) -> Group:
    def text(words: str, style: str = "") -> Text:
        return Text(printable(words), style, no_wrap=True, overflow="ellipsis")

    top = Table.grid("", "", "", Column(max_width=18), padding=(0, 2))
    top.add_row(
        text(f"step {status.step:,}/{status.total_steps:,}", "bold"),
        ProgressBar(status.total_steps, status.step, width=16),
        text(f"ETA {format_duration(status.seconds_left)}"),
        text(status.phase, "dim"),
    )
    figures = [Column(name, justify="right") for name in ("epochs", "held-out loss")]
    sources = Table(
        Column("source", max_width=32), "", *figures, box=None, pad_edge=False, header_style="dim"
    )
    most = max(1, *status.epochs.values())
    for name in status.most_used(SHOWN_SOURCES):
        epochs = status.epochs[name]
        loss = status.held_out[name]["loss"] if name in status.held_out else None
        bar = ProgressBar(most, epochs, width=12)
        sources.add_row(text(name), bar, f"{epochs:.3f}", "" if loss is None else f"{loss:.3f}")
    hidden = len(status.epochs) - SHOWN_SOURCES
    return Group(
        top,
        text(f"{status.figures()}  {format_count(status.tokens)} tokens"),
        *map(text, filter(None, (status.efficiency(), status.model_figures()))),
        sources,
        *([text(f"and {hidden} less used", "dim")] if hidden > 0 else []),
    )


@contextmanager
def open_display() -> Iterator[Callable[[Status], None]]:
    if not sys.stderr.isatty():
        yield lambda status: note(_plain_line(status))
        return
    console = Console(stderr=True)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield lambda status: live.update(_panel(status), refresh=True)

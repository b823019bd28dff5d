"""Whole processes timed in turns, each with the share of its time that is only start-up."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness import Cost, argument_parser, median_ratio, report

MOST_START_UP_PERCENT = 10


@dataclass(frozen=True)
class Text:
    path: Path
    size_bytes: int
    tiny: Path  # an input of the same kind with next to no text


@dataclass
class Contender:
    name: str
    run: Callable[[Path], Cost]
    text: Text
    short: bool = False  # its input is short on purpose, so start-up is expected to weigh
    start_up_seconds: float = 0.0
    costs: list[Cost] = field(default_factory=list)

    def rates(self, less_start_up: bool = False) -> list[float]:
        """MB of text a second, in each turn."""
        taken_off = self.start_up_seconds if less_start_up else 0
        return [self.text.size_bytes / 1e6 / (cost.seconds - taken_off) for cost in self.costs]

    def print_figures(self) -> None:
        times = [cost.seconds for cost in self.costs]
        seconds = statistics.median(times)
        megabytes = self.text.size_bytes / 1e6
        print(
            f"  {self.name}, {megabytes:,.0f} MB: {seconds:.3g} s"
            f" ({min(times):.3g} to {max(times):.3g}), {megabytes / seconds:.3g} MB/s"
        )
        report(
            f"    start-up of {self.start_up_seconds:.2f} s",
            100 * self.start_up_seconds / seconds,
            "%",
            at_most=None if self.short else MOST_START_UP_PERCENT,
        )

    def peak_bytes(self) -> int:
        return max(cost.peak_bytes for cost in self.costs)


def race_parser(
    description: str | None, cases: Sequence[str], contenders: Sequence[str]
) -> argparse.ArgumentParser:
    parser = argument_parser(description)
    add = parser.add_argument
    add("--cases", nargs="+", choices=cases, default=cases)
    add("--only", nargs="+", choices=contenders, default=contenders, help="these contenders")
    add("--copies", type=int, help="of the data; by default enough for the benchmark corpus")
    return parser


def race(contenders: Sequence[Contender], runs: int) -> None:
    """Fill in each contender's costs, and print them."""
    for contender in contenders:
        # The better of two, since the first run on a machine may compile.
        tiny_runs = (contender.run(contender.text.tiny) for _ in range(2))
        contender.start_up_seconds = min(cost.seconds for cost in tiny_runs)
    for _ in range(runs):
        for contender in contenders:
            contender.costs.append(contender.run(contender.text.path))
    for contender in contenders:
        contender.print_figures()


def report_speed(
    ours: Contender,
    theirs: Contender,
    *,
    less_start_up: bool = False,
    at_least: float | None = None,
) -> None:
    """Rates are compared, so the two may have had inputs of different sizes."""
    if ours.costs and theirs.costs:
        ratio = median_ratio(ours.rates(less_start_up), theirs.rates(less_start_up))
        note = ", start-up taken off" if less_start_up else ""
        report(f"  {ours.name} against {theirs.name}{note}", ratio, "times", at_least=at_least)

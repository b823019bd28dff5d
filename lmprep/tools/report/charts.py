"""Charts as inline SVG. The browser sets their text, so any script shows and can be searched."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from lmprep.curriculum.accounting.ledger import PhaseAccount, SourceAccount
from lmprep.curriculum.accounting.ledger_tables import token_coverage
from lmprep.progress import printable
from lmprep.tools.report.markup import Html, chart
from lmprep.units import format_count

_PALETTE = ("#2f6fba", "#e08214", "#2e9c6a", "#c9445a", "#8763b8", "#8c6244", "#d67ab8", "#2aa7b8")
_GREY, _INK = "#b4bcc5", "#1f2328"
_MARKS = {"resume": "#2aa7b8", "amendment": "#8763b8", "rollback": "#c9445a", "skip": "#e08214"}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "lmprep",  # the same input gives the same page
    "text.parse_math": False,  # a $ in a name is a $
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
}
_MOST_POINTS = 1500
_MOST_BARS = 16
MOST_CHARTS = 12  # where each source, task or target would get one

# By a key of the metrics: a chart's title and unit.
HEALTH = {
    "lr": ("Learning rate", "rate"),
    "grad_norm": ("Gradient norm", "before clipping"),
    "tokens_per_second": ("Speed", "tokens per second"),
}

Curve = Mapping[Any, float]  # by step, or by tokens or FLOPs


class Timeline(NamedTuple):
    steps: int
    phases: Sequence[PhaseAccount]  # as in the ledger
    marks: Mapping[str, Sequence[int]]  # steps, by a key of _MARKS


def source_colours(sizes: Mapping[str, int]) -> dict[str, str]:
    """Colours for the largest sources. Charts leave the others out, or put them together."""
    largest = set(sorted(sizes, key=sizes.__getitem__, reverse=True)[: len(_PALETTE)])
    return dict(zip((name for name in sizes if name in largest), _PALETTE, strict=False))


def spare_colours(taken: Mapping[str, str]) -> list[str]:
    return [colour for colour in (*_PALETTE, _GREY) if colour not in taken.values()]


def many_colours(names: Sequence[str]) -> dict[str, str]:
    """Past the palette's end, shades along one scale."""
    if len(names) <= len(_PALETTE):
        return dict(zip(names, _PALETTE, strict=False))
    shades = matplotlib.colormaps["turbo"](np.linspace(0.03, 0.97, len(names)))
    return dict(zip(names, map(to_hex, shades), strict=True))


def short_name(name: str) -> str:
    return printable(name if len(name) <= 18 else f"{name[:17]}…")


def svg(draw: Callable[[Axes], None], x_label: str, y_label: str) -> Html:
    text = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(5.4, 3.1), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        draw(axes)
        unsigned = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=unsigned)
    return Html("<svg" + text.getvalue().partition("<svg")[2])


def _draw_timeline(axes: Axes, timeline: Timeline) -> None:
    steps = max(timeline.steps, 1)
    axes.set_xlim(0, steps)
    axes.locator_params(axis="x", integer=True, nbins=6)
    axes.xaxis.set_major_formatter(lambda value, _: format_count(value))
    for phase in timeline.phases:
        first, last = phase["first_step"] - 1, phase["last_step"]
        if first:
            axes.axvline(first, color=_INK, linewidth=0.6)
        name = short_name(phase["name"])
        if len(name) <= 64 * (last - first) / steps:  # else it would run into its neighbours
            place = axes.get_xaxis_transform()
            axes.text((first + last) / 2, 1.02, name, transform=place, ha="center", fontsize=9)
    for kind, marked in timeline.marks.items():
        for step in marked:
            axes.axvline(
                step, color=_MARKS[kind], linewidth=1.1, linestyle=":", gid=f"{kind}-{step}"
            )


def _thinned(curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    """Of each stretch of a long curve, the highest point, so that no spike disappears."""
    steps, values = np.array(list(curve)), np.array(list(curve.values()))
    if len(steps) <= _MOST_POINTS:
        return steps, values
    stretches = np.array_split(np.arange(len(steps)), _MOST_POINTS)
    kept = [stretch[values[stretch].argmax()] for stretch in stretches]
    return steps[kept], values[kept]


def _draw_curves(axes: Axes, curves: Mapping[str, Curve], colours: Mapping[str, str]) -> None:
    for name, colour in colours.items():
        marker = "." if len(curves[name]) <= 30 else ""
        axes.plot(*_thinned(curves[name]), color=colour, linewidth=1.3, marker=marker)


def overlay_chart(
    title: str, curves: Mapping[str, Curve], colours: Mapping[str, str], x_label: str, unit: str
) -> Html:
    """Runs of very different lengths get a logarithmic axis."""
    shown = {name: colour for name, colour in colours.items() if curves.get(name)}
    ends = [max(curves[name]) for name in shown]

    def draw(axes: Axes) -> None:
        _draw_curves(axes, curves, shown)
        if ends and max(ends) > 8 * min(ends):
            axes.set_xscale("log")
            axes.minorticks_off()
        else:
            axes.set_xlim(left=0)
            axes.locator_params(axis="x", nbins=5)
        axes.xaxis.set_major_formatter(
            lambda v, _: f"{v:.3g}" if x_label == "FLOPs" else format_count(v)
        )

    return chart(title, svg(draw, x_label, unit), shown)


def steps_chart(
    title: str,
    curves: Mapping[str, Curve],
    colours: Mapping[str, str],
    timeline: Timeline,
    unit: str = "nats per token",
) -> Html:
    shown = {name: colour for name, colour in colours.items() if curves.get(name)}

    def draw(axes: Axes) -> None:
        _draw_curves(axes, curves, shown)
        _draw_timeline(axes, timeline)

    marks = ", ".join(
        f"{kind} at step {', '.join(f'{step:,}' for step in steps[:5])}{'…' * (len(steps) > 5)}"
        for kind, steps in timeline.marks.items()
    )
    remark = f"Dotted lines: {marks}." if marks else ""
    return chart(title, svg(draw, "step", unit), shown if [*shown] != [""] else {}, remark)


def mixture_chart(timeline: Timeline, colours: Mapping[str, str]) -> Html:
    phases = timeline.phases
    edges = [0, *(phase["last_step"] for phase in phases)]
    totals = np.array([sum(phase["windows"].values()) for phase in phases])
    windows = {name: np.array([p["windows"].get(name, 0) for p in phases]) for name in colours}
    if (others := totals - sum(windows.values())).any():
        windows, colours = windows | {"(others)": others}, {**colours, "(others)": _GREY}

    def draw(axes: Axes) -> None:
        below = np.zeros(len(phases))
        for name, drawn in windows.items():
            above = below + 100 * drawn / totals
            axes.stairs(above, edges, baseline=below, fill=True, color=colours[name], linewidth=0)
            below = above
        axes.set_ylim(0, 100)
        _draw_timeline(axes, timeline._replace(marks={}))

    return chart("Mixture", svg(draw, "step", "% of windows"), colours)


def epochs_chart(sources: Mapping[str, SourceAccount], caps: Mapping[str, float]) -> Html:
    """Epochs count rows, as caps do, and coverage counts tokens, so each has a bar of its own."""
    names = sorted(sources, key=lambda name: -sources[name]["epochs"] / caps[name])[:_MOST_BARS]
    colours = {"epochs": _PALETTE[1], "coverage": _PALETTE[0], "cap": _INK}
    epochs = [sources[name]["epochs"] for name in names]
    coverage = [token_coverage(sources[name]) for name in names]

    def draw(axes: Axes) -> None:
        places = np.arange(len(names))
        axes.barh(places - 0.17, epochs, 0.34, color=colours["epochs"])
        axes.barh(places + 0.17, coverage, 0.34, color=colours["coverage"])
        axes.plot([caps[name] for name in names], places, "|", color=_INK, markersize=14, mew=2)
        axes.set_yticks(places, [short_name(name) for name in names])
        axes.set_ylim(max(len(names), 4) - 0.5, -0.5)

    remark = f"The {len(names)} sources nearest their caps." if len(names) < len(sources) else ""
    return chart("Epochs and coverage against caps", svg(draw, "epochs", ""), colours, remark)


def agreement_chart(title: str, points: Sequence[tuple[float, float]]) -> Html:
    """Of measured and predicted values, which are equal on the line."""

    def draw(axes: Axes) -> None:
        ends = [np.min(points), np.max(points)]
        axes.plot(ends, ends, color=_GREY, linewidth=1)
        axes.plot(*zip(*points, strict=True), "o", color=_PALETTE[0], markersize=4)

    return chart(title, svg(draw, "measured", "predicted"), {})


def effects_chart(effects: Mapping[str, Mapping[str, float]], remark: str) -> Html:
    """By target, then source."""
    targets = list(effects)[:_MOST_BARS]
    sources = list(effects[targets[0]])[:_MOST_BARS]
    values = np.array([[effects[target][source] for target in targets] for source in sources])
    reach = np.abs(values).max() or 1.0

    def draw(axes: Axes) -> None:
        axes.figure.colorbar(axes.pcolormesh(values, cmap="RdBu_r", vmin=-reach, vmax=reach))
        names = list(map(short_name, targets))
        axes.set_xticks(np.arange(len(targets)) + 0.5, names, rotation=30, ha="right")
        axes.set_yticks(np.arange(len(sources)) + 0.5, list(map(short_name, sources)))
        axes.invert_yaxis()

    return chart("Each source's effect on each target", svg(draw, "target", "source"), {}, remark)


def lengths_chart(
    lengths: Mapping[str, np.ndarray], colours: Mapping[str, str], unit: str, remark: str
) -> Html:
    shown = {name: colour for name, colour in colours.items() if len(lengths[name])}
    longest = max((int(lengths[name].max()) for name in shown), default=1)
    shortest = max(min((int(lengths[name].min()) for name in shown), default=1), 1)
    edges = 2.0 ** np.arange(shortest.bit_length() - 1, longest.bit_length() + 0.5, 0.5)

    def draw(axes: Axes) -> None:
        for name, colour in shown.items():
            shares = 100 * np.histogram(lengths[name], edges)[0] / len(lengths[name])
            axes.stairs(shares, edges, color=colour, linewidth=1.4)
        axes.set_xscale("log", base=10 if longest > 100 * shortest else 2)
        axes.xaxis.set_major_formatter(lambda value, _: format_count(value))
        axes.minorticks_off()

    return chart("Document lengths", svg(draw, unit, "% of the source"), shown, remark)

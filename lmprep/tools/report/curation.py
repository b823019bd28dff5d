"""What the page of a curated corpus adds: the funnel, each rule's histogram, and the languages."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from matplotlib.axes import Axes

from lmprep.errors import LmprepError
from lmprep.prep.corpus import CorpusManifest, Curation, Group, read_part
from lmprep.prep.curation.columns import Columns
from lmprep.prep.curation.rules import bucket_condition, rule_condition
from lmprep.prep.drops import read_list
from lmprep.prep.dry_run import EXAMPLE_CHARS, EXAMPLES
from lmprep.prep.sampling import sample_documents
from lmprep.progress import printable
from lmprep.tables import Table
from lmprep.tools.report import charts
from lmprep.tools.report.markup import Html, chart, section, table

_GROUPS_READ = 32  # of each source
_LANGUAGE_DOCUMENTS, _LANGUAGE_BYTES, _LANGUAGES_SHOWN = 500, 8 << 20, 5
_BINS, _MOST_BARS = 40, 14
_KEPT, _DROPPED = "#2f6fba", "#c9445a"


def curation_sections(
    folder: Path,
    corpus: CorpusManifest,
    curation: Curation,
    colours: Mapping[str, str],
    examples: Path | None,
) -> list[Html]:
    steps = _funnel_steps(corpus, curation)
    sections = [section("Funnel", _funnel_chart(corpus, steps), _funnel_table(corpus, steps))]
    if histograms := list(_histograms(folder, corpus, curation, colours)):
        sections.append(section("Rules", *histograms))
    sections.append(section("Languages", table(_languages(folder, corpus))))
    if examples:
        sections.append(section("Dropped text", table(_examples(folder, corpus, examples))))
    return sections


def _funnel_steps(corpus: CorpusManifest, curation: Curation) -> dict[str, int]:
    """The documents that each step dropped, in the order of the steps."""
    earlier, own = Counter[str](), Counter[str]()
    for counts in curation.earlier.values():
        earlier.update(counts["dropped"])
    for group in corpus.groups:
        own.update(group.counts.dropped)
    in_order = dict.fromkeys([*(rule.name for rule in curation.settings.rules), *own])
    return {f"earlier: {r}": n for r, n in earlier.items()} | {r: own[r] for r in in_order}


def _rows_read(corpus: CorpusManifest) -> int:
    return sum(counts["read"] for counts in corpus.counts().values())


def _funnel_table(corpus: CorpusManifest, steps: Mapping[str, int]) -> Html:
    left = read = _rows_read(corpus)
    rows = [["rows read", "", read, "100.0%"]]
    for name, dropped in steps.items():
        left -= dropped
        rows.append([name, dropped, left, f"{left / read:.1%}"])
    return table(Table(["step", "dropped", "left", "of those read"], rows, "Step by step"))


def _funnel_chart(corpus: CorpusManifest, steps: Mapping[str, int]) -> Html:
    """A filter's rules are one bar."""
    drops: Counter[str] = Counter({"rows read": 0})
    for name, dropped in steps.items():
        bar = "earlier steps" if name.startswith("earlier: ") else name.partition(".")[0]
        drops[bar] += dropped
    bars = list(drops.items())
    if len(bars) > _MOST_BARS:
        bars[_MOST_BARS - 1 :] = [("the rest", sum(n for _, n in bars[_MOST_BARS - 1 :]))]
    lost = np.array([dropped for _, dropped in bars])
    left = _rows_read(corpus) - lost.cumsum()

    def draw(axes: Axes) -> None:
        places = range(len(bars))
        axes.barh(places, left, 0.7, color=_KEPT)
        axes.barh(places, lost, 0.7, left=left, color=_DROPPED)
        axes.set_yticks(places, [charts.short_name(name) for name, _ in bars])
        axes.set_ylim(max(len(bars), 4) - 0.5, -0.5)
        axes.locator_params(axis="x", integer=True, nbins=5)

    colours = {"left": _KEPT, "dropped": _DROPPED}
    return chart("Documents after each step", charts.svg(draw, "documents", ""), colours)


def _histograms(
    folder: Path, corpus: CorpusManifest, curation: Curation, colours: Mapping[str, str]
) -> Iterator[Html]:
    measured: dict[str, list[Group]] = defaultdict(list)
    for group in (group for group in corpus.groups if group.measures):
        measured[group.source].append(group)
    frames = [
        pl.DataFrame(batch).with_columns(source=pl.lit(name))
        for name, groups in measured.items()
        if name in colours
        for group in groups[:: -(-len(groups) // _GROUPS_READ)]
        for batch in read_list(folder, group.measures)
    ]
    tests = {rule.name: rule_condition(rule) for rule in curation.settings.rules}
    tests |= {f"bucket {n}": bucket_condition(n, sql) for n, sql in curation.settings.buckets}
    if not frames:
        return
    values = pl.concat(frames).filter(pl.col("value").is_finite())
    for test, condition in tests.items():
        for column in dict(condition.thresholds):
            limits = [limit for name, limit in condition.thresholds if name == column]
            if len(found := values.filter(test=test, column=column)):
                yield _histogram(test, column, limits, found, colours)


def _histogram(
    test: str, column: str, limits: list[float], found: pl.DataFrame, colours: Mapping[str, str]
) -> Html:
    values = found["value"].to_numpy()
    low, high = np.quantile(values, [0.01, 0.99], method="nearest").tolist()
    low, high = min(low, *limits), max(high, *limits)
    is_wide = low >= 0 and high > max(20 * low, 200)  # such as a count of words
    if is_wide:
        edges = np.expm1(np.linspace(np.log1p(low), np.log1p(high), _BINS + 1))
    elif high - low < _BINS and (values % 1 == 0).all():
        edges = np.arange(np.floor(low) - 0.5, np.ceil(high) + 1)
    else:
        edges = np.histogram_bin_edges([low, high], _BINS)
    shown = {name: colour for name, colour in colours.items() if name in found["source"]}

    def draw(axes: Axes) -> None:
        for name, colour in shown.items():
            own = found.filter(source=name)
            inside, weights = own["value"].to_numpy().clip(edges[0], edges[-1]), own["documents"]
            counts = np.histogram(inside, edges, weights=weights.to_numpy())[0]
            axes.stairs(100 * counts / weights.sum(), edges, color=colour, linewidth=1.4)
        for limit in limits:
            axes.axvline(limit, color="black", linestyle="--", linewidth=1.1)
        if is_wide:
            axes.set_xscale("symlog", linthresh=1)
            axes.set_xlim(edges[0] * 0.8, edges[-1] * 1.25)
            axes.xaxis.set_major_formatter("{x:,.0f}")

    remark = (
        f"Dashed: the threshold, {' and '.join(f'{limit:,g}' for limit in limits)}. A sample of "
        "the documents that got this far; the outermost 1% are in the end bins."
    )
    drawing = charts.svg(draw, printable(column[:40]), "% of the source")
    return chart(f"{test}: {column}", drawing, shown, remark)


def _languages(folder: Path, corpus: CorpusManifest) -> Table:
    rows = []
    for source in corpus.sources:
        if parts := [part for part in corpus.parts if part.source == source]:
            batch = sample_documents(folder, parts, _LANGUAGE_DOCUMENTS, _LANGUAGE_BYTES)
            found = Counter(Columns(batch.select(["text"]), {}).get("lang").fill_null("unknown"))
            shares = (f"{k} {n / len(batch):.0%}" for k, n in found.most_common(_LANGUAGES_SHOWN))
            rows.append([source, len(batch), ", ".join(shares)])
    return Table(["source", "sampled", "languages"], rows, "Of the documents that were kept")


def _examples(folder: Path, corpus: CorpusManifest, original: Path) -> Table:
    """A curated corpus holds no dropped text, so it is looked up in the `original`."""
    wanted: dict[tuple[str, int], str] = {}
    counts: Counter[str] = Counter()
    for batch in (b for group in corpus.groups for b in read_list(folder, group.dropped)):
        firsts = pl.DataFrame(batch).group_by("reason", maintain_order=True).head(EXAMPLES)
        for each in firsts.iter_rows(named=True):
            counts[each["reason"]] += 1
            if counts[each["reason"]] <= EXAMPLES:
                wanted[each["file"], each["row"]] = each["reason"]
    rows = sorted(
        [wanted[file, row], file, row, text] for file, row, text in _texts(original, wanted)
    )
    if wanted and not rows:
        raise LmprepError(
            f"{original} holds none of the dropped documents; give --examples the corpus that "
            f"{folder} was made from"
        )
    return Table(["reason", "file", "row", "start of the text"], rows, "The first of each reason")


def _texts(folder: Path, origins: Mapping[tuple[str, int], str]) -> Iterator[tuple[str, int, str]]:
    left, rows = set(origins), [row for _, row in origins]
    for group in CorpusManifest.read(folder).groups:
        holds = any(file.startswith(each.file) for file, _ in left for each in group.inputs)
        for batch in (b for part in group.parts if holds for b in read_part(folder, part)):
            some = batch.filter(pa.array(np.isin(batch["row"], rows))).select(
                ["file", "row", "text"]
            )
            for file, row, text in (each.values() for each in some.to_pylist()):
                if (file, row) in left:
                    left.remove((file, row))
                    yield file, row, " ".join(text[:EXAMPLE_CHARS].split())

"""`lmprep stats` and `curate`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import click

import lmprep
from lmprep.prep.curation.filters import EditName, FilterName
from lmprep.progress import printable
from lmprep.storage.manifests import MANIFEST_NAME
from lmprep.tools.commands.flags import (
    PATH,
    choice_option,
    engine_option,
    json_option,
    prune_option,
    replace_option,
    workers_option,
)
from lmprep.tools.commands.printing import print_json, print_next_after_ingest, print_table

_SHOWN_QUANTILES = {"0": "least", "0.1": "10%", "0.25": "25%", "0.5": "median"} | {
    "0.75": "75%",
    "0.9": "90%",
    "0.99": "99%",
    "1": "most",
}
_SHOWN_VALUES = 5

where_option = click.option(
    "--where", multiple=True, metavar="SQL", help="Only the documents that meet this condition."
)


def one_thread_a_worker() -> None:
    """Workers fill the cores. polars reads this when it is imported, in them too."""
    os.environ.setdefault("POLARS_MAX_THREADS", "1")


@click.command("stats")
@click.argument("corpus", type=PATH)
@click.option(
    "--column",
    multiple=True,
    metavar="C",
    help="A column or signal, such as words or lang.  [default: those stored, and bytes]",
)
@click.option("--by", metavar="SQL", help="Group by this.  [default: source]")
@where_option
@workers_option
@engine_option
@json_option
def stats_command(corpus: Path, as_json: bool, **options: Any) -> None:
    """Show the quantiles or commonest values of a corpus's columns.

    \b
    Example:
      lmprep stats corpus --column score --by lang
    """
    one_thread_a_worker()
    result = lmprep.stats(corpus, **options)
    if as_json:
        return print_json(result)
    by, groups = options["by"] or "source", result["groups"]
    rows = [[key, group["documents"], group["bytes"]] for key, group in groups.items()]
    print_table([by, "documents", "bytes"], rows)
    for name in next(iter(groups.values()))["columns"] if groups else ():
        click.echo()
        _print_column(name, by, {key: group["columns"][name] for key, group in groups.items()})


def _number(value: float | None) -> object:
    if value is None:
        return "-"
    return round(value) if value.is_integer() or abs(value) >= 1000 else f"{value:.4g}"


def _print_column(name: str, by: str, groups: Mapping[str, Any]) -> None:
    rows: list[list[object]] = []
    if any("top" in found for found in groups.values()):
        for key, found in groups.items():
            top = list(found.get("top", {}).items())[:_SHOWN_VALUES]
            rows.append([key, found["nulls"], ", ".join(f"{v[:40]!r} {n:,}" for v, n in top)])
        print_table([by, "null", "commonest"], rows, name)
    if not rows or any("mean" in found for found in groups.values()):
        rows = []
        for key, found in groups.items():
            values = [found.get("mean"), *map(found.get("quantiles", {}).get, _SHOWN_QUANTILES)]
            rows.append([key, found["nulls"], *map(_number, values)])
        print_table([by, "null", "mean", *_SHOWN_QUANTILES.values()], rows, name)


@click.command("curate")
@click.argument("corpus", type=PATH)
@click.option("-o", "--out", type=PATH, help="The new corpus to make or update.")
@where_option
@click.option(
    "--filter",
    multiple=True,
    type=click.Choice(get_args(FilterName)),
    help="Drop what fails a published list of rules.",
)
@click.option(
    "--edit",
    multiple=True,
    type=click.Choice(get_args(EditName)),
    help="Rewrite lines as C4 does, or replace addresses and keys.",
)
@click.option(
    "--score",
    multiple=True,
    metavar="NAME=SCORER",
    help="Add a column, from a fastText MODEL.bin:LABEL or a Python module:function.",
)
@click.option(
    "--bucket",
    multiple=True,
    metavar="NAME=SQL",
    help="Move the documents that meet this to the source SOURCE-NAME. The first match wins.",
)
@click.option("--rules", type=PATH, help="A TOML file that tunes, adds or limits rules.")
@choice_option("--dedup", ["none", "exact", "near"], "Drop later copies, across sources.")
@click.option(
    "--exclude", multiple=True, type=click.Path(), help="Drop documents that quote this set."
)
@click.option("--dry-run", is_flag=True, help="Write nothing; try each rule on a sample.")
@replace_option
@prune_option
@workers_option
@engine_option
@json_option
def curate_command(corpus: Path, out: Path | None, as_json: bool, **options: Any) -> None:
    """Edit, score, filter and bucket a corpus into a new one.

    Run it again to resume, or to add what CORPUS has gained.

    \b
    Example:
      lmprep curate corpus -o chosen --filter gopher --bucket top='score >= 4'
    """
    one_thread_a_worker()
    is_new = out is not None and not (out / MANIFEST_NAME).exists()
    result = lmprep.curate(corpus, out, **options)
    if as_json:
        print_json(result)
    else:
        _print_counts(result["sources"], "In a sample" if "rules" in result else "")
        if trials := result.get("rules"):
            _print_trials(trials)
    if out and not options["dry_run"]:
        print_next_after_ingest(out, is_new=is_new)


def _print_counts(sources: Mapping[str, Any], title: str) -> None:
    """A column for each source, since there may be many rules."""
    cells: dict[str, dict[str, int]] = {"read": {n: c["read"] for n, c in sources.items()}}

    def add(key: str, label: str) -> None:
        found = [(each, name) for name, counts in sources.items() for each in counts.get(key, ())]
        for each, name in sorted(found):
            count = sources[name][key][each]
            shown = each.removeprefix(f"{name}-") if key == "moved" else each
            for unit, number in count.items() if key == "edited" else [("", count)]:
                cells.setdefault(label.format(shown, unit), {})[name] = number

    add("edited", "{} edit: {} changed")
    add("dropped", "dropped: {}")
    cells["kept"] = {name: counts["kept"] for name, counts in sources.items()}
    add("moved", "of those, to SOURCE-{}")
    add("nulls", "null, so false: {}")
    rows = [[label, *(row.get(name, 0) for name in sources)] for label, row in cells.items()]
    print_table(["", *sources], rows, title)


def _print_trials(trials: Mapping[str, Any]) -> None:
    click.echo()
    rows = [[name, trial["first"], trial["alone"]] for name, trial in trials.items()]
    print_table(["rule", "drops first", "would drop alone"], rows)
    for name, trial in trials.items():
        if trial["examples"]:
            click.echo(printable(f"\n{name}"))
        for each in trial["examples"]:
            click.echo(printable(f"  {each['file']}, row {each['row']}: {each['text'][:100]!r}"))

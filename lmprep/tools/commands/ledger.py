"""`lmprep ledger`, `audit` and `trace`."""

from pathlib import Path

import click

from lmprep.curriculum.accounting.audit import audit_of
from lmprep.curriculum.accounting.balance import ledger_of
from lmprep.curriculum.accounting.ledger_tables import ledger_tables, sources_table
from lmprep.curriculum.accounting.record import open_accounted
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.accounting.trace import DocumentTrace, StepTrace, trace_document, trace_step
from lmprep.progress import note
from lmprep.tools.commands.flags import (
    PATH,
    json_option,
    shards_flags,
    shards_option,
    table_format_option,
)
from lmprep.tools.commands.printing import print_json, print_next, print_table, print_tables


@click.command("ledger")
@click.argument("run", type=PATH)
@click.option("--step", type=int, help="As it was after this step.  [default: the latest saved]")
@table_format_option
@shards_option
@json_option
def ledger_command(
    run: Path, step: int | None, format: str, shards: tuple[Path, ...], as_json: bool
) -> None:
    """Show what a run has seen of each source.

    \b
    Example:
      lmprep ledger run --format latex > data-tables.tex
    """
    stored = open_accounted(run, shards)
    ledger = ledger_of(stored, step)
    if as_json:
        print_json(ledger)
    else:
        print_tables(ledger_tables(stored.curriculum, ledger), format)
    print_next("audit", run, *shards_flags(shards))


@click.command("audit")
@click.argument("run", type=PATH)
@shards_option
@json_option
def audit_command(run: Path, shards: tuple[Path, ...], as_json: bool) -> None:
    """Prove a run's ledger by reading every batch again.

    Exits non-zero if the shards, the data digest or a count differs.

    \b
    Example:
      lmprep audit run
    """
    ledger = audit_of(stored := open_accounted(run, shards))
    if as_json:
        print_json(ledger)
    else:
        print_table(*sources_table(ledger))
        click.echo("Audit passed: the shards' hashes, the data digest and the tally all agree.")
    note(f"The data digest after step {stored.step:,} is {stored.progress.data_digest}")
    if isinstance(stored, StoredRun):
        print_next("report", run, "-o", "report.html", *shards_flags(shards))


@click.command("trace")
@click.argument("run", type=PATH)
@click.option("--step", type=int, help="List the documents in this step.")
@click.option("--file", metavar="SOURCE/PATH", help="With --row: list the steps that saw it.")
@click.option("--row", type=click.IntRange(min=0), help="A row of --file, from 0.")
@shards_option
@json_option
def trace_command(
    run: Path,
    step: int | None,
    file: str | None,
    row: int | None,
    shards: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Find the documents in a step, or the steps of a document.

    \b
    Examples:
      lmprep trace run --step 812
      lmprep trace run --file web/part-003.parquet --row 1204
    """
    result: StepTrace | DocumentTrace
    if step is not None and file is None and row is None:
        result = trace_step(run, step, shards=shards)
        headers = ["batch row", "file", "row"]
        rows = [
            [number, document["file"], str(document["row"])]
            for number, traced in enumerate(result["rows"])
            for document in traced["documents"]
        ]
        following = ["--file", rows[0][1], "--row", rows[0][2]]
    elif step is None and file is not None and row is not None:
        result = trace_document(run, file, row, shards=shards)
        headers = ["step", "outcome"]
        outcomes = dict.fromkeys(result["steps"], "trained")
        outcomes |= dict.fromkeys(result.get("withheld", []), "withheld")
        outcomes |= dict.fromkeys(result.get("skipped", []), "skipped")
        rows = [[str(step), outcome] for step, outcome in outcomes.items()]
        following = ["--step", rows[0][0] if rows else 1]
    else:
        raise click.UsageError("give either --step N, or both --file F and --row R")
    if as_json:
        print_json(result)
    elif rows:
        print_table(headers, rows)
    else:
        note("no step so far has sampled it")
    print_next("trace", run, *following, *shards_flags(shards))

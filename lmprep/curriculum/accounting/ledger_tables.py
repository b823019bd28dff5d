"""A ledger as the tables that a paper needs."""

from collections import Counter
from typing import Any

from lmprep.curriculum.accounting.balance import times_seen, token_balance
from lmprep.curriculum.accounting.ledger import Ledger, PhaseAccount, SourceAccount, trained_tokens
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.errors import LmprepError
from lmprep.models.settings import ModelSize
from lmprep.progress import warn
from lmprep.shards.reader import Shards
from lmprep.tables import Table
from lmprep.units import format_count

_USUALLY_ZERO = ("too short", "cropped", "appended later")


def _with_total(rows: list[list[Any]]) -> list[list[Any]]:
    if len(rows) < 2:
        return rows
    columns = list(zip(*rows, strict=True))[1:]
    return [*rows, ["(all)", *(sum(c) if all(type(v) is int for v in c) else "" for c in columns)]]


def size_text(size: ModelSize) -> str:
    if size["parameters"] is None:
        return "its size is not known"
    text = f"{format_count(size['parameters'])} parameters"
    if (rest := size["non_embedding_parameters"]) is None:
        return text
    return f"{text} ({format_count(rest)} without embedding and head), {size['flops']:.3g} FLOPs"


def token_coverage(account: SourceAccount) -> float:
    """The share of a source's tokens that were sampled. The ledger's `coverage` is of its rows."""
    left_out = account.get("cropped_tokens", 0) + account.get("short_tokens", 0)
    return account["unique_tokens"] / max(account["available_tokens"] + left_out, 1)


def sources_table(ledger: Ledger) -> Table:
    left_out = [
        why
        for why in ("skipped", "withheld", "masked")
        if why == "skipped" or any(f"{why}_tokens" in seen for seen in ledger["sources"].values())
    ]
    rows = [
        [
            name,
            seen["sampled_tokens"],
            *(seen.get(f"{why}_tokens", 0) for why in left_out),
            trained_tokens(seen),
            f"{seen['sampled_tokens'] / max(ledger['tokens'], 1):.1%}",
            f"{seen['epochs']:.4f}",
            f"{token_coverage(seen):.2%}",
        ]
        for name, seen in ledger["sources"].items()
    ]
    headers = ["source", "sampled", *left_out, "trained", "share", "epochs", "coverage"]
    return Table(headers, _with_total(rows), f"Tokens after {ledger['steps']:,} steps")


def phase_labels(phases: list[PhaseAccount]) -> list[str]:
    """An amendment splits a phase, and its later parts are told apart by their first step."""
    names = [phase["name"] for phase in phases]
    return [
        f"{name} from {phase['first_step']:,}" if name in names[:number] else name
        for number, (name, phase) in enumerate(zip(names, phases, strict=True))
    ]


def phases_table(ledger: Ledger) -> Table:
    phases = ledger["phases"]
    rows = [[name, *(p["windows"].get(name, 0) for p in phases)] for name in ledger["sources"]]
    steps = ["(steps)", *(f"{p['first_step']:,} to {p['last_step']:,}" for p in phases)]
    headers = ["source", *phase_labels(phases)]
    return Table(headers, [steps, *_with_total(rows)], "Windows in each phase")


def repeats_table(curriculum: Curriculum, ledger: Ledger) -> Table:
    seen = {name: times_seen(curriculum, ledger, name) for name in ledger["sources"]}
    counts = sorted({0, 1}.union(*seen.values()))
    rows = [[name, *(tokens.get(times, 0) for times in counts)] for name, tokens in seen.items()]
    headers = ["source", *("1 time" if times == 1 else f"{times} times" for times in counts)]
    return Table(headers, _with_total(rows), "Trainable tokens, by how often they were sampled")


def _unread(counts: dict[str, Any]) -> str:
    if not (unread := counts.get("unread")):
        return "nothing"
    later = unread["files"] - 1
    more = f" and {later:,} more {'file' if later == 1 else 'files'}" if later else ""
    return f"the rest of {unread['first_file']}{more}"


def _by_filter(dropped: dict[str, int]) -> Counter[str]:
    """The rules of a filter, FILTER.RULE, as one."""
    totals: Counter[str] = Counter()
    for reason, count in dropped.items():
        totals[reason.partition(".")[0] + (".*" if "." in reason else "")] += count
    return totals


def _rows_table(counts: dict[str, Any]) -> Table:
    drops = {name: _by_filter(c["dropped"]) for name, c in counts.items()}
    reasons = list(dict.fromkeys(reason for each in drops.values() for reason in each))
    rows = [
        [name, c["read"], *(drops[name][r] for r in reasons), c["kept"], c["repaired"]]
        for name, c in counts.items()
    ]
    headers = ["source", "read", *reasons, "kept", "repaired"]
    if any("moved" in c for c in counts.values()):
        headers[-2:-2] = ["moved out", "moved in"]
        for row, c in zip(rows, counts.values(), strict=True):
            row[-2:-2] = [sum(c.get(key, {}).values()) for key in ("moved", "received")]
    if any("unread" in c for c in counts.values()):
        headers.append("left unread by --max-bytes")
        rows = [[*row, _unread(c)] for row, c in zip(rows, counts.values(), strict=True)]
    return Table(headers, _with_total(rows), "Input rows: read, dropped by reason, and kept")


def rows_tables(counts: dict[str, Any]) -> list[Table]:
    """From a corpus's counts: the way from the rows read to the documents kept, and its details."""
    ruled = sorted({r for c in counts.values() for r in c["dropped"] if "." in r})
    by_rule = [[rule, *(c["dropped"].get(rule, 0) for c in counts.values())] for rule in ruled]
    edits = [
        [name, edit, changed["documents"], changed["bytes"]]
        for name, c in counts.items()
        for edit, changed in c.get("edited", {}).items()
    ]
    tables = [
        _rows_table(counts),
        Table(["rule", *counts], by_rule, "Dropped by each rule of a filter"),
        Table(["source", "edit", "documents", "bytes"], edits, "Changed by edits"),
    ]
    return [table for table in tables if table.rows]


def _corpus_counts(curriculum: Curriculum, sources: list[str]) -> dict[str, Any]:
    """Those of `sources`, and of all that documents moved from or to, so that the rows balance."""
    counts: dict[str, Any] = {}
    waiting = [(curriculum.shards_of(name), name) for name in sources]
    while waiting:
        shards, name = waiting.pop(0)
        if name not in counts and (found := shards.counts.get(name)):
            counts[name] = found
            waiting += [(shards, n) for key in ("received", "moved") for n in found.get(key, ())]
            _check_kept(shards, name, found["kept"])
    return counts


def _check_kept(shards: Shards, source: str, kept: int) -> None:
    stored = [s.documents or 0 for s in shards.manifest.sequences if s.source == source]
    if shards.manifest.format != "imported" and sum(stored) != kept:
        warn(
            f"{shards.folder} holds {sum(stored):,} documents of {source!r}, not the {kept:,} kept"
        )


def balance_tables(curriculum: Curriculum, ledger: Ledger) -> list[Table]:
    try:
        balances = {name: token_balance(curriculum, name) for name in ledger["sources"]}
    except LmprepError as error:  # the rest of the ledger needs only the run
        warn(f"the balance from rows to tokens is left out: {error}")
        return []
    counts = _corpus_counts(curriculum, list(balances))
    keys = [
        key
        for key in next(iter(balances.values()))
        if key not in _USUALLY_ZERO or any(balance[key] for balance in balances.values())
    ]
    rows = [[name, *(balance[key] for key in keys)] for name, balance in balances.items()]
    tokens = Table(["source", *keys], _with_total(rows), "Tokens in the shards")
    return [*rows_tables(counts), tokens]


def ledger_tables(curriculum: Curriculum, ledger: Ledger) -> list[Table]:
    tables = [sources_table(ledger)]
    if ledger["phases"]:
        tables.append(phases_table(ledger))
    if amendments := ledger.get("amendments"):
        rows = [[change, made["step"]] for made in amendments for change in made["changes"]]
        tables.append(Table(["change", "after step"], rows, "Amendments"))
    return [*tables, repeats_table(curriculum, ledger), *balance_tables(curriculum, ledger)]

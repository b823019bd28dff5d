"""The page for a run, and for a recipe's plan."""

from collections import defaultdict
from pathlib import Path

from lmprep.curriculum.accounting.balance import ledger_of
from lmprep.curriculum.accounting.ledger import Ledger, ledger_at
from lmprep.curriculum.accounting.ledger_tables import ledger_tables
from lmprep.curriculum.accounting.run_folder import ShardPaths, StoredRun
from lmprep.curriculum.accounting.run_recipe import shards_override
from lmprep.curriculum.accounting.scores import scores_table
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.planning.prepare import prepare
from lmprep.tables import Table
from lmprep.tools.report import charts
from lmprep.tools.report.markup import Html, facts, section, table
from lmprep.units import format_count

_MARKED_EVENTS = {"resume": "resume", "amend": "amendment", "rollback": "rollback"}


def _facts(curriculum: Curriculum, ledger: Ledger) -> dict[str, object]:
    recipe, steps = curriculum.recipe, curriculum.plan.steps
    parameters = ledger["parameters"]
    return {
        "steps": steps if ledger["steps"] == steps else f"{ledger['steps']:,} of {steps:,}",
        "tokens": ledger["tokens"],
        "sources": len(ledger["sources"]),
        "batch": f"{recipe.train.batch_size:,} × {recipe.data.seq_len:,}, {recipe.data.packing}",
        "model": recipe.model.family + (f", {format_count(parameters)}" if parameters else ""),
        "optimizer": recipe.optimizer.name,
    }


def _colours(ledger: Ledger) -> dict[str, str]:
    return charts.source_colours({n: s["sampled_tokens"] for n, s in ledger["sources"].items()})


def _data_sections(curriculum: Curriculum, ledger: Ledger) -> list[Html]:
    recipe, plan, sources = curriculum.recipe, curriculum.plan, ledger["sources"]
    caps = {name: float(recipe.data.cap(name, recipe.train.epochs)[0]) for name in sources}
    figures = [charts.epochs_chart(sources, caps)]
    if ledger["phases"]:
        timeline = charts.Timeline(ledger["steps"], ledger["phases"], {})
        figures.insert(0, charts.mixture_chart(timeline, _colours(ledger)))
    pins = [[pin.name, pin.identity, pin.val_identity] for pin in plan.pins if pin.name in sources]
    order: list[list[object]] = [
        ["tokenizer", plan.tokenizer_hash or "none"],
        ["seed", str(plan.seed)],
        ["order version", plan.order_version],
    ]
    hashes = Table(["source", "of its training tokens", "of its held-out tokens"], pins, "Hashes")
    settings = Table(["setting", "value"], order, "Tokenizer and order")
    return [
        section("Data", *figures),
        section("Ledger", *map(table, ledger_tables(curriculum, ledger))),
        section("Identity", table(hashes), table(settings)),
    ]


def _timeline(run: StoredRun, ledger: Ledger) -> charts.Timeline:
    marks = defaultdict(set)
    for event in run.events():
        if event.get("event") in _MARKED_EVENTS and event["step"] <= run.step:
            marks[_MARKED_EVENTS[event["event"]]].add(event["step"])
    for first, _ in run.skipped:
        marks["skip"].add(first)
    return charts.Timeline(run.step, ledger["phases"], {k: sorted(v) for k, v in marks.items()})


def _loss_section(run: StoredRun, ledger: Ledger) -> Html:
    timeline, colours = _timeline(run, ledger), _colours(ledger)
    lines = (line for line in run.metrics() if line["step"] <= run.step)
    training = {line["step"]: line["loss"] for line in lines if line["loss"] is not None}
    figures = [charts.loss_chart("Training loss", {"all": training}, {"all": "#57606a"}, timeline)]
    held_out = {step: found for step, found in run.evaluations().items() if step <= run.step}
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for step, scores in sorted(held_out.items()):
        for name, score in scores.items():
            if score["loss"] is not None:
                curves[name][step] = score["loss"]
    if curves:
        first, last = min(held_out), max(held_out)
        results = scores_table(
            held_out[last], f"Held-out results at step {last:,}", held_out[first]
        )
        figures += [charts.loss_chart("Held-out loss", curves, colours, timeline), table(results)]
    return section("Loss", *figures)


def run_body(folder: Path, shards: ShardPaths) -> list[Html]:
    run = StoredRun(folder, shards)
    ledger = ledger_of(run)
    head = facts(_facts(run.curriculum, ledger) | {"data digest": run.data_digest})
    return [head, _loss_section(run, ledger), *_data_sections(run.curriculum, ledger)]


def plan_body(recipe: Path, shards: ShardPaths) -> list[Html]:
    curriculum = prepare(recipe, shards_override(shards))
    ledger = ledger_at(curriculum, curriculum.plan.steps)
    return [facts(_facts(curriculum, ledger)), *_data_sections(curriculum, ledger)]

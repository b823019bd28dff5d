"""The page for a run, and for a recipe's plan."""

from collections import defaultdict
from pathlib import Path

from lmprep.curriculum.accounting.balance import ledger_of
from lmprep.curriculum.accounting.ledger import Ledger, ledger_at
from lmprep.curriculum.accounting.ledger_tables import ledger_tables
from lmprep.curriculum.accounting.run_folder import ShardPaths, StoredRun
from lmprep.curriculum.accounting.scores import ALL, overall_score, scores_table
from lmprep.curriculum.accounting.task_scores import tasks_table
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.recipe.sharing import shared_settings
from lmprep.curriculum.recipe.tables import override_list
from lmprep.tables import Table, figure
from lmprep.tools.report import charts
from lmprep.tools.report.curves import held_out_curves, logged, task_curves
from lmprep.tools.report.markup import Html, facts, listing, section, table
from lmprep.units import format_count

_ONE = {"": "#57606a"}  # the colour of a curve that needs no name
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
        _recipe_section(curriculum),
    ]


def _timeline(run: StoredRun, ledger: Ledger) -> charts.Timeline:
    marks = defaultdict(set)
    for event in run.events():
        if event.get("event") in _MARKED_EVENTS and event["step"] <= run.step:
            marks[_MARKED_EVENTS[event["event"]]].add(event["step"])
    for first, _ in run.skipped:
        marks["skip"].add(first)
    return charts.Timeline(run.step, ledger["phases"], {k: sorted(v) for k, v in marks.items()})


def _loss_section(run: StoredRun, ledger: Ledger, timeline: charts.Timeline) -> Html:
    figures = [
        charts.steps_chart("Training loss", {"": logged(run, "loss")["loss"]}, _ONE, timeline)
    ]
    held_out = {step: found for step, found in run.evaluations().items() if step <= run.step}
    if curves := held_out_curves(run, "loss"):
        first, last = min(held_out), max(held_out)
        outside = [name for name, score in held_out[last].items() if score.get("outside")]
        colours = _colours(ledger)
        colours |= dict(zip(outside, charts.spare_colours(colours), strict=False))
        colours |= {ALL: _ONE[""]} if len(colours) > 1 else {}
        title = f"Held-out results at step {last:,}"
        figures.append(charts.steps_chart("Held-out loss", curves, colours, timeline))
        figures.append(table(scores_table(held_out[last], title, held_out[first])))
    return section("Loss", *figures)


def _tasks_section(run: StoredRun, timeline: charts.Timeline) -> list[Html]:
    if not (found := {step: s for step, s in run.task_results().items() if step <= run.step}):
        return []
    figures = []
    for title, measure in (("Bits per byte", "bits_per_byte"), ("Accuracy", "accuracy")):
        colours = charts.many_colours(list(curves := task_curves(run, measure)))
        figures.append(charts.steps_chart(title, curves, colours, timeline, title.lower()))
    results = tasks_table(found[max(found)], f"Tasks at step {max(found):,}")
    return [section("Tasks", *figures, table(results))]


def _health_section(run: StoredRun, timeline: charts.Timeline) -> Html:
    curves, plain = logged(run, *charts.HEALTH), timeline._replace(marks={})
    figures = [
        charts.steps_chart(title, {"": curves[key]}, _ONE, plain, unit)
        for key, (title, unit) in charts.HEALTH.items()
    ]
    return section("Training", *figures)


def _recipe_section(curriculum: Curriculum) -> Html:
    settings = shared_settings(curriculum.recipe)
    lines = [line for line in override_list(settings) if not line.endswith("=")]
    text = "\n".join(line.replace("=", " = ", 1) for line in lines)
    return section("Recipe", listing("Every setting, without paths and other free text", text))


def run_body(folder: Path, shards: ShardPaths) -> list[Html]:
    run = StoredRun(folder, shards)
    ledger = ledger_of(run)
    head, timeline = _facts(run.curriculum, ledger), _timeline(run, ledger)
    if overall := overall_score(run.evaluations().get(run.step, {})):
        bits = {"held-out bits per byte": figure(overall["bits_per_byte"])}
        head = bits | {"held-out loss": figure(overall["loss"])} | head
    return [
        facts(head | {"data digest": run.data_digest}),
        _loss_section(run, ledger, timeline),
        *_tasks_section(run, timeline),
        _health_section(run, timeline),
        *_data_sections(run.curriculum, ledger),
    ]


def plan_body(recipe: Path, shards: ShardPaths) -> list[Html]:
    curriculum = prepare(recipe, shards=shards)
    ledger = ledger_at(curriculum, curriculum.plan.steps)
    return [facts(_facts(curriculum, ledger)), *_data_sections(curriculum, ledger)]

"""The page for several runs: their logged curves, laid over each other."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.accounting.scores import ALL
from lmprep.judge.comparison.differences import differences_table, shareable_values, short_names
from lmprep.judge.comparison.results import sizes_table
from lmprep.tables import Table, figure
from lmprep.tools.report import charts
from lmprep.tools.report.curves import Curves, held_out_curves, logged, task_curves
from lmprep.tools.report.markup import Html, remark, section, table
from lmprep.train.result import size_of


class _Overlay:
    def __init__(self, runs: Mapping[str, StoredRun]) -> None:
        self.runs, self.colours = runs, charts.many_colours(list(runs))
        self.tokens = {name: _tokens_by_step(run) for name, run in runs.items()}
        self.sizes = {name: size_of(run) for name, run in runs.items()}

    def by_tokens(self, title: str, curves: Curves, unit: str) -> Html:
        return self._chart(title, curves, "tokens", unit, dict.fromkeys(self.runs, 1))

    def by_flops(self, title: str, curves: Curves, unit: str) -> Html:
        costs = {
            name: (self.sizes[name]["flops"] or 0) / max(run.progress.tokens, 1)
            for name, run in self.runs.items()
        }
        return self._chart(title, curves, "FLOPs", unit, costs)

    def _chart(
        self, title: str, curves: Curves, x_label: str, unit: str, per_token: Mapping[str, float]
    ) -> Html:
        lines = {
            name: {self.tokens[name][s] * per_token[name]: v for s, v in curve.items() if s}
            for name, curve in curves.items()
            if per_token[name]
        }
        return charts.overlay_chart(title, lines, self.colours, x_label, unit)


def _tokens_by_step(run: StoredRun) -> dict[int, float]:
    """A branch is first evaluated at a step that it has no line of metrics for."""
    tokens, per_step = logged(run, "tokens")["tokens"], run.progress.tokens / max(run.step, 1)
    return {step: step * per_step for step in (*run.evaluations(), *run.task_results())} | tokens


def _turned(by_run: Mapping[str, Curves]) -> dict[str, Curves]:
    """From each run's curves by name to each name's curves by run."""
    names = dict.fromkeys(name for curves in by_run.values() for name in curves)
    return {name: {run: c[name] for run, c in by_run.items() if name in c} for name in names}


def _last_values(curves: Mapping[str, Curves], runs: Sequence[str], title: str) -> Html:
    def last(curve: Mapping[int, float] | None) -> str:
        return figure(curve[max(curve)] if curve else None)

    rows = [[run, *(last(by_run.get(run)) for by_run in curves.values())] for run in runs]
    return table(Table(["run", *curves], rows, title))


def _scored_text(run: StoredRun) -> object:
    plan = run.curriculum.plan
    pins = [(pin.name, pin.val_identity, pin.tail_tokens, pin.trained_on) for pin in plan.pins]
    return pins, plan.seq_len, plan.packing, run.curriculum.recipe.eval.windows


def _held_out_section(overlay: _Overlay) -> list[Html]:
    runs, unit = overlay.runs, "bits per byte"
    by_run = {name: held_out_curves(run, "bits_per_byte") for name, run in runs.items()}
    if not any(by_run.values()):
        by_run = {name: held_out_curves(run, "loss") for name, run in runs.items()}
        unit = "nats per token"
    if not (curves := _turned(by_run)):
        return []
    first, *others = map(_scored_text, runs.values())
    figures = [
        remark(
            "Each run scored its own held-out windows, and those differ. `lmprep compare` scores "
            "all runs on the same text."
        )
    ] * any(other != first for other in others)
    if ALL in curves:
        figures.append(overlay.by_tokens("All held-out text, by tokens", curves[ALL], unit))
        figures.append(overlay.by_flops("All held-out text, by FLOPs", curves[ALL], unit))
    sources = [name for name in curves if name != ALL]
    for name in sources[: charts.MOST_CHARTS] if len(sources) > 1 or ALL not in curves else ():
        figures.append(overlay.by_tokens(name, curves[name], unit))
    last = _last_values(curves, list(runs), f"Last logged results, in {unit}")
    return [section("Held-out text", *figures, last)]


def _tasks_section(overlay: _Overlay) -> list[Html]:
    figures = []
    for measure, unit in (("bits_per_byte", "bits per byte"), ("accuracy", "accuracy")):
        curves = _turned({name: task_curves(run, measure) for name, run in overlay.runs.items()})
        for name in list(curves)[: charts.MOST_CHARTS]:
            figures.append(overlay.by_tokens(f"{name}: {unit}", curves[name], unit))
        if curves:
            figures.append(_last_values(curves, list(overlay.runs), f"Last logged {unit}"))
    return [section("Tasks", *figures)] if figures else []


def overlay_body(folders: Sequence[Path]) -> list[Html]:
    names = short_names(folders)
    overlay = _Overlay(runs := dict(zip(names, map(StoredRun, folders), strict=True)))
    sizes = [
        {"step": run.step, "tokens": run.progress.tokens, **overlay.sizes[name]}
        for name, run in runs.items()
    ]
    recipes = differences_table(names, [shareable_values(run.curriculum) for run in runs.values()])
    logs = _turned({name: logged(run, "loss", *charts.HEALTH) for name, run in runs.items()})
    training = [
        overlay.by_tokens("Training loss, by tokens", logs["loss"], "nats per token"),
        overlay.by_flops("Training loss, by FLOPs", logs["loss"], "nats per token"),
        *(
            overlay.by_tokens(title, logs[key], unit)
            for key, (title, unit) in charts.HEALTH.items()
        ),
    ]
    if len({run.curriculum.plan.tokenizer_hash for run in runs.values()}) > 1:
        training.insert(0, remark("The runs have different tokenizers, so losses do not compare."))
    return [
        section("Runs", *(table(t) for t in (sizes_table(names, sizes), recipes) if t.rows)),
        *_held_out_section(overlay),
        *_tasks_section(overlay),
        section("Training", *training),
    ]

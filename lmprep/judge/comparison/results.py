"""What `compare` returns, and its tables. None of it needs torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from lmprep.curriculum.accounting.scores import ALL, SourceScore
from lmprep.curriculum.accounting.task_scores import TaskScore
from lmprep.judge.comparison.differences import differences_table, short_names
from lmprep.models.settings import ModelSize
from lmprep.tables import Table
from lmprep.units import format_count

TEXT_MEASURES = ("bits_per_byte", "loss")
TASK_MEASURES = ("bits_per_byte", "accuracy", "accuracy_norm")


class Difference(TypedDict):
    """This run's figure less the first run's. One example gives no interval."""

    mean: float
    low: float | None
    high: float | None


class ComparedSource(SourceScore):
    difference: NotRequired[dict[str, Difference]]  # by measure; `loss` needs the same tokenizer


class ComparedTask(TaskScore):
    difference: NotRequired[dict[str, Difference]]


class ComparedRun(ModelSize):
    run: str
    step: int
    tokens: int
    settings: dict[str, Any]  # its values of the keys that differ
    overall: ComparedSource | None
    sources: dict[str, ComparedSource]
    tasks: dict[str, ComparedTask]


class Spread(TypedDict):
    mean: float
    std: float  # between seeds


class SeedGroup(TypedDict):
    """Runs that differ only by seed. Each source and task has a `Spread` for each measure."""

    runs: list[str]
    overall: dict[str, Spread]
    sources: dict[str, dict[str, Spread]]
    tasks: dict[str, dict[str, Spread]]


class LeftOut(TypedDict):
    source: str
    run: str
    documents: int
    reason: str


class Comparison(TypedDict):
    runs: list[ComparedRun]
    differences: list[str]  # recipe keys
    seeds: list[SeedGroup]
    left_out: list[LeftOut]


def _texts(entry: Mapping[str, Any]) -> dict[str, Any]:
    several = entry["overall"] and len(entry["sources"]) > 1
    return ({ALL: entry["overall"]} if several else {}) | entry["sources"]


def _number(value: float | None, measure: str, sign: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:{sign}.1%}" if measure.startswith("accuracy") else f"{value:{sign}.4f}"


def _change(score: Mapping[str, Any], measure: str) -> str:
    if (found := score.get("difference", {}).get(measure)) is None:
        return "-"
    mean = _number(found["mean"], measure, "+")
    if found["high"] is None:
        return mean
    return f"{mean} ± {_number(found['high'] - found['mean'], measure)}"


def _measure_table(
    result: Comparison,
    names: Sequence[str],
    scores_of: Callable[[Mapping[str, Any]], dict[str, Any]],
    measure: str,
    title: str,
) -> Table:
    columns, rows = list(scores_of(result["runs"][0])), []
    for name, run in zip(names, result["runs"], strict=True):
        scores = [scores_of(run)[column] for column in columns]
        rows.append([name, *(_number(score[measure], measure) for score in scores)])
        if name != names[0]:
            rows.append([f"  less {names[0]}", *(_change(score, measure) for score in scores)])
    short = {run["run"]: name for name, run in zip(names, result["runs"], strict=True)}
    for group in result["seeds"]:
        spreads = [scores_of(group).get(column, {}).get(measure) for column in columns]
        cells = [
            f"{_number(s['mean'], measure)} sd {_number(s['std'], measure)}" if s else "-"
            for s in spreads
        ]
        rows.append([f"{len(group['runs'])} seeds like {short[group['runs'][0]]}", *cells])
    unit = "examples" if scores_of is _tasks else "tokens"
    counts = [score[unit] for score in scores_of(result["runs"][0]).values()]
    return Table(["run", *columns], [*rows, [f"({unit} scored)", *counts]], title)


def _tasks(entry: Mapping[str, Any]) -> dict[str, Any]:
    return dict(entry["tasks"])


def sizes_table(names: Sequence[str], runs: Sequence[Mapping[str, Any]]) -> Table:
    def count(value: int | None) -> str:
        return "-" if value is None else format_count(value)

    rows = [
        [
            name,
            run["step"],
            *(count(run[key]) for key in ("tokens", "parameters", "non_embedding_parameters")),
            f"{run['flops']:.2e}" if run["flops"] else "-",
        ]
        for name, run in zip(names, runs, strict=True)
    ]
    return Table(["run", "step", "tokens", "parameters", "not embedding", "FLOPs"], rows, "Runs")


def comparison_tables(result: Comparison) -> list[Table]:
    runs = result["runs"]
    names = short_names([run["run"] for run in runs])
    tables = [sizes_table(names, runs), differences_table(names, [r["settings"] for r in runs])]
    sized = all(s["bits_per_byte"] is not None for run in runs for s in run["sources"].values())
    wanted = [
        (_texts, "bits_per_byte", "Held-out text, in bits per byte")
        if sized
        else (_texts, "loss", "Held-out text, in nats per token"),
        (_tasks, "bits_per_byte", "Tasks, in bits per byte of the right answers"),
        (_tasks, "accuracy", "Tasks, accuracy"),
        (_tasks, "accuracy_norm", "Tasks, accuracy by length"),
    ]
    for scores_of, measure, title in wanted:
        if scores_of(runs[0]):
            title += " (±: paired 95% interval over examples, not seeds)"
            tables.append(_measure_table(result, names, scores_of, measure, title))
    short = dict(zip((run["run"] for run in runs), names, strict=True))
    gone = [[o["source"], short[o["run"]], o["documents"], o["reason"]] for o in result["left_out"]]
    tables.append(Table(["source", "run", "documents", "reason"], gone, "Left out for all runs"))
    return [table for table in tables if table.rows]

"""`eval --harness`: has lm-evaluation-harness score a run. The library is an extra."""

import math
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from lmprep.curriculum.accounting.task_scores import Answer
from lmprep.errors import LmprepError, require, suggest
from lmprep.judge.loaded import LoadedRun
from lmprep.storage.files import StrPath
from lmprep.train.evaluation.continuations import PromptEncoder

HarnessMetrics = dict[str, dict[str, float]]  # by task or group, then under the harness's names

_RESAMPLES = 1000  # for the standard error of a perplexity


class HarnessTasks(NamedTuple):
    manager: Any  # an `lm_eval.tasks.TaskManager`
    names: list[str]


@contextmanager
def _library_at_work() -> Iterator[None]:
    """It prints, and its errors, those of data sets and task files too, have many types."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (LmprepError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:500]
        raise LmprepError(
            f"lm-evaluation-harness failed ({reason}). It downloads a task's data unless that is "
            "cached; rows in a file can be scored with --task"
        ) from error


def find_harness_tasks(
    wanted: str | Sequence[str], include_path: StrPath | None, taken: Collection[str]
) -> HarnessTasks | None:
    """`wanted` has names with commas between them. `taken` are the names of other tasks."""
    joined = wanted if isinstance(wanted, str) else ",".join(wanted)
    if not (names := list(dict.fromkeys(filter(None, map(str.strip, joined.split(",")))))):
        if include_path:
            raise LmprepError("--include-path is for --harness; name a task with that too")
        return None
    if include_path and not Path(include_path).is_dir():
        raise LmprepError(f"--include-path {include_path} is no folder; name one of YAML files")
    if both := [name for name in names if name in taken]:
        raise LmprepError(f"--task and --harness both name {both[0]!r}; write --task NAME=PATH")
    require("lm_eval", "harness")
    from lmprep.judge.harness_model import RememberingManager

    folder = str(include_path) if include_path else None
    with _library_at_work():
        manager = RememberingManager(include_path=folder, include_defaults=False)
        if not set(names) <= set(manager.all_subtasks):  # its own thousands are slow to index
            manager = RememberingManager(include_path=folder)
    for name in names:
        if name not in manager.all_tasks:
            raise LmprepError(
                f"--harness: unknown task {name!r}; {suggest(name, manager.all_tasks)}"
            )
    return HarnessTasks(manager, names)


def _right_choice(task: Any, sample: dict[str, Any]) -> int | None:
    """None unless the example is one of those that `--task` has."""
    document, kind = sample["doc"], task.OUTPUT_TYPE
    if "acc" not in sample or kind not in ("loglikelihood", "multiple_choice"):
        return None
    if kind == "loglikelihood":
        return 0
    right = task.doc_to_text(document) if task.multiple_input else task.doc_to_target(document)
    choices = task.doc_to_choice(document)
    if isinstance(right, str) and right in choices:
        right = choices.index(right)
    is_one = isinstance(right, int) and 0 <= right < len(choices) == len(sample["arguments"])
    return right if is_one else None


def _answers(task: Any, samples: list[dict[str, Any]], run: LoadedRun) -> list[Answer]:
    encoder, asker = PromptEncoder(run.curriculum), run.asker()
    answers: list[Answer] = []
    for sample in sorted(samples, key=lambda sample: sample["doc_id"]):
        if (right := _right_choice(task, sample)) is None:
            return []
        requests = [encoder.request(*pair) for pair in sample["arguments"]]
        answers.append(
            {
                "row": sample["doc_id"],
                "log_probabilities": [found[0] for found in sample["filtered_resps"]],
                "answer": right,
                "correct": bool(sample["acc"]),
                "correct_norm": bool(sample.get("acc_norm", _normed(sample, right, task))),
                "tokens": requests[right].scored,
                "bytes": len(sample["arguments"][right][1].encode()),
                "cut": any(map(asker.cuts, requests)),
            }
        )
    return answers


def _normed(sample: dict[str, Any], right: int, task: Any) -> bool:
    """`acc_norm`, for a task that does not ask the harness for it."""
    if len(sample["arguments"]) == 1:
        return bool(sample["acc"])
    texts = (text.removeprefix(task.config.target_delimiter) for _, text in sample["arguments"])
    pairs = zip(sample["filtered_resps"], texts, strict=True)
    scores = [found[0] / max(len(text), 1) for found, text in pairs]
    return scores.index(max(scores)) == right


def _numbers(results: dict[str, Any]) -> dict[str, float]:
    """The harness names a figure METRIC,FILTER; most have the filter `none`."""
    return {
        key.removesuffix(",none"): float(value)
        for key, value in results.items()
        if "," in key and isinstance(value, int | float) and math.isfinite(value)
    }


def run_harness(
    run: LoadedRun, tasks: HarnessTasks, shots: int | None, limit: int | None
) -> tuple[HarnessMetrics, dict[str, list[Answer]]]:
    """The harness's figures, and the answers to those tasks that have a right choice.

    Every rank runs the harness, and they share the scoring.
    """
    from lmprep.judge.harness_model import HarnessModel

    with _library_at_work():
        found = require("lm_eval", "harness").simple_evaluate(
            HarnessModel(run),
            tasks=tasks.names,
            task_manager=tasks.manager,
            num_fewshot=shots,
            limit=limit,
            bootstrap_iters=_RESAMPLES,
        )

    def read() -> tuple[HarnessMetrics, dict[str, list[Answer]]]:
        loaded = tasks.manager.loaded
        answers = {name: _answers(loaded[name], s, run) for name, s in found["samples"].items()}
        metrics = {name: _numbers(results) for name, results in found["results"].items()}
        return metrics, {name: some for name, some in answers.items() if some}

    return run.world.on_leader(read)

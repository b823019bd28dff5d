"""`lmprep eval` as a function."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from pydantic import NonNegativeInt, PositiveInt

from lmprep.curriculum.accounting.run_folder import ShardPaths, StoredRun
from lmprep.curriculum.accounting.scores import (
    HeldOutScores,
    SourceScore,
    overall_score,
    warn_of_few_tokens,
)
from lmprep.curriculum.accounting.task_scores import (
    Answer,
    TaskScore,
    TaskScores,
    task_score,
    warn_of_weak_scores,
)
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.planning.eval_files import EvalFiles, eval_files_of
from lmprep.errors import LmprepError
from lmprep.judge.exposure.finding import Exposure, task_exposure
from lmprep.judge.harness import HarnessMetrics, find_harness_tasks, run_harness
from lmprep.judge.loaded import LoadedRun, diverged, loaded
from lmprep.prep.inputs.options import as_list
from lmprep.prep.tasks.files import read_tasks
from lmprep.progress import warn
from lmprep.storage.files import StrPath
from lmprep.train.devices.world import World, join_world
from lmprep.train.evaluation.held_out_loss import held_out_texts
from lmprep.train.evaluation.measuring import outside_rows, outside_scores
from lmprep.train.evaluation.tasks import EncodedTask
from lmprep.train.evaluation.texts import outside_text

MOST_TOKENS = 10_000_000  # of a source, unless --windows asks for more

TaskPaths = StrPath | Sequence[StrPath]


class Evaluation(TypedDict):
    step: int
    overall: SourceScore | None
    sources: HeldOutScores
    tasks: NotRequired[TaskScores]
    harness: NotRequired[HarnessMetrics]


def recipe_files(run: StoredRun, world: World) -> EvalFiles:
    """What is at hand of the run's `eval.tasks` and `eval.texts`."""
    files = eval_files_of(run.curriculum)
    for fault in files.faults if world.leads else ():
        warn(f"not scored: {fault}")
    return files


def _check_state(run: LoadedRun, on_text: bool) -> None:
    if not run.model.initial_state(1, run.world.device):
        raise LmprepError(
            f"a {run.curriculum.recipe.model.family} model carries no state from one window to "
            "the next; leave out --carry-state"
        )
    if not on_text and not run.curriculum.packing.CONTINUES:
        raise LmprepError(
            '--carry-state needs consecutive windows, which only data.packing = "streams" holds '
            "out; give it a file with --text"
        )


def _held_out_scores(run: LoadedRun, files: EvalFiles, windows: int, carry: bool) -> HeldOutScores:
    _, curriculum, world = run
    world.on_leader(lambda: curriculum.check_tokens(held_out_only=True))
    scorer = run.scorer(carry_state=carry)
    scores = scorer.scores(curriculum, held_out_texts(curriculum, windows))
    if scores and world.leads and (bare := [n for n in curriculum.plan.sources if n not in scores]):
        warn(f"nothing is held out of {', '.join(bare)}, so there is no score")
    texts = outside_rows(curriculum, files.texts, windows, world)
    return scores | outside_scores(scorer, curriculum, texts)


def _default_windows(curriculum: Curriculum, *, beside_tasks: bool) -> int:
    if not beside_tasks:
        return -(-MOST_TOKENS // curriculum.recipe.data.seq_len)
    return curriculum.recipe.eval.windows if curriculum.has_shards else 0


def evaluate(
    run: StrPath,
    *,
    windows: int | None = None,
    text: StrPath | None = None,
    carry_state: bool = False,
    task: TaskPaths = (),
    harness: str | Sequence[str] = (),
    include_path: StrPath | None = None,
    shots: NonNegativeInt | None = None,
    limit: PositiveInt | None = None,
    answers: bool = False,
    by_exposure: bool = False,
    device: str = "auto",
    shards: ShardPaths = (),
) -> Evaluation:
    """Score a run's latest weights, or a checkpoint's, on held-out text and on tasks.

    `windows` is the most per source: by default as many as hold 10 million tokens, or beside `task`
    and `harness` the run's `eval.windows`. With `text`, that file is scored instead, by default all
    of it. `carry_state` lets a stateful model remember from one window to the next.

    `task` names files, as "[NAME=]PATH", and `harness` tasks of lm-evaluation-harness. Without
    either, the tasks are those of the run's recipe. `answers` adds each example's result, and
    `by_exposure` scores apart those of `task` that the run was trained on. Under `torchrun` the
    ranks share the work.
    """
    tasks = read_tasks(as_list(task))
    harness_tasks = find_harness_tasks(harness, include_path, [each.name for each in tasks])
    named = bool(tasks or harness_tasks)
    if by_exposure and not tasks:
        raise LmprepError("--by-exposure looks for the rows of a file; name one with --task")
    if windows is not None and windows < (least := 0 if named and text is None else 1):
        raise LmprepError(f"--windows must be at least {least}, not {windows}")
    with join_world(device) as world:
        stored = StoredRun(run, shards)
        curriculum, files = stored.curriculum, EvalFiles([], [], [])
        if not named and text is None:
            files, settings = recipe_files(stored, world), curriculum.recipe.eval
            tasks, limit = files.tasks, limit or settings.limit if files.tasks else limit
            shots = settings.shots if tasks and shots is None else shots
        if not (tasks or harness_tasks) and (shots is not None or limit or answers):
            raise LmprepError("--shots, --limit and --answers are for tasks; name one with --task")
        encoded = [EncodedTask(each, curriculum, shots or 0, limit) for each in tasks]
        paths = as_list(task) if by_exposure else []
        exposures = world.on_leader(lambda: [task_exposure(stored, path) for path in paths])
        with loaded(stored, world) as model:
            if carry_state:
                _check_state(model, on_text=text is not None)
            found: dict[str, list[Answer]] = {}
            if harness_tasks:
                metrics, found = run_harness(model, harness_tasks, shots, limit)
            found = {t.name: t.answers(model.asker(), shows_progress=True) for t in encoded} | found
            if text is not None:
                rows = [(Path(text).stem, outside_text(curriculum, Path(text), windows))]
                scores = model.scorer(carry_state=carry_state).scores(curriculum, rows)
            else:
                if windows is None:
                    windows = _default_windows(curriculum, beside_tasks=named)
                scores = _held_out_scores(model, files, windows, carry_state) if windows else {}
        result = _checked(stored, scores, found, with_answers=answers, needs_scores=not named)
        for each, exposure in zip(tasks, exposures, strict=False):
            _split(result["tasks"][each.name], found[each.name], exposure)
        if world.leads:
            warn_of_few_tokens(scores)
            warn_of_weak_scores(result.get("tasks", {}))
    return result | {"harness": metrics} if harness_tasks else result


def _split(score: TaskScore, answers: list[Answer], exposure: Exposure) -> None:
    judged = [answer for answer in answers if answer["row"] in exposure.judged]
    score["seen"] = task_score([answer for answer in judged if answer["row"] in exposure.seen])
    score["unseen"] = task_score([each for each in judged if each["row"] not in exposure.seen])
    score["too_short"] = len(answers) - len(judged)


def _checked(
    run: StoredRun,
    scores: HeldOutScores,
    found: dict[str, list[Answer]],
    *,
    with_answers: bool,
    needs_scores: bool,
) -> Evaluation:
    if needs_scores and not (scores or found):
        raise LmprepError(
            "no source has a held-out window; name a file with --text, or next time ingest with "
            "a larger --val-fraction or set data.val_tail"
        )
    tasks = {name: task_score(answers) for name, answers in found.items()}
    losses = [s["loss"] for s in scores.values()] + [
        t["bits_per_byte"] or 0 for t in tasks.values()
    ]
    if not all(map(math.isfinite, losses)):
        raise diverged(run)
    for name in tasks if with_answers else ():
        tasks[name]["answers"] = found[name]
    result: Evaluation = {"step": run.step, "overall": overall_score(scores), "sources": scores}
    return result | {"tasks": tasks} if tasks else result

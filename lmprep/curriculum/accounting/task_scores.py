"""A task's result, example by example and summed up, and its table. None of it needs torch."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NotRequired, TypedDict

from lmprep.progress import warn
from lmprep.tables import Table, figure

FEW_EXAMPLES = 100  # the 95% interval of an accuracy is then ±10 points


class Answer(TypedDict):
    """How a model did on one example."""

    row: int  # in the task's file
    log_probabilities: list[float]  # of each choice, in nats
    answer: int  # the right choice
    correct: bool
    correct_norm: bool  # with each log-probability divided by its choice's characters
    tokens: int  # of the right answer
    bytes: int  # likewise, with the joining space
    cut: bool  # whether the model's context could not hold it all


class TaskScore(TypedDict):
    """The figures are None for no examples, and `stderr` for one too."""

    examples: int
    accuracy: float | None
    accuracy_norm: float | None
    stderr: float | None  # of `accuracy`
    chance: float | None  # the accuracy of guessing; 0 for answers that are written out
    bits_per_byte: float | None  # of the right answers
    tokens: int
    bytes: int
    cut: int  # examples
    answers: NotRequired[list[Answer]]
    seen: NotRequired["TaskScore"]  # with --by-exposure, as are the next two
    unseen: NotRequired["TaskScore"]
    too_short: NotRequired[int]  # examples


TaskScores = dict[str, TaskScore]


def bits_of(answer: Answer) -> float:
    return -answer["log_probabilities"][answer["answer"]] / math.log(2)


def _chance(answer: Answer) -> float:
    choices = len(answer["log_probabilities"])
    return 1 / choices if choices > 1 else 0.0


def task_score(answers: Sequence[Answer]) -> TaskScore:
    """Of all of a task's answers, or of any part."""
    count, size = len(answers), sum(answer["bytes"] for answer in answers)
    share = sum(answer["correct"] for answer in answers) / max(count, 1)
    return {
        "examples": count,
        "accuracy": share if count else None,
        "accuracy_norm": fmean(answer["correct_norm"] for answer in answers) if count else None,
        "stderr": math.sqrt(share * (1 - share) / (count - 1)) if count > 1 else None,
        "chance": fmean(map(_chance, answers)) if count else None,
        "bits_per_byte": sum(map(bits_of, answers)) / size if count else None,
        "tokens": sum(answer["tokens"] for answer in answers),
        "bytes": size,
        "cut": sum(answer["cut"] for answer in answers),
    }


def warn_of_weak_scores(scores: TaskScores) -> None:
    if few := [name for name, score in scores.items() if score["examples"] < FEW_EXAMPLES]:
        warn(f"scored on fewer than {FEW_EXAMPLES} examples, too few to rely on: {', '.join(few)}")
    for name, score in scores.items():
        if score["cut"]:
            warn(
                f"{score['cut']:,} of {score['examples']:,} examples of {name} are longer than "
                "the model's context, so it saw only their ends"
            )


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _with_parts(scores: TaskScores) -> Iterator[tuple[str, TaskScore]]:
    for name, score in scores.items():
        yield name, score
        if "seen" in score:
            yield from [(f"{name}, seen", score["seen"]), (f"{name}, unseen", score["unseen"])]


def tasks_table(scores: TaskScores, title: str) -> Table:
    shares = ("accuracy", "stderr", "accuracy_norm", "chance")
    rows = [
        [
            name,
            figure(score["bits_per_byte"]),
            *(percent(score[key]) for key in shares),  # type: ignore[literal-required]
            score["examples"],
            score["tokens"],
            score["cut"],
        ]
        for name, score in _with_parts(scores)
    ]
    headers = ["task", "bits/byte", "accuracy", "stderr", "by length", "chance", "examples"]
    return Table([*headers, "tokens", "cut"], rows, title)

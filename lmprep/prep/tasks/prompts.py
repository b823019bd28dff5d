"""What a model is asked: a question's options, after any solved examples."""

import random
from collections.abc import Iterator

from lmprep.errors import LmprepError
from lmprep.prep.tasks.files import Example, Task
from lmprep.prep.tasks.layouts import Question

SHOTS_SEED = 1234  # lm-evaluation-harness's, so that both draw the same examples

Prompt = tuple[str, str]  # a context and its continuation, which begins with the joining space


def check_shots(task: Task, shots: int) -> None:
    if shots >= len(task.examples):
        raise LmprepError(
            f"{task.shown} has {len(task.examples):,} rows, too few to show {shots:,} others "
            "before each question; ask for fewer shots"
        )


def _solved(question: Question) -> str:
    return " ".join(question.options[question.answer]) + "\n\n"


def prompts(task: Task, shots: int, limit: int | None) -> Iterator[tuple[Example, list[Prompt]]]:
    """For the first `limit` examples. The solved ones are drawn from all the file's other rows."""
    check_shots(task, shots)
    chance = random.Random(SHOTS_SEED)
    for example in task.examples[:limit]:
        question = example.question
        drawn = chance.sample(task.examples, shots + 1) if shots else []
        others = [each.question for each in drawn if each.question != question][:shots]
        if len(others) < shots:  # the file repeats this question, and a copy would give it away
            pool = [each.question for each in task.examples if each.question != question]
            check_shots(task._replace(examples=task.examples[: len(pool) + 1]), shots)
            others = chance.sample(pool, shots)
        before = question.heading + "".join(map(_solved, others))
        yield example, [(before + context, " " + text) for context, text in question.options]

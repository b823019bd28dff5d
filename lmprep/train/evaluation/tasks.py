"""Asking a model a task's questions."""

from itertools import islice

import numpy as np

from lmprep.curriculum.accounting.task_scores import Answer
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.errors import LmprepError
from lmprep.prep.tasks.files import Example, Task
from lmprep.prep.tasks.prompts import prompts
from lmprep.progress import progress
from lmprep.train.evaluation.continuations import (
    ContinuationScorer,
    Likelihood,
    PromptEncoder,
    Request,
)


class EncodedTask:
    """A task in one run's tokens, to be asked any number of times."""

    def __init__(self, task: Task, curriculum: Curriculum, shots: int, limit: int | None) -> None:
        self.name, encoder = task.name, PromptEncoder(curriculum)
        self.examples: list[tuple[Example, list[Request]]] = []
        for example, options in prompts(task, shots, limit):
            try:
                requests = [encoder.request(*option) for option in options]
                if not all(request.scored for request in requests):
                    raise LmprepError("the run's tokenizer leaves no token of one of its answers")
            except LmprepError as error:
                raise LmprepError(f"{task.shown}, {example.place}: {error}") from None
            self.examples.append((example, requests))

    def answers(self, scorer: ContinuationScorer, *, shows_progress: bool = False) -> list[Answer]:
        every = [request for _, requests in self.examples for request in requests]
        if shows_progress and scorer.world.leads:
            with progress(self.name, sum(request.scored for request in every), "tokens") as advance:
                found = iter(scorer.likelihoods(every, advance))
        else:
            found = iter(scorer.likelihoods(every))
        return [
            _answer(example, requests, list(islice(found, len(requests))), scorer)
            for example, requests in self.examples
        ]


def _answer(
    example: Example, requests: list[Request], found: list[Likelihood], scorer: ContinuationScorer
) -> Answer:
    options, right, _ = example.question
    sums = np.array([each.log_probability for each in found])
    characters = [max(len(text), 1) for _, text in options]
    correct, correct_norm = (
        bool(found[0].greedy if len(found) == 1 else scores.argmax() == right)
        for scores in (sums, sums / characters)
    )
    return {
        "row": example.row,
        "log_probabilities": sums.tolist(),
        "answer": right,
        "correct": correct,
        "correct_norm": correct_norm,
        "tokens": requests[right].scored,
        "bytes": 1 + len(options[right][1].encode()),
        "cut": any(map(scorer.cuts, requests)),
    }

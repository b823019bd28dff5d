"""Made-up tasks, and a plain loop that scores them."""

import json
import random

import torch

WORDS = ["the", "cat", "sat", "on", "a", "warm", "mat", "today", "é猫"]


def phrase(chance, most):
    return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def quiz_rows(count, seed=0):
    chance, rows = random.Random(seed), []
    for _ in range(count):
        choices = list(dict.fromkeys(["mat", "on a", *(phrase(chance, 2) for _ in range(2))]))
        chance.shuffle(choices)
        answer = chance.randrange(len(choices))
        rows.append({"context": phrase(chance, 5), "choices": choices, "answer": answer})
    return rows


@torch.no_grad()
def plain_likelihood(model, ids, scored, context):
    """Of the last `scored` ids, read in one go from what fits."""
    ids = torch.tensor(ids[-context - 1 :])
    scores = model.logits(ids[None, :-1])[0, -scored:].double().log_softmax(-1)
    picked = scores.gather(1, ids[-scored:, None]).sum()
    return float(picked), bool((scores.argmax(-1) == ids[-scored:]).all())

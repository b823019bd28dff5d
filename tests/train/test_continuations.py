"""Batched, shared scoring against one request at a time."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lmprep.models.registry import FAMILIES
from lmprep.train.devices.world import World
from lmprep.train.evaluation.continuations import ContinuationScorer, Request
from tests.judge.helpers import plain_likelihood
from tests.models.helpers import HF_SIZES, fresh_model, random_ids, toy_model

CONTEXT = 12
CPU = World(torch.device("cpu"))
WINDOWED = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}


def published(kind, **keys):
    config = {"model_type": kind, **HF_SIZES, "num_key_value_heads": 1, **keys}
    return "hf", {"config": json.dumps(config)}


MODELS = {family: (family, {}) for family in FAMILIES} | {
    "restarting": ("gpt", {"restart_at_documents": True}),
    "llama": published("llama"),
    "qwen3": published("qwen3", head_dim=4),
    "windowed": published("qwen2", **WINDOWED),
}

tokens = st.sampled_from([1, 2, 3, 256])
choices = st.lists(st.lists(tokens, min_size=1, max_size=5), min_size=1, max_size=4)
questions = st.lists(st.tuples(st.lists(tokens, min_size=1, max_size=14), choices), max_size=4)


@pytest.mark.parametrize("name", MODELS)
def test_each_request_scores_as_it_does_alone(name):
    family, keys = MODELS[name]
    model = toy_model(family, **keys)

    @settings(max_examples=15 if model.reads_branches else 6)
    @given(questions, st.sampled_from([1, 30, 1000]))
    def check(asked, batch_tokens):
        requests = [Request(context + c, len(c)) for context, some in asked for c in some]
        found = ContinuationScorer(model, CPU, CONTEXT, batch_tokens).likelihoods(requests)
        expected = [plain_likelihood(model, *request, CONTEXT) for request in requests]
        assert [each[0] for each in found] == pytest.approx([e[0] for e in expected], abs=1e-4)

    check()


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_likeliest_continuation_is_greedy(family):
    model, ids = toy_model(family), random_ids(1, 5)[0].tolist()
    for _ in range(3):
        ids.append(int(model.logits(torch.tensor([ids]))[0, -1].argmax()))
    requests = [Request(ids, 3), Request([*ids[:-1], ids[-1] ^ 1], 3)]
    found = ContinuationScorer(model, CPU, CONTEXT, 100).likelihoods(requests)
    assert [each.greedy for each in found] == [True, False]


def test_a_tie_goes_to_the_first_id():
    scorer = ContinuationScorer(fresh_model("gpt").eval(), CPU, CONTEXT, 100)  # its head is zero
    found = scorer.likelihoods([Request([5, 0], 1), Request([5, 7], 1)])
    assert [each.greedy for each in found] == [True, False]


def test_choices_share_their_context():
    model, read = toy_model("gpt"), []
    model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    requests = [Request([*range(10), choice, choice], 2) for choice in range(4)]
    ContinuationScorer(model, CPU, CONTEXT, 100).likelihoods(requests)
    assert read == [9 + 4 * 2]


def test_a_continuation_longer_than_the_context_is_scored_whole():
    model, ids = toy_model("gpt"), random_ids(1, 20)[0].tolist()
    [found] = ContinuationScorer(model, CPU, CONTEXT, 100).likelihoods([Request(ids, 15)])
    parts = [
        plain_likelihood(model, ids[:end], n, CONTEXT) for end, n in [(11, 6), (17, 6), (20, 3)]
    ]
    assert found.log_probability == pytest.approx(sum(part[0] for part in parts))

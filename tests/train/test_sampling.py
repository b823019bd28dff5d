import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lmprep.errors import LmprepError
from lmprep.train.evaluation.sampling import next_token_odds, sample
from tests.shards.helpers import make_shards
from tests.train.helpers import train, write_recipe

VERSE = "abcdefghijklm 猫,nopqrstuvwxyz\x1b"  # longer than the model's context


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A model that knows one document by heart."""
    folder = tmp_path_factory.mktemp("sampling")
    shards = make_shards(folder / "shards", {"verse": [VERSE] * 150})
    return train(write_recipe(folder, shards, train={"steps": 40}), folder / "run").folder


@given(st.floats(0.05, 5), st.integers(1, 40), st.floats(0.01, 1), st.integers(0, 99))
def test_the_odds_equal_those_of_transformers(temperature, top_k, top_p, seed):
    logits = torch.randn(1, 30, generator=torch.Generator().manual_seed(seed)).double() * 3
    expected = TemperatureLogitsWarper(temperature)(None, logits)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, expected))
    odds = next_token_odds(logits[0], temperature, top_k, top_p)
    torch.testing.assert_close(odds, expected[0].softmax(0))


@pytest.mark.parametrize("temperature", [0, 1e-320])
def test_a_cold_temperature_takes_the_likeliest(temperature):
    odds = next_token_odds(torch.tensor([1.0, 3, -math.inf, 2]), temperature, None, 1)
    assert odds.tolist() == [0, 1, 0, 0]


def test_a_diverged_model_is_named():
    with pytest.raises(LmprepError, match="earlier checkpoint"):
        next_token_odds(torch.tensor([1.0, math.nan]), 1, None, 1)


@pytest.mark.parametrize("prompt", ["", "abc", VERSE[:20]])
def test_it_continues_the_prompt_to_the_end_of_the_document(run, prompt):
    result = sample(run, prompt=prompt, temperature=0)
    assert result["text"] == VERSE
    assert bytes(result["ids"]).decode() == VERSE[len(prompt) :]


def test_the_seed_decides_the_text(run):
    first, again, other = (sample(run, temperature=5, max_tokens=30, seed=s) for s in (1, 1, 2))
    assert first == again != other
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}):
        assert sample(run, temperature=5, **narrow)["text"] == VERSE


def test_the_command_prints_text_that_cannot_steer_a_terminal(run, command):
    flags = ["sample", run, "--prompt", "ab", "--temperature", 0]
    assert command(*flags).stdout == VERSE.replace("\x1b", "\\x1b") + "\n"
    assert json.loads(command(*flags, "--max-tokens", 3, "--json").stdout)["text"] == "abcde"


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--temperature", -1),
        ("--temperature", "nan"),
        ("--top-k", 0),
        ("--top-p", 0),
        ("--top-p", 1.5),
        ("--max-tokens", 0),
        ("--seed", 2**64),
        ("--prompt", "\udce9"),
    ],
)
def test_a_bad_value_names_its_flag(run, command, flag, value):
    assert flag in command("sample", run, flag, value, fails=True).stderr


@pytest.mark.gpu
def test_sampling_on_a_gpu(run):
    assert sample(run, temperature=0, device="cuda")["text"] == VERSE

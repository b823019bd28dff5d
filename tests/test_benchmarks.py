"""CI runs no benchmark, but it can tell when one no longer fits the code."""

import importlib
import pkgutil

import pytest
from transformers import PreTrainedTokenizerFast

import benchmarks
from benchmarks import conversations
from tests.chats import random_chats
from tests.train.test_conversations import CHATML, chat_shards

NAMES = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
NEED_AN_EXTRA = {"tasks"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(NAMES - NEED_AN_EXTRA))
def test_it_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


@pytest.mark.slow
@pytest.mark.parametrize(("header", "wrong"), [("<s>assistant\n", 0), ("<s>user\n", 5)])
def test_the_check_of_conversations_counts_wrong_masks(
    tmp_path, monkeypatch, capsys, header, wrong
):
    monkeypatch.setattr(conversations, "HEADER", header)
    monkeypatch.setattr(conversations, "END", "</s>")
    shards = chat_shards(tmp_path, chats := random_chats(5))
    file = str(tmp_path / "tokenizer/tokenizer.json")
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=file, chat_template=CHATML)
    conversations.compare(shards, "talk", chats, tokenizer)
    printed = capsys.readouterr().out
    assert "not transformers': 0 " in printed
    assert f"not the plain loop's: {wrong} " in printed

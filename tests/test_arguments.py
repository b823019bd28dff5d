"""Public functions check and parse their arguments as the flags do."""

import inspect
import pickle

import click
import numpy as np
import pytest

import lmprep
from lmprep.tools.cli import COMMANDS, cli
from tests.shards.helpers import make_shards

FUNCTIONS = {
    "tokenize": ["train_tokenizer"],
    "init": ["init_recipe"],
    "train": ["train_model"],
    "eval": ["evaluate"],
    "cat": ["documents"],
    "import": ["import_tokens"],
    "export": ["export_shards", "export_model"],
    "trace": ["trace_step", "trace_document"],
}
# These are refused further in, once the inputs have been found.
CHECKED_LATER = {"workers", "seq_len", "format"}


def wrong_value(flag):
    if isinstance(flag.type, click.Choice):
        return "nonsense"
    if isinstance(flag.type, click.IntRange):
        return flag.type.min - 1
    return "many" if flag.type.name in ("boolean", "integer", "float") else None


def test_a_function_refuses_by_name_whatever_its_flag_refuses(tmp_path):
    tried, accepted = 0, set()
    for command in COMMANDS:
        for name in set(FUNCTIONS.get(command, [command])) & set(lmprep.__all__):
            function = getattr(lmprep, name)
            parameters = inspect.signature(function).parameters
            needed = {
                key: 1 if p.annotation is int else str(tmp_path / key)
                for key, p in parameters.items()
                if p.default is p.empty and p.kind != p.VAR_KEYWORD
            }
            needed |= {"runs": ["a", "b"]} if name == "compare" else {}
            needed |= {"format": "pt"} if name == "export_shards" else {}
            for flag in cli.get_command(None, command).params:
                if flag.name in parameters and (value := wrong_value(flag)) is not None:
                    tried += 1
                    with pytest.raises(lmprep.LmprepError) as caught:
                        function(**needed | {flag.name: value})
                    if not any(word in str(caught.value) for word in (f"{flag.name}=", *flag.opts)):
                        accepted.add(flag.name)
    assert tried > 30 and accepted <= CHECKED_LATER


def test_values_are_parsed_and_mistakes_are_explained(tmp_path):
    shards = make_shards(tmp_path / "shards", {"a": ["some text " * 50] * 9})
    sized = [
        lmprep.init_recipe(tmp_path.glob("sha*"), tmp_path / "r.toml", max_tokens=tokens)
        for tokens in ("2k", 2000, 2e3, np.int64(2000))
    ]
    assert sized == sized[:1] * 4 and lmprep.plan(tmp_path / "r.toml")["tokens"] <= 2000
    with pytest.raises(lmprep.LmprepError, match="split='validation'; choose from train, val"):
        lmprep.documents(shards, split="validation")
    with pytest.raises(lmprep.LmprepError, match="not True or False"):
        lmprep.ledger(tmp_path, step=True)


def test_a_function_can_be_sent_to_a_worker():
    assert pickle.loads(pickle.dumps(lmprep.plan)) is lmprep.plan

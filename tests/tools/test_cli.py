import inspect
import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import lmprep
from lmprep.tools.cli import COMMANDS, cli


def imported_by(*words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lmprep", *map(str, words)],
        capture_output=True,
        text=True,
        check=True,
    )
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_an_example(command, name):
    assert f"lmprep {name}" in command(name, "--help").stdout.partition("Example")[2]


def test_the_commands_before_training_start_without_torch(project, tmp_path):
    ingest = "ingest", project / "plain.jsonl", "-o", tmp_path / "corpus"
    shard = "shard", project / "corpus", "--tokenizer", project / "tokenizer", "-o", tmp_path / "s"
    for words in ["--help"], ["plan", project / "recipe.toml"], ingest, shard:
        imported = imported_by(*words)
        assert "click" in imported and "torch" not in imported, words


def test_the_list_of_commands_is_whole_and_loads_none_of_them(command):
    lines = command("--help").stdout.partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in lines] == list(COMMANDS)  # so none is wrapped
    assert not {"numpy", "pydantic"} & imported_by("--help")


def test_a_misspelt_command_gets_a_suggestion(command):
    assert "did you mean 'ledger'" in command("leger", fails=True).stderr


@pytest.mark.parametrize(
    ("line", "offered"),
    [("au", "audit"), ("shard --tok", "--tokenizer"), ("ledger --format l", "latex")],
)
def test_shell_completion(line, offered):
    request = {
        "_LMPREP_COMPLETE": "bash_complete",
        "COMP_WORDS": f"lmprep {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    assert CliRunner().invoke(cli, prog_name="lmprep", env=request).stdout == f"plain,{offered}\n"


def test_a_closed_pipe_is_no_error(project):
    words = [sys.executable, "-m", "lmprep", "cat", project / "shards"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["row"] == 0
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", os.EX_OK)


@pytest.mark.parametrize("name", sorted(set(lmprep.__all__) - {"LmprepError"}))
def test_the_public_functions_are_typed_and_documented(name):
    function = getattr(lmprep, name)
    assert function.__doc__
    assert set(function.__annotations__) == {*inspect.signature(function).parameters, "return"}

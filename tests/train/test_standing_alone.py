"""What a colleague can do with a copy of a run: alone, and with its shards."""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import lmprep
from lmprep.curriculum.accounting.run_folder import StoredRun, checkpoint_path
from tests.models.helpers import TOY
from tests.shards.helpers import folder_bytes, make_shards, random_texts
from tests.train import own_model
from tests.train.helpers import assert_identical, events, train, write_recipe

STORED = Path(__file__).parents[1] / "stored/v1"
TEXTS = {"a": random_texts(80, 1, words=16)}, {"a": random_texts(12, 2, words=16)}


def answers(run, folder, **options):
    """Of the commands that need no tokens."""
    (folder / "text.txt").write_text("Some words to score, twice. " * 2)
    shutil.rmtree(model := folder / "model", ignore_errors=True)
    lmprep.export_model(run, model, format="hf", **options)
    files = ("model.safetensors", "tokenizer.json", "config.json")
    return (
        lmprep.sample(run, prompt="The", max_tokens=5, **options),
        lmprep.evaluate(run, text=folder / "text.txt", **options),
        [(model / name).read_bytes() for name in files],
    )


@pytest.mark.parametrize("bos", [False, True])
def test_a_run_or_a_checkpoint_alone_samples_scores_and_exports(tmp_path, bos):
    here = tmp_path / "here"
    make_shards(here / "shards", *TEXTS, tokenizer=STORED / "tokenizer", bos=bos)
    run = train(write_recipe(here, train={"steps": 3}), here / "run")
    expected = answers(run.folder, tmp_path)
    assert json.loads(expected[2][2])["bos_token_id"] == (1 if bos else 2)
    shutil.rmtree(here / "shards")
    make_shards(here / "shards", *TEXTS, tokenizer="bytes", replace=True)
    assert answers(run.folder, tmp_path) == expected
    copies = [shutil.copytree(path, tmp_path / path.name) for path in (run.folder, run.checkpoint)]
    shutil.rmtree(here)
    for copy in copies:
        assert answers(copy, tmp_path) == expected
        assert lmprep.verify(copy)["ok"] and lmprep.ledger(copy)["steps"] == 3


def test_a_version_1_run_takes_the_tokenizer_of_its_shards_only_if_that_is_its_own(
    tmp_path, command
):
    stored = shutil.copytree(STORED, tmp_path / "v1")
    run, expected = stored / "gpt-run", answers(stored / "gpt-run", tmp_path)
    moved = (stored / "bin").rename(tmp_path / "moved")
    assert "--shards PATH" in command("sample", run, fails=True).stderr
    assert answers(run, tmp_path, shards=moved) == expected
    shutil.copytree(stored / "bytes", stored / "bin")
    for words in (["sample"], ["export", "--format", "hf", "-o", tmp_path / "wrong"]):
        assert "another tokenizer" in command(*words, run, fails=True).stderr
    assert "appended later" not in command("ledger", run).stdout
    shutil.rmtree(stored / "bin")
    lmprep.shard(
        stored / "corpus", stored / "bin", tokenizer=stored / "tokenizer", bos=True, replace=True
    )
    assert "has changed" in command("sample", run, fails=True).stderr


CASES = {
    "gpt": {"phase": [{"until": 0.5, "weights": {"prose": 3, "code": 1}}, {}]},
    "mamba": {
        "model": {"family": "mamba"} | TOY["mamba"],
        "data": {"packing": "documents", "crop": {"start": 2, "random": 1}},
    },
    "own": {"model": {"family": own_model.FAMILY, "dropout": 0.5}},
}


@pytest.mark.parametrize("case", CASES)
def test_its_own_recipe_continues_it_and_repeats_it(tmp_path, command, case):
    here, there = tmp_path / "here", tmp_path / "far/away"
    recipe = write_recipe(here, **CASES[case])
    settings = ["seed=7", "train.steps=6", "optimizer.lr=0.004", "optimizer.embedding_lr="]
    unbroken = train(recipe, tmp_path / "unbroken", *settings)
    train(recipe, here / "run", *settings, stop_after=3)
    assert lmprep.plan(here / "run/recipe.toml") == lmprep.plan(recipe, overrides=settings)
    copy = shutil.copytree(here / "run", there / "copy")
    shards = (here / "shards").rename(tmp_path / "tokens")
    shutil.rmtree(here)
    own = copy / "recipe.toml"
    command("plan", own, "--shards", shards)
    command("train", own, "-o", copy, "--shards", shards)
    assert events(StoredRun(copy), "resume")[0]["changes"] == []
    assert_identical(StoredRun(copy), unbroken)
    assert_identical(train(own, there / "again"), unbroken)
    assert lmprep.audit(copy) == lmprep.plan(own)
    assert str(tmp_path) not in own.read_text()


def test_its_own_recipe_finds_the_model_beside_the_first_one(tmp_path, monkeypatch):
    shutil.copy(own_model.__file__, tmp_path / "beside_the_recipe.py")
    recipe = write_recipe(tmp_path, model={"family": "beside_the_recipe:build"}, train={"steps": 2})
    clean_path, runs = list(sys.path), []
    for name, stop_after in (("run", 1), ("run", None), ("again", None)):
        monkeypatch.setattr(sys, "path", list(clean_path))  # as in a new process
        sys.modules.pop("beside_the_recipe", None)
        runs.append(train(recipe, tmp_path / name, stop_after=stop_after))
        recipe = tmp_path / "run/recipe.toml"
    assert_identical(*runs[1:])


def test_a_recipe_that_the_user_wrote_in_the_run_folder_is_kept(tmp_path):
    recipe = write_recipe(tmp_path / "run", train={"steps": 2})
    written = recipe.read_text()
    run = train(recipe, tmp_path / "run", "seed=3")
    assert recipe.read_text() == written
    resolved = run.folder / "recipe-resolved.toml"
    assert tomllib.loads(resolved.read_text())["seed"] == 3
    resolved.write_text(edit := resolved.read_text().replace("keep = 3", "keep = 4  # mine"))
    assert run.faults() != []
    run = train(resolved, run.folder)
    assert run.faults() == [] and run.curriculum.recipe.checkpoint.keep == 4
    assert (run.folder / "recipe-edited-1.toml").read_text() == edit


def test_each_start_and_resume_logs_what_it_ran_on(tmp_path):
    for step in (1, 2):
        run = train(write_recipe(tmp_path), tmp_path / "run", stop_after=step)
    versions = {"lmprep": lmprep.__version__, "torch": torch.__version__}
    for [event] in (events(run, "start"), events(run, "resume")):
        assert (event["versions"], event["device"], event["ranks"]) == (versions, "cpu", 1)


def test_moved_shards_are_named_with_a_flag_and_nothing_is_written(tmp_path, command):
    recipe = write_recipe(tmp_path, checkpoint={"every_steps": 2})
    run = train(recipe, tmp_path / "run", stop_after=4).folder
    commands = [["eval"], ["audit"], ["trace", "--step", 2], ["ledger"]]
    expected = [command(*words, run).stdout for words in commands]
    first, before = next(iter(lmprep.open_stream(run))), folder_bytes(run)
    moved = (tmp_path / "shards").rename(tmp_path / "moved")
    for words in commands[:3]:
        assert "--shards PATH" in command(*words, run, fails=True).stderr
    assert [command(*words, run, "--shards", moved).stdout for words in commands] == expected
    command("report", run, "-o", tmp_path / "report.html", "--shards", moved)
    assert "Tokens in the shards" in (tmp_path / "report.html").read_text()
    for opened in (run, recipe):
        batch = next(iter(lmprep.open_stream(opened, shards=moved)))
        assert torch.equal(batch.input_ids, first.input_ids)
    assert "holds none of" in command("eval", run, "--shards", STORED / "bin", fails=True).stderr
    assert folder_bytes(run) == before
    # Once a resume has recorded the new place, it holds for earlier checkpoints too.
    train(recipe, run, shards=moved, stop_after=5)
    assert lmprep.audit(checkpoint_path(run, 2))["steps"] == 2
    assert lmprep.evaluate(checkpoint_path(run, 2))["step"] == 2


def test_a_checkpoint_may_be_a_link_to_another_disk(tmp_path):
    recipe = write_recipe(tmp_path, checkpoint={"every_steps": 2, "keep": 1, "keep_best": False})
    link = train(recipe, tmp_path / "run", stop_after=2).checkpoint
    link.symlink_to(target := link.rename(tmp_path / "elsewhere"))
    assert lmprep.evaluate(link)["step"] == 2
    run = train(recipe, tmp_path / "run", stop_after=4)
    assert list(link.parent.iterdir()) == [run.checkpoint]
    assert lmprep.verify(target)["ok"]

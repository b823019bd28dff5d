"""Ordinary slips around a run: each gets a short message with its fix, and the fix works."""

import shutil

import pytest
import torch

import lmprep
from tests.train.helpers import tensors, train, write_recipe


@pytest.fixture
def run(tmp_path):
    recipe = write_recipe(tmp_path, train={"steps": 4}, checkpoint={"every_steps": 2, "keep": 0})
    return train(recipe, tmp_path / "run")


def test_a_misspelt_device_is_not_taken_for_cuda(tmp_path):
    with pytest.raises(lmprep.LmprepError, match=r"train.device should be .*'gpu'"):
        train(write_recipe(tmp_path), tmp_path / "run", "train.device=gpu")


@pytest.mark.parametrize("path", [".", "step-3", "step-00000002/model.safetensors"])
def test_from_lists_the_checkpoints_that_there_are(tmp_path, run, path):
    missed = run.folder / "checkpoints" / path
    with pytest.raises(lmprep.LmprepError, match=r"step-00000002\n  step-00000004$"):
        train(tmp_path / "recipe.toml", tmp_path / "child", from_checkpoint=missed)


def test_from_says_when_the_budget_is_used_up(tmp_path, command, run):
    words = ["train", tmp_path / "recipe.toml", "--from", run.folder, "-o"]
    assert "nothing is left to train" in command(*words, tmp_path / "idle", fails=True).stderr
    longer = command(*words, tmp_path / "longer", "--set", "train.steps=5")
    assert "nothing is left" not in longer.stderr


def test_weights_only_needs_no_model_table(tmp_path, run):
    recipe = write_recipe(tmp_path, name="bare.toml", model={}, data={"seq_len": 8})
    options = {"from_checkpoint": run.folder, "weights_only": True}
    child = train(recipe, tmp_path / "child", stop_after=0, **options)
    torch.testing.assert_close(tensors(child), tensors(run), rtol=0, atol=0)
    assert train(recipe, child.folder, stop_after=1, **options).step == 1


@pytest.mark.parametrize("name", ["ledger", "audit"])
def test_readers_say_when_the_latest_checkpoint_is_gone(command, run, name):
    shutil.rmtree(run.checkpoint)
    assert command(name, run.folder, fails=True).stderr.count("step-00000004 is missing") == 1


def test_a_run_moved_without_its_shards_says_how_to_find_them(tmp_path, command, run):
    (tmp_path / "elsewhere").mkdir()
    moved = run.folder.rename(tmp_path / "elsewhere/run")
    assert "--shards PATH" in command("audit", moved, fails=True).stderr
    command("train", tmp_path / "recipe.toml", "-o", moved, "--stop-after", 0)
    assert lmprep.audit(moved)["steps"] == 4

"""What the user wrote is what runs; otherwise the recipe is refused."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lmprep.curriculum.planning.prepare import plan, prepare
from lmprep.curriculum.recipe.tables import RecipeError
from tests.curriculum.helpers import TRAIN, planned, reloaded, write_recipe
from tests.shards.helpers import make_shards


def faults_of(*args, **keys):
    with pytest.raises(RecipeError) as caught:
        prepare(*args, **keys)
    return caught.value.faults


@pytest.mark.parametrize(
    ("name", "table", "key"),
    [
        ("schedule", {"name": "cosine", "decay_fraction": 0.2}, "decay_fraction"),
        ("schedule", {"name": "constant", "min_lr_ratio": 0.1}, "min_lr_ratio"),
        ("optimizer", {"name": "adamw", "momentum": 0.8}, "momentum"),
        ("optimizer", {"name": "adafactor", "betas": [0.5, 0.6]}, "betas"),
        ("guard", {"clip_min_history": 5}, "clip_min_history"),
        ("train", {"compile_mode": "max-autotune-no-cudagraphs"}, "compile_mode"),
    ],
)
def test_a_key_with_no_effect_is_refused(name, table, key, small_shards, tmp_path):
    [in_file] = faults_of(write_recipe(tmp_path, small_shards, **{name: table}))
    [in_flags] = faults_of(write_recipe(tmp_path, small_shards), {name: table})
    assert in_file == in_flags and in_file.startswith(f"{name}.{key}: it has no effect unless")


def test_a_set_that_makes_another_choice_passes_over_the_old_ones_keys(small_shards, tmp_path):
    path = write_recipe(tmp_path, small_shards, schedule={"name": "wsd", "decay_fraction": 0.3})
    parent = prepare(path, ["schedule.name=cosine"])
    # A stored run whose own file has such a key still resumes.
    path = write_recipe(tmp_path, small_shards, schedule={"name": "cosine", "decay_fraction": 0.3})
    assert prepare(path, parent=reloaded(parent, tmp_path), at_step=4).recipe == parent.recipe


def test_one_weight_on_a_natural_phase_is_refused_with_a_flag_that_works(small_shards, tmp_path):
    path = write_recipe(tmp_path, small_shards)
    [fault] = faults_of(path, ["phase[0].weights.a=2"])
    [flag] = shlex.split(fault.partition("--set ")[2])
    weights = dict.fromkeys(TRAIN, 1) | {"a": 2}
    assert prepare(path, [flag]).recipe.phase[0].weights == weights
    one_by_one = [f'phase[0].weights."{name}"={weight}' for name, weight in weights.items()]
    assert prepare(path, one_by_one).recipe.phase[0].weights == weights
    assert prepare(path, {"phase[0].weights": {"a": 2}}).recipe.phase[0].weights == {"a": 2}


def test_cropping_must_be_written_and_tables_show_what_it_costs(command, tmp_path):
    shards = make_shards(tmp_path / "shards", {"books": ["x" * 100] * 40})
    path = write_recipe(tmp_path, shards, data={"packing": "documents"})
    [fault] = faults_of(path)
    assert fault.startswith("data.crop: ") and f"({92 / 101:.1%})" in fault
    assert plan(path, overrides=["data.seq_len=100"])["sources"]["books"]["cropped_tokens"] == 0
    shown = command("plan", path, "--set", "data.crop=start").stdout
    assert re.search(r"(?m)^ ?books .* 8\.0%", shown)
    stored = reloaded(prepare(path, ["data.crop=start"]), tmp_path)
    assert prepare(path, parent=stored, at_step=4).plan == stored.plan


def byte_tokenizer(path, first):
    """`first` comes before the letters, and so shifts their ids."""
    tokens = [*first, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(first)
    path.mkdir(exist_ok=True)
    tokenizer.save(str(path / "tokenizer.json"))
    config = {"eos_token": first[0], "bos_token": first[-1]}
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    return path


def test_folders_with_and_without_a_bos_do_not_mix(tmp_path):
    tokenizer = byte_tokenizer(tmp_path / "tokenizer", ["<end>", "<begin>"])
    folders = [
        make_shards(tmp_path / name, {name: TRAIN["a"]}, tokenizer=tokenizer, bos=name == "with")
        for name in ("with", "without")
    ]
    [fault] = faults_of(write_recipe(tmp_path, folders))
    assert f"{folders[0]} was made with --bos" in fault
    parent = planned(tmp_path, folders[0])
    assert faults_of(write_recipe(tmp_path, folders[1]), parent=parent, at_step=4, amend=True)


def test_pretrained_weights_need_shards_of_their_tokenizer(tmp_path):
    weights = byte_tokenizer(tmp_path / "weights", ["<end>"])
    (weights / "config.json").write_text('{"model_type": "mamba", "vocab_size": 264}')
    model = {"family": "mamba", "pretrained": "weights"}
    right = make_shards(tmp_path / "right", TRAIN, tokenizer=weights)
    assert planned(tmp_path, right, model=model).vocab_size == 257
    path = write_recipe(tmp_path, make_shards(tmp_path / "bytes", TRAIN), model=model)
    assert "gives other ids" in faults_of(path)[0]
    (weights / "tokenizer.json").unlink()
    (weights / "config.json").write_text('{"model_type": "mamba", "vocab_size": 50280}')
    assert "50,280 token ids" in faults_of(path)[0]


def test_an_adam_rate_under_the_default_optimizer_is_pointed_out(small_shards, tmp_path):
    path = write_recipe(tmp_path, small_shards)
    assert "adamw" in prepare(path, ["optimizer.lr=3e-4"]).warnings[0]
    assert not prepare(path, ["optimizer.lr=3e-4", "optimizer.name=muon"]).warnings
    assert not prepare(path, ["optimizer.lr=.02"]).warnings


def test_dicts_mean_what_files_and_flags_do(small_shards, tmp_path, monkeypatch):
    path = write_recipe(tmp_path, small_shards, data={"max_oversample": 2})
    flags = ["train.tokens=0.1k", "data.val_tail=.01", "data.max_oversample=", "log.every_steps=2"]
    keys = {"train": {"tokens": "0.1k"}, "data.val_tail": np.float64(0.01)}
    keys |= {"data.max_oversample": None, "log.every_steps": np.int64(2)}
    table = tomllib.loads(path.read_text())
    monkeypatch.chdir(small_shards.parent)
    table["data"]["shards"] = Path(small_shards.name)
    assert prepare(table, keys).recipe == prepare(path, flags).recipe
    assert table["train"] == {"batch_size": 4, "steps": 10}

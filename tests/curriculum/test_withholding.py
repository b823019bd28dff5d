"""`data.withhold`. Each document has a letter of its own, so a batch shows which ones it holds."""

import json
import shutil

import numpy as np
import pytest
import torch

import lmprep
from lmprep.errors import LmprepError
from tests.shards.helpers import make_shards
from tests.train.helpers import (
    PACKINGS,
    SMALLEST,
    assert_identical,
    events,
    tensors,
    train,
    write_recipe,
)

END = 256
TEXTS = [chr(40 + n) * (3 + n * 7 % 30) for n in range(60)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("letters") / "shards"
    return make_shards(folder, {"a": TEXTS}, {"a": ["~" * 40]}, shard_tokens=300)


def recipe_for(folder, shards, rows, steps=12, **data):
    entries = [{"file": "a/train.jsonl", "row": row} for row in rows]
    (folder / "list.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    data = {"withhold": "list.jsonl", "max_epochs": 9} | data
    tables = {"model": SMALLEST, "train": {"steps": steps, "batch_size": 12}}
    return write_recipe(folder, shards, data=data, **tables)


def without(batch, rows):
    """A separator belongs to the letter before it. As an input, it is the same either way."""
    letters = torch.tensor([40 + row for row in rows])
    inputs = torch.isin(batch.input_ids, letters)
    targets = torch.isin(batch.target_ids, letters) | (inputs & (batch.target_ids == END))
    return batch.input_ids.masked_fill(inputs, END), batch.target_ids.masked_fill(targets, -100)


@pytest.mark.parametrize("packing", PACKINGS)
def test_every_other_token_is_unchanged(packing, shards, tmp_path):
    first, later = [0, 7, 8, 31, 59], [8, 20]
    recipe = recipe_for(tmp_path, shards, first, packing=packing, **PACKINGS[packing])
    train(recipe, tmp_path / "run", stop_after=6)
    recipe_for(tmp_path, shards, later, packing=packing, **PACKINGS[packing])
    with pytest.raises(LmprepError, match=r"data\.withhold: the run withholds other.*--amend"):
        train(recipe, tmp_path / "run")
    run = train(recipe, tmp_path / "run", amend=True)
    plain, withheld = lmprep.open_stream(recipe, overrides=["data.withhold="]), 0
    for batch, whole in zip(lmprep.open_stream(run.folder), plain, strict=True):
        inputs, targets = without(whole, first if batch.step <= 6 else later)
        assert torch.equal(batch.input_ids, inputs) and torch.equal(batch.target_ids, targets)
        assert batch.withheld_tokens == (targets != whole.target_ids).sum()
        assert batch.loss_divisor == (whole.target_ids >= 0).sum()
        withheld += batch.withheld_tokens
    ledger = lmprep.audit(run.folder)
    assert ledger["sources"]["a"].pop("withheld_tokens") == withheld > 0
    assert ledger["sources"] == plain.ledger()["sources"]
    assert [made["step"] for made in ledger["amendments"]] == [6] and events(run, "amend")
    trace = lmprep.trace_document(run.folder, "a/train.jsonl", 20)
    assert trace["withheld"] == [step for step in trace["steps"] if step > 6]


def test_the_others_weigh_as_before(shards, tmp_path):
    rows = range(0, 60, 2)
    recipe = recipe_for(tmp_path, shards, rows, packing="documents", crop="start")
    run = train(recipe, tmp_path / "run", stop_after=3)
    model, _ = lmprep.load_model(run.folder)
    whole = next(iter(lmprep.open_stream(recipe, start_step=3, overrides=["data.withhold="])))
    inputs, targets = without(whole, rows)
    loss = model(inputs, targets).loss_sum
    (loss / (whole.target_ids >= 0).sum()).backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    line = train(recipe, run.folder, stop_after=4).metrics()[-1]
    assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert line["loss"] == pytest.approx((loss / (targets >= 0).sum()).item(), rel=1e-5)


def test_a_step_with_no_target_left_is_skipped(shards, tmp_path):
    recipe = recipe_for(tmp_path, shards, range(60), steps=3)
    before = tensors(train(recipe, tmp_path / "run", stop_after=0))
    run = train(recipe, tmp_path / "run", stop_after=2)
    torch.testing.assert_close(tensors(run), before, rtol=0, atol=0)
    account = lmprep.audit(run.folder)["sources"]["a"]
    assert (account["skipped_tokens"], account["withheld_tokens"]) == (2 * 12 * 16, 0)
    with pytest.raises(LmprepError, match=r"has learnt nothing.*data\.withhold"):
        train(recipe, run.folder)


def test_the_run_keeps_its_list(shards, tmp_path):
    recipe = recipe_for(tmp_path, shards, [3, 4, 50])
    whole = train(recipe, tmp_path / "whole")
    train(recipe, tmp_path / "run", stop_after=5)
    recipe_for(tmp_path, shards, [50, 4, 3, 3])
    train(recipe, tmp_path / "run", stop_after=7)
    (tmp_path / "list.jsonl").unlink()
    with pytest.raises(LmprepError, match=r"cannot read .*list\.jsonl"):
        train(recipe, tmp_path / "run")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert_identical(train(copy / "recipe.toml", copy), whole)
    assert_identical(train(copy / "recipe.toml", tmp_path / "again"), whole)
    assert lmprep.verify(copy)["ok"]


def test_a_list_from_set_lasts_and_one_deleted_from_the_file_is_a_change(shards, tmp_path):
    recipe = recipe_for(tmp_path, shards, [3, 4, 50])
    whole = train(recipe, tmp_path / "whole")
    train(recipe, tmp_path / "file", stop_after=5)
    recipe.write_text(recipe.read_text().replace('withhold = "list.jsonl", ', ""))
    with pytest.raises(LmprepError, match=r"data\.withhold"):
        train(recipe, tmp_path / "file")
    train(recipe, tmp_path / "set", "data.withhold=list.jsonl", stop_after=5)
    assert_identical(train(recipe, tmp_path / "set"), whole)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_of_cat_serve_and_held_out_ones_are_ignored(shards, tmp_path, command, encoding):
    recipe = recipe_for(tmp_path, shards, [0, 1])
    expected = lmprep.plan(recipe)
    lines = (
        command("cat", shards, "--limit", 2).stdout + command("cat", shards, "--split=val").stdout
    )
    (tmp_path / "list.jsonl").write_text("\n" + lines, encoding=encoding, newline="\r\n")
    assert lmprep.plan(recipe) == expected


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"file": "a/train.jsonl", "row": 60}', r"no such document[\s\S]*a/train.jsonl row 60"),
        ('{"file": "train.jsonl", "row": 1}', r"no such document[\s\S]*train.jsonl row 1"),
        ('{"file": "a/train.jsonl", "row": true}', r"list.jsonl, line 1, is not like"),
        ("a/train.jsonl,1", r"list.jsonl, line 1, is not like"),
    ],
)
def test_a_bad_entry_is_named(shards, tmp_path, line, message):
    recipe = recipe_for(tmp_path, shards, [])
    (tmp_path / "list.jsonl").write_text(line)
    with pytest.raises(LmprepError, match=message):
        lmprep.plan(recipe)


def test_shards_without_origins_are_refused(tmp_path):
    np.arange(4000, dtype=np.uint16).clip(0, END).tofile(tmp_path / "train.bin")
    shards = tmp_path / "shards"
    lmprep.import_tokens(
        tmp_path / "train.bin", shards, name="a", dtype="uint16", tokenizer="bytes", eod_id=END
    )
    with pytest.raises(LmprepError, match="has no origins"):
        lmprep.plan(recipe_for(tmp_path, shards, [0]))


def test_runs_that_began_to_withhold_at_other_steps_are_not_seeds_of_each_other(shards, tmp_path):
    recipe = recipe_for(tmp_path, shards, [3, 4, 50], steps=4)
    runs = [tmp_path / str(seed) for seed in range(3)]
    for seed, begins in enumerate([1, 3, 1]):
        train(recipe, runs[seed], f"seed={seed}", "data.withhold=", stop_after=begins)
        train(recipe, runs[seed], f"seed={seed}", "data.withhold=list.jsonl", amend=True)
    [group] = lmprep.compare(runs)["seeds"]
    assert group["runs"] == [str(runs[0]), str(runs[2])]

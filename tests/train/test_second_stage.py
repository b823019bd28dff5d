"""Going on from a run: its rates, its held-out text, and stopping on the way."""

import tomllib

import pytest

import lmprep
from lmprep.curriculum.accounting.run_folder import StoredRun, checkpoint_path
from lmprep.curriculum.order.rows import held_out_rows
from tests.curriculum.helpers import texts
from tests.shards.helpers import folder_bytes, make_shards
from tests.train import own_model
from tests.train.helpers import train, write_recipe


def rates(run):
    return [line["lr"] for line in run.metrics()]


def held_out_text(run, source):
    targets = held_out_rows(run.curriculum, source, 10**6)[1].ravel()
    return bytes(targets[(targets >= 0) & (targets < 256)].tolist()).decode()


def test_the_checkpoint_before_the_decay_is_kept_and_branches_as_if_planned(tmp_path):
    schedule = {"name": "wsd", "decay_fraction": 0.5}
    saves = {"keep": 1, "keep_best": False}
    recipe = write_recipe(
        tmp_path, schedule=schedule, checkpoint=saves, optimizer={"name": "adamw"}
    )
    run = train(recipe, tmp_path / "run")
    assert run.checkpoints() == [checkpoint_path(run.folder, step) for step in (6, 12)]
    longer = train(recipe, tmp_path / "b", "train.steps=16", from_checkpoint=run.checkpoints()[0])
    assert rates(longer) == rates(train(recipe, tmp_path / "planned", "train.steps=16"))[6:]
    with pytest.raises(lmprep.LmprepError, match="nothing is left to train"):
        train(recipe, tmp_path / "c", "optimizer.lr=1e-5", from_checkpoint=run.folder)
    second = train(
        recipe, tmp_path / "c", "optimizer.lr=1e-5", "train.steps=14", from_checkpoint=run.folder
    )
    assert rates(second)[0] == pytest.approx(1e-5)


@pytest.mark.parametrize("packing", ["windows", "documents"])
def test_a_copy_in_the_tail_is_not_held_out(packing, tmp_path):
    books, copied = texts(30, 1, longest=60), "A BOOK THAT IS THERE TWICE"
    shards = make_shards(tmp_path / "s", {"books": [copied, *books, copied, "the last one " * 3]})
    data = {"val_tail": 0.1, "packing": packing, "crop": "start"}
    recipe = write_recipe(tmp_path, shards, data=data, train={"steps": 2})
    before = lmprep.plan(recipe)
    train(recipe, tmp_path / "run", stop_after=1)
    run = train(recipe, tmp_path / "run")
    assert "BOOK" not in held_out_text(run, "books") and "last one" in held_out_text(run, "books")
    assert lmprep.audit(run.folder) == before


def test_what_brought_weights_were_trained_on_is_not_held_out(tmp_path):
    documents, unseen = texts(60, 1), "NEVER TRAINED ON, EVER"
    shards = make_shards(tmp_path / "s", {"a": documents}, {"a": [unseen]})
    recipe = write_recipe(tmp_path, shards, data={"val_tail": 0.2}, train={"steps": 1})
    parent = train(recipe, tmp_path / "parent")
    options = {"from_checkpoint": parent.folder, "weights_only": True}
    # The held-out split no longer fills a window, so `val_tail` turns to the training text.
    longer = train(recipe, tmp_path / "longer", "data.seq_len=32", **options)
    assert held_out_text(longer, "a") == unseen[1:]
    other = make_shards(tmp_path / "other", {"b": texts(60, 2)}, {"b": [documents[3], unseen]})
    resplit = train(recipe, tmp_path / "resplit", f"data.shards={other}", **options)
    assert held_out_text(resplit, "b") == unseen[1:]


def test_a_stop_is_evaluated_and_an_amended_phase_is_told_apart(tmp_path, command):
    recipe, out = write_recipe(tmp_path, eval={"every_steps": 2}), tmp_path / "run"
    result = lmprep.train_model(tomllib.loads(recipe.read_text()), out, stop_after=3)
    assert result["eval_after_step"] == result["steps"] == 3
    lmprep.train_model(recipe, out, overrides={"train.steps": 4}, amend=True)
    assert "phase-1 from 4" in command("ledger", out).stdout


def test_ctrl_c_reaches_the_caller_after_the_save(tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, model={"family": own_model.FAMILY})
    own_model.plant(monkeypatch, recipe, {2: "SIGINT"})
    with pytest.raises(KeyboardInterrupt):
        lmprep.train_model(recipe, tmp_path / "run")
    assert StoredRun(tmp_path / "run").step == 2


def test_a_branchs_own_rate_is_not_lowered_by_its_parents_rollbacks(tmp_path, monkeypatch):
    tables = {"guard": {"spike_factor": 2}, "schedule": {"name": "constant"}}
    recipe = write_recipe(tmp_path, model={"family": own_model.FAMILY}, **tables)
    own_model.plant(monkeypatch, recipe, {8: "spike"})
    parent = train(recipe, tmp_path / "parent", "optimizer.lr=0.01")
    changes = "optimizer.lr=0.001", "train.steps=14"
    child = train(recipe, tmp_path / "child", *changes, from_checkpoint=parent.folder)
    assert (rates(parent)[-1], rates(child)) == (0.005, [0.001, 0.001])


def test_a_rerun_leaves_alone_a_run_that_says_only_in_its_events_that_it_took_weights(tmp_path):
    recipe, out = write_recipe(tmp_path, train={"steps": 2}), tmp_path / "second"
    flags = {"from_checkpoint": train(recipe, tmp_path / "first").folder, "weights_only": True}
    manifest = train(recipe, out, **flags).manifest
    del manifest.curriculum["took_weights"]
    manifest.write(out)
    before = folder_bytes(out)
    assert train(recipe, out, **flags).curriculum.began_trained
    assert folder_bytes(out) == before

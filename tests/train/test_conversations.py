"""Conversations from shards to an export. Replies are in capitals, so a target shows its mask."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmprep
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.order.packings.registry import PACKINGS
from lmprep.errors import LmprepError
from lmprep.models.base import IGNORE
from lmprep.shards.interchange.exporting import FORMATS
from tests.chats import chat, random_chats, write_chats
from tests.shards.helpers import all_tokens, flip_byte, write_jsonl
from tests.tokenize.helpers import write_byte_level
from tests.tokenize.test_chat import CHATML
from tests.train.helpers import (
    assert_identical,
    events,
    losses,
    tensors,
    train,
    train_on_ranks,
    write_recipe,
)

END = 260  # of a turn, and the separator
ALL = "data.sources.talk.train_on=all"
CHATS, HELD_OUT = random_chats(80), random_chats(4, seed=1)


def chat_shards(folder, chats=CHATS, template=CHATML, **options):
    """The sources `talk` and, in digits, `web`."""
    web = write_jsonl(folder / "web.jsonl", [str(7**n) for n in range(2, 100)])
    lmprep.ingest(
        {"talk": write_chats(folder / "talk.jsonl", chats), "web": web},
        folder / "corpus",
        chat={"talk": "messages"},
        val={"talk": write_chats(folder / "val.jsonl", HELD_OUT)},
        val_fraction=0,
        workers=1,
    )
    config = {"eos_token": "</s>", "chat_template": template}
    tokenizer = write_byte_level(folder / "tokenizer", config=config)
    lmprep.shard(folder / "corpus", folder / "shards", tokenizer=tokenizer, workers=1, **options)
    return folder / "shards"


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return chat_shards(tmp_path_factory.mktemp("chats"), shard_tokens=2000)


def in_a_reply(inputs, targets):
    def capital(ids):
        return (ids >= ord("A")) & (ids <= ord("Z"))

    return capital(targets) | (capital(inputs) & (targets == END))


def packed(name):
    extra = {"documents": {"crop": "random"}, "streams": {"stream_windows": 3}}
    return {"packing": name, "seq_len": 40} | extra.get(name, {})


@pytest.mark.parametrize("packing", PACKINGS)
def test_only_replies_are_targets_and_the_accounts_say_so(shards, tmp_path, packing):
    recipe = write_recipe(tmp_path, shards, data=packed(packing))
    masked, mixed = 0, False
    streams = lmprep.open_stream(recipe), lmprep.open_stream(recipe, overrides=[ALL])
    for batch, whole in zip(*streams, strict=True):
        assert torch.equal(batch.input_ids, whole.input_ids)
        kept = in_a_reply(whole.input_ids, whole.target_ids) | (batch.source_ids == 1)[:, None]
        assert torch.equal(batch.target_ids, whole.target_ids.where(kept, IGNORE))
        masked += int((batch.target_ids != whole.target_ids).sum())
        mixed |= len(batch.source_ids.unique()) == 2
    assert mixed
    assert lmprep.plan(recipe)["sources"]["talk"]["masked_tokens"] == masked > 0
    assert "masked_tokens" not in lmprep.plan(recipe, overrides=[ALL])["sources"]["talk"]
    train(recipe, tmp_path / "run", stop_after=5)
    run = train(recipe, tmp_path / "run")
    assert_identical(run, train(recipe, tmp_path / "whole"))
    assert lmprep.audit(run.folder) == lmprep.plan(recipe)
    steps = [lmprep.trace_step(run.folder, step)["rows"] for step in range(1, 13)]
    seen = next(row["documents"][0] for row in steps[3] if row["source"] == "talk")
    holding = [n for n, rows in enumerate(steps, 1) if any(seen in r["documents"] for r in rows)]
    assert lmprep.trace_document(run.folder, **seen)["steps"] == holding


def test_the_held_out_loss_and_the_report_are_of_the_replies(shards, tmp_path, command):
    recipe = write_recipe(tmp_path, shards, data={"packing": "documents", "seq_len": 128})
    run = train(recipe, tmp_path / "run", stop_after=2)
    model, nats = lmprep.load_model(run.folder)[0], []
    for document in lmprep.documents(shards, source="talk", split="val"):
        ids = torch.tensor(document["ids"])
        every = F.cross_entropy(model.logits(ids[None, :-1])[0], ids[1:], reduction="none")
        nats += every[in_a_reply(ids[:-1], ids[1:])].tolist()
    score = lmprep.evaluate(run.folder)["sources"]["talk"]
    assert (score["tokens"], score["total_tokens"]) == (len(nats), len(nats))
    assert score["loss"] == pytest.approx(np.mean(nats), abs=1e-5)
    masked = lmprep.ledger(run.folder)["sources"]["talk"]["masked_tokens"]
    lmprep.report(run.folder, tmp_path / "report.html")
    for shown in (tmp_path / "report.html").read_text(), command("ledger", run.folder).stdout:
        assert "masked" in shown and f"{masked:,}" in shown
    assert "are masked" in command("plan", recipe).stdout


def test_a_step_without_a_target_changes_no_weight(tmp_path):
    shards = chat_shards(tmp_path, [chat("so " * 12 + str(n), "NO") for n in range(9)])
    tables = {"phase": [{"weights": {"talk": 1}}], "train": {"batch_size": 1}}
    recipe = write_recipe(tmp_path, shards, optimizer={"weight_decay": 0.1}, **tables)
    empty = [b.step for b in lmprep.open_stream(recipe) if (b.target_ids == IGNORE).all()]
    step = next(step for step in empty if step > 1 and step - 1 not in empty)
    run = train(recipe, tmp_path / "run", stop_after=step - 1)
    before = [{k: v.clone() for k, v in tensors(run, n).items()} for n in ("model", "optimizer")]
    run = train(recipe, tmp_path / "run", stop_after=step)
    torch.testing.assert_close([tensors(run), tensors(run, "optimizer")], before, rtol=0, atol=0)
    run = train(recipe, tmp_path / "run")
    assert [event["step"] for event in events(run, "skip")] == empty
    assert lmprep.audit(run.folder)["sources"]["talk"]["skipped_tokens"] == 16 * len(empty)
    with pytest.raises(LmprepError, match="no step held a token of the assistant"):
        train(
            recipe,
            tmp_path / "cropped",
            "data.packing=documents",
            "data.crop=start",
            "train.steps=2",
        )


@pytest.mark.slow
def test_two_ranks_equal_one_when_a_rank_has_no_target(shards, tmp_path):
    recipe = write_recipe(tmp_path, shards, data={"seq_len": 8}, train={"batch_size": 2})
    rows = [(batch.target_ids != IGNORE).any(1).sum() for batch in lmprep.open_stream(recipe)]
    assert {0, 1} <= set(map(int, rows))
    train_on_ranks(2, [{"recipe": recipe, "out": tmp_path / "two"}])
    one, two = train(recipe, tmp_path / "one"), StoredRun(tmp_path / "two")
    assert losses(two) == pytest.approx(losses(one), abs=1e-4)
    assert lmprep.audit(two.folder) == lmprep.audit(one.folder)


def test_a_run_keeps_what_it_trains_on(shards, tmp_path):
    recipe = write_recipe(tmp_path, shards)
    with pytest.raises(LmprepError, match=r"web\.train_on: .* no conversations"):
        lmprep.plan(recipe, overrides=["data.sources.web.train_on=assistant"])
    train(recipe, tmp_path / "run", stop_after=1)
    train(recipe, tmp_path / "run", "data.sources.talk.train_on=assistant", stop_after=2)
    with pytest.raises(LmprepError, match=r"talk\.train_on: .* a run cannot"):
        train(recipe, tmp_path / "run", ALL, amend=True)
    own = write_recipe(
        tmp_path, shards, "own.toml", data={"sources": {"talk": {"train_on": "all"}}}
    )
    train(own, tmp_path / "all", stop_after=1)
    run = train(recipe, tmp_path / "all")  # a key that is left out keeps its value
    assert lmprep.audit(run.folder) == lmprep.plan(run.folder / "recipe.toml") == lmprep.plan(own)


def test_a_run_refuses_the_same_tokens_with_other_masks(shards, tmp_path):
    run = train(write_recipe(tmp_path, shards), tmp_path / "run", stop_after=1)
    every_turn = "{% generation %}{{ m.content }}{% endgeneration %}"
    other = chat_shards(tmp_path / "other", template=CHATML.replace("{{ m.content }}", every_turn))
    assert all_tokens(other) == all_tokens(shards)
    with pytest.raises(LmprepError, match="other masks"):
        lmprep.audit(run.folder, shards=other)
    with pytest.raises(LmprepError, match="other masks"):
        train(tmp_path / "recipe.toml", run.folder, shards=other)
    uncut = chat_shards(tmp_path / "uncut")
    assert lmprep.audit(run.folder, shards=uncut) == lmprep.ledger(run.folder)


def test_damaged_masks_are_found(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "shards")
    assert lmprep.verify(copy)["ok"]
    flip_byte(masks := min(copy.glob("talk/train-*.masks.npy")), -8)
    for use in lambda: lmprep.verify(copy), lambda: lmprep.plan(write_recipe(tmp_path, copy)):
        with pytest.raises(LmprepError, match=masks.name):
            use()


def test_no_way_out_of_the_shards_loses_the_masks(shards, tmp_path):
    for format in FORMATS:
        with pytest.raises(LmprepError, match="would lose their masks"):
            lmprep.export_shards(shards, tmp_path / "tokens", format=format)
    with pytest.raises(LmprepError, match="no place for their masks"):
        lmprep.shard(shards.parent / "corpus", tmp_path / "pt", tokenizer="bytes", format="pt")
    with pytest.raises(LmprepError, match="--ignore-masks"):
        lmprep.import_tokens(shards / "talk", tmp_path / "imported", vocab_size=261)
    assert not list(tmp_path.glob("*/*.json"))


def test_from_a_file_to_a_reply_in_transformers(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chats(Path("a.jsonl"), [chat(f"say {n}", "YES") for n in range(300)])
    words = "run", "a.jsonl", "--chat", "messages", "-o", "out", "--workers", 1, "--json"
    words += "--vocab-size", 290, "--set", "model.layers=1", "--set", "model.width=32"
    done = command(*words)
    assert "sample out/run --chat" in done.stderr
    assert json.loads(command(*words).stdout) == json.loads(done.stdout)
    reply = command("sample", "out/run", "--chat", "--prompt", "say 7", "--temperature", 0)
    assert reply.stdout.strip() == "YES"
    command("export", "out/run", "-o", "model", "--format", "hf")
    tokenizer = AutoTokenizer.from_pretrained("model")
    first = next(lmprep.documents("out/shards"))
    messages = chat(f"say {first['row']}", "YES")
    assert tokenizer.apply_chat_template(messages, return_dict=False) == first["ids"][:-1]
    asked = tokenizer.apply_chat_template(
        messages[:1], add_generation_prompt=True, return_tensors="pt"
    )
    written = AutoModelForCausalLM.from_pretrained("model").generate(**asked, max_new_tokens=9)
    assert tokenizer.decode(written[0, asked["input_ids"].shape[1] :]) == "YES<|end|>"
    Path("other.jinja").write_text(CHATML)
    assert "--chat-template" in command(*words, "--chat-template", "other.jinja", fails=True).stderr


@pytest.mark.parametrize(("words", "max_tokens"), [(20, None), (20, 2000), (100, None)])
def test_a_first_recipe_keeps_each_reply_with_its_prompt(words, max_tokens, tmp_path):
    shards = chat_shards(tmp_path, [chat("so " * words + str(n), "NO") for n in range(9)])
    lmprep.init_recipe(shards, recipe := tmp_path / "recipe.toml", max_tokens=max_tokens)
    places = torch.cat(
        [
            batch.position_ids[(batch.source_ids == 0)[:, None] & (batch.target_ids != IGNORE)]
            for batch in lmprep.open_stream(recipe)
        ]
    )
    assert places.min() > 3 * words

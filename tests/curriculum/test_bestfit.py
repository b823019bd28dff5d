"""`bestfit` against a plain best-fit loop over the documents' ids."""

import pickle
import shutil
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lmprep
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.order.digest import rows_digest
from lmprep.curriculum.order.packings import row_table
from lmprep.curriculum.order.packings.fitting import fit_documents
from lmprep.errors import LmprepError
from tests.curriculum.helpers import TRAIN, VAL, write_recipe
from tests.shards.helpers import make_shards

SMALL_GPT = {"width": 16, "layers": 1, "heads": 2}


def best_fit(documents, seq_len):
    """Rows as lists of pieces. Of rows with equal room, the one used last wins."""
    pieces = [d[at : at + seq_len + 1] for d in documents for at in range(0, len(d) - 1, seq_len)]
    rows, used = [], {}
    for time, piece in enumerate(sorted(pieces, key=len, reverse=True)):
        rooms = [seq_len - sum(len(p) - 1 for p in row) for row in rows]
        fits = [(room, -used[n], n) for n, room in enumerate(rooms) if room >= len(piece) - 1]
        if not fits:
            rows.append([])
        number = min(fits)[2] if fits else len(rows) - 1
        rows[number].append(piece)
        used[number] = time
    return rows


def as_batch_row(pieces, seq_len):
    padding = seq_len - sum(len(piece) - 1 for piece in pieces)
    return (
        (*(id_ for piece in pieces for id_ in piece[:-1]), *[0] * padding),
        (*(id_ for piece in pieces for id_ in piece[1:]), *[-100] * padding),
        (*(n for piece in pieces for n in range(len(piece) - 1)), *[0] * padding),
    )


def rows_of(batches):
    return [
        tuple(map(tuple, row))
        for batch in batches
        for row in torch.stack([batch.input_ids, batch.target_ids, batch.position_ids], 1).tolist()
    ]


def bestfit_recipe(folder, shards, data=(), **tables):
    return write_recipe(folder, shards, data={"packing": "bestfit", **dict(data)}, **tables)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 150), max_size=30), st.integers(5, 200))
def test_the_rows_are_those_of_a_plain_loop(lengths, seq_len):
    bounds = np.cumsum([0, *lengths])
    found = defaultdict(list)
    for row, start, size in zip(*fit_documents(bounds, seq_len), strict=True):
        found[row].append(range(start, start + size + 1))
    assert list(found.values()) == best_fit([range(*ends) for ends in pairwise(bounds)], seq_len)


@pytest.mark.parametrize("seq_len, format", [(1, "bin"), (8, "bin"), (20, "pt"), (300, "bin")])
def test_an_epoch_holds_each_blocks_rows_once(seq_len, format, tmp_path, monkeypatch):
    monkeypatch.setattr(row_table, "BLOCK_DOCUMENTS", 16)
    texts = TRAIN | {"long": ["0123456789" * 70, "short"]}
    options = {"format": "pt", "seq_len": 7} if format == "pt" else {}
    shards = make_shards(tmp_path / "shards", texts, VAL, shard_tokens=150, **options)
    train = {"epochs": 1, "batch_size": 50}
    recipe = bestfit_recipe(tmp_path, shards, {"seq_len": seq_len}, train=train)
    stream, expected = lmprep.open_stream(recipe), Counter()
    for source, account in stream.ledger()["sources"].items():
        ids = [d["ids"] for d in lmprep.documents(shards, source=source, split="train")]
        rows = [r for at in range(0, len(ids), 16) for r in best_fit(ids[at : at + 16], seq_len)]
        expected.update(as_batch_row(row, seq_len) for row in rows)
        targets = sum(len(document) - 1 for document in ids)
        assert (account["sampled_tokens"], account["edge_tokens"]) == (targets, len(ids))
        assert account["padding_tokens"] == len(rows) * seq_len - targets
    whole = rows_of(stream)
    assert Counter(whole) == expected
    ranks = [lmprep.open_stream(recipe, rank, 3) for rank in range(3)]
    assert rows_of(batch for step in zip(*ranks, strict=True) for batch in step) == whole
    assert rows_of(pickle.loads(pickle.dumps(stream))) == whole


def test_the_order_never_changes(small_shards, tmp_path):
    data = {"seq_len": 24, "max_epochs": 5, "val_tail": 0.1}
    stream = lmprep.open_stream(bestfit_recipe(tmp_path, small_shards, data, train={"steps": 40}))
    digest = sum(rows_digest(b[0].numpy(), b[1].numpy(), b.first_sample) for b in stream) % 2**64
    assert (digest, row_table.BLOCK_DOCUMENTS) == (5023511686649640697, 16384)


@pytest.fixture
def letters(tmp_path):
    """Each document has a letter of its own, so a batch shows which ones it holds."""
    texts = {"a": [chr(40 + n) * (1 + n * 7 % 45) for n in range(60)]}
    return make_shards(tmp_path / "shards", texts, {"a": ["~" * 40, "~~"]}, shard_tokens=300)


def test_a_run_is_audited_and_traced_without_its_cache(letters, tmp_path, monkeypatch):
    monkeypatch.setattr(row_table, "BLOCK_DOCUMENTS", 25)
    monkeypatch.setenv("LMPREP_CACHE", str(tmp_path / "cache"))
    data = {"seq_len": 32, "max_epochs": 2}
    recipe = bestfit_recipe(tmp_path, letters, data, model=SMALL_GPT, train={"steps": 14})
    run, steps_of = tmp_path / "run", defaultdict(set)
    lmprep.train_model(recipe, run, stop_after=5)
    shutil.rmtree(tmp_path / "cache")
    result = lmprep.train_model(recipe, run)
    (spans,) = (tmp_path / "cache").rglob("spans")
    spans.write_bytes(spans.read_bytes()[::-1])
    batches = list(lmprep.open_stream(run))
    assert lmprep.audit(run)["tokens"] == sum(int((b.target_ids >= 0).sum()) for b in batches)
    assert result["eval_after"]["a"]["tokens"] == 42
    for batch in batches:
        traced = lmprep.trace_step(run, batch.step)["rows"]
        for found, inputs in zip(traced, batch.input_ids.tolist(), strict=True):
            rows = [id_ - 40 for id_ in dict.fromkeys(inputs) if id_]
            assert [document["row"] for document in found["documents"]] == rows
            for row in rows:
                steps_of[row].add(batch.step)
    for row in range(0, 60, 3):
        assert lmprep.trace_document(run, "a/train.jsonl", row)["steps"] == sorted(steps_of[row])


def test_a_steps_loss_is_that_of_its_documents_alone(letters, tmp_path):
    train = {"steps": 4, "batch_size": 30, "micro_batch_size": 7}
    tables = {"model": SMALL_GPT, "train": train, "log": {"every_steps": 1}}
    recipe = bestfit_recipe(tmp_path, letters, {"seq_len": 32, "max_epochs": 9}, **tables)
    lmprep.train_model(recipe, tmp_path / "run", stop_after=3)
    model, _ = lmprep.load_model(tmp_path / "run")
    *_, batch = lmprep.open_stream(recipe)
    real, losses = batch.target_ids >= 0, []
    starts = (batch.position_ids[real] == 0).nonzero()[1:, 0]
    assert len(starts) > len(real)
    pieces = (ids[real].tensor_split(starts) for ids in batch[:2])
    for inputs, targets in zip(*pieces, strict=True):
        logits = model.logits(inputs[None])[0].detach()
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    lmprep.train_model(recipe, tmp_path / "run")
    logged = StoredRun(tmp_path / "run").metrics()[-1]["loss"]
    assert logged == pytest.approx(float(torch.cat(losses).mean()), rel=1e-6)


def test_other_rows_than_the_pinned_ones_are_refused(letters, tmp_path, monkeypatch):
    recipe = bestfit_recipe(tmp_path, letters, model=SMALL_GPT)
    lmprep.train_model(recipe, tmp_path / "run", stop_after=1)
    monkeypatch.setattr(row_table, "BLOCK_DOCUMENTS", 3)
    with pytest.raises(LmprepError, match="not those that this run began with"):
        lmprep.audit(tmp_path / "run")


@pytest.mark.parametrize("family", ["mamba", "neon", "tests.train.own_model:build"])
def test_a_family_that_reads_across_documents_is_refused(family, small_shards, tmp_path):
    with pytest.raises(LmprepError, match=r"data\.packing: bestfit .* cannot keep them apart"):
        lmprep.plan(bestfit_recipe(tmp_path, small_shards, model={"family": family}))

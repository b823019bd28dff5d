import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lmprep.curriculum.order import addresses
from lmprep.curriculum.order.packings.base import RowSpans
from lmprep.curriculum.order.packings.registry import PACKINGS as PACKING_CLASSES
from lmprep.curriculum.order.packings.windows import WindowPacking
from lmprep.curriculum.planning.prepare import plan
from lmprep.curriculum.stream import open_stream
from lmprep.errors import LmprepError
from tests.curriculum.helpers import TRAIN, VAL, write_recipe
from tests.shards.helpers import make_shards

PACKINGS = {
    "windows": {},
    "documents": {"packing": "documents", "crop": "random"},
    "streams": {"packing": "streams", "stream_windows": 3},
}


def plain(batches):
    return [[x.tolist() if torch.is_tensor(x) else x for x in batch] for batch in batches]


@pytest.fixture(params=PACKINGS)
def recipe(request, small_shards, tmp_path):
    """One epoch in two phases."""
    tables = {"data": PACKINGS[request.param], "train": {"epochs": 1, "batch_size": 5}}
    return write_recipe(tmp_path, small_shards, phase=[{"until": 0.4}, {}], **tables)


@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_ranks_in_order_make_the_whole_step(world_size, recipe):
    ranks = [open_stream(recipe, rank, world_size) for rank in range(world_size)]
    for whole, *parts in zip(open_stream(recipe), *ranks, strict=True):
        for field in ("input_ids", "target_ids", "source_ids", "resets"):
            assert torch.equal(torch.cat([getattr(p, field) for p in parts]), getattr(whole, field))
        first_rows = [rank * len(whole.input_ids) // world_size for rank in range(world_size)]
        assert [part.first_row for part in parts] == first_rows
        assert [part.first_sample - whole.first_sample for part in parts] == first_rows
        assert {(p.input_ids.dtype, p.target_ids.shape[1]) for p in parts} == {(torch.int64, 8)}


def test_it_starts_at_any_step_and_reads_in_pieces_of_any_size(recipe, monkeypatch):
    stream = open_stream(recipe)
    whole = plain(stream)
    assert plain(stream) == whole and len(stream) == len(whole)
    monkeypatch.setattr(addresses, "_TOKENS_AT_ONCE", 170)
    for start in (0, 1, 5, 13, len(whole) - 1, len(whole)):
        assert plain(open_stream(recipe, start_step=start)) == whole[start:]


def test_bin_and_pt_shards_give_the_same_batches(recipe, tmp_path):
    pt = make_shards(tmp_path / "pt", TRAIN, VAL, format="pt", seq_len=5, shard_tokens=200)
    assert plain(open_stream(recipe, overrides=[f"data.shards={pt}"])) == plain(open_stream(recipe))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_data_loader_with_workers_keeps_the_order(recipe):
    stream = open_stream(recipe, rank=1, world_size=2, start_step=2)
    assert plain(DataLoader(stream, batch_size=None, num_workers=3)) == plain(stream)
    assert plain(pickle.loads(pickle.dumps(stream))) == plain(stream)  # as spawned workers get it


def test_its_ledger_and_the_plans_count_what_its_batches_hold(recipe):
    stream, tally = open_stream(recipe), Counter()
    for batch in stream:
        for number, targets in zip(batch.source_ids, batch.target_ids, strict=True):
            tally[stream.sources[number]] += int((targets >= 0).sum())
    assert stream.sources == ["Z", "a", "b", "é"]
    for ledger in stream.ledger(), plan(recipe):
        assert {name: seen["sampled_tokens"] for name, seen in ledger["sources"].items()} == tally


def test_a_batch_unpacks_into_seven_elements(recipe):
    batch = next(iter(open_stream(recipe, start_step=2)))
    inputs, targets, sources, resets, step, first_row, first_sample = batch
    assert (step, first_row, first_sample, len(batch)) == (3, 0, 10, 7)
    assert inputs is batch.input_ids is batch[0] and targets is batch.target_ids
    assert sources is batch.source_ids and resets is batch.resets


def test_a_packing_can_put_several_spans_in_a_row(tmp_path, monkeypatch):
    class TwoPieces(WindowPacking):
        """Tokens 0 to 2 of a window, then 4 to 7."""

        def spans(self, source, windows, samples):
            row = np.arange(len(windows)).repeat(2)
            column, offset, length = np.tile([[0, 2], [0, 4], [3, 4]], len(windows))
            return RowSpans(row, column, 8 * windows[row] + offset, length)

    monkeypatch.setitem(PACKING_CLASSES, "windows", TwoPieces)
    shards = make_shards(tmp_path / "shards", {"a": ["abcdefghijklmnop"], "b": ["ABCDEFGH"]})
    stream = open_stream(write_recipe(tmp_path, shards, train={"epochs": 1}))
    (batch,) = stream
    assert sorted(zip(batch.input_ids.tolist(), batch.target_ids.tolist(), strict=True)) == [
        ([*inputs, 0, 0, 0], [*targets, -100, -100, -100])
        for inputs, targets in [(b"ABEFG", b"BCFGH"), (b"abefg", b"bcfgh"), (b"ijmno", b"jknop")]
    ]
    steps = [addresses.steps_that_drew(stream.curriculum, "a", at, at + 1, 1) for at in range(6)]
    assert steps == [[1], [1], [1], [], [1], [1]]


def test_crops_follow_their_weights(tmp_path):
    shards = make_shards(tmp_path / "shards", {"long": ["abcdefghijkl"]})
    data = {"packing": "documents", "crop": {"start": 2, "end": 1, "random": 1}}
    stream = open_stream(write_recipe(tmp_path, shards, data=data, train={"epochs": 4000}))
    starts = Counter(chr(first) for batch in stream for first in batch.input_ids[:, 0])
    assert starts == pytest.approx({"a": 2200, "b": 200, "c": 200, "d": 200, "e": 1200}, abs=80)


def test_the_ledger_of_many_documents_in_any_order_of_asking(small_shards, tmp_path, monkeypatch):
    monkeypatch.setattr("lmprep.curriculum.order.packings.documents._BLOCK", 7)
    data = {"packing": "documents", "seq_len": 20, "crop": "start"}
    stream = open_stream(write_recipe(tmp_path, small_shards, data=data, train={"epochs": 2}))
    totals = np.cumsum([0, *(int((batch.target_ids >= 0).sum()) for batch in stream)])
    for step in np.random.default_rng(0).permutation(len(totals)).tolist():
        assert stream.ledger(step)["tokens"] == totals[step]


def test_bad_arguments(small_shards, tmp_path):
    path = write_recipe(tmp_path, small_shards)
    for keys in ({"rank": 1}, {"rank": -1}, {"world_size": 0}, {"start_step": 11}):
        with pytest.raises(LmprepError, match=r"rank|step 11"):
            open_stream(path, **keys)
    with pytest.raises(LmprepError, match="from 0 to 10"):
        open_stream(path).ledger(step=11)


def test_damaged_shards_are_refused_by_file(small_shards, tmp_path):
    shards = shutil.copytree(small_shards, tmp_path / "shards")
    path, file = write_recipe(tmp_path, shards, train={"epochs": 1}), min(shards.glob("b/*.bin"))
    stream = open_stream(path)
    ids = np.fromfile(file, np.uint16)
    ids[20] = 257
    ids.tofile(file)
    with pytest.raises(LmprepError, match=f"{file.name} holds the id 257 at token 20"):
        list(stream)
    ids[:-1].tofile(file)
    with pytest.raises(LmprepError, match=file.name):
        open_stream(path)


@pytest.mark.gpu
def test_batches_are_pinned(recipe):
    assert all(b.input_ids.is_pinned() and b.target_ids.is_pinned() for b in open_stream(recipe))

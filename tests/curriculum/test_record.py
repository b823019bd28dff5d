"""`open_stream(record=...)`, against what `lmprep train` makes of the same recipe."""

import shutil
from itertools import islice

import pytest
from torch.utils.data import DataLoader

import lmprep
from lmprep.curriculum.accounting.record import LINE, StoredRecord
from lmprep.errors import LmprepError
from tests.shards.helpers import flip_byte, make_shards
from tests.train.helpers import train, write_recipe


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("record")
    return train(write_recipe(folder), folder / "run")


@pytest.fixture
def recipe(run, tmp_path):
    shutil.copytree(run.folder.parent / "shards", tmp_path / "shards")
    return write_recipe(tmp_path)


def take(recipe, ranks=1, start=0, steps=None, **options):
    record = recipe.parent / "record"
    for rank in range(ranks):
        list(
            islice(lmprep.open_stream(recipe, rank, ranks, start, record=record, **options), steps)
        )
    return record


def test_it_equals_the_run_through_changes_of_ranks(run, recipe, command):
    assert lmprep.audit(take(recipe, steps=0))["steps"] == 0
    take(recipe, ranks=2, steps=7)
    assert lmprep.ledger(take(recipe, ranks=7, start=4, steps=0))["steps"] == 4
    take(recipe, ranks=7, start=4, steps=5)
    record = take(recipe, ranks=2, start=8)
    assert StoredRecord(record).progress == run.progress
    assert run.data_digest in command("audit", record).stderr
    for name, *words in (["ledger"], ["trace", "--step=9"], ["find", "warm mat", "--json"]):
        assert command(name, record, *words).stdout == command(name, run.folder, *words).stdout
    assert lmprep.verify(record) == {"kind": "record", "ok": True}


def test_a_step_counts_once_every_rank_has_it(recipe):
    record = take(recipe, ranks=2, steps=5)
    log = record / "batches/1-of-2.bin"
    log.write_bytes(log.read_bytes()[: 3 * LINE.itemsize + 5])
    assert lmprep.audit(record)["steps"] == 3
    with pytest.raises(LmprepError, match=r"start_step=4 would leave a gap.*up to step 3"):
        take(recipe, ranks=2, start=4)
    assert lmprep.audit(take(recipe, ranks=2, start=3))["steps"] == 12


def test_a_new_record_starts_at_the_beginning(recipe):
    with pytest.raises(LmprepError, match="gap"):
        take(recipe, start=1)
    assert not (recipe.parent / "record").exists()


def test_an_edited_log_fails_the_audit(recipe):
    log = take(recipe) / "batches/0-of-1.bin"
    whole, size = log.read_bytes(), LINE.itemsize
    log.write_bytes(whole[: 5 * size - 1] + bytes([whole[5 * size - 1] ^ 1]) + whole[5 * size :])
    with pytest.raises(LmprepError, match="altered after step 4"):
        lmprep.audit(log.parents[1])
    log.write_bytes(whole[: 4 * size] + whole[5 * size :])
    for check in (lmprep.audit, lmprep.verify):
        with pytest.raises(LmprepError, match="step 5 exactly once"):
            check(log.parents[1])


def test_other_shards_are_refused_and_nothing_is_cut(recipe):
    record, shards = take(recipe, steps=6), recipe.parent / "shards"
    flip_byte(next(shards.glob("code/train*.bin")))
    with pytest.raises(LmprepError, match="damaged"):
        take(recipe, start=2)
    shutil.rmtree(shards)
    make_shards(shards, {"code": ["x" * 9000], "prose": ["y" * 9000]})
    with pytest.raises(LmprepError, match="has changed"):
        take(recipe, start=2)
    assert lmprep.ledger(record)["steps"] == 6


def test_another_recipe_needs_amend(recipe):
    take(recipe, steps=6)
    with pytest.raises(LmprepError, match="amend"):
        take(recipe, start=6, overrides=["train.batch_size=3"])
    record = take(recipe, ranks=2, start=6, overrides=["train.batch_size=3"], amend=True)
    assert lmprep.audit(record)["tokens"] == 6 * (6 + 3) * 16


def test_a_run_is_never_taken_for_a_record(run, recipe):
    with pytest.raises(LmprepError, match="is a run folder"):
        lmprep.open_stream(recipe, record=run.folder)


def test_worker_processes_are_refused(recipe):
    stream = lmprep.open_stream(recipe, record=recipe.parent / "record")
    with pytest.raises(LmprepError, match="num_workers=0"):
        next(iter(DataLoader(stream, batch_size=None, num_workers=1)))

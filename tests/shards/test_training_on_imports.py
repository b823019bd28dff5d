"""Imported tokens get the same plan, ledger and audit as our own."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import lmprep
from tests.train.helpers import losses, train, write_recipe

SEQ_LEN = 16
IDS = np.arange(1700) * 7 % 50


def memmap(folder):
    spans = {"web": [[0, 500], [900, 1700]], "code": [[500, 900]]}
    meta = {"total_tokens": 1700, "dtype": "uint16", "vocab_size": 50, "source_spans": spans}
    (folder / "train.meta.json").write_text(json.dumps(meta))
    np.append(IDS, [0] * 99).astype("<u2").tofile(folder / "train.bin")
    return [], "windows", {"code": windows(IDS[500:900]), "web": windows([*IDS[:500], *IDS[900:]])}


def raw_bin(folder):
    IDS.astype("<u2").tofile(folder / "tokens.bin")
    return ["--dtype", "uint16", "--vocab-size", 50], "windows", {"data": windows(IDS)}


def pt_shards(folder):
    rows = torch.from_numpy(IDS).reshape(100, SEQ_LEN + 1)
    torch.save(rows[:60].clone(), folder / "000.pt")
    torch.save(rows[60:].clone(), folder / "001.pt")
    return ["--vocab-size", 50], "documents", {"data": rows[:, 1:].tolist()}


def parquet_lists(folder):
    games = [IDS[number : number + 3 + number % 14].tolist() for number in range(100)]
    pq.write_table(pa.table({"tokenized": games}), folder / "train0.parquet")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 50}))
    return [], "documents", {"data": [game[1:] for game in games]}


def windows(ids):
    return np.reshape(ids[1 : 1 + (len(ids) - 1) // SEQ_LEN * SEQ_LEN], (-1, SEQ_LEN)).tolist()


@pytest.mark.parametrize("write", [memmap, raw_bin, pt_shards, parquet_lists])
def test_an_epoch_trains_on_every_target_once_with_a_right_ledger(tmp_path, command, write):
    (tmp_path / "data").mkdir()
    flags, packing, targets = write(tmp_path / "data")
    command("import", tmp_path / "data", "-o", tmp_path / "shards", *flags)
    recipe = write_recipe(tmp_path, data={"packing": packing}, train={"epochs": 1})

    stream = lmprep.open_stream(recipe)
    seen = [
        (stream.sources[source], [id for id in row if id != -100])
        for batch in stream
        for source, row in zip(batch.source_ids.tolist(), batch.target_ids.tolist(), strict=True)
    ]
    assert sorted(seen) == sorted((name, row) for name, rows in targets.items() for row in rows)

    run = train(recipe, tmp_path / "run")
    assert losses(run)[-1] < losses(run)[0]
    for report in (("plan", recipe), ("ledger", tmp_path / "run"), ("audit", tmp_path / "run")):
        sources = json.loads(command(*report, "--json").stdout)["sources"]
        assert {name: (s["sampled_tokens"], s["coverage"]) for name, s in sources.items()} == {
            name: (sum(map(len, rows)), 1) for name, rows in targets.items()
        }

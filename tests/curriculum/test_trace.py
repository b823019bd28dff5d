"""Every document is written in its own character, so a batch shows which ones it holds."""

import json
import random
from collections import Counter, defaultdict

import pytest

import lmprep
from lmprep.curriculum.accounting.balance import times_seen, token_balance
from lmprep.curriculum.order.addresses import addresses
from tests.shards.helpers import make_shards, write_jsonl
from tests.train import own_model
from tests.train.helpers import train, write_recipe

EOD = 256
SEQ_LEN = 16
LETTERS = {"a": range(33, 70), "b": range(70, 120)}
PACKINGS = [
    {},
    {"packing": "documents", "crop": {"start": 1, "end": 1, "random": 2}, "min_tokens": 4},
    {"packing": "streams", "stream_windows": 4},
]


def make_recipe(folder, data):
    chance = random.Random(0)
    texts = {s: [chr(c) * chance.randint(1, 40) for c in codes] for s, codes in LETTERS.items()}
    shards = make_shards(folder / "shards", texts, val={"a": ["~" * 40]}, shard_tokens=300)
    return write_recipe(
        folder,
        shards,
        model={"family": own_model.FAMILY},
        data={"seq_len": SEQ_LEN, "max_epochs": 9, **data},
        phase=[{"until": 0.5, "weights": {"a": 4, "b": 1}}, {"weights": {"a": 2, "b": 1}}],
        train={"steps": 24},
    )


@pytest.mark.parametrize("data", PACKINGS)
def test_both_directions_agree_with_the_text_in_the_batches(tmp_path, data):
    recipe = make_recipe(tmp_path, data)
    run, steps_of = train(recipe, tmp_path / "run", stop_after=22).folder, defaultdict(set)
    stream = lmprep.open_stream(recipe)
    for batch in list(stream)[:22]:
        traced = lmprep.trace_step(run, batch.step)["rows"]
        for found, inputs, targets, number in zip(traced, *batch[:3], strict=True):
            source = stream.sources[number]
            ids = [int(inputs[0]), *(i for i in targets.tolist() if i >= 0)]
            rows = [i - LETTERS[source][0] for i in dict.fromkeys(ids) if i != EOD]
            if ids[0] == EOD:  # the last token of the document before
                rows.insert(0, rows[0] - 1)
            documents = [{"file": f"{source}/train.jsonl", "row": row} for row in rows]
            assert found == {"source": source, "documents": documents}
            for row in rows:
                steps_of[source, row].add(batch.step)
    for source, codes in LETTERS.items():
        for row in range(len(codes)):
            traced = lmprep.trace_document(run, f"{source}/train.jsonl", row)
            assert traced == {"steps": sorted(steps_of[source, row])}


def test_rows_count_dropped_records_and_the_command_explains_absences(tmp_path, command):
    write_jsonl(tmp_path / "web.jsonl", ["", None, "x" * 400, ""])
    write_jsonl(tmp_path / "test.jsonl", ["held out " * 9])
    command(
        "ingest",
        tmp_path / "web.jsonl",
        "--val",
        f"web={tmp_path / 'test.jsonl'}",
        "-o",
        tmp_path / "c",
    )
    command("shard", tmp_path / "c", "--tokenizer", "bytes", "-o", tmp_path / "shards")
    recipe = write_recipe(tmp_path, model={"family": own_model.FAMILY}, train={"steps": 2})
    run = train(recipe, tmp_path / "run").folder

    def trace(file, row, **options):
        return command("trace", run, "--file", file, "--row", row, "--json", **options)

    assert json.loads(trace("web/web.jsonl", 2).stdout) == {"steps": [1, 2]}
    assert "web/web.jsonl" in command("trace", run, "--step", 1).stdout
    assert "dropped" in trace("web/web.jsonl", 1).stderr
    assert "held out" in trace("web/test.jsonl", 0).stderr
    assert "did you mean 'web/web.jsonl'" in trace("web/web.json", 2, fails=True).stderr
    assert "did you mean 'web'" in trace("wep/web.jsonl", 2, fails=True).stderr
    assert "outside the plan" in command("trace", run, "--step", 3, fails=True).stderr
    assert "give either" in command("trace", run, "--row", 3, fails=True).stderr


def balance_by_hand(shards, source, data):
    """From the documents' lengths alone, for rows of SEQ_LEN."""
    lengths = {"train": [], "val": []}
    for document in lmprep.documents(shards, source=source):
        lengths[document["split"]].append(len(document["ids"]))
    train, val = sum(lengths["train"]), sum(lengths["val"])
    balance = Counter({"stored": train + val, "held out": val})
    if data.get("packing") != "documents":
        unit = SEQ_LEN * data.get("stream_windows", 1)
        trainable = (train - 1) // unit * unit
        return balance + Counter(trainable=trainable, edge=train - trainable)
    for length in lengths["train"]:
        if length < data["min_tokens"]:
            balance["too short"] += length
        else:
            targets = min(length - 1, SEQ_LEN)
            balance.update(edge=1, trainable=targets, cropped=length - 1 - targets)
    return balance


@pytest.mark.parametrize("data", PACKINGS)
def test_times_seen_and_the_balance_equal_a_tally(tmp_path, data):
    stream = lmprep.open_stream(make_recipe(tmp_path, data))
    curriculum, drawn = stream.curriculum, Counter()
    for step in range(1, 25):
        rows = addresses(curriculum, range(step, step + 1))
        drawn.update(
            zip(rows.source.tolist(), rows.window.tolist(), rows.spans.length.tolist(), strict=True)
        )
        for number, source in enumerate(stream.sources):
            balance = token_balance(curriculum, source)
            assert +Counter(balance) == +balance_by_hand(tmp_path / "shards", source, data)
            tally = Counter()
            for (its_source, _, length), times in drawn.items():
                tally[times] += (length - 1) * (its_source == number)
            tally[0] = balance["trainable"] - tally.total()
            assert times_seen(curriculum, stream.ledger(step), source) == +tally
    assert max(drawn.values()) > 1

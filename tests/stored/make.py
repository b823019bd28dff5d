"""Make examples of every stored format: `python -m tests.stored.make tests/stored/vN`.

Do this once, when a format gets a new version. The earlier folders stay as they are: they stand
for what users have on their disks.
"""

import json
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path

import lmprep
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.storage.files import LOCK_NAME
from tests.models.helpers import TOY
from tests.shards.helpers import random_texts, write_jsonl
from tests.train.helpers import write_recipe

STOPPED_AT = 4
RUNS = {  # family: its shards, its other [data] keys, its optimizer
    "gpt": ("bin", {}, "muon"),
    "symboliclight": ("pt", {}, "adafactor"),
    "mamba": ("bin", {"packing": "documents", "crop": {"start": 2, "random": 1}}, "adamw"),
    "neon": ("imported", {}, "layerwise_sgd"),
    "trident": ("bytes", {"packing": "streams", "stream_windows": 3}, "adafactor"),
}


def make_data(out):
    for seed, source in enumerate(["a", "b"]):
        write_jsonl(out / f"raw/{source}/text.jsonl", [*random_texts(40, seed, words=16), ""])
    corpus, tokenizer = out / "corpus", out / "tokenizer"
    lmprep.ingest(out / "raw", corpus, val_fraction=0.15, dedup="exact")
    lmprep.train_tokenizer(corpus, tokenizer, vocab_size=310)
    lmprep.shard(corpus, out / "bin", tokenizer=tokenizer)
    lmprep.shard(corpus, out / "pt", tokenizer=tokenizer, format="pt", seq_len=16)
    lmprep.shard(corpus, out / "bytes", tokenizer="bytes")
    lmprep.export_shards(out / "bin", out / "tokens", format="memmap")
    lmprep.import_tokens(out / "tokens", out / "imported")


def make_run(out, family):
    """Amended at step 3 and stopped at step 4 of 9. Returns what finishing it must give."""
    shards, data, optimizer = RUNS[family]
    recipe = write_recipe(
        out,
        shards,
        f"{family}.toml",
        model={"family": family} | TOY.get(family, {"heads": 2}) | {"width": 8, "layers": 1},
        data=data,
        phase=[{"until": 0.5, "weights": {"a": 3, "b": 1}}, {}],
        train={"steps": 6, "batch_size": 3},
        optimizer={"name": optimizer},
        checkpoint={"keep": 1, "keep_best": False},
    )
    run = out / f"{family}-run"
    lmprep.train_model(recipe, run, stop_after=3)
    recipe.write_text(recipe.read_text().replace("steps = 6", "steps = 9"))
    lmprep.train_model(recipe, run, amend=True, stop_after=STOPPED_AT)
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(out, Path(scratch, "copy"))
        result = lmprep.train_model(copy / recipe.name, copy / run.name)
        losses = [line["loss"] for line in StoredRun(copy / run.name).metrics()]
    return {
        "data_digest": result["data_digest"],
        "ledger": result["ledger"],
        "losses": losses,
        "plan": lmprep.plan(recipe),
        "batches": [batch.target_ids.sum().item() for batch in lmprep.open_stream(recipe)],
    }


def make_record(out):
    """Of two ranks under `bestfit`, with documents withheld, stopped at step 4 of 9."""
    lmprep.find(out / "bin", "gamma alpha", out=out / "withheld.jsonl")
    data = {"packing": "bestfit", "seq_len": 48, "max_epochs": 3, "withhold": "withheld.jsonl"}
    recipe = write_recipe(out, "bin", "record.toml", data=data, train={"steps": 9, "batch_size": 5})
    for rank in range(2):
        list(islice(lmprep.open_stream(recipe, rank, 2, record=out / "record"), STOPPED_AT))
    return {"plan": lmprep.plan(recipe)}


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir()
    make_data(out)
    expected = {family: make_run(out, family) for family in RUNS} | {"record": make_record(out)}
    lmprep.export_model(out / "gpt-run", out / "model", format="safetensors")
    (out / "expected.json").write_text(json.dumps(expected) + "\n")
    for lock in out.rglob(LOCK_NAME):
        lock.unlink()

"""Each block of docs/from-scripts.md, on files as its script has them."""

import json
import pickle
import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentencepiece
import torch

import lmprep
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.errors import LmprepError
from tests.models.helpers import texts
from tests.models.script_references import SCRIPTS

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs/from-scripts.md").read_text()
LETTERS = sorted(set("".join(texts(200, 0))))


@pytest.fixture
def follow(command, tmp_path, monkeypatch):
    """Runs a section's block, with few tokens and with `keys` on each `train`."""
    monkeypatch.chdir(tmp_path)

    def run(heading, *keys):
        block = re.search(rf"(?s)\n## {heading}\n.*?```sh\n(.*?)```", PAGE)[1]
        for line in re.sub(r"hf://\S+", "web.parquet", block).splitlines():
            _, name, *words = shlex.split(line, comments=True)
            if name == "init":
                words += ["--max-tokens", "600"]
            if name == "train":
                words += [f"--set={key}" for key in ("eval.windows=1", *keys)]
            command(name, *words)
        assert lmprep.audit("run")["steps"] > 0
        return StoredRun("run")

    return run


def made(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return path


def test_symboliclight(follow):
    documents = texts(300, 1)
    for source in ("math-web", "code-text"):
        table = pa.table({"text": [f" {source} {text}\n" for text in documents] + ["  brief   "]})
        pq.write_table(table, made(f"data/private_corpus/{source}/0.parquet"))
    pairs = [{"en": f" {text}", "zh": "猫 "} for text in documents]
    pq.write_table(
        pa.table({"translation": pairs}), made("data/private_corpus/translation/a/0.parquet")
    )
    asked = {"question": documents, "answers": [["yes ", "", "no"]] * len(documents)}
    pq.write_table(pa.table(asked), made("data/private_corpus/reference-web/0.parquet"))
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "vocab_size": 300, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents),
        model_prefix="tokenizer",
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        **ids,
    )
    torch.save(SCRIPTS["symboliclight"][0](320), made("checkpoints_0p8b/latest.pt"))
    assert follow("SymbolicLight").curriculum.begins_with_bos
    stored = {document["text"] for document in lmprep.documents("corpus")}
    assert f"math-web {documents[0]}" in stored and "brief" not in "".join(stored)
    assert {f"{documents[0]}\n猫", f"{documents[0]}\nyes\nno"} <= stored

    np.array([1, 7, 8, 2] * 50, np.uint16).tofile(made("bin/train.bin"))
    meta = {"total_tokens": 200, "dtype": "uint16", "vocab_size": 300}
    Path("bin/train.meta.json").write_text(json.dumps(meta))
    for bos in (True, False):
        lmprep.import_tokens("bin", f"flag-{bos}", tokenizer="tokenizer.model", bos=bos)
        assert json.loads(Path(f"flag-{bos}/manifest.json").read_text())["settings"]["bos"]
    np.array([7, 8, 9, 2] * 50, np.uint16).tofile("bin/train.bin")
    with pytest.raises(LmprepError, match="do not begin with a BOS"):
        lmprep.import_tokens("bin", "other", tokenizer="tokenizer.model", bos=True)


def test_chess_mamba(follow):
    stoi = {letter: number for number, letter in enumerate(LETTERS)}
    games = [[stoi[letter] for letter in text] for text in texts(200, 2, words=6)]
    pq.write_table(pa.table({"tokenized": games}), made("data/chess/train_0.parquet"))
    meta = {"vocab_size": len(stoi), "stoi": stoi, "itos": dict(enumerate(LETTERS))}
    Path("data/chess/meta.pkl").write_bytes(pickle.dumps(meta))
    assert 16 < len(stoi) < 24
    torch.save(SCRIPTS["mamba"][0](24), made("out/ckpt.pt"))
    assert follow("Chess Mamba").step < lmprep.audit("anneal")["steps"]
    sample = lmprep.sample("anneal", prompt="the ", max_tokens=200, temperature=50)
    assert sample["text"] == "the " + "".join(LETTERS[number] for number in sample["ids"])
    assert len(sample["ids"]) == 200


def test_neon230(follow):
    vocab = {letter: number for number, letter in enumerate(LETTERS)}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    Path("tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    np.array([vocab[c] for c in "".join(texts(200, 3))], np.uint16).tofile("tokens.bin")
    torch.save(SCRIPTS["neon"][0](len(vocab)), made("checkpoints/neon230/latest.pth"))
    run = follow("Neon230", "log.every_steps=1")
    assert run.metrics()[0]["stats"]["kernel_width"] == 5
    assert len(lmprep.sample("run", max_tokens=30)["ids"]) == 30


def test_the_pt_shard_library(follow):
    samples = torch.randint(50257, (220, 9), generator=torch.Generator().manual_seed(0))
    for number, shard in enumerate(samples.chunk(2)):
        torch.save(shard.clone(), made(f"pt_shards/shard_{number:03}.pt"))
    Path("flat_net.py").write_text(
        "from torch import nn\n"
        "def build(config, ids, seq_len):\n"
        "    return nn.Sequential(nn.Embedding(ids, 1), nn.Linear(1, ids))\n"
    )
    follow("The `.pt` shard library", "model.family=flat_net:build")
    for batch in lmprep.open_stream("recipe.toml"):
        moved = {key: value.to("cpu") for key, value in batch.items()}
        assert moved.keys() == {**batch}.keys() == {"input_ids", "target_ids"}
        rows = torch.cat((batch["input_ids"][:, :1], moved["target_ids"][:, :8]), dim=1)
        assert all(row in samples.tolist() for row in rows.tolist())


def test_trident(follow):
    pq.write_table(pa.table({"text": texts(300, 4)}), "web.parquet")
    follow("Trident", "model.preset=tiny")

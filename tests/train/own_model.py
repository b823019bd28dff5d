"""A user's own model, which misbehaves on the rows that a test plants faults on."""

import json
import os
import signal
import threading
import zlib
from collections import Counter

import torch
from torch import nn

from lmprep.curriculum.stream import open_stream

FAMILY = "tests.train.own_model:build"
FAULTS = "OWN_MODEL_FAULTS"  # an environment variable, so that it reaches every rank


def _key(row):
    return str(zlib.crc32(row.cpu().numpy().tobytes()))


def plant(monkeypatch, recipe, faults):
    """`faults` maps a step to "nan", "spike" or a signal's name. One of its rows sets that off.

    Going by the row makes a fault strike again when a step is replayed, on one rank only.
    """
    rows = {batch.step: list(map(_key, batch.input_ids)) for batch in open_stream(recipe)}
    counts = Counter(key for keys in rows.values() for key in keys)
    unique = {step: [key for key in rows[step] if counts[key] == 1][-1] for step in faults}
    monkeypatch.setenv(FAULTS, json.dumps({unique[step]: fault for step, fault in faults.items()}))


def await_saves():
    for thread in threading.enumerate():
        if thread.name.startswith("lmprep-save"):
            thread.join()


class Model(nn.Module):
    def __init__(self, vocab_size, dropout):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, 24)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Dropout(dropout), nn.Linear(40, 24))
            for _ in range(2)
        )
        self.head = nn.Linear(24, vocab_size)

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = x + block(x)
        logits = self.head(x)
        planted = json.loads(os.environ.get(FAULTS, "{}")) if self.training else {}
        for fault in filter(None, (planted.get(_key(row)) for row in input_ids)):
            if fault.startswith("SIG"):
                await_saves()  # so that it is known which checkpoint is the last
                os.kill(os.getpid(), signal.Signals[fault])
            else:
                logits = logits * {"nan": torch.nan, "spike": -1000.0}[fault]
        return logits


def build(config, vocab_size, seq_len):
    return Model(vocab_size, config.get("dropout", 0.0))

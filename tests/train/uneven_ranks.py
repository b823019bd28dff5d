"""What `test_uneven_ranks` starts on each of two ranks. It prints how each job ended."""

import json
import sys

import torch
from torch import nn

import lmprep
from lmprep.train.devices.world import join_world


class Model(nn.Module):
    """With `experts`, a batch goes through one of two layers, chosen by its first token."""

    def __init__(self, vocab_size, kind):
        super().__init__()
        self.kind, self.embedding = kind, nn.Embedding(vocab_size, 8)
        layers = [nn.Linear(8, 8), nn.Linear(8, 8)]
        self.first, self.second = layers if kind == "experts" else (None, None)
        self.blocks = nn.ModuleList([] if kind == "experts" else layers)
        self.norm = nn.BatchNorm1d(8) if kind == "running-mean" else nn.Identity()
        self.head = nn.Linear(8, vocab_size)
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))

    def forward(self, input_ids):
        x, layers = self.embedding(input_ids), list(self.blocks) or [self.first, self.second]
        for layer in [layers[input_ids[0, 0] % 2]] if "experts" in self.kind else layers:
            x = x + layer(x)
        return self.head(self.norm(x.mT).mT)


def build(config, vocab_size, seq_len):
    return Model(vocab_size, config["kind"])


if __name__ == "__main__":
    endings = {}
    with join_world("cpu") as world:
        for name, jobs in json.loads(sys.argv[1]).items():
            try:
                endings[name] = lmprep.train_model(**jobs[world.rank])["steps"]
            except lmprep.LmprepError as error:
                endings[name] = str(error)
        if world.leads:
            print(json.dumps(endings))

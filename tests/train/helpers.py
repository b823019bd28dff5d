"""Tiny recipes and runs, for any test that needs a trained model."""

import json
import random
import socket
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.recipe.tables import merged, value_text
from lmprep.train.learner import Learner
from lmprep.train.training import train_model
from tests.shards.helpers import make_shards

ROOT = Path(__file__).parents[2]
SMALL_GPT = {"family": "gpt", "preset": "tiny", "width": 32, "layers": 2, "heads": 2}
SMALLEST = {"width": 8, "layers": 1, "heads": 2}
PACKINGS = {  # each with the keys of [data] that it needs
    "windows": {},
    "documents": {"crop": "random"},
    "streams": {"stream_windows": 2},
    "bestfit": {},
}


def _texts(words, count, seed):
    chance = random.Random(seed)
    return [" ".join(chance.choices(words, k=chance.randint(2, 12))) for _ in range(count)]


def tiny_shards(folder):
    """Two sources of bytes, `prose` and `code`, with documents of 5 to 70 tokens."""
    words = {
        "prose": ["the", "cat", "sat", "on", "a", "warm", "mat", "today"],
        "code": ["x=1;", "y+=2;", "f(x)", "if", "{}", "return"],
    }
    train = {name: _texts(some, 600, 0) for name, some in words.items()}
    return make_shards(folder, train, val={name: _texts(w, 12, 1) for name, w in words.items()})


def write_recipe(folder, shards=None, name="recipe.toml", **tables):
    """12 steps of 6 x 16 tokens. `tables` go over that key by key, but `model` replaces its own.

    write_recipe(tmp_path, train={"steps": 4}, model={"family": "mamba", "preset": "tiny"})
    """
    folder.mkdir(parents=True, exist_ok=True)
    if shards is None and not (shards := folder / "shards").exists():
        shards = tiny_shards(folder / "shards")
    recipe = {
        "data": {"shards": str(shards), "seq_len": 16},
        "train": {"steps": 12, "batch_size": 6, "device": "cpu"},
        "eval": {"windows": 4},
        "log": {"every_steps": 1},
    }
    if {"tokens", "epochs"} & tables.get("train", {}).keys():
        del recipe["train"]["steps"]
    recipe = merged(recipe, {"model": SMALL_GPT} | tables)
    (folder / name).write_text("".join(f"{k} = {value_text(v)}\n" for k, v in recipe.items()))
    return folder / name


def train(recipe, out, *overrides, **options):
    """Train or resume in this process, and open the run."""
    train_model(recipe, out, overrides=overrides, **options)
    return StoredRun(out)


def before_step(monkeypatch, step, act):
    honest = Learner.backward

    def backward(self, batch, *rest):
        if batch.step == step:
            act()
        return honest(self, batch, *rest)

    monkeypatch.setattr(Learner, "backward", backward)


def tensors(run, name="model"):
    """From the run's latest checkpoint; `name` is model, optimizer or carry."""
    return load_file(run.checkpoint / f"{name}.safetensors")


def losses(run):
    return [line["loss"] for line in run.metrics()]


def events(run, name):
    return [event for event in run.events() if event["event"] == name]


def assert_identical(run, other):
    """Bit for bit: the weights, the optimizer's state, and each logged step."""
    for name in ("model", "optimizer"):
        torch.testing.assert_close(tensors(run, name), tensors(other, name), rtol=0, atol=0)
    keys = ("step", "loss", "lr", "tokens", "data_digest")
    lines, other_lines = ([[m[key] for key in keys] for m in r.metrics()] for r in (run, other))
    assert lines == other_lines


def python_command(*args, ranks=1):
    """`python ARGS...`, or the same under a `torchrun` that meets on the loopback address."""
    if ranks == 1:
        return [sys.executable, *map(str, args)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return python_command("-m", "torch.distributed.run", *flags, *args)


def run_python(*args, ranks=1, fails=False):
    command = python_command(*args, ranks=ranks)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert (done.returncode != 0) == fails, done.stderr
    return done


def train_on_ranks(ranks, jobs):
    """Each job holds the arguments of one `train_model` call. They share one start-up."""
    run_python("-m", "tests.train.jobs", json.dumps(jobs, default=str), ranks=ranks)

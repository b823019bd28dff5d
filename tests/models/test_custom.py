import json
import sys

import pytest
import torch
from safetensors.torch import load_model as load_safetensors

from lmprep.errors import LmprepError
from lmprep.models.building import build_model
from lmprep.models.registry import resolve_model
from lmprep.train.checkpoints import load_model
from lmprep.train.export.exporting import export_model
from tests.train.helpers import assert_identical, losses, train, write_recipe

SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, vocab_size, seq_len, size, tied=True):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, size), nn.Embedding(seq_len, size)
        self.blocks = nn.ModuleList(nn.Linear(size, size) for _ in range(2))
        self.head = nn.Linear(size, vocab_size)
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, input_ids):
        x = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        for block in self.blocks:
            x = nn.functional.dropout(block(x).tanh(), 0.1, self.training)
        return self.head(x)

def build(config, vocab_size, seq_len):
    return Net(vocab_size, seq_len, **config)

def llama(config, vocab_size, seq_len):
    from transformers import LlamaConfig, LlamaForCausalLM
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **config))

class OwnLoss(nn.Module):
    def __init__(self, config, vocab_size, seq_len):
        super().__init__()
        self.inner = Net(vocab_size, seq_len, **config)

    def training_loss(self, input_ids, target_ids):
        return nn.functional.cross_entropy(self.inner(input_ids).mT, target_ids)

def too_narrow(config, vocab_size, seq_len):
    return nn.Embedding(vocab_size, 4)

def terse(config):
    pass

def forgetful(config, vocab_size, seq_len):
    Net(vocab_size, seq_len, 8)
"""
MODEL = {"family": "my_models.net:build", "size": 8}


def forget(monkeypatch, path):
    """Leave the interpreter as a new process would find it."""
    monkeypatch.setattr(sys, "path", list(path))
    for name in ("my_models", "my_models.net"):
        sys.modules.pop(name, None)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project/my_models").mkdir(parents=True)
    (tmp_path / "project/my_models/net.py").write_text(SOURCE)
    forget(monkeypatch, sys.path)
    return tmp_path / "project"


def built(project, table):
    return build_model(resolve_model(table, project), vocab_size=257, seq_len=16, eod_id=256)


def test_a_model_beside_the_recipe_goes_through_every_command(project, command, monkeypatch):
    clean_path = list(sys.path)
    recipe = write_recipe(project, model=MODEL, optimizer={"lr": 0.03})
    unbroken = train(recipe, project.parent / "unbroken")
    assert losses(unbroken)[-1] < losses(unbroken)[0] - 1
    train(recipe, project.parent / "run", stop_after=5)
    assert_identical(run := train(recipe, project.parent / "run"), unbroken)

    forget(monkeypatch, clean_path)
    scores = json.loads(command("eval", run.folder, "--windows", 4, "--json").stdout)["sources"]
    assert scores["code"] == pytest.approx(run.evaluations()[12]["code"])
    flags = ["--prompt", "more than sixteen bytes", "--max-tokens", 20]
    assert command("sample", run.folder, *flags).stdout.startswith("more than sixteen bytes")

    export_model(run.folder, project / "export", format="safetensors")
    own, ids = sys.modules["my_models.net"].Net(257, 16, 8).eval(), torch.arange(16)[None]
    load_safetensors(own, project / "export/model.safetensors")
    assert torch.equal(own(ids), load_model(run.folder, torch.device("cpu"))[0].logits(ids))


def test_a_model_in_the_working_directory_is_found(project, tmp_path, monkeypatch, command):
    recipe = write_recipe(tmp_path / "elsewhere", model=MODEL)
    assert "model.family" in command("plan", recipe, fails=True).stderr
    monkeypatch.chdir(project)
    assert train(recipe, tmp_path / "run").step == 12


@pytest.mark.parametrize("tied", [True, False])
def test_roles_and_blocks_are_told_from_the_layers(project, tied):
    model = built(project, MODEL | {"tied": tied})
    weights = {name: role for name, role in model.roles().items() if role != "other"}
    assert weights == {
        "net.tokens.weight": "embedding",
        "net.positions.weight": "embedding",
        "net.blocks.0.weight": "matrix",
        "net.blocks.1.weight": "matrix",
    } | ({} if tied else {"net.head.weight": "head"})
    assert model.repeated_blocks() == list(model.net.blocks)


def test_a_model_with_its_own_loss_trains_as_one_with_logits(project, command):
    tables = {"data": {"packing": "documents", "crop": "start"}, "train": {"micro_batch_size": 4}}
    plain = train(write_recipe(project, model=MODEL, **tables), project / "plain")
    recipe = write_recipe(project, model=MODEL | {"family": "my_models.net:OwnLoss"}, **tables)
    assert losses(train(recipe, project / "own")) == pytest.approx(losses(plain), rel=1e-5)
    assert "no `forward`" in command("sample", project / "own", fails=True).stderr
    with pytest.raises(LmprepError, match=r"guard\.z_loss"):
        train(recipe, project / "z", "guard.z_loss=0.1")


def test_a_model_from_transformers_trains(project):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    model = {"family": "my_models.net:llama", "num_attention_heads": 2, **sizes}
    recipe = write_recipe(project, model=model, optimizer={"name": "muon", "head_lr": 0.03})
    found = losses(train(recipe, project / "run"))
    assert found[-1] < found[0] - 0.5


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("my_models.nett:build", "cannot import my_models.nett"),
        ("my_models.net:biuld", "did you mean 'build'"),
        ("my_models.net:terse", "must take .config, vocab_size, seq_len."),
        ("my_models.net:forgetful", "returned a NoneType"),
        ("my_models.net:too_narrow", r"returned \[1, 3, 4\].*\[1, 3, 257\]"),
    ],
)
def test_mistakes_are_named(project, family, message):
    with pytest.raises(LmprepError, match=message):
        built(project, {"family": family}).logits(torch.tensor([[1, 2, 3]]))

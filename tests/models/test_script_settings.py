"""The keys with which a recipe does what one of the published scripts does."""

import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import lmprep
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.recipe.training_settings import GuardSettings, OptimizerSettings
from lmprep.errors import LmprepError
from lmprep.models.hf.settings import HfSettings
from lmprep.train.guard import Apply, Guard, Rollback
from lmprep.train.monitor.trackers import Tracker
from lmprep.train.optim.optimizers import Optimizers
from tests.models.helpers import TIED_NET, TOY, close, fresh_model, random_ids, toy_model
from tests.train import own_model
from tests.train.helpers import losses, tiny_shards, train, write_recipe


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return tiny_shards(tmp_path_factory.mktemp("settings") / "shards")


def guard(**keys):
    return Guard(GuardSettings(**keys), vocab_size=257, scales_loss=False)


def test_a_loss_above_the_limit_rolls_back_after_the_warm_up():
    assert isinstance(guard(spike_loss=15).judge(15.1, 1), Rollback)
    assert isinstance(guard(spike_loss=15).judge(14.9, 1), Apply)
    assert isinstance(guard(spike_loss=15).judge(15.1, 1, warming_up=True), Apply)


def test_a_run_can_stop_at_the_first_nan(shards, tmp_path, monkeypatch):
    keys = {"max_nonfinite_steps": 0, "max_rollbacks": 0}
    recipe = write_recipe(tmp_path, shards, model={"family": own_model.FAMILY}, guard=keys)
    own_model.plant(monkeypatch, recipe, {3: "nan"})
    with pytest.raises(LmprepError, match="giving up at step 3"):
        train(recipe, tmp_path / "run", "checkpoint.every_steps=2")
    assert lmprep.audit(tmp_path / "run")["steps"] == 2


def test_a_run_can_stop_at_a_high_loss(shards, tmp_path):
    keys = {"guard": {"spike_loss": 1, "max_rollbacks": 0}, "schedule": {"warmup_steps": 2}}
    with pytest.raises(LmprepError, match="giving up at step 3"):
        train(write_recipe(tmp_path, shards, **keys), tmp_path / "run")


def test_layerwise_sgd_steps_as_the_library_does():
    model, ids = toy_model("gpt"), random_ids(2, 9)
    keys = {"lr": 0.1, "weight_decay": 0.01, "other_weight_decay": 0.01, "momentum": 0.9}
    settings = OptimizerSettings(name="layerwise_sgd", normalise="model", **keys)
    optimizers, size = Optimizers(model, settings, None, "fp32"), 0
    for _ in range(3):
        model.zero_grad()
        model(ids, ids).loss_sum.backward()
        pulls = {p: p.grad + 0.01 * p.detach() for p in model.parameters()}
        size = 0.9 * size + (sum(g.square().mean() for g in pulls.values()) / len(pulls)).sqrt()
        expected = [p.detach() - 0.1 * g / size for p, g in pulls.items()]
        optimizers.step(1.0)
        close([p.detach() for p in model.parameters()], expected)


def test_layerwise_sgd_has_those_defaults_for_a_published_model_too():
    model = HfSettings(config='{"model_type": "llama", "vocab_size": 257}')
    optimizer = model.training_defaults("layerwise_sgd", steps=9, batch_tokens=99)["optimizer"]
    assert (optimizer["momentum"], optimizer["normalise"]) == (0.9, "model")


def test_stored_runs_keep_their_gradient_and_their_normalisation(shards, tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored/v1", tmp_path / "v1")
    recipe, parent = stored / "symboliclight.toml", StoredRun(stored / "symboliclight-run")
    assert prepare(recipe, parent=parent.curriculum, at_step=4).recipe.model.silent_gradient
    assert not prepare(recipe).recipe.model.silent_gradient
    recipe = write_recipe(tmp_path, shards, optimizer={"name": "layerwise_sgd"})
    earlier = prepare(recipe, ["optimizer.normalise="])
    assert "normalise" not in earlier.recipe.optimizer.plain()
    assert prepare(recipe, parent=earlier, at_step=4).recipe.optimizer.normalise is None


@pytest.mark.parametrize("family", ["mamba", "neon"])
def test_a_tied_head_cannot_have_a_rate_of_its_own(family, shards, tmp_path):
    model = {"family": family, **TOY[family]}
    recipe = write_recipe(tmp_path, shards, model=model, optimizer={"name": "muon"})
    for also in ([], ["optimizer.other_lr=0.1"]):
        with pytest.raises(LmprepError, match=r"optimizer\.head_lr: .* head is its embedding"):
            prepare(recipe, ["optimizer.head_lr=0.2", *also])
    same = prepare(recipe, ["optimizer.head_lr=0.2", "optimizer.embedding_lr=0.2"])
    assert same.recipe.optimizer.head_lr == 0.2
    # A run that has such a rate keeps it.
    kept = prepare(recipe, ["optimizer.embedding_lr=0.1"], parent=same, at_step=2, amend=True)
    assert kept.recipe.optimizer.head_lr == 0.2
    run = train(recipe, tmp_path / "run", "optimizer.embedding_lr=0.1", stop_after=0)
    assert prepare(run.folder / "recipe.toml").recipe == run.curriculum.recipe


def test_a_head_rate_is_refused_once_a_users_model_proves_to_be_tied(shards, tmp_path):
    (tmp_path / "tied_net.py").write_text(TIED_NET)
    recipe = write_recipe(tmp_path, shards, model={"family": "tied_net:build"})
    with pytest.raises(LmprepError, match="head is its embedding"):
        train(recipe, tmp_path / "run", "optimizer.head_lr=0.2")
    assert train(recipe, tmp_path / "run", stop_after=1).step == 1


def test_mamba_can_start_as_the_script_does():
    model = fresh_model("mamba", init="script", width=128, layers=4)
    assert model.embeddings.weight.std().item() == pytest.approx(1, rel=0.05)
    largest = model.layers[0].mixer.out_proj.weight.abs().max().item()
    assert largest == pytest.approx(256**-0.5, rel=0.01)


def test_each_window_of_a_trident_row_is_scored_afresh(shards, tmp_path):
    model = {"family": "trident", **TOY["trident"], "tbptt_windows": 4}
    train(write_recipe(tmp_path, shards, model=model, train={"steps": 1}), tmp_path / "run")
    (tmp_path / "outside.txt").write_text(text := "the cat sat on a warm mat today.")
    net, ids = lmprep.load_model(tmp_path / "run")[0], torch.tensor([256, *text.encode()])
    expected = net(ids[:-1].view(-1, 4), ids[1:].view(-1, 4)).loss_sum.item() / len(text)
    scores = lmprep.evaluate(tmp_path / "run", text=tmp_path / "outside.txt")
    assert scores["overall"]["loss"] == pytest.approx(expected, rel=1e-6)


def test_reduce_overhead_leaves_the_updates_alone(shards, tmp_path, monkeypatch):
    modes = set()
    monkeypatch.setattr(torch, "compile", lambda call, **k: modes.add(k.get("mode")) or call)
    recipe = write_recipe(tmp_path, shards, train={"steps": 3, "micro_batch_size": 2})
    graphs = train(
        recipe, tmp_path / "a", "train.compile=true", "train.compile_mode=reduce-overhead"
    )
    assert "reduce-overhead" in modes
    assert losses(graphs) == pytest.approx(losses(train(recipe, tmp_path / "b")), rel=1e-5)


def test_trackio_is_given_the_space(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "trackio", trackio := Mock())
    monkeypatch.setenv("TRACKIO_SPACE_ID", "someone/dashboard")
    Tracker("trackio", tmp_path, {})
    assert trackio.init.call_args.kwargs["space_id"] == "someone/dashboard"

"""Each family through the real trainer and the commands that follow it."""

import json
import shutil

import pytest
import torch
from transformers import MambaConfig, MambaForCausalLM

from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.recipe.tables import merged
from lmprep.models.neon.model import Neon
from lmprep.models.trident.model import FILLER, Trident
from lmprep.train.checkpoints import load_model
from tests.models.helpers import TOY, close, random_ids, texts
from tests.shards.helpers import make_shards
from tests.train.helpers import (
    assert_identical,
    events,
    losses,
    tensors,
    train,
    train_on_ranks,
    write_recipe,
)

STEPS = 12
each_family = pytest.mark.parametrize("family", TOY)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    sources = {"long": texts(80, 1), "short": texts(200, 2, words=6)}
    val = {"long": texts(10, 3), "short": texts(20, 4, words=6)}
    return make_shards(tmp_path_factory.mktemp("families") / "shards", sources, val=val)


def family_recipe(folder, shards, model):
    """Trident follows streams, mamba has padded rows, neon uses Muon and symboliclight dropout."""
    tables = {
        "symboliclight": {"model": {"dropout": 0.1}},
        "mamba": {"data": {"packing": "documents", "crop": "start"}},
        "neon": {"optimizer": {"name": "muon"}},
        "trident": {
            "model": {"tbptt_windows": 2},
            "data": {"packing": "streams", "stream_windows": 6},
        },
    }[model["family"]]
    common = {
        "data": {"seq_len": 32},
        "model": model,
        "train": {"steps": STEPS, "batch_size": 5, "micro_batch_size": 2},
        "optimizer": {"lr": 0.02},
    }
    return write_recipe(folder, shards, f"{model['family']}.toml", **merged(common, tables))


@pytest.fixture(scope="module")
def recipes(shards):
    return {
        family: family_recipe(shards.parent, shards, {"family": family, **sizes})
        for family, sizes in TOY.items()
    }


@pytest.fixture(scope="module")
def unbroken(recipes):
    return {family: train(recipe, recipe.with_suffix("")) for family, recipe in recipes.items()}


@pytest.fixture(scope="module")
def on_two_ranks(recipes):
    """One launch takes every family to step 9, with DDP and with FSDP2."""
    jobs = [
        {
            "recipe": recipe,
            "out": recipe.with_suffix(f".{parallel}"),
            "overrides": [f"train.parallel={parallel}", "train.activation_checkpointing=true"],
            "stop_after": 9,
        }
        for recipe in recipes.values()
        for parallel in ("ddp", "fsdp")
    ]
    train_on_ranks(2, jobs)


def stats(run, name):
    return [line["stats"][name] for line in run.metrics() if "stats" in line]


def spoil(monkeypatch, model_class, calls):
    """Make the loss of these training calls, from 1, NaN. Gives the state that each call got."""
    forward, states = model_class.forward, []

    def spoiled(self, input_ids, target_ids, state=None, **options):
        output = forward(self, input_ids, target_ids, state, **options)
        if not self.training:
            return output
        states.append(state)
        if len(states) in calls:
            return output._replace(loss_sum=output.loss_sum * torch.nan)
        return output

    monkeypatch.setattr(model_class, "forward", spoiled)
    return states


@each_family
def test_resumed_equals_unbroken_bit_for_bit(family, recipes, unbroken, command, tmp_path):
    for stop in (3, 6, 10, STEPS):  # inside a stream, at its end, and between two growths
        run = train(recipes[family], tmp_path, stop_after=stop)
    assert_identical(run, unbroken[family])
    if family == "trident":
        close(tensors(run, "carry"), tensors(unbroken[family], "carry"), 0)
    command("audit", tmp_path)


@each_family
def test_it_learns_evaluates_and_samples(family, unbroken, command):
    run = unbroken[family].folder
    scores = json.loads(command("eval", run, "--json").stdout)["sources"]
    for source, before in unbroken[family].evaluations()[0].items():
        assert scores[source]["bits_per_byte"] < 0.9 * before["bits_per_byte"]
    text = command("sample", run, "--prompt", "the model", "--max-tokens", 40).stdout
    assert text.startswith("the model") and len(text.strip()) > len("the model")


@each_family
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_train_and_hand_over_to_one(
    family, parallel, recipes, unbroken, on_two_ranks, command
):
    folder = recipes[family].with_suffix(f".{parallel}")
    assert StoredRun(folder).step == 9
    run = train(recipes[family], folder)
    command("audit", folder)
    assert run.data_digest == unbroken[family].data_digest
    # Dropout depends on how rows are split, and rounding can move the end of a patch.
    tolerance = {"symboliclight": 0.1, "trident": 0.01}.get(family, 1e-3)
    assert losses(run) == pytest.approx(losses(unbroken[family]), abs=tolerance)


def test_each_family_logs_its_figures(unbroken):
    assert all(0.5 < value < 1 for value in stats(unbroken["symboliclight"], "sparsity"))
    assert stats(unbroken["neon"], "kernel_width") == [1] * 6 + [3, 3, 5, 7, 11, 17]
    assert all(1 <= value <= 4 for value in stats(unbroken["trident"], "patch_length"))
    assert stats(unbroken["trident"], "bits_per_byte")[0] == pytest.approx(8, abs=0.3)


def test_a_rollback_takes_the_kernels_back_and_they_grow_again(
    recipes, command, tmp_path, monkeypatch
):
    spoil(monkeypatch, Neon, calls={9, 10})
    keys = "train.micro_batch_size=5", "guard.max_nonfinite_steps=1", "guard.skip_steps=3"
    run = train(recipes["neon"], tmp_path, *keys)
    assert len(events(run, "rollback")) == 1
    assert stats(run, "kernel_width") == [1] * 6 + [3, 11, 17]
    command("audit", tmp_path)


def test_rows_start_afresh_with_each_stream_and_after_a_skipped_step(
    recipes, command, tmp_path, monkeypatch
):
    states = spoil(monkeypatch, Trident, calls={3})
    run = train(recipes["trident"], tmp_path, "train.micro_batch_size=5")
    fresh = [step for step, state in enumerate(states, 1) if (state[-2] == FILLER).all()]
    assert fresh == [1, 4, 7]
    assert run.skipped == [(3, 3)]
    command("audit", tmp_path)


def test_evaluation_with_state_equals_one_long_row(unbroken, command, tmp_path):
    text = texts(1, 7, words=40)[0][:90]
    assert len(text) > 64
    (tmp_path / "outside.txt").write_text(text)
    ids = torch.tensor([[256, *text.encode()]])
    model, _, _ = load_model(unbroken["trident"].folder, torch.device("cpu"))

    def loss(*flags):
        printed = command("eval", unbroken["trident"].folder, "--json", *flags).stdout
        return [scores["loss"] for scores in json.loads(printed)["sources"].values()]

    expected = model(ids[:, :-1], ids[:, 1:]).loss_sum.item() / len(text)
    outside = "--text", tmp_path / "outside.txt"
    assert loss(*outside, "--carry-state") == pytest.approx([expected], abs=1e-5)
    assert loss(*outside) != pytest.approx([expected], abs=1e-5)
    assert loss("--carry-state") != loss()


def test_mamba_starts_from_hugging_face_weights_and_goes_back(shards, command, tmp_path):
    torch.manual_seed(0)
    config = MambaConfig(vocab_size=264, hidden_size=24, num_hidden_layers=3)
    theirs, run, ids = MambaForCausalLM(config).eval(), tmp_path / "run", random_ids(2, 20)
    theirs.save_pretrained(tmp_path / "start")
    model = {"family": "mamba", "pretrained": "start"}
    recipe = family_recipe(tmp_path, shards, model)
    command("train", recipe, "-o", run, "--stop-after", 2)
    first, _, _ = load_model(StoredRun(run).checkpoints()[0], torch.device("cpu"))
    close(first.logits(ids), theirs(ids).logits, 1e-4)

    shutil.rmtree(tmp_path / "start")
    command("train", recipe, "-o", run)
    command("eval", run)
    command("export", run, "--format", "hf", "-o", tmp_path / "end")
    last, _, step = load_model(run, torch.device("cpu"))
    assert step == STEPS
    close(last.logits(ids), MambaForCausalLM.from_pretrained(tmp_path / "end")(ids).logits, 1e-4)

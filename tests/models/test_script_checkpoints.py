"""`model.pretrained` and `model.vocab_size`, for the scripts' files and for exports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lmprep
from lmprep.errors import LmprepError
from tests.models.helpers import TIED_NET, TOY, close, fresh_model, random_ids
from tests.models.script_references import SCRIPTS, reference_logits
from tests.train.helpers import SMALL_GPT, events, losses, tiny_shards, train, write_recipe

MODELS = {"gpt": SMALL_GPT, "own": {"family": "own_net:build"}}
MODELS |= {family: {"family": family} | TOY[family] for family in (*SCRIPTS, "trident")}
SHORT = {"train": {"steps": 3}, "eval": {"windows": 0}, "checkpoint": {"keep": 0}}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return tiny_shards(tmp_path_factory.mktemp("pretrained") / "shards")


def logits(path, ids):
    return lmprep.load_model(path)[0].double().logits(ids)


def from_script(folder, shards, family, checkpoint, **keys):
    torch.save(checkpoint, folder / "theirs.pt")
    model = {"family": family, "pretrained": "theirs.pt", **keys}
    return write_recipe(folder, shards, model=model, **SHORT)


@pytest.mark.parametrize("family", SCRIPTS)
def test_a_scripts_checkpoint_gives_its_logits_and_trains_on(family, shards, tmp_path):
    checkpoint, ids = SCRIPTS[family][0](264), random_ids(1, 16)
    recipe = from_script(tmp_path, shards, family, checkpoint)
    train(recipe, tmp_path / "run", stop_after=1)
    (tmp_path / "theirs.pt").unlink()  # a resume does not need it
    run = train(recipe, tmp_path / "run")
    expected = reference_logits(family, checkpoint, ids[0])
    close(logits(run.checkpoints()[0], ids)[0], expected, 1e-8)
    assert len(losses(run)) == lmprep.audit(tmp_path / "run")["steps"] == 3
    assert not torch.allclose(logits(run.checkpoint, ids)[0], expected)


@pytest.mark.parametrize(
    ("family", "keys", "named"),
    [
        ("symboliclight", {"ffn_width": 8}, r"blocks.0.ffn.up.weight .* is \[24, 16\].*ffn_width"),
        ("mamba", {"layers": 3}, r"layers.2.norm.weight is absent.*model.layers is 3 here and 2"),
        ("neon", {"heads": 4}, r"blocks.0.attn.q_norm.weight .* is \[8\].*model.heads"),
    ],
)
def test_another_shape_is_refused_by_its_first_key(family, keys, named, shards, tmp_path):
    recipe = from_script(tmp_path, shards, family, SCRIPTS[family][0](257), **keys)
    with pytest.raises(LmprepError, match=named):
        lmprep.plan(recipe)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_files_that_do_not_fit_are_refused_and_no_code_is_run(shards, tmp_path):
    def refusal(family, checkpoint):
        with pytest.raises(LmprepError) as caught:
            train(from_script(tmp_path, shards, family, checkpoint), tmp_path / "run")
        return str(caught.value)

    spiking, neon = SCRIPTS["symboliclight"][0](257), SCRIPTS["neon"][0](257)
    assert "theirs.pt" in refusal("neon", {"model": Trap(tmp_path / "ran")})
    assert not (tmp_path / "ran").exists()
    assert "no checkpoint that the mamba family" in refusal("mamba", neon)
    assert "no script's checkpoint" in refusal("gpt", neon)
    assert "leak_factor" in refusal("symboliclight", spiking | {"config": {"leak_factor": 0.5}})
    assert "extra is [1]" in refusal("neon", neon | {"extra": torch.ones(1)})
    assert "200 token ids" in refusal("neon", SCRIPTS["neon"][0](200))
    assert "32,000 token ids" in refusal("mamba", SCRIPTS["mamba"][0](32_000))
    meant = from_script(tmp_path, shards, "mamba", SCRIPTS["mamba"][0](32_000), vocab_size=32_000)
    assert lmprep.plan(meant)["steps"] == 3


@pytest.mark.parametrize(
    ("name", "format"), [*((name, "safetensors") for name in MODELS), ("gpt", "hf")]
)
def test_a_padded_model_goes_on_from_its_export(name, format, shards, tmp_path):
    (tmp_path / "own_net.py").write_text(TIED_NET)
    model, ids = MODELS[name] | {"vocab_size": 272}, random_ids(1, 9)
    first = train(recipe := write_recipe(tmp_path, shards, model=model, **SHORT), tmp_path / "a")
    assert lmprep.plan(recipe)["parameters"] in (None, events(first, "start")[0]["parameters"])
    assert max(lmprep.sample(tmp_path / "a", max_tokens=40, temperature=50)["ids"]) < 257
    lmprep.export_model(tmp_path / "a", tmp_path / "export", format=format)
    given = model if name == "own" else {"family": name}
    recipe = write_recipe(tmp_path, shards, model=given | {"pretrained": "export"}, **SHORT)
    brought = logits(train(recipe, tmp_path / "b", stop_after=1).checkpoints()[0], ids)
    assert brought.shape[-1] == 272
    close(brought, logits(tmp_path / "a", ids), 0)


def test_a_changed_export_and_another_family_are_refused(tmp_path):
    export = shutil.copytree(Path(__file__).parents[1] / "stored/v2/model", tmp_path / "export")
    config = json.loads((export / "config.json").read_text())
    with pytest.raises(LmprepError, match="holds a gpt model"):
        fresh_model("neon", pretrained=str(export))
    model = fresh_model("gpt", token_ids=config["vocab_size"], pretrained=str(export))
    model.load_pretrained(tmp_path)
    weights = export / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(LmprepError, match="export the run again"):
        model.load_pretrained(tmp_path)


def test_the_published_size_with_the_published_tokenizer(tmp_path):
    torch.arange(2000, dtype=torch.int16).numpy().tofile(tmp_path / "train.bin")
    shards = tmp_path / "shards"
    lmprep.import_tokens(tmp_path / "train.bin", shards, dtype="uint16", vocab_size=55_296)
    recipe = write_recipe(tmp_path, shards, model={"family": "symboliclight", "preset": "0.8b"})
    assert lmprep.plan(recipe)["parameters"] == 873_668_135
    with torch.device("meta"):
        model = fresh_model("symboliclight", token_ids=55_296, preset="0.8b", vocab_size=57_344)
    assert sum(parameter.numel() for parameter in model.parameters()) == 873_668_135


def test_what_another_library_allowed_neither_runs_nor_is_forgotten(shards, tmp_path):
    checkpoint = SCRIPTS["mamba"][0](264)
    recipe = from_script(tmp_path, shards, "mamba", checkpoint)
    # With the first, torch would refuse the file's numpy number; the second exits if it is built.
    with torch.serialization.safe_globals([np.dtype, type(checkpoint["model_args"])]):
        allowed = set(torch.serialization.get_safe_globals())
        lmprep.plan(recipe)
        assert allowed <= set(torch.serialization.get_safe_globals())

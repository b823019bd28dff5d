"""Against `transformers.MambaForCausalLM`, with small random weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import MambaConfig, MambaForCausalLM

from lmprep.errors import LmprepError
from lmprep.models.building import build_model
from lmprep.models.mamba.hf import to_hugging_face
from lmprep.models.registry import resolve_model
from tests.models.helpers import VOCAB, close, random_ids, toy_model

UNUSUAL = {"state_size": 3, "expand": 3, "conv_kernel": 2, "time_step_rank": 5, "use_bias": True}


def saved(folder, shard_size="1GB", **config):
    torch.manual_seed(0)
    sizes = {"vocab_size": 264, "hidden_size": 24, "num_hidden_layers": 2}
    theirs = MambaForCausalLM(MambaConfig(**sizes, **config)).eval()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    theirs.save_pretrained(folder / "weights", max_shard_size=shard_size)
    return theirs


def loaded(folder, **keys):
    settings = resolve_model({"family": "mamba", "pretrained": "weights", **keys}, folder)
    model = build_model(settings, vocab_size=VOCAB, seq_len=32, eod_id=256)
    model.load_pretrained(folder)
    return model


def same_logits(ours, theirs):
    with torch.no_grad():
        close(ours.logits(random_ids(2, 40)), theirs(random_ids(2, 40)).logits, 2e-5)


@pytest.mark.parametrize("options", [{}, UNUSUAL, {"use_conv_bias": False, "shard_size": "20KB"}])
def test_loaded_weights_give_the_same_logits_and_count(tmp_path, options):
    theirs, ours = saved(tmp_path, **options), loaded(tmp_path)
    same_logits(ours, theirs)
    assert ours.settings.parameter_count(VOCAB) == theirs.num_parameters()


def test_the_original_layout_loads(tmp_path):
    theirs, folder = saved(tmp_path / "other"), tmp_path / "weights"
    folder.mkdir()
    weights = {k.replace("embeddings", "embedding"): v for k, v in theirs.state_dict().items()}
    torch.save(weights, folder / "pytorch_model.bin")
    config = {"d_model": 24, "n_layer": 2, "vocab_size": 257, "ssm_cfg": {}, "rms_norm": True}
    (folder / "config.json").write_text(json.dumps(config))
    same_logits(loaded(tmp_path), theirs)


@pytest.mark.parametrize("keys", [{}, {"bias": True, "conv_bias": False, "expand": 3}])
def test_converted_weights_load_in_transformers(tmp_path, keys):
    ours = toy_model("mamba", noise=0.1, **keys).float()
    config, weights = to_hugging_face(ours.settings, ours.state_dict(), 256)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(weights, tmp_path / "model.safetensors")
    same_logits(ours, MambaForCausalLM.from_pretrained(tmp_path))


def test_resolved_settings_do_not_need_the_folder_again(tmp_path):
    saved(tmp_path)
    settings = loaded(tmp_path).settings
    shutil.rmtree(tmp_path / "weights")
    assert resolve_model(settings.model_dump(mode="json"), tmp_path) == settings
    with pytest.raises(LmprepError, match=r"model\.pretrained: .* is not a folder"):
        loaded(tmp_path)


@pytest.mark.parametrize("keys", [{"width": 32}, {"layers": 1}, {"layers": 3}])
def test_other_sizes_than_the_stored_ones_are_refused(tmp_path, keys):
    saved(tmp_path)
    with pytest.raises(LmprepError, match="remove the sizes"):
        loaded(tmp_path, **keys)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "mamba2"}', "model_type = 'mamba2'"),
        ("config.json", '{"model_type": "mamba", "layer_norm_epsilon": 1e-6}', "epsilon"),
        ("config.json", '{"ssm_cfg": {"layer": "Mamba2"}}', "ssm_cfg"),
        ("config.json", "{}", "d_model"),
        ("config.json", "{", "cannot read"),
        ("config.json", None, "no config.json"),
        ("model.safetensors", "cut short", "damaged"),
        ("model.safetensors", None, "has neither"),
    ],
)
def test_unusable_files_are_refused(tmp_path, name, content, message):
    saved(tmp_path)
    (tmp_path / "weights" / name).unlink()
    if content:
        (tmp_path / "weights" / name).write_text(content)
    with pytest.raises(LmprepError, match=message):
        loaded(tmp_path)


def test_an_untied_head_and_pickled_objects_are_refused(tmp_path):
    saved(tmp_path)
    path = tmp_path / "weights/model.safetensors"
    save_file(load_file(path) | {"lm_head.weight": torch.zeros(264, 24)}, path)
    with pytest.raises(LmprepError, match="tied head"):
        loaded(tmp_path)
    path.unlink()
    torch.save({"config": MambaConfig()}, path.with_name("pytorch_model.bin"))
    with pytest.raises(LmprepError, match="plain tensors"):
        loaded(tmp_path)

"""`lmprep.load_model` gives one model and one tokenizer, whichever folder it is given."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lmprep
from tests.shards.helpers import flip_byte
from tests.stored.make import RUNS

STORED = Path(__file__).parents[1] / "stored/v1"


@pytest.mark.parametrize("family", RUNS)
def test_a_run_a_checkpoint_and_each_export_agree(tmp_path, family):
    run, state = STORED / f"{family}-run", torch.get_rng_state()
    folders = [checkpoint := next(run.glob("checkpoints/step-*"))]
    for format in ["safetensors", *(["hf"] if family in ("gpt", "mamba") else [])]:
        lmprep.export_model(run, tmp_path / format, format=format)
        downloaded = shutil.copytree(tmp_path / format, tmp_path / f"{format}-downloaded")
        (downloaded / "manifest.json").unlink()
        folders += [tmp_path / format, downloaded]
    folders += [STORED / "model"] if family == "gpt" else []
    model, tokenizer = lmprep.load_model(run)
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        assert torch.equal(model.state_dict()[name], tensor)
    document = next(lmprep.documents(STORED / ("bytes" if family == "trident" else "bin")))
    ids = torch.tensor([document["ids"][:16]])
    for folder in folders:
        other, its_tokenizer = lmprep.load_model(folder)
        assert not other.training and torch.equal(other.logits(ids), model.logits(ids))
        for each in (tokenizer, its_tokenizer):
            assert [*each.encode(document["text"]), each.info.eod_id] == document["ids"]
            assert each.decode(document["ids"]) == document["text"]
    assert torch.equal(torch.get_rng_state(), state)


def test_what_it_cannot_load_faithfully_is_refused(tmp_path):
    def refusal(folder, **options):
        with pytest.raises(lmprep.LmprepError) as error:
            lmprep.load_model(folder, **options)
        return str(error.value)

    assert "not a run folder" in refusal(STORED / "bin")
    assert "'gpu'" in refusal(STORED / "model", device="gpu")
    lmprep.export_model(STORED / "gpt-run", model := tmp_path / "model", format="hf")
    flip_byte(model / "model.safetensors")
    assert "model.safetensors has changed" in refusal(model)
    (model / "manifest.json").unlink()
    config = json.loads((model / "config.json").read_text())
    for change in ({"rms_norm_eps": 0.1}, {"model_type": "llama"}, {"num_hidden_layers": 2}):
        (model / "config.json").write_text(json.dumps(config | change))
        assert "not a whole export" in refusal(model)

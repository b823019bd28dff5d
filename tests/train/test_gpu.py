"""The CUDA paths, each against the same run on the CPU in fp32."""

import pytest
import torch

from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.errors import LmprepError
from tests.train import own_model
from tests.train.helpers import losses, train, train_on_ranks, write_recipe

pytestmark = pytest.mark.gpu

PLAIN = {"precision": "fp32", "compile": False}


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ([], 0.1),
        (["train.precision=fp32", "train.compile=false"], 0.01),
        (["train.precision=fp16", "train.compile=false"], 0.5),  # finding the scale skips steps
        (["train.activation_checkpointing=true", "train.micro_batch_size=4"], 0.1),
    ],
)
def test_precisions_and_compilation(tmp_path, overrides, tolerance):
    recipe = write_recipe(tmp_path)
    on_cpu = train(recipe, tmp_path / "cpu")
    for step in (5, None):
        run = train(recipe, tmp_path / "gpu", "train.device=cuda", *overrides, stop_after=step)
    assert run.data_digest == on_cpu.data_digest
    after, expected = (r.evaluations()[12]["prose"]["loss"] for r in (run, on_cpu))
    assert after == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("name", ["muon", "adamw", "adafactor", "adam8bit", "layerwise_sgd"])
def test_a_run_moves_from_the_cpu_to_a_gpu_and_back(tmp_path, name):
    if name == "adam8bit":
        pytest.importorskip("bitsandbytes")
    recipe = write_recipe(tmp_path, optimizer={"name": name}, train=PLAIN)
    for device, step in (("cpu", 3), ("cuda", 9), ("cpu", None)):
        run = train(recipe, tmp_path / "moved", f"train.device={device}", stop_after=step)
    assert losses(run) == pytest.approx(losses(train(recipe, tmp_path / "cpu")), abs=0.02)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_two_gpus(tmp_path, mode):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    recipe = write_recipe(tmp_path, train=PLAIN | {"batch_size": 5})
    overrides = ["train.device=cuda", f"train.parallel={mode}"]
    job = {"recipe": recipe, "out": tmp_path / "gpus", "overrides": overrides}
    train_on_ranks(2, [job | {"stop_after": 5}, job])
    expected = losses(train(recipe, tmp_path / "cpu"))
    assert losses(StoredRun(tmp_path / "gpus")) == pytest.approx(expected, abs=0.01)


def test_block_sparse_attention_learns_as_the_dense_mask_does(tmp_path):
    model = {"width": 64, "layers": 2, "heads": 2, "kv_heads": 1, "restart_at_documents": True}
    recipe = write_recipe(tmp_path, model=model, data={"seq_len": 256}, train={"steps": 6})
    run = train(recipe, tmp_path / "gpu", "train.device=cuda")
    assert losses(run) == pytest.approx(losses(train(recipe, tmp_path / "cpu")), abs=0.1)


def test_out_of_gpu_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(own_model.Model, "forward", lambda _, ids: ids.new_empty(1 << 40))
    recipe = write_recipe(tmp_path, model={"family": own_model.FAMILY})
    with pytest.raises(LmprepError, match=r"(?s)out of GPU memory.*train\.micro_batch_size"):
        train(recipe, tmp_path / "run", "train.device=cuda")

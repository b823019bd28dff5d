"""The docs' two programs are killed and resumed, and end with the digest of `lmprep train`."""

import re
import subprocess
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, LlamaConfig

import lmprep
from lmprep.curriculum.accounting.record import StoredRecord
from tests.train.helpers import python_command, train, write_recipe

PAGE = Path(__file__).parents[2] / "docs/own-loop.md"
PLAIN, TRAINER = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text())
# Two steps after a save, once the last rank has been given its batch.
DYING = """
import os
from lmprep.curriculum.accounting.record import RankLog

def append(log, step, *figures, real=RankLog.append):
    real(log, step, *figures)
    if step == 7 and log.rank == log.world_size - 1:
        os.kill(os.getpid(), 9)

RankLog.append = append
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = {"packing": "bestfit", "seq_len": 40}
    return train(write_recipe(tmp_path, data=data, train={"batch_size": 5}), tmp_path / "run")


def start(program, ranks):
    Path("program.py").write_text(program)
    command = python_command("program.py", ranks=ranks)
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def assert_killed(done):
    assert done.returncode and Path("record").exists(), done.stderr
    assert lmprep.audit("record")["steps"] in (6, 7), done.stderr


def assert_same_account(run):
    assert lmprep.audit("record") == lmprep.audit(run.folder)
    assert StoredRecord("record").progress == run.progress


def test_a_plain_loop_on_two_ranks(run):
    assert_killed(start(DYING + PLAIN, ranks=2))
    resumed = start(PLAIN + "assert stream.start_step == 5", ranks=2)
    assert resumed.returncode == 0, resumed.stderr
    assert_same_account(run)


def test_a_killed_trainer(run):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=257, num_hidden_layers=1, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained("model")
    assert_killed(start(DYING + TRAINER, ranks=1))
    seen = []
    program = TRAINER.replace("StreamTrainer(model,", "watch(model) and StreamTrainer(model,")

    def watch(model):
        return model.get_input_embeddings().register_forward_pre_hook(
            lambda _, ids: seen.extend(ids)
        )

    exec(program, {"watch": watch})
    expected = lmprep.open_stream("recipe.toml", start_step=5)
    assert [ids.tolist() for ids in seen] == [batch.input_ids.tolist() for batch in expected]
    assert_same_account(run)

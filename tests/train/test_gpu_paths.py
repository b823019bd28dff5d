"""What runs by default on a GPU, so far as a CPU can check it."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import create_block_mask

from lmprep.curriculum.recipe.training_settings import TrainSettings
from lmprep.errors import LmprepError
from lmprep.models.building import build_model
from lmprep.models.gpt import model as gpt
from lmprep.models.registry import resolve_model
from lmprep.models.shared import loss
from lmprep.models.shared.document_blocks import document_blocks
from lmprep.train import loop
from lmprep.train.devices import parallel, world
from lmprep.train.learner import Learner
from lmprep.train.micro_batch import fit_micro_batch
from tests.train import own_model
from tests.train.helpers import SMALL_GPT, assert_identical, losses, train, write_recipe


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that is compiled. They run as traced, without Inductor."""
    found, real = [], torch.compile

    def backend(graph, _inputs):
        found.append(graph)
        return graph

    torch.compiler.reset()
    counters.clear()
    monkeypatch.setattr(torch, "compile", lambda call, mode: real(call, backend=backend))
    monkeypatch.setattr(loss, "_compiled_score", lambda: real(loss._score, backend=backend))
    yield found
    torch.compiler.reset()


PHASES = {
    "data": {"packing": "bestfit", "seq_len": 41},
    "phase": [{"until": 0.5, "weights": {"prose": 1}}, {"weights": {"prose": 1, "code": 3}}],
    "train": {"steps": 6, "batch_size": 7, "micro_batch_size": 5},
}
SHORT_LAST_STEP = {"train": {"epochs": 1, "batch_size": 999, "micro_batch_size": 400}}


@pytest.mark.slow
@pytest.mark.parametrize("tables", [PHASES, SHORT_LAST_STEP])
def test_gpt_is_compiled_once_for_a_whole_run(tmp_path, monkeypatch, graphs, tables):
    monkeypatch.setattr(loss, "MAX_CHUNK_ROWS", 3 * tables["train"]["micro_batch_size"] + 50)
    recipe = write_recipe(tmp_path, eval={"every_steps": 2, "windows": 5}, **tables)
    compiled = train(recipe, tmp_path / "compiled", "train.compile=true")
    assert len(graphs) == 2  # one for all blocks, and one for the loss
    assert not counters["graph_break"]
    eager = train(recipe, tmp_path / "eager")
    assert len(graphs) == 2
    assert compiled.progress == eager.progress
    assert losses(compiled) == pytest.approx(losses(eager), abs=1e-3)


@pytest.mark.parametrize("z_loss", [0.0, 0.1])
def test_the_heads_product_is_padded_and_its_weights_are_not(monkeypatch, z_loss):
    shapes = []
    monkeypatch.setattr(loss, "MAX_CHUNK_ROWS", 8)
    monkeypatch.setattr(
        loss,
        "_compiled_score",
        lambda: lambda x, *rest, **keys: shapes.append(x.shape) or loss._score(x, *rest, **keys),
    )
    torch.manual_seed(0)
    inputs = torch.randn(1, 19, 5, requires_grad=True), torch.randn(70, 5, requires_grad=True)
    targets = torch.randint(70, (1, 19))
    padded = loss.head_loss(*inputs, targets, z_loss, compiled=True)
    plain = loss.logits_loss(inputs[0] @ inputs[1].T, targets, z_loss)
    assert shapes == [(7, 128)] * 3
    torch.testing.assert_close(padded.token_losses, plain.token_losses)
    gradients = (torch.autograd.grad(o.loss_sum + o.extra_sum, inputs) for o in (padded, plain))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("choice", "family", "capability", "compiles"),
    [
        ("auto", "gpt", (9, 0), True),
        ("auto", "gpt", (6, 1), False),
        ("auto", "mamba", (9, 0), False),
        (False, "gpt", (9, 0), False),
    ],
)
def test_what_auto_compiles(monkeypatch, choice, family, capability, compiles):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    model = build_model(resolve_model({"family": family}), vocab_size=9, seq_len=8, eod_id=0)
    assert TrainSettings(batch_size=1).compile == "auto"
    assert parallel._wants_compiling(choice, model, torch.device("cuda")) == compiles


def test_a_resume_keeps_compile_off_and_a_missing_compiler_names_the_key(tmp_path, monkeypatch):
    recipe, real = write_recipe(tmp_path, model={"family": own_model.FAMILY}), torch.compile
    train(recipe, tmp_path / "run", "train.compile=false", stop_after=1)
    assert train(recipe, tmp_path / "run", stop_after=2).curriculum.recipe.train.compile is False
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, mode: real(f, backend=lambda *_: 1 / 0))
    with pytest.raises(LmprepError, match=r"ZeroDivisionError.*set train\.compile = false"):
        train(recipe, tmp_path / "run", "train.compile=true")
    with pytest.raises(LmprepError, match=r'train\.compile: .*true, false or "auto"'):
        train(recipe, tmp_path / "run", "train.compile=fast")


@pytest.mark.parametrize("seed", range(4))
def test_document_blocks_equal_those_that_torch_finds(seed):
    chance = torch.rand(3, 768, generator=torch.Generator().manual_seed(seed))
    ends = chance < torch.tensor([[0.0], [0.003], [0.05]])
    ends[1, 256] = True  # a document that begins with its block
    documents = ends.cumsum(1)
    dense = gpt._attention_mask(torch.arange(768), 0, documents)[:, 0]
    theirs = create_block_mask(lambda b, _, q, k: dense[b, q, k], 3, None, 768, 768, "cpu")
    ours = document_blocks(documents)
    for kind in ("kv", "full_kv", "q", "full_q"):
        for name in (f"{kind}_num_blocks", f"{kind}_indices"):
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_attention_by_blocks_equals_the_dense_mask(monkeypatch):
    torch.manual_seed(0)
    settings = resolve_model(SMALL_GPT | {"kv_heads": 1, "restart_at_documents": True})
    model, masks = build_model(settings, vocab_size=40, seq_len=256, eod_id=0), []
    monkeypatch.setattr(gpt, "suits_blocks", lambda *_: masks.append(1) or True)
    ids = torch.randint(40, (2, 256))
    with torch.no_grad():
        for weights in model.parameters():
            weights.normal_(std=0.3)
        dense, model.compile_loss = model.logits(ids), True
        torch.testing.assert_close(model.logits(ids), dense, atol=1e-4, rtol=1e-4)
    assert masks == [1]


@pytest.mark.parametrize(("free_rows", "chosen"), [(1.5, 1), (3, 2), (6, 4), (99, 6)])
def test_the_micro_batch_fits_the_memory_and_measuring_leaves_no_trace(
    tmp_path, monkeypatch, free_rows, chosen
):
    """On a pretended device, where a row takes a gigabyte."""
    recipe = write_recipe(
        tmp_path, model={"family": own_model.FAMILY, "dropout": 0.5}, train={"steps": 2}
    )
    expected = train(recipe, tmp_path / "set", f"train.micro_batch_size={chosen}")
    rows, learn, steps = [], Learner._learn, loop.train
    monkeypatch.setattr(Learner, "_learn", lambda *args: rows.append(len(args[1])) or learn(*args))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_rows * 1e9, 0))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 5e9)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 5e9 + rows[-1] * 1e9)
    monkeypatch.setattr(
        loop, "train", lambda s: fit_micro_batch(s.learner, s.curriculum) or steps(s)
    )
    assert_identical(train(recipe, tmp_path / "measured"), expected)
    assert max(rows) == chosen


@pytest.mark.parametrize(
    ("variables", "current", "index"),
    [({"RANK": "6"}, 0, 2), ({"RANK": "6"}, 3, 3), ({"RANK": "6", "LOCAL_RANK": "1"}, 3, 1)],
)
def test_ranks_spread_over_the_gpus_without_torchrun(monkeypatch, variables, current, index):
    monkeypatch.setattr(world.os, "environ", dict(variables))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    assert world._choose_device("auto") == torch.device("cuda", index)


def test_tf32_is_not_left_on():
    with parallel.using_tf32():
        assert torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32

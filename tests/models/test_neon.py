import pytest
import torch
import torch.nn.functional as F

from lmprep.errors import LmprepError
from lmprep.models.neon.model import GrowingConv
from lmprep.models.registry import resolve_model
from tests.models.helpers import (
    TOY,
    attend,
    close,
    decoded,
    fresh_model,
    random_ids,
    rms,
    toy_model,
    turned,
)


def plain_conv(conv, x, width):
    return torch.stack(
        [sum(conv.taps[:, i] * x[t - i] for i in range(min(width, t + 1))) for t in range(len(x))]
    )


def plain_logits(model, row, width):
    x, z, heads = model.embedding.weight[row], 0, model.settings.heads
    even = torch.arange(0, model.settings.width // heads, 2)
    for block in model.blocks:
        y = rms(x, block.attention_norm)
        qkv = plain_conv(block.qkv_conv, block.qkv(y), width)
        q, k, v = qkv.view(len(row), 3, heads, -1).unbind(1)
        keep = block.retention.sigmoid()
        z = keep * z + (1 - keep) * block.delta(rms(y, block.delta_norm))
        intent = plain_conv(block.intent_conv, rms(z, block.intent_norm), width)
        q, k = (
            [turned(value, t, even, even + 1) for t, value in enumerate(rms(values, norm))]
            for values, norm in ((q, block.q_norm), (k, block.k_norm))
        )
        attended = [attend(q[t], k[: t + 1], list(v[: t + 1])) for t in range(len(row))]
        x = x + block.out(intent.sigmoid() * torch.stack(attended))
        y = rms(x, block.ffn_norm)
        x = x + block.down(F.silu(block.gate(plain_conv(block.gate_conv, y, width))) * block.up(y))
    return rms(x, model.norm) @ model.embedding.weight.T


@pytest.mark.parametrize("width", [1, 5, 21])
def test_plain_loop_equals_parallel_form_and_decoding(width):
    model, ids = toy_model("neon"), random_ids(1, 25)
    model.kernel_width.fill_(width)
    with torch.no_grad():
        expected = plain_logits(model, ids[0], width)
        close(model.logits(ids)[0], expected)
        close(decoded(model, ids, 1)[0][0], expected)


def test_convolution_equals_the_explicit_sum_at_every_width():
    torch.manual_seed(0)
    conv, x = GrowingConv("any", 3, 21).double(), torch.randn(30, 3).double()
    torch.nn.init.normal_(conv.taps)
    for width in range(1, 22):
        conv.width = width
        close(conv(x[None])[0], plain_conv(conv, x, width))


def test_unused_taps_stay_zero_so_growth_leaves_the_function_alone():
    model, ids = fresh_model("neon", **TOY["neon"]).double(), random_ids(4, 17)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    kernels = [module.taps for module in model.modules() if isinstance(module, GrowingConv)]
    for width, steps_done in [(1, 50), (3, 67)]:
        for _ in range(3):
            optimizer.zero_grad()
            model(ids[:, :-1], ids[:, 1:]).loss_sum.backward()
            optimizer.step()
        assert all(taps[:, :width].all() and not taps[:, width:].any() for taps in kernels)
        before = model.logits(ids)
        assert model.grow(steps_done, 100) == f"kernels grew from {width} to {width + 2} taps"
        close(model.logits(ids), before, 1e-12)


def test_growth_falls_on_the_published_steps():
    model = fresh_model("neon", **TOY["neon"])
    grew = {step: int(model.kernel_width) for step in range(30_000) if model.grow(step, 30_000)}
    steps = [15000, 20000, 23000, 25000, 26000, 27000, 28000, 28500, 29000, 29500]
    assert grew == dict(zip(steps, range(3, 22, 2), strict=True))


def test_width_travels_with_the_weights_and_never_shrinks():
    grown, other = fresh_model("neon", **TOY["neon"]), fresh_model("neon", **TOY["neon"])
    early = {name: tensor.clone() for name, tensor in grown.state_dict().items()}
    grown.grow(80, 100)
    other.load_state_dict(grown.state_dict())
    assert other.grow(80, 1000) is None  # as after a longer budget
    assert other(*[random_ids(1, 4)] * 2).stats["kernel_width"] == (7, 1)
    grown.load_state_dict(early)  # as after a rollback
    assert grown.grow(50, 100) == "kernels grew from 1 to 3 taps"


def test_compiled_blocks_see_each_kernel_width_as_a_constant():
    def backend(graph, inputs):
        graphs.append(inputs)
        return graph

    graphs, ids = [], random_ids(1, 9)
    model, plain = toy_model("neon", layers=1), toy_model("neon", layers=1)
    torch.compiler.reset()
    model.blocks[0].compile(backend=backend)
    for width in (3, 5, 7):
        model.kernel_width.fill_(width)
        plain.kernel_width.fill_(width)
        close(model.logits(ids), plain.logits(ids))
    assert len(graphs) == 3
    assert not any(isinstance(value, torch.SymInt) for inputs in graphs for value in inputs)


def test_decoding_past_the_trained_length_keeps_the_newer_half():
    model, ids = toy_model("neon", seq_len=8), random_ids(1, 11)
    close(decoded(model, ids, 1)[0][:, 8:], model.logits(ids[:, 5:])[:, 3:])


@pytest.mark.parametrize("growth", [[0.6, 0.5], [1.0], [-0.1]])
def test_bad_growth_is_refused(growth):
    with pytest.raises(LmprepError, match=r"model\.growth"):
        resolve_model({"family": "neon", "growth": growth})

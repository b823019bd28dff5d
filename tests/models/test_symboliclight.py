import pytest
import torch
import torch.nn.functional as F

from lmprep.models.base import IGNORE
from lmprep.models.symboliclight.model import decaying_average
from lmprep.models.symboliclight.spikes import membrane_spikes, spike, topk_spikes
from tests.models.helpers import (
    attend,
    close,
    decoded,
    fresh_model,
    gradients,
    random_ids,
    toy_model,
    turned,
)


def step(u, carrier=None):
    """Fires at `u`, and passes the surrogate derivative to `carrier` (default: u)."""
    carrier, u = u if carrier is None else carrier, u.detach()
    return (u >= 1).double() + (carrier - carrier.detach()) / (1 + 4 * (u - 1) ** 2)


def plain_block(block, settings, s, c, past):
    heads, t = settings.heads, len(past["seen"])
    decay = block.decay_logit.sigmoid()[:, None]
    active = bool(s.detach().any())
    z = block.decay_in(s if active or settings.silent_gradient else s.detach())
    past["m"] = decay * past["m"] + (1 - decay) * z.view(heads, -1)
    mixed = past["m"].flatten()
    key = value = None
    if layer := block.attention:
        half = torch.arange(settings.width // heads // 2)
        query, key = (
            turned(matrix(c).view(heads, -1), t, half, half + len(half))
            for matrix in (layer.q, layer.k)
        )
        value = layer.v(c).view(heads, -1)
    past["seen"].append((active, key, value))
    if layer:
        visible = [
            (k, v)
            for j, (on, k, v) in enumerate(past["seen"])
            if on and (t - j <= settings.window or j < 4)
        ]
        o = attend(query, *zip(*visible, strict=True)) if active else 0
        mixed = layer.gate.sigmoid() * o + (1 - layer.gate.sigmoid()) * mixed
    c = block.mix_norm(c + block.out(mixed))
    c = block.ffn_norm(c + block.down(step(block.up(c))))
    return step(c), c


def plain_logits(model, row):
    """The equations, one position at a time. Also gives whether each block's input was active."""
    settings, head, v, logits = model.settings, model.head, 0, []
    pasts = [{"m": 0, "seen": []} for _ in model.blocks]
    for token in row:
        c = model.norm(model.embedding.weight[token])
        u = (0.95 * v + c.detach()).clamp(-3, 3)
        s, v = step(u, c), u * (u < 1)
        for block, past in zip(model.blocks, pasts, strict=True):
            s, c = plain_block(block, settings, s, c, past)
        prior = head.prior_out(F.gelu(head.prior_in(c))) if head.dynamic else head.prior_bias
        logits.append(head.out(c) + head.prior_scale * prior)
    return torch.stack(logits), [[seen[0] for seen in past["seen"]] for past in pasts]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"silent_gradient": True},
        {"attention": False},
        {"prior": "static", "learn_prior_scale": False},
    ],
)
def test_plain_loop_equals_parallel_form_and_decoding(keys):
    model, ids = toy_model("symboliclight", **keys), random_ids(1, 70)
    with torch.no_grad():
        for norm in (model.norm, *(block.ffn_norm for block in model.blocks)):
            norm.bias -= 1.0
    expected, activity = plain_logits(model, ids[0])
    assert all(0 < sum(active) < len(active) for active in activity)
    logits = model.logits(ids)[0]
    close(logits, expected)
    close(decoded(model, ids, 1)[0][0], expected)
    close(gradients(model, logits.sin().sum()), gradients(model, expected.sin().sum()), 1e-7)


def test_a_row_without_any_spike_gives_finite_gradients():
    model, ids = toy_model("symboliclight"), random_ids(2, 12)
    with torch.no_grad():
        model.norm.bias -= 100
    output = model(ids, ids)
    silent, count = output.stats["sparsity"]
    assert silent == count == 24
    assert all(found.isfinite().all() for found in gradients(model, output.loss_sum).values())


def test_constant_input_fires_every_third_step():
    current = torch.full((1, 9, 1), 0.4, dtype=torch.float64, requires_grad=True)
    spikes, _ = membrane_spikes(current)
    assert spikes.flatten().tolist() == [0, 0, 1] * 3
    potentials = torch.tensor([0.4, 0.78, 1.141] * 3, dtype=torch.float64)
    (gradient,) = torch.autograd.grad(spikes.sum(), current)
    close(gradient.flatten(), 1 / (1 + 4 * (potentials - 1) ** 2))


def test_surrogate_derivative():
    potentials = torch.tensor([1, 1.5, 2], requires_grad=True)
    assert spike(potentials).tolist() == [1, 1, 1]
    (gradient,) = torch.autograd.grad(spike(potentials).sum(), potentials)
    assert gradient.tolist() == pytest.approx([1, 0.5, 0.2])


def test_topk_marks_the_largest_magnitudes_and_passes_the_surrogate():
    current = torch.tensor([[1.5, -3.0, 0.0, 2.0]], requires_grad=True)
    spikes = topk_spikes(current, 2)
    assert spikes.tolist() == [[0, 1, 0, 1]]
    (gradient,) = torch.autograd.grad(spikes.sum(), current)
    assert gradient[0].tolist() == pytest.approx([0.5, 1 / 65, 0.2, 0.2])


@pytest.mark.parametrize(
    ("width", "sparsity", "count"), [(768, 0.89, 84), (40, 0.9, 4), (8, 0.99, 1)]
)
def test_topk_is_the_same_function_in_training_and_evaluation(width, sparsity, count):
    keys = {"width": width, "layers": 1, "encoder": "topk", "topk_sparsity": sparsity}
    model, ids = fresh_model("symboliclight", **keys), random_ids(1, 6)
    trained, evaluated = model.train()(ids, ids), model.eval()(ids, ids)
    assert trained.loss_sum == evaluated.loss_sum
    silent, positions = trained.stats["sparsity"]
    assert (silent / positions).item() == pytest.approx(1 - count / width)


def test_sparsity_starts_as_published_and_ignores_padding():
    model, ids = fresh_model("symboliclight", width=768, layers=1), random_ids(2, 64)
    targets = torch.cat((ids[:1], torch.full_like(ids[:1], IGNORE)))
    stats = model(ids, targets).stats
    assert list(stats) == ["sparsity", "sparsity_block_1"]
    close(stats, model(ids[:1], ids[:1]).stats, 1e-4)
    assert (stats["sparsity"][0] / 64).item() == pytest.approx(0.92, abs=0.015)


@pytest.mark.parametrize("positions", [1, 64, 65, 200])
def test_decaying_average_over_many_chunks(positions):
    torch.manual_seed(0)
    z, m = torch.randn(2, 3, positions, 4).double(), torch.randn(2, 3, 1, 4).double()
    logit = torch.tensor([-200.0, 3.0, 9.0]).double()
    actual, decay = decaying_average(z, logit, m), logit.sigmoid()[:, None, None]
    expected = [m := decay * m + (1 - decay) * value for value in z.split(1, dim=2)]
    close(actual, torch.cat(expected, dim=2))


def test_decoding_keeps_only_the_anchors_and_the_window():
    _, cache = toy_model("symboliclight").decode(random_ids(1, 30))
    assert cache.memories[0]["places"].flatten().tolist() == [0, 1, 2, 3, 25, 26, 27, 28, 29]

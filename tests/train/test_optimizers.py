import pytest
import torch

from lmprep.curriculum.recipe.training_settings import OptimizerSettings
from lmprep.models.building import build_model
from lmprep.models.registry import resolve_model
from lmprep.train.devices.world import World
from lmprep.train.optim.muon import POLAR_EXPRESS, Muon, orthogonalize
from lmprep.train.optim.optimizers import Optimizers, choose_optimizer
from lmprep.train.optim.small_optimizers import Adafactor, LayerwiseSgd
from tests.train.helpers import SMALL_GPT

CPU = World(torch.device("cpu"))


def after_steps(make_optimizer, shapes, steps=4):
    """The weights after `steps` fixed gradients."""
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    optimizer = make_optimizer(weights)
    for _ in range(steps):
        for weight in weights:
            weight.grad = torch.randn(weight.shape, generator=generator)
        optimizer.step()
    return weights


def group(weights):
    return [{"params": weights, "lr": 0.1, "weight_decay": 0.2}]


class PlainMuon:
    """A matrix at a time, straight from the formulas."""

    def __init__(self, weights):
        self.weights, self.momenta = weights, [torch.zeros_like(w) for w in weights]

    @torch.no_grad()
    def step(self):
        for weight, momentum in zip(self.weights, self.momenta, strict=True):
            momentum.copy_(0.95 * momentum + 0.05 * weight.grad)
            x = 0.05 * weight.grad + 0.95 * momentum
            rows, columns = x.shape
            x = (x.T if rows > columns else x) / (1.01 * x.norm() + 1e-7)
            for a, b, c in POLAR_EXPRESS:
                gram = x @ x.T
                x = a * x + (b * gram + c * gram @ gram) @ x
            x = x.T if rows > columns else x
            weight.copy_(0.98 * weight - 0.1 * max(1, rows / columns) ** 0.5 * x)


@pytest.mark.parametrize("stack_values", [1, 1 << 26])
def test_stacked_muon_equals_a_plain_loop(monkeypatch, stack_values):
    monkeypatch.setattr("lmprep.train.optim.muon.STACK_VALUES", stack_values)
    shapes = [(8, 20), (20, 8), (8, 8), (8, 20), (1, 5), (10, 8), (8, 10)]
    stacked = after_steps(lambda w: Muon(group(w), 0.95, torch.float32, CPU), shapes)
    torch.testing.assert_close(stacked, after_steps(PlainMuon, shapes), rtol=0, atol=1e-4)


@pytest.mark.parametrize("rank", [1, 3, 20, 64])
@pytest.mark.parametrize("shape", [(64, 176), (176, 64)])
def test_the_rounds_on_the_gram_matrix_bear_a_gradient_of_low_rank(monkeypatch, shape, rank):
    generator = torch.Generator().manual_seed(rank)
    left, right = (torch.randn(2, side, rank, generator=generator) for side in shape)
    matrices = left @ right.mT
    found = orthogonalize(matrices, torch.float32)
    monkeypatch.setattr("lmprep.train.optim.muon.OBLONG", 99)
    exact = orthogonalize(matrices.double(), torch.float64)
    assert (found - exact).norm() < 2e-3 * exact.norm()


def test_polar_express_brings_singular_values_near_one():
    values = torch.logspace(-2.4, 0, 40, dtype=torch.float64)
    values = values[values / (1.01 * values.norm()) >= 0.0032]
    result = orthogonalize(torch.diag(values)[None], torch.float64)[0].diagonal()
    assert 0.858 <= result.min() < 0.9 and 1.1 < result.max() <= 1.142


def test_adafactor_equals_that_of_transformers():
    theirs = pytest.importorskip("transformers.optimization").Adafactor
    options = {"relative_step": False, "scale_parameter": False, "warmup_init": False}
    shapes = [(6, 9), (7,), (3, 2, 5)]
    torch.testing.assert_close(
        after_steps(lambda w: Adafactor(group(w)), shapes),
        after_steps(lambda w: theirs(w, lr=0.1, weight_decay=0.2, **options), shapes),
    )


def test_layerwise_sgd_normalises_each_group_and_settles_at_a_tenth():
    weights = [torch.zeros(3, requires_grad=True) for _ in range(2)]
    optimizer = LayerwiseSgd(
        [{"params": [w], "lr": 1.0, "weight_decay": 0} for w in weights], 0.9, together=False
    )
    moves = []
    for _ in range(150):
        before = torch.stack(weights).detach()
        weights[0].grad, weights[1].grad = torch.full((3,), 1e-3), torch.full((3,), 50.0)
        optimizer.step()
        moves.append((before - torch.stack(weights).detach())[:, 0].tolist())
    assert moves[0] == pytest.approx([1, 1])
    assert moves[-1] == pytest.approx([0.1, 0.1], rel=1e-3)


def test_each_role_gets_its_optimizer_rate_and_decay():
    model = build_model(resolve_model(SMALL_GPT), vocab_size=50, seq_len=8, eod_id=0)
    settings = OptimizerSettings(
        lr=1, embedding_lr=2, head_lr=3, weight_decay=0.1, embedding_weight_decay=0.2
    )
    optimizers = Optimizers(model, settings, CPU, "fp32")
    optimizers.step(0.5)
    groups = [(part, g) for part in optimizers.parts for g in part.param_groups]
    assert {g["role"]: (type(p).__name__, g["lr"], g["weight_decay"]) for p, g in groups} == {
        "matrix": ("Muon", 0.5, 0.1),
        "embedding": ("AdamW", 1.0, 0.2),
        "head": ("AdamW", 1.5, 0.2),
        "other": ("AdamW", 1.5, 0.0),
    }
    owned = [id(parameter) for _, g in groups for parameter in g["params"]]
    assert sorted(owned) == sorted(map(id, model.parameters()))


def test_auto_saves_memory_only_when_it_is_short():
    assert choose_optimizer(10**8, 24 * 10**9, sharded=False) == "adamw"
    assert choose_optimizer(10**9, 24 * 10**9, sharded=False) == "adafactor"
    assert choose_optimizer(10**9, 24 * 10**9, sharded=True) == "adamw"

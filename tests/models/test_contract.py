"""What the trainer relies on, for each family and each variant of one."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

from lmprep.models.base import IGNORE
from lmprep.models.registry import resolve_model
from tests.models.helpers import (
    TOY,
    VOCAB,
    close,
    decoded,
    fresh_model,
    gradients,
    random_ids,
    toy_model,
)

VARIANTS = [
    ("symboliclight", {}),
    ("symboliclight", {"attention": False, "prior": "static"}),
    ("symboliclight", {"encoder": "topk", "learn_prior_scale": False}),
    ("mamba", {}),
    ("mamba", {"bias": True, "conv_bias": False, "conv_width": 1, "dt_rank": 3, "scan": "loop"}),
    ("neon", {}),
    ("neon", {"growth": []}),
    ("trident", {}),
    ("trident", {"rounds": 2, "tbptt_windows": 32}),
]
each_variant = pytest.mark.parametrize(("family", "keys"), VARIANTS)
each_family = pytest.mark.parametrize("family", TOY)


def trained_loss(model, inputs, targets):
    output = model(inputs, targets)
    return output.loss_sum + output.extra_sum


@pytest.mark.parametrize(
    ("family", "preset", "keys", "vocab_size", "count"),
    [
        ("symboliclight", "194m", {}, 48_000, 194_016_924),
        ("symboliclight", "194m", {"prior": "static"}, 48_000, 184_701_468),
        ("symboliclight", "194m", {"attention": False}, 48_000, 172_783_248),
        ("symboliclight", "194m", {"prior": "static", "attention": False}, 48_000, 163_467_792),
        ("symboliclight", "0.8b", {}, 57_344, 873_668_135),
        ("symboliclight", "0.8b", {"prior": "static"}, 57_344, 851_115_559),
        ("symboliclight", "0.8b", {"attention": False}, 57_344, 717_954_577),
        ("symboliclight", "0.8b", {"prior": "static", "attention": False}, 57_344, 695_402_001),
        ("mamba", "70m", {}, 32_000, 69_836_544),
        ("mamba", "130m", {}, 50_280, 129_135_360),
        ("mamba", "130m", {"vocab_size": 50_280}, 50_277, 129_135_360),
        ("neon", "39m", {}, 50_257, 39_378_688),
        ("neon", "39m", {}, 16_384, 26_371_456),
        ("trident", "micro", {}, 257, 839_304),
        ("trident", "scout", {}, 257, 46_492_128),
    ],
)
def test_published_parameter_counts(family, preset, keys, vocab_size, count):
    with torch.device("meta"):
        model = fresh_model(family, token_ids=vocab_size, preset=preset, **keys)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert model.settings.parameter_count(vocab_size) == count


@each_variant
def test_formula_counts_the_real_parameters(family, keys):
    model = toy_model(family, **keys)
    assert model.settings.parameter_count(VOCAB) == sum(p.numel() for p in model.parameters())
    assert resolve_model(model.settings.model_dump(mode="json")) == model.settings


@each_variant
def test_later_inputs_never_move_earlier_logits(family, keys):
    model, ids = toy_model(family, **keys), random_ids(2, 40)
    logits = model.logits(ids)
    for last in (0, 1, 6, 22, 38):
        changed = ids.clone()
        changed[:, last + 1 :] = random_ids(2, 39 - last, seed=2)
        moved = model.logits(changed)
        close(moved[:, : last + 1], logits[:, : last + 1], 1e-12)
        assert (moved - logits)[:, last + 1].abs().max() > 1e-3


@each_variant
@pytest.mark.parametrize("sizes", [1, [7, 1, 1, 18, 3]])
def test_cached_decoding_equals_the_full_pass(family, keys, sizes):
    model, ids = toy_model(family, **keys), random_ids(2, 30)
    with torch.no_grad():
        logits, positions = decoded(model, ids, sizes)
        close(logits, model.logits(ids)[:, positions])


@each_family
def test_a_cache_can_be_used_twice(family):
    model, ids = toy_model(family), random_ids(2, 12)
    _, cache = model.decode(ids[:, :10])
    close(model.decode(ids[:, 10:], cache)[0], model.decode(ids[:, 10:], cache)[0], 0)


@each_variant
def test_padded_rows_score_and_learn_as_they_would_alone(family, keys):
    model, ids, lengths = toy_model(family, **keys), random_ids(4, 25), [24, 9, 0, 1]
    inputs, targets = ids[:, :-1], ids[:, 1:].clone()
    for row, length in enumerate(lengths):
        targets[row, length:] = IGNORE
    expected = F.cross_entropy(model.logits(inputs).mT, targets, reduction="sum")
    close(model(inputs, targets).loss_sum, expected)
    alone = sum(
        trained_loss(model, inputs[None, row, :length], targets[None, row, :length])
        for row, length in enumerate(lengths)
        if length
    )
    close(gradients(model, trained_loss(model, inputs, targets)), gradients(model, alone), 1e-8)


@each_variant
def test_a_batch_without_targets_gives_every_parameter_a_zero_gradient(family, keys):
    model, ids = toy_model(family, **keys).float().train(), random_ids(2, 9)
    model.z_loss = 0.1
    output = model(ids, torch.full_like(ids, IGNORE))
    assert output.loss_sum == 0
    assert output.stats.keys() == model(ids, ids).stats.keys()
    for gradient in gradients(model, output.loss_sum + output.extra_sum).values():
        assert not gradient.any()


@each_variant
def test_every_parameter_learns_and_has_a_fitting_role(family, keys):
    model, ids = toy_model(family, **keys), random_ids(2, 30)
    found = gradients(model, trained_loss(model, ids[:, :-1], ids[:, 1:]))
    assert [name for name, gradient in found.items() if not gradient.any()] == []
    roles = model.roles()
    assert roles.keys() == found.keys()
    assert list(roles.values()).count("embedding") == 1
    for name, role in roles.items():
        assert found[name].ndim > 0  # FSDP2 cannot shard a scalar
        assert role == "other" or found[name].ndim == 2
        if any(part in name for part in ("A_log", "conv", "bias", "norm", "retention", "logit")):
            assert role == "other", name


@each_family
def test_recomputing_blocks_changes_no_gradient(family):
    def learn(model):
        torch.manual_seed(3)
        return list(gradients(model, trained_loss(model.train(), ids[:, :-1], ids[:, 1:])).values())

    ids, keys = random_ids(2, 20), {"dropout": 0.2} if family == "symboliclight" else {}
    model, calls = toy_model(family, **keys), []
    blocks = model.repeated_blocks()
    for block in blocks:
        block.register_forward_pre_hook(lambda module, _: calls.append(module))
    apply_activation_checkpointing(model, check_fn=lambda module: module in blocks)
    close(learn(model), learn(toy_model(family, **keys)), 0)
    assert len(calls) == 2 * len(blocks) > 0


@each_variant
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_bf16_autocast_stays_near_fp32(family, keys, device, weights):
    model = toy_model(family, noise=0.05, **keys).to(device, torch.float32)
    ids = random_ids(4, 70).to(device)
    expected = trained_loss(model, ids[:, :-1], ids[:, 1:])
    with torch.autocast(device, torch.bfloat16):
        loss = trained_loss(model.to(weights), ids[:, :-1], ids[:, 1:])
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(expected.item(), rel=0.01)
    assert all(gradient.isfinite().all() for gradient in gradients(model, loss).values())


@each_family
def test_diverged_weights_give_a_loss_that_a_guard_can_see(family):
    model, ids = toy_model(family), random_ids(2, 12)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
    assert model(ids, ids).loss_sum.isnan()


@pytest.mark.parametrize(
    ("family", "keys", "key"),
    [
        ("symboliclight", {"heads": 3}, "model.heads"),
        ("neon", {"width": 12, "heads": 4}, "model.heads"),
        ("mamba", {"vocab_size": 256}, "model.vocab_size"),
        ("trident", {"heads": 5}, "model.heads"),
        ("trident", {"ring": 7}, "model.ring"),
        ("trident", {"ring": 3, "max_patch_bytes": 2}, "model.ring"),
        ("trident", {"rounds": 3}, "model.rounds"),
        ("trident", {"rounds": 0}, "model.rounds"),
        ("trident", {"max_patches": 12}, "model.max_patches"),
        ("trident", {"tbptt_windows": 3}, "model.tbptt_windows"),
    ],
)
def test_impossible_sizes_are_refused_by_key(family, keys, key):
    data = {"vocab_size": VOCAB, "seq_len": 100}
    assert resolve_model({"family": family}).faults(**data) == []
    (fault,) = resolve_model({"family": family, **keys}).faults(**data)
    assert fault.startswith(f"{key}: ")

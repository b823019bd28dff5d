import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lmprep.models.shared import loss
from lmprep.models.shared.loss import head_loss, logits_loss


def problem(rows, vocab, seed=0, dtype=torch.float64, device="cpu"):
    torch.manual_seed(seed)
    hidden = torch.randn(2, rows, 8, dtype=dtype, device=device, requires_grad=True)
    weight = torch.randn(vocab, 8, dtype=dtype, device=device, requires_grad=True)
    targets = torch.randint(vocab, (2, rows), device=device)
    targets[1, rows // 2 :] = -100
    return hidden, weight, targets


def plain(hidden, weight, targets, z_loss):
    real = targets != -100
    logits = hidden[real] @ weight.T
    z = z_loss * logits.logsumexp(-1).square().sum()
    return F.cross_entropy(logits, targets[real], reduction="sum"), z


def outcome(loss_sum, extra_sum, *inputs):
    gradients = torch.autograd.grad((loss_sum + extra_sum) / 7, inputs)
    return loss_sum, torch.as_tensor(extra_sum).to(loss_sum), *gradients


@given(st.integers(1, 400), st.integers(1, 40), st.sampled_from([0, 1e-4, 0.3]), st.integers(0, 99))
def test_both_losses_equal_plain_cross_entropy_with_gradients(rows, vocab, z_loss, seed):
    hidden, weight, targets = problem(rows, vocab, seed)
    expected = outcome(*plain(hidden, weight, targets, z_loss), hidden, weight)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss, "MAX_CHUNK_ROWS", 97)
        chunked = head_loss(hidden, weight, targets, z_loss)
    for output in (chunked, logits_loss(hidden @ weight.T, targets, z_loss)):
        got = outcome(output.loss_sum, output.extra_sum, hidden, weight)
        torch.testing.assert_close(got, expected)
        each = F.cross_entropy((hidden @ weight.T).mT, targets, reduction="none")
        torch.testing.assert_close(output.token_losses, each)


def test_rows_of_padding_alone_give_zero():
    hidden, weight, targets = problem(5, 11)
    output = head_loss(hidden, weight, torch.full_like(targets, -100), 0.1)
    assert not any(t.any() for t in outcome(output.loss_sum, output.extra_sum, hidden, weight))


def test_huge_logits_stay_finite_and_a_nan_is_not_hidden():
    hidden, weight, targets = problem(5, 11, dtype=torch.float32)
    expected, _ = plain(hidden * 1e4, weight, targets, 0)
    torch.testing.assert_close(head_loss(hidden * 1e4, weight, targets, 0).loss_sum, expected)
    assert head_loss(hidden * torch.nan, weight, targets, 0).loss_sum.isnan()


def test_no_logits_are_kept_for_the_backward_pass():
    hidden, weight, targets = problem(300, 500)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), lambda t: t):
        head_loss(hidden, weight, targets, 0.1)
    assert sum(kept) == hidden.numel() + weight.numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("device", "compiled"),
    [("cpu", False), *(pytest.param("cuda", c, marks=pytest.mark.gpu) for c in (False, True))],
)
def test_half_precision_is_close_to_fp32(dtype, device, compiled):
    hidden, weight, targets = problem(300, 50, dtype=torch.float32, device=device)
    expected = outcome(*plain(hidden, weight, targets, 0.01), hidden, weight)
    with torch.autocast(device, dtype):
        output = head_loss(hidden, weight, targets, 0.01, compiled=compiled)
    got = outcome(output.loss_sum, output.extra_sum, hidden, weight)
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
